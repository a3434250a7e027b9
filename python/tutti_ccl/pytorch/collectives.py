"""A group's calls on CPU tensors. Each takes PyTorch's arguments, and whether it may run on the caller's thread."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..buffers import Buffer, Op
from ..communicator import checked
from ..errors import ArgumentError, Error, Timeout
from .rendezvous import BYTE, Membership, holds_within
from .staging import NO_COPIES, WIDENED, Staging, element_of, is_usable_in_place
from .transfers import PostOffice
from .work import Barrier, Ended, Pending, Work
from .workers import Worker, in_callback

OPERATORS: dict[object, Op] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}


def operator_of(opts: Any) -> Op:
    kind = opts.reduceOp.op
    if not (op := OPERATORS.get(kind)):
        raise ArgumentError(f"the tutti backend has no operator {kind.name}")
    return op


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"the call takes one tensor for each process, not {len(items)}")
    return items[0]


def extent(tensor: Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel()))


def apart_from(outputs: Iterable[Tensor], source: Tensor) -> Tensor:
    """The input, or a copy if an output overlaps it."""
    own = extent(source)
    overlaps = any(max(own.start, other.start) < min(own.stop, other.stop) for other in map(extent, outputs))
    return source.clone() if overlaps else source


def bytes_of(tensor: Tensor, written: bool) -> tuple[Buffer, Staging]:
    """A receive's copy is read too, since a short message leaves the rest as it was."""
    if is_usable_in_place(tensor):
        return Buffer(tensor.data_ptr(), tensor.nbytes, BYTE, tensor), NO_COPIES
    staging = Staging()
    buffer = staging.buffer(tensor, read=True, written=written)
    return Buffer(buffer.address, tensor.nbytes, BYTE, buffer), staging


