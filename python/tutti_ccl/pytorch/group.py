"""The process group. It is written in Python, so that it depends on no release's C++ interface.

PyTorch takes such a group in place of its own, along with the job of routing each call. Ordinary calls on CPU tensors
go straight to collectives.py. The rest go to a plain group of PyTorch's, which has the backend for CUDA tensors and
leads to the dispatcher.
"""

import atexit
import functools
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import ArgumentError, Error, UsageError
from . import dispatch, observers
from .collectives import Collectives
from .rendezvous import join
from .staging import PLAIN_TYPES
from .work import Ended, Work, in_call
from .workers import in_callback

NO_TIME = timedelta()
in_dispatch_mode = torch._C._len_torch_dispatch_stack
is_profiling = torch.autograd._profiler_enabled


class Method(NamedTuple):
    title: str  # in errors and profiles
    arity: int  # of its ordinary form, which ends with the options or the tag
    inputs: int  # which argument holds them
    old_name: str | None = None  # before PyTorch 2.13


METHODS = {
    "allreduce": Method("all_reduce", 2, 0),
    "compressed_average": Method("all_reduce", 2, 0),  # for hooks.py
    "allreduce_coalesced": Method("all_reduce", 2, 0),
    "broadcast": Method("broadcast", 2, 0),
    "reduce": Method("reduce", 2, 0),
    "allgather": Method("all_gather", 3, 1),
    "allgather_coalesced": Method("all_gather", 3, 1),
    "all_gather_single": Method("all_gather", 3, 1, "_allgather_base"),
    "all_gather_single_coalesced": Method("all_gather", 3, 1, "allgather_into_tensor_coalesced"),
    "reduce_scatter": Method("reduce_scatter", 3, 1),
    "reduce_scatter_single": Method("reduce_scatter", 3, 1, "_reduce_scatter_base"),
    "reduce_scatter_single_coalesced": Method("reduce_scatter", 3, 1, "reduce_scatter_tensor_coalesced"),
    "gather": Method("gather", 3, 1),
    "gather_single": Method("gather", 3, 1),
    "scatter": Method("scatter", 3, 1),
    "alltoall": Method("all_to_all", 3, 1),
    "all_to_all_single": Method("all_to_all", 5, 1, "alltoall_base"),
    "send": Method("send", 3, 0),
    "recv": Method("recv", 3, 0),
    "recv_anysource": Method("recvAnySource", 2, 0),
    "barrier": Method("barrier", 1, 0),
}
TRANSFERS = "send", "recv", "recv_anysource"


