"""PyTorch's sends and receives, which wait neither for each other nor for collectives, and are matched by tag.

A communicator runs its calls in order, so each direction between two ranks gets one of its own, when first used. The
sender leaves its id in the store. A message is a frame with its tag and size, and then its bytes if the frame has no
room for them.

Waking a thread takes far longer than a short message. So a send is issued by its caller, and a short receive is run by
whoever waits for it. The channel's own thread does the rest.
"""

import ctypes
import math
import os
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable

import torch.distributed as dist

from ..buffers import Buffer
from ..errors import Error, Timeout, UsageError
from ..library import environment_lock
from ..stream import Work
from .rendezvous import BYTE, Link, Membership, holds_within, new_id
from .workers import Job, Worker, in_callback

SENDER, RECEIVER = 0, 1
HEADER = struct.Struct("qq")
FRAME_BYTES = 2048
ROOM = FRAME_BYTES - HEADER.size
FRAME = struct.Struct(f"{HEADER.format}{ROOM}s")
# How long a short receive is left to a waiter, and how long that waiter looks for the message itself.
GRACE = 0.002
GRACE_NS = int(GRACE * 1e9)


class Transfer:
    """`peer` is None for a receive from any rank, until a message has matched it."""

    def __init__(self, post: "PostOffice", data: Buffer, sends: bool, peer: int | None, tag: int) -> None:
        self.data, self.sends, self.peer, self.tag = data, sends, peer, tag
        self._post = post
        self._error: Error | None = None
        self._jobs: list[Job] | None = []  # None once it has ended
        self._running = threading.Lock()
        self._running.acquire()

    def __str__(self) -> str:
        peer = "any rank" if self.peer is None else self._post.group.describe(self.peer)
        return f"{'to' if self.sends else 'from'} {peer} with tag {self.tag}"

    def end(self, cause: Exception | None = None) -> None:
        if cause:
            self._error = (type(cause) if isinstance(cause, Error) else Error)(f"{self}: {cause}")
        with self._post.lock:
            jobs, self._jobs = self._jobs, None
        self._running.release()
        for job in jobs or ():
            self._post.notifier.run(job)

    def when_done(self, job: Job) -> None:
        if inbox := self._post.inbox_for(self):
            inbox.serve_now()
        with self._post.lock:
            if self._jobs is not None:
                return self._jobs.append(job)
        self._post.notifier.run(job)

    def done(self) -> bool:
        return self._jobs is None

    def _has_succeeded(self) -> bool:
        return self.done() and not self._error

    def _ends_within(self, seconds: float) -> bool:
        if ended := self._running.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX)):
            self._running.release()
        return ended or self.done()  # another waiter may hold the lock

    def wait(self, timeout: float | None = None) -> None:
        """The group's timeout counts from here, so a receive may stand for as long as nobody waits for it."""
        if self._jobs is not None and (inbox := self._post.inbox_for(self)):
            inbox.serve_here(self)
        if self._jobs is not None:
            self._wait_for_thread(timeout)
        if self._error:
            raise self._error

    def _wait_for_thread(self, timeout: float | None) -> None:
        limit = self._post.group.timeout if timeout is None else timeout
        patience = min(self._post.warn_after or limit, limit)
        if not self._ends_within(patience):
            if patience < limit:
                what = f'a {"send" if self.sends else "recv"} {self} in process group "{self._post.group.name}"'
                print(f"tutti: {what} has waited for {patience:g} s", file=sys.stderr)
            if not self._ends_within(limit - patience):
                late = Timeout(f"timed out after {limit:g} s")
                if timeout is not None or not self._post.withdraw(lambda other: other is self, late):
                    raise Timeout(f"{self}: {late}")


