"""PyTorch's sends and receives, which wait neither for each other nor for collectives, and are matched by tag.

A communicator runs its calls in order, so each direction between two ranks gets one of its own, when first used.
A message is a header with its tag and size, and then its bytes.
"""

import threading
import time
from collections import defaultdict, deque
from concurrent import futures
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed import Store

from ..buffers import Buffer
from ..communicator import Communicator, unique_id
from ..errors import Error, Timeout, UsageError
from .staging import wrap
from .work import Job, Worker

SENDER, RECEIVER = 0, 1


class Transfer:
    def __init__(self, buffer: Buffer, tag: int) -> None:
        tensor: Tensor = buffer.owner
        self.data = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
        self.tag = tag
        self.outcome: futures.Future[None] = futures.Future()

    def done(self) -> bool:
        return self.outcome.done()

    def wait(self, timeout: float | None = None) -> None:
        if not self.outcome.done() and not futures.wait([self.outcome], timeout).done:
            raise Timeout(f"the transfer with tag {self.tag} is still running after {timeout:g} s")
        self.outcome.result()

    def when_done(self, job: Job) -> None:
        self.outcome.add_done_callback(lambda _: job())


@dataclass
class Meeting:
    """Where and how a group's channels connect."""

    store: Store
    group: Communicator
    timeout: float


class Channel:
    side: int

    def __init__(self, meeting: Meeting, source: int, destination: int) -> None:
        self._meeting = meeting
        self._name = f"rank {source} to rank {destination}"
        self._link: Communicator | None = None
        self._failure: Error | None = None
        self._header = np.zeros(2, np.int64)
        self._worker = Worker(f"tutti {self._name}")

    def _connected(self) -> Communicator:
        if self._link is None and not self._failure:
            self._link = self._connect()
        if self._failure:
            raise self._failure
        assert self._link
        return self._link

    def _connect(self) -> Communicator:
        """Polls, since a wait in the store would block this process's other users of it, and miss a peer's death."""
        store, timeout = self._meeting.store, self._meeting.timeout
        keys = [f"{self._name}/id", f"{self._name}/ready"]
        store.set(keys[self.side], unique_id() if self.side == SENDER else b"1")
        deadline, nap = time.monotonic() + timeout, 1e-4
        while not store.check(keys):
            self._meeting.group.check()
            if time.monotonic() > deadline:
                raise Timeout(f"the peer has made no matching call in {timeout:g} s")
            time.sleep(nap)
            nap = min(nap * 1.25, 0.02)
        return Communicator(
            store.get(keys[SENDER]), self.side, 2, name=self._name, timeout=timeout, interruptible=False
        )

    def _fail(self, cause: Exception) -> Error:
        kind = type(cause) if isinstance(cause, Error) else Error
        self._failure = self._failure or kind(
            f"the transfers from {self._name} have failed. Below, the sender is rank 0 and the receiver rank 1\n{cause}"
        )
        return self._failure

    def close(self) -> None:
        self._failure = self._failure or UsageError("the process group was destroyed before the transfer ended")
        if self._link:
            self._link._leave()
        self._worker.stop()


class Outbox(Channel):
    side = SENDER

    def post(self, transfer: Transfer) -> None:
        self._worker.run(lambda: self._send(transfer))

    def _send(self, transfer: Transfer) -> None:
        try:
            link = self._connected()
            self._header[:] = transfer.tag, len(transfer.data)
            link.send(self._header, RECEIVER)
            link.send(wrap(transfer.data), RECEIVER)
        except Exception as error:
            transfer.outcome.set_exception(self._fail(error))
        else:
            transfer.outcome.set_result(None)


class Inbox(Channel):
    side = RECEIVER

    def __init__(self, meeting: Meeting, source: int, destination: int) -> None:
        super().__init__(meeting, source, destination)
        self._lock = threading.Lock()
        self._posted: list[Transfer] = []
        self._early: defaultdict[int, deque[Tensor]] = defaultdict(deque)  # messages with no receive yet, by tag

    def post(self, transfer: Transfer) -> None:
        with self._lock:
            message = self._take_early(transfer.tag)
            if message is None:
                self._posted.append(transfer)
        if message is None:
            self._worker.run(self._serve)
        else:
            self._copy(message, transfer)

    def _take_early(self, tag: int) -> Tensor | None:
        if tag not in self._early:
            return None
        return self._early[tag].popleft() if len(self._early[tag]) > 1 else self._early.pop(tag)[0]

    def _first_posted(self, tag: int) -> Transfer | None:
        return next((transfer for transfer in self._posted if transfer.tag == tag), None)

    def _serve(self) -> None:
        try:
            while self._posted:
                self._receive(self._connected())
        except Exception as error:
            with self._lock:
                failed, self._posted = self._posted, []
            for transfer in failed:
                transfer.outcome.set_exception(self._fail(error))

    def _receive(self, link: Communicator) -> None:
        link.recv(self._header, SENDER)
        tag, size = self._header.tolist()
        with self._lock:
            transfer = self._first_posted(tag)
        fits = transfer is not None and len(transfer.data) == size
        message = transfer.data if transfer and fits else torch.empty(size, dtype=torch.uint8, device="cpu")
        link.recv(wrap(message), SENDER)
        with self._lock:
            if not (transfer := self._first_posted(tag)):
                self._early[tag].append(message)
                return
            self._posted.remove(transfer)
        self._copy(message, transfer)

    def _copy(self, message: Tensor, transfer: Transfer) -> None:
        if len(message) != len(transfer.data):
            text = f"{len(message)} bytes came from {self._name} with tag {transfer.tag}"
            transfer.outcome.set_exception(UsageError(f"{text}, but the receive is for {len(transfer.data)}"))
            return
        if message is not transfer.data:
            with torch.inference_mode():
                transfer.data.copy_(message)
        transfer.outcome.set_result(None)