class Collectives:
    def __init__(self, group: Membership) -> None:
        self._group, self._comm = group, group.comm
        # Two threads, so that a future waits for no later call's delivery, and a barrier for no callback.
        self._completer, self._deliverer = Worker("tutti futures"), Worker("tutti deliveries")
        self._post = PostOffice(group)
        self._monitored = 0

    def stop(self) -> None:
        self._comm._leave()
        self._post.close()
        self._deliverer.stop()
        self._completer.stop(wait=not in_callback())

    def _work(self, pending: Pending, staging: Staging, outputs: list[Tensor]) -> Work:
        return Work(pending, staging, outputs, self._completer.run, self._deliverer.run)

    def _for_each_rank(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self._comm.size:
            raise ArgumentError(f"the list has {len(tensors)} tensors for {self._comm.size} ranks")
        return tensors

    def _uneven_counts(self, tensors: Sequence[Tensor]) -> list[int] | None:
        counts = [tensor.numel() for tensor in self._for_each_rank(tensors)]
        return counts if len(set(counts)) > 1 else None

    def allreduce(self, tensors: list[Tensor], opts: Any, wait: bool) -> Work:
        return self._allreduce(tensors, operator_of(opts), wait)

    def compressed_average(self, tensors: list[Tensor], opts: Any, wait: bool) -> Work:
        return self._allreduce(tensors, "compressed_avg", wait)

    def _allreduce(self, tensors: list[Tensor], op: Op, wait: bool) -> Work:
        tensor = only(tensors)
        if wait and is_usable_in_place(tensor) and (dtype := tensor.dtype) not in WIDENED:
            element = element_of(dtype)
            count = tensor.numel() * element.lanes
            self._comm.all_reduce_in_place(tensor.data_ptr(), count, element.code, element.operator(op))
            return Ended(tensors, self._completer.run)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op)
        staging = Staging(reduces=True)
        buffer = staging.buffer(tensor, read=True, written=True)
        return self._work(self._comm.all_reduce(buffer, op=op, wait=wait), staging, tensors)

    def _allreduce_sparse(self, tensor: Tensor, op: Op) -> Work:
        """Gathers all the entries and adds them in rank order. It ends before it returns, as its sizes come first."""
        if op != "sum":
            raise ArgumentError(f"sparse tensors can only be summed, but the operator is {op!r}")
        own = tensor.detach().coalesce()
        lengths = torch.empty(self._comm.size, dtype=torch.int64, device="cpu")
        self.all_gather_single(lengths, lengths.new_tensor([len(own.values())]), None, True).wait()
        sources = [own.indices().T, own.values()]
        wholes = [source.new_empty(int(lengths.sum()), *source.shape[1:]) for source in sources]
        work = self.allgather([whole.split(lengths.tolist()) for whole in wholes], sources, None, True)
        work.wait()
        with torch.no_grad():
            tensor.copy_(torch.sparse_coo_tensor(wholes[0].T, wholes[1], own.shape, check_invariants=True).coalesce())
        return self._work(work.pending, Staging(), [tensor])

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any, wait: bool) -> Work:
        staging = Staging(reduces=True)
        with self._comm.group(wait=wait) as pending:
            for tensor in tensors:
                self._comm.all_reduce(staging.buffer(tensor, read=True, written=True), op=operator_of(opts))
        return self._work(pending, staging, tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any, wait: bool) -> Work:
        staging, root = Staging(), opts.rootRank
        buffer = staging.buffer(only(tensors), read=root == self._comm.rank, written=root != self._comm.rank)
        return self._work(self._comm.broadcast(buffer, root=root, wait=wait), staging, tensors)

    def reduce(self, tensors: list[Tensor], opts: Any, wait: bool) -> Work:
        staging, root = Staging(reduces=True), opts.rootRank
        buffer = staging.buffer(only(tensors), read=True, written=root == self._comm.rank)
        pending = self._comm.reduce(buffer, root=root, op=operator_of(opts), wait=wait)
        return self._work(pending, staging, tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any, wait: bool) -> Work:
        staging = Staging()
        with self._comm.group(wait=wait) as pending:
            for shares, source in zip(outputs, inputs, strict=True):
                counts = self._uneven_counts(shares)
                buffers = staging.buffer(source, read=True), staging.joined(shares, written=True)
                self._comm.all_gather(*buffers, counts=counts)
        return self._work(pending, staging, [share for shares in outputs for share in shares])

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any, wait: bool) -> Work:
        """Here `outputs` is indexed by rank first."""
        by_input = [list(shares) for shares in zip(*outputs, strict=True)]
        return self.allgather(by_input, inputs, opts, wait)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any, wait: bool) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts, wait)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any, wait: bool) -> Work:
        staging = Staging()
        with self._comm.group(wait=wait) as pending:
            for output, source in zip(outputs, inputs, strict=True):
                self._comm.all_gather(staging.buffer(source, read=True), staging.buffer(output, written=True))
        return self._work(pending, staging, outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any, wait: bool) -> Work:
        staging, counts = Staging(reduces=True), self._uneven_counts(only(inputs))
        buffers = staging.joined(only(inputs), read=True), staging.buffer(only(outputs), written=True)
        pending = self._comm.reduce_scatter(*buffers, op=operator_of(opts), counts=counts, wait=wait)
        return self._work(pending, staging, outputs)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any, wait: bool) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts, wait)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any, wait: bool
    ) -> Work:
        staging = Staging(reduces=True)
        with self._comm.group(wait=wait) as pending:
            for output, source in zip(outputs, inputs, strict=True):
                buffers = staging.buffer(source, read=True), staging.buffer(output, written=True)
                self._comm.reduce_scatter(*buffers, op=operator_of(opts))
        return self._work(pending, staging, outputs)

    def _exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor], wait: bool) -> Work:
        """One tensor to or from each of some ranks, of any sizes."""
        staging = Staging()
        with self._comm.group(wait=wait) as pending:
            for peer, source in sends.items():
                source = apart_from(receives.values(), source)
                self._comm.send(staging.buffer(source, read=True), peer)
            for peer, output in receives.items():
                self._comm.recv(staging.buffer(output, written=True), peer)
        return self._work(pending, staging, list(receives.values()))

    def _by_rank(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        return dict(enumerate(self._for_each_rank(tensors)))

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any, wait: bool) -> Work:
        root = opts.rootRank
        return self._exchange(
            {root: only(inputs)}, self._by_rank(only(outputs)) if root == self._comm.rank else {}, wait
        )

    def gather_single(self, output: Tensor, source: Tensor, opts: Any, wait: bool) -> Work:
        staging, root = Staging(), opts.rootRank
        target = staging.buffer(output, written=True) if root == self._comm.rank else None
        pending = self._comm.gather(staging.buffer(source, read=True), target, root=root, wait=wait)
        return self._work(pending, staging, [output])

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any, wait: bool) -> Work:
        root = opts.rootRank
        return self._exchange(
            self._by_rank(only(inputs)) if root == self._comm.rank else {}, {root: only(outputs)}, wait
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any, wait: bool) -> Work:
        return self._exchange(self._by_rank(inputs), self._by_rank(outputs), wait)

    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int], opts: Any, wait: bool
    ) -> Work:
        """Always in the uneven form, since a rank with even shares cannot tell whether the others' are."""
        staging = Staging()
        source = apart_from([output], source)
        pending = self._comm.all_to_all(
            staging.buffer(source, read=True),
            staging.buffer(output, written=True),
            send_counts=self._row_counts(source, source_rows),
            recv_counts=self._row_counts(output, output_rows),
            wait=wait,
        )
        return self._work(pending, staging, [output])

    def _row_counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size = self._comm.size
        if not rows and len(tensor) % size:
            raise ArgumentError(f"{len(tensor)} rows cannot be shared evenly between {size} ranks")
        return [count * math.prod(tensor.shape[1:]) for count in rows or [len(tensor) // size] * size]

    def barrier(self, opts: Any, wait: bool) -> Work:
        delivered = self._deliverer.fence()
        work = Barrier(self._comm.barrier(wait=wait), NO_COPIES, [], self._completer.run, self._deliverer.run)
        work.delivered = delivered
        return work

    def monitored_barrier(self, timeout: float, wait_all_ranks: bool) -> None:
        """Rank 0 looks in the store for who has come, and then lets all through a barrier, or else ends the group.
        The first words of each error are those that programs written for Gloo look for."""
        group, rank = self._group, self._comm.rank
        delivered = self._deliverer.fence()
        self._monitored += 1
        keys = {peer: f"monitored barrier {self._monitored}/{peer}" for peer in range(1, self._comm.size)}
        if rank:
            group.store.set(keys[rank], b"")
            try:
                self._comm.barrier()
            except Error as error:
                text = f"Rank {group.global_rank(rank)} successfully reached monitoredBarrier, but received errors"
                text += f" while waiting for send/recv from rank {group.global_rank(0)}, whose error names who is late."
                raise type(error)(f"{text} {error}") from None
        else:
            self._monitor(keys, timeout, wait_all_ranks)
            self._comm.barrier()
        if delivered:
            delivered.wait()

    def _monitor(self, keys: dict[int, str], timeout: float, wait_all_ranks: bool) -> None:
        group = self._group
        if keys and (timeout <= 0 or not holds_within(timeout, lambda: group.store.check([*keys.values()]), 0.02)):
            late = [str(group.global_rank(peer)) for peer, key in keys.items() if not group.store.check([key])]
            self._comm.abort()
            text = f"Rank {group.global_rank(0)} timed out in monitoredBarrier after {timeout * 1000:.0f} ms"
            if late:
                who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {late[0]}"
                text = f"{who} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms. {text}"
            raise Timeout(text)
        for key in keys.values():
            group.store.delete_key(key)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        data, staging = bytes_of(only(tensors), False)
        transfer = self._post.send(data, checked("the peer", peer, self._comm.size), checked("the tag", tag))
        if not transfer:
            return Ended(tensors, self._post.notifier.run)
        return Work(transfer, staging, tensors, transfer.when_done, transfer.when_done)

    def recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        data, staging = bytes_of(only(tensors), True)
        peer = None if peer is None else checked("the peer", peer, self._comm.size)
        transfer = self._post.recv(data, peer, checked("the tag", tag))
        return Work(transfer, staging, tensors, transfer.when_done, transfer.when_done)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)