class Channel:
    """One direction between two ranks, and its thread."""

    def __init__(self, post: "PostOffice", side: int, peer: int) -> None:
        self.post, self.side, self.peer = post, side, peer
        self.link: Link | None = None
        self.failure: Exception | None = None
        self.worker = Worker(f"tutti {'to' if side == SENDER else 'from'} rank {peer}")

    def connect(self, id: bytes) -> None:
        group = self.post.group
        ends = [group.global_rank(rank) for rank in (group.comm.rank, self.peer)]
        self.link = Link(id, self.side, 2, self.post.settings, group.comm.check)
        self.link.label(group.name, ends if self.side == SENDER else ends[::-1])

    def connected(self) -> Link:
        if self.failure:
            raise self.failure
        assert self.link
        return self.link

    def close(self, cause: Error) -> None:
        self.failure = self.failure or cause
        if self.link:
            self.link._leave()
        self.worker.stop()
        if self.link:  # it may have connected meanwhile
            self.link._leave()


class Outbox(Channel):
    def __init__(self, post: "PostOffice", peer: int) -> None:
        super().__init__(post, SENDER, peer)
        self._unissued: deque[Transfer] = deque()

    def send(self, data: Buffer, tag: int) -> Transfer | None:
        """None if it has been sent at once."""
        if self._unissued or not self.link:
            self._unissued.append(transfer := Transfer(self.post, data, True, self.peer, tag))
            self.worker.run(self._send_oldest)
            return transfer
        if (outcome := self._issue(data, tag)) is None:
            return None
        transfer = Transfer(self.post, data, True, self.peer, tag)
        self.worker.run(lambda: self._settle(transfer, outcome))
        return transfer

    def _send_oldest(self) -> None:
        transfer = self._unissued[0]
        outcome = self._issue(transfer.data, transfer.tag)
        self._unissued.popleft()
        self._settle(transfer, outcome)

    def _issue(self, data: Buffer, tag: int) -> Work | Exception | None:
        try:
            if not self.link and not self.failure:
                store, id = self.post.group.store, new_id(self.post.settings)
                store.set(f"to {self.peer}/{store.add(f'to {self.peer}', 1)}", b"%d:%s" % (self.post.rank, id))
                self.connect(id)
            link, size = self.connected(), data.count
            if size <= ROOM:
                return link.start_send(
                    FRAME.pack(tag, size, ctypes.string_at(data.address, size)), FRAME_BYTES, RECEIVER
                )
            with link._issuing:
                link.start_send(FRAME.pack(tag, size, b""), FRAME_BYTES, RECEIVER)
                return link.start_send(data.address, size, RECEIVER, data)
        except Exception as error:
            return error

    def _settle(self, transfer: Transfer, outcome: Work | Exception | None) -> None:
        try:
            if isinstance(outcome, Exception):
                raise outcome
            if outcome:
                outcome.wait()
        except Exception as error:
            self.failure = self.failure or error
            transfer.end(self.failure)
        else:
            transfer.end()


