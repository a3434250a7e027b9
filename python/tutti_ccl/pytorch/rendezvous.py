"""How a group's communicators are made, through its store."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from ctypes import c_int
from dataclasses import dataclass

import torch.distributed as dist

from ..buffers import element_named
from ..communicator import Communicator, unique_id
from ..errors import UsageError
from ..library import check, library, settings
from ..stream import Loan, Work

BYTE = element_named("uint8", 1)


class Link(Communicator):
    """A communicator with settings of its own. `meanwhile` runs while it waits for the other ranks, and may raise."""

    def __init__(self, id: bytes, rank: int, size: int, own: dict[str, object], meanwhile: Callable[[], None]) -> None:
        self._settings, self._meanwhile = own, meanwhile
        self._library, self._mark = library(), 0
        super().__init__(id, rank, size, interruptible=False)

    def label(self, name: str, global_ranks: Sequence[int] | None) -> None:
        ranks = (c_int * self.size)(*global_ranks) if global_ranks else None
        check(library().tuttiCommSetLabels(self._handle, name.encode(), ranks))

    # These skip the checks of the array API, which would take longer than a short call does.

    def all_reduce_in_place(self, address: int, count: int, type: int, op: int) -> None:
        with self._issuing:
            self._live_stream()
            if result := self._library.ncclAllReduce(address, address, count, type, op, self._handle, None):
                check(result)

    def recv_bytes(self, address: int, size: int, peer: int) -> None:
        with self._issuing:
            self._live_stream()
            check(self._library.ncclRecv(address, size, BYTE.code, peer, self._handle, None))

    def recv_if_prompt(self, address: int, size: int, peer: int, patience_ns: int) -> bool:
        """For a short message. Only one from this host is seen."""
        with self._issuing:
            if self._stream is None or self._library.tuttiProbe(peer, self._handle, patience_ns):
                return False
            if result := self._library.ncclRecv(address, size, BYTE.code, peer, self._handle, None):
                check(result)
            return True

    def start_send(self, source: int | bytes, size: int, peer: int, owner: object = None) -> Work | None:
        """None if the library has sent it at once."""
        with self._issuing:
            stream = self._live_stream()
            if stream.is_inherited():
                raise UsageError("a forked child cannot use its parent's communicator")
            stream.loans.append(loan := Loan((source, owner)))
            try:
                if result := self._library.ncclSend(source, size, BYTE.code, peer, self._handle, stream.handle):
                    check(result)
            finally:
                before, self._mark = self._mark, stream.mark()
                if before == self._mark:
                    stream.return_last_loan()
                loan.mark = self._mark
            if before == self._mark:
                return None
            (work := Work(self))._start(stream, self._mark)
            return work


def new_id(own: dict[str, object]) -> bytes:
    with settings(own):
        return unique_id()


@dataclass
class Membership:
    """What the parts of a group share."""

    comm: Link
    store: dist.Store  # with keys that no earlier group has used
    settings: dict[str, object]
    timeout: float
    global_ranks: Sequence[int] | None  # None in the default group
    name: str = ""

    def global_rank(self, rank: int) -> int:
        return self.global_ranks[rank] if self.global_ranks else rank

    def describe(self, rank: int) -> str:
        return f"global rank {self.global_ranks[rank]}" if self.global_ranks else f"rank {rank}"

    def rename(self, name: str) -> None:
        self.name = name
        self.comm.label(name, self.global_ranks)


def holds_within(seconds: float, condition: Callable[[], object], longest_nap: float) -> bool:
    deadline, nap = time.monotonic() + seconds, 1e-4
    while not condition():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(left, nap := min(nap * 1.25, longest_nap)))
    return True


def ask_for_id(store: dist.Store) -> bytes:
    """Polls, since a wait in the store would keep this process from opening a channel that rank 0 is waiting for."""
    number, limit = store.add("tutti/asked", 1), store.timeout.total_seconds() or math.inf
    if not holds_within(limit, lambda: store.add(f"tutti/answered/{number}", 0), 0.5):
        raise dist.DistStoreError(f"wait timeout: the group's first rank has not joined it within {limit:g} s")
    return bytes(store.get(f"tutti/id/{number}"))


def join(
    store: dist.Store, rank: int, size: int, global_ranks: Sequence[int], timeout: float, own: dict[str, object]
) -> Membership:
    """A store outlives torchrun's restarts, so each rank asks for the id under a number that nobody has used."""
    timed = own | {"TUTTI_TIMEOUT": f"{timeout:f}"}
    id = ask_for_id(store) if rank else new_id(timed)
    answered = 0

    def answer() -> None:
        nonlocal answered
        if not rank:
            asked = store.add("tutti/asked", 0)
            for number in range(answered, asked):
                store.set(f"tutti/id/{number + 1}", id)
                store.add(f"tutti/answered/{number + 1}", 1)
            answered = asked

    comm = Link(id, rank, size, timed, answer)
    comm.barrier()  # rank 0 has stopped answering before any rank asks for another group
    fresh = dist.PrefixStore(hashlib.sha256(id).hexdigest()[:16], store)
    return Membership(comm, fresh, own, timeout, global_ranks or None)
