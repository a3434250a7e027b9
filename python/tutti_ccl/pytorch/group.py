"""The process group. It is written in Python, so that it depends on no release's C++ interface.

PyTorch takes such a group in place of its own, along with the job of routing by device. So this one also holds the
NCCL backend of "cpu:tutti,cuda:nccl".
"""

import atexit
import hashlib
import math
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..buffers import Op
from ..communicator import checked
from ..errors import ArgumentError, UsageError
from ..launch import meet_at_store
from .channels import Inbox, Meeting, Outbox, Transfer
from .staging import Staging
from .work import Pending, Work, Worker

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

# The methods that take tensors, with the names that they had before PyTorch 2.13.
ROUTED = {
    "allreduce": None,
    "allreduce_coalesced": None,
    "broadcast": None,
    "reduce": None,
    "allgather": None,
    "allgather_coalesced": None,
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter": None,
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "gather": None,
    "gather_single": None,
    "scatter": None,
    "alltoall": None,
    "all_to_all_single": "alltoall_base",
    "send": None,
    "recv": None,
    "recv_anysource": None,
}


def operator_of(opts: Any) -> Op:
    kind = opts.reduceOp.op if opts else dist.ReduceOp.SUM
    if not (op := OPERATORS.get(kind)):
        raise ArgumentError(f"the tutti backend has no operator {kind.name}")
    return op


def waits(opts: Any) -> bool:
    """Whether the caller will wait at once, so that the call may as well run on its thread."""
    return not getattr(opts, "asyncOp", True)


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"the call takes one tensor for each process, not {len(items)}")
    return items[0]


def first_tensor(items: Iterable[Any]) -> Tensor | None:
    for item in items:
        found = first_tensor(item) if isinstance(item, list | tuple) else item
        if isinstance(found, Tensor):
            return found
    return None