class Inbox(Channel):
    def __init__(self, post: "PostOffice", peer: int) -> None:
        super().__init__(post, RECEIVER, peer)
        self._reading = threading.Lock()
        self._frame = ctypes.create_string_buffer(FRAME_BYTES)
        self._frame_address = ctypes.addressof(self._frame)
        self._has_frame = False  # it has been read, and its message has not been delivered
        self._looks_soon = False
        self._hurried = threading.Event()

    def serve(self, id: bytes | None = None) -> None:
        with self._reading:
            try:
                if id:
                    self.connect(id)
                while self._has_frame or self.post.expects(self.peer):
                    if not self._has_frame:
                        self.connected().recv_bytes(self._frame_address, FRAME_BYTES, SENDER)
                    self._receive(*HEADER.unpack_from(self._frame))
            except Exception as error:
                self.failure = self.failure or error
                self.post.withdraw(lambda transfer: transfer.peer == self.peer, self.failure)

    def serve_now(self) -> None:
        self._hurried.set()
        self.worker.run(self.serve)

    def serve_soon(self) -> None:
        """For a receive that may be waited for in a moment."""
        if not self._looks_soon:
            self._looks_soon = True
            self.worker.run(self._serve_later)

    def _serve_later(self) -> None:
        self._hurried.wait(GRACE)
        self._hurried.clear()
        self._looks_soon = False
        if not self._reading.locked():  # or else a waiter sees to what is left when it goes
            self.serve()

    def serve_here(self, transfer: Transfer) -> None:
        """Takes short messages on a waiter's thread, for as long as they come promptly."""
        if not self.link or not self._reading.acquire(blocking=False):
            return self.serve_now()
        try:
            while not transfer.done() and not self._has_frame:
                self._has_frame = self.link.recv_if_prompt(self._frame_address, FRAME_BYTES, SENDER, GRACE_NS)
                if not self._has_frame:
                    break
                tag, size = HEADER.unpack_from(self._frame)
                if size <= ROOM:
                    self._receive(tag, size)
        except Error as error:
            self.failure = self.failure or error
        finally:
            self._reading.release()
            if not transfer.done():
                self.serve_now()
            elif self.post.has_receives():
                self.serve_soon()

    def _receive(self, tag: int, size: int) -> None:
        self._has_frame = False
        transfer = self.post.match(self.peer, tag)
        if transfer and size <= min(transfer.data.count, ROOM):
            ctypes.memmove(transfer.data.address, self._frame_address + HEADER.size, size)
            return transfer.end()
        if transfer and size <= transfer.data.count:
            message = Buffer(transfer.data.address, size, BYTE, transfer.data)
        else:
            message = Buffer(ctypes.addressof(memory := ctypes.create_string_buffer(size)), size, BYTE, memory)
        try:
            if size > ROOM:
                self.connected().recv_bytes(message.address, size, SENDER)
            else:
                ctypes.memmove(message.address, self._frame_address + HEADER.size, size)
        except Exception as error:
            if transfer:
                transfer.end(self.failure or error)
            raise
        if transfer := transfer or self.post.match(self.peer, tag, or_keep=message):
            deliver(message, transfer)


def deliver(message: Buffer, transfer: Transfer) -> None:
    """As with Gloo, the receive may be longer than the message."""
    if message.count > transfer.data.count:
        return transfer.end(UsageError(f"{message.count} bytes came in, but the receive is for {transfer.data.count}"))
    if message.count and message.address != transfer.data.address:
        ctypes.memmove(transfer.data.address, message.address, message.count)
    transfer.end()


