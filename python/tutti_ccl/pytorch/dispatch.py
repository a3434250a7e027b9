"""Runs PyTorch's c10d operators on Tutti's groups.

Ordinary calls skip the dispatcher. The others go through it, as Gloo's do: those that a dispatch mode must see, such as
CommDebugMode, those on fake or meta tensors, and the overloads that only C++ knows. PyTorch's CPU kernels can call
only a C++ backend, so at the first such call they are wrapped in kernels that know Tutti's groups.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "all_gather_single",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "scatter_": "scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}
POSITIONAL = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")

owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by the id of what operators are given
latest = threading.local()  # `work`: an operator can return only a C++ copy of it, which knows less
installing = threading.Lock()


def kernel(schema: Any, method: str, original: Any) -> Callable[..., Any]:
    names = [argument.name for argument in schema.arguments]
    place = names.index("process_group")

    def run(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        group = owners.get(id(dist.ProcessGroup.unbox(arguments[place])))
        if group is None:
            return original.call_boxed(keys, *arguments, **keywords)
        given = dict(zip(names, arguments, strict=False)) | keywords
        values = [*arguments[:place], *(given[name] for name in names if name in POSITIONAL)]
        if "tag" not in given:
            kind = dist.ReduceOp.RedOpType(given["reduce_op"].op()) if "reduce_op" in given else None
            opts = SimpleNamespace(reduceOp=SimpleNamespace(op=kind), rootRank=given.get("root_rank"))
            opts.asyncOp, opts.timeout = given.get("async_op", True), timedelta(milliseconds=given.get("timeout", -1))
            values.append(opts)
        latest.work = group.run_on_cpu(method, values)
        boxed = torch._C._distributed_c10d._create_work_from_future(latest.work.get_future()).boxed()
        return (arguments[0], boxed) if len(schema.returns) == 2 else boxed

    return run


@functools.cache
def kernels() -> Any:
    library = torch.library.Library("c10d", "IMPL")
    for name, method in METHODS.items():
        for key in "CPU", "SparseCPU":
            if hasattr(torch.ops.c10d, name) and torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", key):
                operator = getattr(torch.ops.c10d, name).default
                wrapped = kernel(operator._schema, method, torch.library.get_kernel(operator, key))
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # that a kernel is overridden
                    library.impl(name, wrapped, key, with_keyset=True, allow_override=True)
    return library


def through_dispatcher(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with installing:
        kernels()
    latest.work = None
    try:
        work = method(*arguments, **keywords)
        return latest.work or work
    finally:
        latest.work = None