class ProcessGroupTutti(dist.ProcessGroup):
    supports_coalescing = supports_splitting = False

    def __init__(self, arguments: Any, nccl_options: Any) -> None:
        store, rank, size = arguments.store, arguments.group_rank, arguments.group_size
        super().__init__(rank, size)
        self._store, self._name, self._description = store, arguments.group_id, ""
        timeout = arguments.timeout.total_seconds()
        self._comm, id = meet_at_store(store, rank, size, name=self._name, timeout=timeout, interruptible=False)
        self._meeting = Meeting(dist.PrefixStore(hashlib.sha256(id).hexdigest()[:16], store), self._comm, timeout)
        self._channels: dict[tuple[type, int], Inbox | Outbox] = {}
        self._channels_lock = threading.Lock()
        self._completer = Worker("tutti futures")
        self._nccl = self._attach_nccl(arguments, nccl_options)
        atexit.register(self._stop)

    def _attach_nccl(self, arguments: Any, options: Any) -> dist.ProcessGroup | None:
        """PyTorch does not say yet whether NCCL is wanted. Until it is used, it touches no GPU and no peer."""
        if not dist.is_nccl_available() or not torch.cuda.device_count():
            return None
        options = options or dist.ProcessGroupNCCL.Options()
        options._timeout, options.group_name = arguments.timeout, arguments.group_id
        options.global_ranks_in_group = arguments.global_ranks_in_group
        place = dist.PrefixStore("cuda/", arguments.store), arguments.group_rank, arguments.group_size
        backend, plain = dist.ProcessGroupNCCL(*place, options), dist.ProcessGroup(*place)
        for group in self, plain:
            group._register_backend(torch.device("cuda"), self.BackendType.NCCL, backend)
            group._set_default_backend(self.BackendType.NCCL)
        return plain

    def _group_for(self, device: torch.device) -> dist.ProcessGroup:
        if device.type != "cuda" or not self._nccl or "cuda:nccl" not in dist.get_backend_config(self):
            raise ArgumentError(f'the tensor is on {device}. "tutti" is for the CPU; "cpu:tutti,cuda:nccl" adds CUDA')
        return self._nccl

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty tells PyTorch that there is no C++ backend. With only CUDA listed, objects would go by the GPU."""
        return [torch.device("cpu"), torch.device("cuda")] if self._nccl else []

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "cpu" else super()._get_backend(device)

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("the tutti backend keeps the timeout that its group was made with", stacklevel=2)
        super().set_timeout(timeout)

    # PyTorch's C++ calls these by name.

    def getBackendName(self) -> str:
        return "tutti"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name
        if self._nccl:
            self._nccl._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        if self._nccl:
            self._nccl._set_group_desc(description)

    def get_group_store(self) -> dist.Store:
        return self._store

    def shutdown(self) -> None:
        self._comm.close()
        self._stop()
        if self._nccl:
            self._nccl.shutdown()

    def abort(self) -> None:
        self._comm.abort()
        self._stop()
        if self._nccl:
            self._nccl.abort()

    def _stop(self) -> None:
        """Ends the threads, which would crash the process if its exit caught them inside PyTorch."""
        atexit.unregister(self._stop)
        self._comm._leave()
        for channel in list(self._channels.values()):
            channel.close()
        self._completer.stop()

    def _work(self, pending: Pending, staging: Staging, outputs: list[Tensor]) -> Work:
        work = Work(pending, staging, outputs, self._completer.run)
        if staging.results and not work.is_completed():
            work.get_future()  # so that the results arrive even if nobody waits
        return work

    def _for_each_rank(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self._comm.size:
            raise ArgumentError(f"the list has {len(tensors)} tensors for {self._comm.size} ranks")
        return tensors

    def _uneven_counts(self, tensors: Sequence[Tensor]) -> list[int] | None:
        counts = [tensor.numel() for tensor in self._for_each_rank(tensors)]
        return counts if len(set(counts)) > 1 else None

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor, staging = only(tensors), Staging(reduces=True)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, operator_of(opts))
        buffer = staging.buffer(tensor, read=True, written=True)
        return self._work(self._comm.all_reduce(buffer, op=operator_of(opts), wait=waits(opts)), staging, tensors)

    def _allreduce_sparse(self, tensor: Tensor, op: Op) -> Work:
        """Gathers all the entries and adds them in rank order. It ends before it returns, as its sizes come first."""
        if op != "sum":
            raise ArgumentError(f"sparse tensors can only be summed, but the operator is {op!r}")
        own = tensor.detach().coalesce()
        lengths = torch.empty(self._comm.size, dtype=torch.int64, device="cpu")
        self.all_gather_single(lengths, lengths.new_tensor([len(own.values())])).wait()
        sources = [own.indices().T, own.values()]
        wholes = [source.new_empty(int(lengths.sum()), *source.shape[1:]) for source in sources]
        work = self.allgather([whole.split(lengths.tolist()) for whole in wholes], sources)
        work.wait()
        with torch.no_grad():
            tensor.copy_(torch.sparse_coo_tensor(wholes[0].T, wholes[1], own.shape, check_invariants=True).coalesce())
        return self._work(work._pending, Staging(), [tensor])

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging = Staging(reduces=True)
        with self._comm.group(wait=waits(opts)) as pending:
            for tensor in tensors:
                self._comm.all_reduce(staging.buffer(tensor, read=True, written=True), op=operator_of(opts))
        return self._work(pending, staging, tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging, root = Staging(), opts.rootRank if opts else 0
        buffer = staging.buffer(only(tensors), read=root == self._comm.rank, written=root != self._comm.rank)
        return self._work(self._comm.broadcast(buffer, root=root, wait=waits(opts)), staging, tensors)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging, root = Staging(reduces=True), opts.rootRank if opts else 0
        buffer = staging.buffer(only(tensors), read=True, written=root == self._comm.rank)
        pending = self._comm.reduce(buffer, root=root, op=operator_of(opts), wait=waits(opts))
        return self._work(pending, staging, tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        with self._comm.group(wait=waits(opts)) as pending:
            for shares, source in zip(outputs, inputs, strict=True):
                counts = self._uneven_counts(shares)
                buffers = staging.buffer(source, read=True), staging.joined(shares, written=True)
                self._comm.all_gather(*buffers, counts=counts)
        return self._work(pending, staging, [share for shares in outputs for share in shares])

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        """Here `outputs` is indexed by rank first."""
        by_input = [list(shares) for shares in zip(*outputs, strict=True)]
        return self.allgather(by_input, inputs, opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        with self._comm.group(wait=waits(opts)) as pending:
            for output, source in zip(outputs, inputs, strict=True):
                self._comm.all_gather(staging.buffer(source, read=True), staging.buffer(output, written=True))
        return self._work(pending, staging, outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        staging, counts = Staging(reduces=True), self._uneven_counts(only(inputs))
        buffers = staging.joined(only(inputs), read=True), staging.buffer(only(outputs), written=True)
        pending = self._comm.reduce_scatter(*buffers, op=operator_of(opts), counts=counts, wait=waits(opts))
        return self._work(pending, staging, outputs)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = Staging(reduces=True)
        with self._comm.group(wait=waits(opts)) as pending:
            for output, source in zip(outputs, inputs, strict=True):
                buffers = staging.buffer(source, read=True), staging.buffer(output, written=True)
                self._comm.reduce_scatter(*buffers, op=operator_of(opts))
        return self._work(pending, staging, outputs)

    def _exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor], opts: Any) -> Work:
        """One tensor to or from each of some ranks, of any sizes."""
        staging = Staging()
        overwritten = {output.data_ptr() for output in receives.values()}
        with self._comm.group(wait=waits(opts)) as pending:
            for peer, source in sends.items():
                source = source.clone() if source.data_ptr() in overwritten else source
                self._comm.send(staging.buffer(source, read=True), peer)
            for peer, output in receives.items():
                self._comm.recv(staging.buffer(output, written=True), peer)
        return self._work(pending, staging, list(receives.values()))

    def _by_rank(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        return dict(enumerate(self._for_each_rank(tensors)))

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        return self._exchange({root: only(inputs)}, self._by_rank(only(outputs)) if root == self.rank() else {}, opts)

    def gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        staging, root = Staging(), opts.rootRank if opts else 0
        target = staging.buffer(output, written=True) if root == self.rank() else None
        pending = self._comm.gather(staging.buffer(source, read=True), target, root=root, wait=waits(opts))
        return self._work(pending, staging, [output])

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        return self._exchange(self._by_rank(only(inputs)) if root == self.rank() else {}, {root: only(outputs)}, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._exchange(self._by_rank(inputs), self._by_rank(outputs), opts)

    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_rows: list[int], source_rows: list[int], opts: Any = None
    ) -> Work:
        """Always in the uneven form, since a rank with even shares cannot tell whether the others' are."""
        staging = Staging()
        source = source.clone() if source.data_ptr() == output.data_ptr() else source
        pending = self._comm.all_to_all(
            staging.buffer(source, read=True),
            staging.buffer(output, written=True),
            send_counts=self._row_counts(source, source_rows),
            recv_counts=self._row_counts(output, output_rows),
            wait=waits(opts),
        )
        return self._work(pending, staging, [output])

    def _row_counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size = self._comm.size
        if not rows and len(tensor) % size:
            raise ArgumentError(f"{len(tensor)} rows cannot be shared evenly between {size} ranks")
        return [count * math.prod(tensor.shape[1:]) for count in rows or [len(tensor) // size] * size]

    def barrier(self, opts: Any = None) -> dist.Work:
        """It also covers the GPU's work, as PyTorch's own group would, once NCCL has been used."""
        if self._nccl and self._nccl._get_backend(torch.device("cuda"))._is_initialized():
            torch.cuda.synchronize()
        return self._work(self._comm.barrier(wait=waits(opts)), Staging(), [])

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        return self._post(Outbox, tensors, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        return self._post(Inbox, tensors, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise UsageError("the tutti backend cannot receive from any source. Give the sender's rank as src")

    def _post(self, kind: type[Inbox | Outbox], tensors: list[Tensor], peer: int, tag: int) -> Work:
        staging, sends, rank = Staging(), kind is Outbox, self._comm.rank
        peer, tag = checked("the peer", peer, self._comm.size), checked("the tag", tag)
        transfer = Transfer(staging.buffer(only(tensors), read=sends, written=not sends), tag)
        with self._channels_lock:
            if (kind, peer) not in self._channels:
                self._channels[kind, peer] = kind(self._meeting, *((rank, peer) if sends else (peer, rank)))
        self._channels[kind, peer].post(transfer)
        work = Work(transfer, staging, tensors, transfer.when_done)
        if staging.results:
            transfer.when_done(work.is_completed)
        return work


def refuse_gpu_batch() -> None:
    """Older PyTorch batches only for its own class of group. One by one, NCCL's transfers can wait for each other."""
    if any(frame.f_code.co_name == "batch_isend_irecv" for frame, _ in traceback.walk_stack(None)):
        raise UsageError('batch_isend_irecv of CUDA tensors needs a group of its own, from new_group(backend="nccl")')


def routed(name: str, on_cpu: Callable[..., Work]) -> Callable[..., dist.Work]:
    def method(self: ProcessGroupTutti, *arguments: Any, **keywords: Any) -> dist.Work:
        tensor = first_tensor(arguments)
        if tensor is None or tensor.is_cpu:
            return on_cpu(self, *arguments, **keywords)
        group = self._group_for(tensor.device)
        if name in ("send", "recv") and self not in dist.distributed_c10d._world.pg_coalesce_state:
            refuse_gpu_batch()
        return getattr(group, name)(*arguments, **keywords)

    return method


for current_name, old_name in ROUTED.items():
    implementation = getattr(ProcessGroupTutti, current_name)
    for name in filter(None, (current_name, old_name)):
        setattr(ProcessGroupTutti, name, routed(name, implementation))