class ProcessGroupTutti(dist.ProcessGroup):
    is_tutti = True
    supports_coalescing = supports_splitting = False
    collectives = transfers = 0  # so far

    def __init__(self, arguments: Any, gpu_options: Any, replaced: dict[str, str] | None) -> None:
        """`replaced` has the backends that were asked for, by device, if this group stands in for Gloo."""
        store, rank, size = arguments.store, arguments.group_rank, arguments.group_size
        super().__init__(rank, size)
        self._store, self._name, self._description = store, arguments.group_id, ""
        self._backend_name = "gloo" if replaced else "tutti"
        self.global_ranks = arguments.global_ranks_in_group or list(range(size))
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME") if replaced else None
        settings: dict[str, object] = {"NCCL_SOCKET_IFNAME": f"={interfaces}" if interfaces else None}
        timeout = arguments.timeout.total_seconds()
        self._group = join(store, rank, size, arguments.global_ranks_in_group, timeout, settings)
        self._group.rename(self._name)
        self._cpu = Collectives(self._group)
        place = dist.PrefixStore("cuda/", store), rank, size
        self._plain = dist.ProcessGroup(*place)
        self._gpu = self._attach_gpu(place, arguments, gpu_options, replaced.get("cuda") if replaced else "nccl")
        dispatch.owners[id(self)] = dispatch.owners[id(self._plain)] = self
        atexit.register(self._stop)

    def _attach_gpu(self, place: tuple[Any, ...], arguments: Any, options: Any, name: str | None) -> Any:
        """PyTorch does not say yet whether NCCL is wanted. Until it is used, it touches no GPU and no peer."""
        if not name or not torch.cuda.device_count() or (name != "gloo" and not dist.is_nccl_available()):
            return None
        if name == "gloo":
            backend, kind = dist.ProcessGroupGloo(*place, timeout=arguments.timeout), self.BackendType.GLOO
        else:
            options = options or dist.ProcessGroupNCCL.Options()
            options._timeout, options.group_name = arguments.timeout, arguments.group_id
            options.global_ranks_in_group = arguments.global_ranks_in_group
            backend, kind = dist.ProcessGroupNCCL(*place, options), self.BackendType.NCCL
        for group in self, self._plain:
            group._register_backend(torch.device("cuda"), kind, backend)
            group._set_default_backend(kind)
        return backend

    def _has_nccl(self) -> bool:
        return self._gpu is not None and "cuda:nccl" in dist.get_backend_config(self)

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty while PyTorch sets the group up, which keeps it from attaching what needs a C++ backend."""
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), torch.device("cuda")] if self._gpu else [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        return self if torch.device(device).type == "cpu" else super()._get_backend(device)

    def _get_backend_name(self) -> str:
        return self._backend_name

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("the tutti backend keeps the timeout that its group was made with", stacklevel=2)
        super().set_timeout(timeout)

    # PyTorch's C++ calls these by name.

    def getBackendName(self) -> str:
        """Never "gloo", or DDP would look for Gloo's own object."""
        return "tutti"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name
        if self._gpu:
            self._plain._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._group.rename(self._name if description == "undefined" else description)
        if self._gpu:
            self._plain._set_group_desc(description)

    def get_group_store(self) -> dist.Store:
        return self._store

    def shutdown(self) -> None:
        self._group.comm.close()
        self._stop()
        self._plain.shutdown()

    def abort(self) -> None:
        self._group.comm.abort()
        self._stop()
        self._plain.abort()

    def _stop(self) -> None:
        """Ends the threads, which would crash the process if its exit caught them inside PyTorch."""
        # Two callbacks that waited for each other's threads would deadlock, so they leave the wait to the exit.
        if not in_callback():
            atexit.unregister(self._stop)
        self._cpu.stop()

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        """It also covers the GPU's work, as PyTorch's own group would, once NCCL has been used."""
        if self._has_nccl() and self._gpu._is_initialized():
            torch.cuda.synchronize()
        if not isinstance(opts, dist.BarrierOptions):
            opts, timeout = dist.BarrierOptions(), opts or timeout
            opts.timeout = timeout or opts.timeout
        return self.run_on_cpu("barrier", [opts])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        try:
            self._cpu.monitored_barrier(
                self._group.timeout if timeout is None else timeout.total_seconds(), wait_all_ranks
            )
        except Error as error:
            raise in_call(error, "monitored_barrier", self._group.name) from None

    def run_on_cpu(self, name: str, arguments: Sequence[Any]) -> Work:
        if name in TRANSFERS:
            self.transfers += 1
        else:
            self.collectives += 1
        work = self._observe(name, arguments) if observers.RECORDED or is_profiling() else self._start(name, arguments)
        # A call with a timeout of its own runs in the background, even if its caller asked to wait.
        if work.limit and not arguments[-1].asyncOp:
            work.wait()
        return work

    def _observe(self, name: str, arguments: Sequence[Any]) -> Work:
        method = METHODS[name]
        title, inputs = f"{self._backend_name}:{method.title}", arguments[method.inputs]
        start: Callable[[], Work] = functools.partial(self._start, name, arguments)
        if is_profiling():
            start = functools.partial(observers.profiled, title, inputs, start)
        return observers.recorded(title, self, inputs, arguments[0], start) if observers.RECORDED else start()

    def _start(self, name: str, arguments: Sequence[Any]) -> Work:
        limit = None
        if name not in TRANSFERS:
            opts = arguments[-1]
            limit = timeout.total_seconds() if (timeout := opts.timeout) > NO_TIME else None
            arguments = *arguments, not opts.asyncOp and not limit
        try:
            work: Work = getattr(self._cpu, name)(*arguments)
        except Error as error:
            raise in_call(error, METHODS[name].title, self._group.name) from None
        if type(work) is Ended:
            return work
        work.call, work.group, work.limit = METHODS[name].title, self._group.name, limit
        work.deliver_unasked()
        return work

    def _run_elsewhere(self, name: str, *arguments: Any, **keywords: Any) -> dist.Work:
        tensor = next(observers.tensors_in([*arguments, *keywords.values()]), None)
        if tensor is None or tensor.device.type in ("cpu", "meta"):
            return dispatch.through_dispatcher(getattr(self._plain, name), *arguments, **keywords)
        if not tensor.is_cuda or not (self._has_nccl() or (self._gpu and self._backend_name == "gloo")):
            text = '"tutti" is for the CPU; "cpu:tutti,cuda:nccl" adds CUDA'
            raise ArgumentError(f"the tensor is on {tensor.device}. {text}")
        if name in TRANSFERS and self not in dist.distributed_c10d._world.pg_coalesce_state:
            refuse_gpu_batch()
        return getattr(self._plain, name)(*arguments, **keywords)


def refuse_gpu_batch() -> None:
    """Older PyTorch batches only for its own class of group. One by one, NCCL's transfers can wait for each other."""
    if any(frame.f_code.co_name == "batch_isend_irecv" for frame, _ in traceback.walk_stack(None)):
        raise UsageError('batch_isend_irecv of CUDA tensors needs a group of its own, from new_group(backend="nccl")')


def routed(name: str, alias: str) -> Callable[..., dist.Work]:
    arity, is_transfer = METHODS[name].arity, name in TRANSFERS

    def method(self: ProcessGroupTutti, *arguments: Any, **keywords: Any) -> dist.Work:
        if "opts" in keywords:
            arguments = *arguments, keywords.pop("opts")
        if len(arguments) == arity and (is_transfer or hasattr(arguments[-1], "asyncOp")) and not in_dispatch_mode():
            # Only the root of a gather has outputs.
            first = arguments[1] if name == "gather" else arguments[0]
            while type(first) is list and first:
                first = first[0]
            if type(first) in PLAIN_TYPES and first.is_cpu:
                return self.run_on_cpu(name, arguments)
        return self._run_elsewhere(alias, *arguments, **keywords)

    return method


for current_name, described in METHODS.items():
    for known_name in filter(None, (current_name, described.old_name)):
        if known_name != "barrier":
            setattr(ProcessGroupTutti, known_name, routed(current_name, known_name))