class PostOffice:
    """One rank's transfers in a group."""

    def __init__(self, group: Membership) -> None:
        self.group, self.rank = group, group.comm.rank
        # A channel cannot tell a standing receive from one that is waited for, so Transfer.wait does the timing.
        self.settings = group.settings | {"TUTTI_WARN_AFTER": 0, "TUTTI_TIMEOUT": 0}
        with environment_lock:
            self.warn_after = float(os.environ.get("TUTTI_WARN_AFTER") or 30)
        self.lock = threading.Lock()
        self.notifier, self._acceptor = Worker("tutti transfers' futures"), Worker("tutti acceptor")
        self._outboxes: dict[int, Outbox] = {}
        self._inboxes: dict[int, Inbox] = {}
        self._posted: list[Transfer] = []
        self._store_failure: Exception | None = None
        # By tag: messages with no receive yet, and their senders.
        self._early: dict[int, deque[tuple[int, Buffer]]] = {}

    def send(self, data: Buffer, peer: int, tag: int) -> Transfer | None:
        """None if it has been sent at once."""
        return (self._outboxes.get(peer) or self._outboxes.setdefault(peer, Outbox(self, peer))).send(data, tag)

    def recv(self, data: Buffer, peer: int | None, tag: int) -> Transfer:
        transfer = Transfer(self, data, False, peer, tag)
        with self.lock:
            if not (early := self._take_early(peer, tag) if self._early else None):
                self._posted.append(transfer)
            inboxes = [*self._inboxes.values()] if peer is None else [self._inboxes.get(peer)]
        if early:
            transfer.peer = early[0]
            deliver(early[1], transfer)
            return transfer
        for inbox in filter(None, inboxes):
            if peer is None or data.count > ROOM:
                inbox.serve_now()
            else:
                inbox.serve_soon()
        if peer not in self._inboxes:
            self._acceptor.run(self._accept)
        return transfer

    def inbox_for(self, transfer: Transfer) -> Inbox | None:
        return None if transfer.sends or transfer.peer is None else self._inboxes.get(transfer.peer)

    def _take_early(self, peer: int | None, tag: int) -> tuple[int, Buffer] | None:
        for index, early in enumerate(self._early.get(tag, ())):
            if peer in (None, early[0]):
                del self._early[tag][index]
                if not self._early[tag]:
                    del self._early[tag]
                return early
        return None

    def has_receives(self) -> bool:
        return bool(self._posted)

    def expects(self, peer: int) -> bool:
        with self.lock:
            return any(transfer.peer in (None, peer) for transfer in self._posted)

    def match(self, peer: int, tag: int, or_keep: Buffer | None = None) -> Transfer | None:
        """Takes the oldest receive that fits a message."""
        with self.lock:
            for index, transfer in enumerate(self._posted):
                if transfer.tag == tag and transfer.peer in (None, peer):
                    transfer.peer = peer
                    return self._posted.pop(index)
            if or_keep:
                self._early.setdefault(tag, deque()).append((peer, or_keep))
        return None

    def withdraw(self, chosen: Callable[[Transfer], bool], cause: Exception) -> bool:
        """Fails the chosen receives that no message has matched. False if there are none."""
        with self.lock:
            failed = [transfer for transfer in self._posted if chosen(transfer)]
            self._posted = [transfer for transfer in self._posted if transfer not in failed]
        for transfer in failed:
            transfer.end(cause)
        return bool(failed)

    def _needs_a_channel(self, transfer: Transfer) -> bool:
        return transfer.peer not in self._inboxes

    def _accept(self) -> None:
        """Polls, since a wait in the store would block this process's other users of it, and miss a peer's death."""
        try:
            holds_within(math.inf, self._open_needed_inboxes, 0.05)
        except Exception as error:
            self.withdraw(self._needs_a_channel, error)

    def _open_needed_inboxes(self) -> bool:
        """False if a sender has yet to offer one."""
        while any(map(self._needs_a_channel, self._posted.copy())):
            self.group.comm.check()
            if not (offer := self._next_offer()):
                return False
            self._open_inbox(*offer.split(b":", 1))
        return True

    def _next_offer(self) -> bytes | None:
        """Once the store's host has left, an open channel can still serve a receive from any rank."""
        try:
            if not self._store_failure and self.group.store.check([key := f"to {self.rank}/{len(self._inboxes) + 1}"]):
                return bytes(self.group.store.get(key))
        except dist.DistNetworkError as error:
            self._store_failure = error
        if self._store_failure:
            served = [*self._inboxes, None] if self._inboxes else []
            self.withdraw(lambda transfer: transfer.peer not in served, self._store_failure)
        return None

    def _open_inbox(self, peer: bytes, id: bytes) -> None:
        inbox = Inbox(self, int(peer))
        # It is listed once its first job is to connect. Until then, the lock keeps it from looking for receives.
        with self.lock:
            inbox.worker.run(lambda: inbox.serve(id))
            self._inboxes[inbox.peer] = inbox

    def close(self) -> None:
        """The group's communicator has been closed, which ends any wait for a connection."""
        cause = UsageError("the process group was destroyed before the transfer ended")
        self.withdraw(lambda _: True, cause)
        self._acceptor.stop()
        for channel in [*self._outboxes.values(), *self._inboxes.values()]:
            channel.close(cause)
        self.notifier.stop(wait=not in_callback())
