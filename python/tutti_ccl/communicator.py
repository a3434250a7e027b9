"""The collectives. The library sees only addresses, so types and sizes are checked here."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from ctypes import Array as CArray
from ctypes import byref, c_int, c_size_t, c_uint64, sizeof

from .buffers import Array, Buffer, Op, buffer_of
from .errors import ArgumentError, UsageError
from .library import UniqueId, check, library, nonblocking_config
from .session import Session
from .stream import Work

NO_COLOR = -1
COUNTERS = "calls", "bytes", "waited_ns", "errors"
LINK_COUNTERS = "sent_bytes", "received_bytes", "sent_per_second", "received_per_second", "starved_ns", "repairs"


def unique_id() -> bytes:
    """Names a new communicator. One rank makes it and hands it to the others."""
    made = UniqueId()
    check(library().ncclGetUniqueId(byref(made)))
    return bytes(made)


def checked(what: str, value: int, limit: int = 2**31, least: int = 0) -> int:
    """ctypes would silently cut a number that is too large."""
    if not least <= (number := operator.index(value)) < limit:
        raise ArgumentError(f"{what} is {number}, but must be {least} to {limit - 1}")
    return number


def pair(send: Array, recv: Array | None) -> tuple[Buffer, Buffer]:
    """The input and the output, which are one if there is no `recv`."""
    if recv is None:
        both = buffer_of(send, True)
        return both, both
    source, target = buffer_of(send, False), buffer_of(recv, True)
    if source.element is not target.element:
        raise ArgumentError(f"the input is {source.element.name}, but the output is {target.element.name}")
    return source, target


def expect(what: str, buffer: Buffer, count: int) -> None:
    if buffer.count != count:
        lanes = buffer.element.lanes
        raise ArgumentError(f"the {what} has {buffer.count // lanes} elements, but the call needs {count // lanes}")


class Communicator(Session):
    """One rank's end of a job. A call with `wait=False` runs in the background, in the order of issue."""

    def __init__(
        self,
        id: bytes,
        rank: int,
        size: int,
        *,
        name: str | None = None,
        timeout: float | None = None,
        interruptible: bool = True,
    ) -> None:
        """Waits for all `size` ranks. `name` appears in diagnoses, and a rank `timeout` seconds late fails them all.

        Without `interruptible`, a call that waits runs on the caller's thread. That is faster, but deaf to Ctrl-C.
        """
        if len(id) != sizeof(UniqueId):
            raise ArgumentError(f"the id has {len(id)} bytes, but one from unique_id() has {sizeof(UniqueId)}")
        size = checked("the size", size, least=1)
        arguments = size, UniqueId.from_buffer_copy(id), checked("the rank", rank, size)
        self._configure(timeout, interruptible)
        self._open(lambda place: library().ncclCommInitRankConfig(place, *arguments, byref(nonblocking_config(name))))

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Ranks of one color form a child, in the order of their keys. All ranks call this; None joins no child."""
        arguments = NO_COLOR if color is None else checked("the color", color), checked("the key", key, least=-(2**31))
        return self._child(lambda place: library().ncclCommSplit(self._handle, *arguments, place, None))

    def shrink(self, excluded: Iterable[int]) -> "Communicator":
        """A child without the given ranks, which do not call this. It works after a failure, and ends this one."""
        ranks = [checked("an excluded rank", rank, self.size) for rank in excluded]
        array = (c_int * len(ranks))(*ranks)
        child = self._child(lambda place: library().ncclCommShrink(self._handle, array, len(ranks), place, None, 1))
        assert child
        return child

    def recover(self) -> "tuple[Communicator, list[int]]":
        """All survivors agree on who is gone. Gives their new communicator and their old ranks, and ends this one."""
        old_ranks = (c_int * self.size)()
        child = self._child(lambda place: library().tuttiCommRecover(self._handle, place, old_ranks, None))
        assert child
        return child, old_ranks[: child.size]

    def failed_ranks(self) -> list[int]:
        """The ranks that this one knows so far to have died, been cut off, or left after a failure."""
        self._live_stream()
        ranks, count = (c_int * self.size)(), c_int()
        check(library().tuttiCommGetFailedRanks(self._handle, ranks, byref(count)))
        return ranks[: count.value]

    def counters(self, peer: int | None = None) -> dict[str, int]:
        """This rank's totals, or those of its network link to `peer`. It works after a failure too."""
        self._live_stream()
        names = COUNTERS if peer is None else LINK_COUNTERS
        values = (c_uint64 * len(names))()
        if peer is None:
            check(library().tuttiCommGetCounters(self._handle, values, sizeof(values)))
        else:
            peer = checked("the peer", peer, self.size)
            check(library().tuttiCommGetLinkCounters(self._handle, peer, values, sizeof(values)))
        return dict(zip(names, values, strict=True))

    def _child(self, begin: Callable[[object], int]) -> "Communicator | None":
        child = Communicator.__new__(Communicator)
        child._configure(self._timeout, self._interruptible)
        with self._issuing:
            self._live_stream()
            if self._group:
                raise UsageError("a communicator cannot be split or shrunk inside a group")
            return child if child._open(begin, self._handle) else None

    def _shares(self, what: str, whole: Buffer, counts: Sequence[int]) -> "CArray[c_size_t]":
        if len(counts) != self.size:
            raise ArgumentError(f"there are {len(counts)} counts for {self.size} ranks")
        scaled = [checked("a count", count, 2**63) * whole.element.lanes for count in counts]
        expect(what, whole, sum(scaled))
        return (c_size_t * self.size)(*scaled)

    def _even_share(self, whole: Buffer) -> int:
        elements = whole.count // whole.element.lanes
        if elements % self.size:
            raise ArgumentError(f"{elements} elements cannot be shared evenly between {self.size} ranks")
        return whole.count // self.size

    def all_reduce(self, send: Array, recv: Array | None = None, *, op: Op = "sum", wait: bool = True) -> Work:
        """Every rank gets the reduction of all the inputs, in `recv` or else in place."""
        source, target = buffers = pair(send, recv)
        expect("output", target, source.count)
        arguments = source.address, target.address, source.count, source.element.code, source.element.operator(op)
        return self._call(wait, buffers, library().ncclAllReduce, *arguments)

    def all_reduce_add_rms_norm(
        self,
        send: Array,
        recv: Array | None = None,
        *,
        residual: Array,
        weight: Array,
        epsilon: float = 1e-6,
        wait: bool = True,
    ) -> Work:
        """Adds the sum of all the inputs to `residual`, and gives its RMSNorm, in rows as long as `weight`."""
        source, target = pair(send, recv)
        weights, residuals = pair(weight, residual)
        if weights.element is not source.element or source.element.lanes != 1:
            raise ArgumentError(
                f"the arrays must be of one float type, not {source.element.name} and {weights.element.name}"
            )
        rows = source.count // max(weights.count, 1)
        for what, buffer in ("input", source), ("output", target), ("residual", residuals):
            expect(what, buffer, rows * weights.count)
        buffers = source, target, residuals, weights
        arguments = *(buffer.address for buffer in buffers), rows, weights.count, epsilon, source.element.code
        return self._call(wait, buffers, library().tuttiAllReduceAddRMSNorm, *arguments)

    def reduce(self, send: Array, recv: Array | None = None, *, root: int, op: Op = "sum", wait: bool = True) -> Work:
        """The root gets the reduction of all the inputs, in `recv` or else in place."""
        root = checked("the root", root, self.size)
        source, target = buffers = pair(send, recv) if root == self.rank else (buffer_of(send, False),) * 2
        expect("output", target, source.count)
        arguments = source.address, target.address, source.count, source.element.code, source.element.operator(op)
        return self._call(wait, buffers, library().ncclReduce, *arguments, root)

    def broadcast(self, array: Array, *, root: int, wait: bool = True) -> Work:
        """Every rank gets the root's array."""
        root = checked("the root", root, self.size)
        buffer = buffer_of(array, root != self.rank)
        arguments = buffer.address, buffer.address, buffer.count, buffer.element.code, root
        return self._call(wait, buffer, library().ncclBroadcast, *arguments)

    def all_gather(self, send: Array, recv: Array, *, counts: Sequence[int] | None = None, wait: bool = True) -> Work:
        """Every rank gets all the inputs, end to end. Rank r's has `counts[r]` elements, if they differ."""
        source, target = buffers = pair(send, recv)
        addresses, code = (source.address, target.address), source.element.code
        if counts is None:
            expect("output", target, source.count * self.size)
            return self._call(wait, buffers, library().ncclAllGather, *addresses, source.count, code)
        shares = self._shares("output", target, counts)
        expect("input", source, shares[self.rank])
        return self._call(wait, buffers, library().tuttiAllGatherv, *addresses, shares, None, code)

    def reduce_scatter(
        self, send: Array, recv: Array, *, op: Op = "sum", counts: Sequence[int] | None = None, wait: bool = True
    ) -> Work:
        """Rank r gets share r of the reduction of all the inputs. It has `counts[r]` elements, if they differ."""
        source, target = buffers = pair(send, recv)
        addresses, how = (source.address, target.address), (source.element.code, source.element.operator(op))
        if counts is None:
            expect("input", source, target.count * self.size)
            return self._call(wait, buffers, library().ncclReduceScatter, *addresses, target.count, *how)
        shares = self._shares("input", source, counts)
        expect("output", target, shares[self.rank])
        return self._call(wait, buffers, library().tuttiReduceScatterv, *addresses, shares, None, *how)

    def gather(self, send: Array, recv: Array | None = None, *, root: int, wait: bool = True) -> Work:
        """The root gets all the inputs, end to end. Only it needs `recv`."""
        root = checked("the root", root, self.size)
        if root != self.rank:
            source, target = buffer_of(send, False), None
        elif recv is None:
            raise ArgumentError("the root of a gather needs an output")
        else:
            source, target = pair(send, recv)
            expect("output", target, source.count * self.size)
        arguments = source.address, target and target.address, source.count, source.element.code, root
        return self._call(wait, (source, target), library().ncclGather, *arguments)

    def scatter(self, send: Array | None, recv: Array, *, root: int, wait: bool = True) -> Work:
        """Rank r gets share r of the root's input. Only the root needs `send`."""
        root = checked("the root", root, self.size)
        if root != self.rank:
            source, target = None, buffer_of(recv, True)
        elif send is None:
            raise ArgumentError("the root of a scatter needs an input")
        else:
            source, target = pair(send, recv)
            expect("input", source, target.count * self.size)
        arguments = source and source.address, target.address, target.count, target.element.code, root
        return self._call(wait, (source, target), library().ncclScatter, *arguments)

    def all_to_all(
        self,
        send: Array,
        recv: Array,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        wait: bool = True,
    ) -> Work:
        """Share r of the input goes to rank r, and share r of the output comes from it. All or no ranks give counts."""
        source, target = buffers = pair(send, recv)
        if source.count and target.count and source.address == target.address:
            raise ArgumentError("an all-to-all cannot work in place")
        if send_counts is None and recv_counts is None:
            expect("output", target, source.count)
            arguments = source.address, target.address, self._even_share(source), source.element.code
            return self._call(wait, buffers, library().ncclAlltoAll, *arguments)
        if send_counts is None or recv_counts is None:
            raise ArgumentError("an uneven all-to-all needs both send_counts and recv_counts")
        sides: list[object] = []
        for what, buffer, counts in ("input", source, send_counts), ("output", target, recv_counts):
            shares = self._shares(what, buffer, counts)
            offsets = (c_size_t * self.size)(*itertools.accumulate(shares[:-1], initial=0))
            sides += buffer.address, shares, offsets
        return self._call(wait, buffers, library().ncclAlltoAllv, *sides, source.element.code)

    def send(self, array: Array, peer: int, *, wait: bool = True) -> Work:
        """Sends and receives meet in order for each pair of ranks. Those that depend on each other need one group."""
        return self._transfer(library().ncclSend, buffer_of(array, False), peer, wait)

    def recv(self, array: Array, peer: int, *, wait: bool = True) -> Work:
        """Takes the peer's next message, which must be of the array's size."""
        return self._transfer(library().ncclRecv, buffer_of(array, True), peer, wait)

    def _transfer(self, function: Callable[..., int], buffer: Buffer, peer: int, wait: bool) -> Work:
        arguments = buffer.address, buffer.count, buffer.element.code, checked("the peer", peer, self.size)
        return self._call(wait, buffer, function, *arguments)

    def barrier(self, *, wait: bool = True) -> Work:
        """Ends on no rank until all have reached it."""
        return self._call(wait, None, library().tuttiBarrier)
