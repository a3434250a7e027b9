"""Shows calls to PyTorch's profiler and to its flight recorder."""

import itertools
import json
import os
import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from .work import Work

RECORDED = max(int(os.environ.get("TORCH_FR_BUFFER_SIZE") or 0), 0)

Entry = dict[str, Any]


@dataclass
class Record:
    entry: Entry
    work: Work | None = None  # until it ends, since it holds tensors

    def retire(self, succeeded: bool) -> None:
        self.entry.update(state="completed" if succeeded else "started", retired=True)
        self.work = None

    def refresh(self) -> Entry:
        """A dump cannot wait to be told of a call's end. It takes no lock, since a signal handler may ask for it."""
        if (work := self.work) is not None and work.pending.done():
            self.retire(work.pending._has_succeeded())
        return self.entry


records: deque[Record] = deque(maxlen=RECORDED)
groups: dict[str, dict[str, str]] = {}
numbers = itertools.count()


def tensors_in(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple):
        for part in item:
            yield from tensors_in(part)


def profiled(title: str, inputs: Any, start: Callable[[], Work]) -> Work:
    """The event lasts until the work ends, which is on another thread."""
    event = torch.autograd._record_function_with_args_enter(title, *tensors_in(inputs))
    try:
        work = start()
    except BaseException:
        torch.autograd._record_function_with_args_exit(event)
        raise
    work.get_future(lambda future: torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, future))
    return work


def recorded(title: str, group: Any, inputs: Any, outputs: Any, start: Callable[[], Work]) -> Work:
    """PyTorch's recorder takes entries only from C++, so these are added to its dumps."""
    name, stack = group.group_name, traceback.walk_stack(None)
    groups[name] = {"name": name, "desc": group.group_desc, "ranks": str(group.global_ranks)}
    entry: Entry = {
        "record_id": next(numbers),
        "process_group": (name, group.group_desc),
        "profiling_name": title,
        "collective_seq_id": group.collectives,
        "p2p_seq_id": group.transfers,
        "is_p2p": title.partition(":")[2].startswith(("send", "recv")),
        "time_created_ns": time.time_ns(),
        "state": "scheduled",
        "retired": False,
        "frames": [{"name": f.f_code.co_name, "filename": f.f_code.co_filename, "line": line} for f, line in stack],
    }
    for side, item in ("input", inputs), ("output", outputs):
        entry[f"{side}_sizes"] = [list(tensor.shape) for tensor in tensors_in(item)]
        entry[f"{side}_dtypes"] = [tensor.type().split(".")[-1].removesuffix("Tensor") for tensor in tensors_in(item)]
    records.append(record := Record(entry))
    try:
        record.work = work = start()
    except Error:
        record.retire(succeeded=False)
        raise
    work.when_ended(record.refresh)
    return work


def merging(dump: Callable[..., bytes], codec: Any, flags: tuple[str, ...]) -> Callable[..., bytes]:
    def merged(*arguments: Any, **keywords: Any) -> bytes:
        trace = codec.loads(dump(*arguments, **keywords))
        asked = dict(zip(flags, arguments, strict=False)) | keywords
        hidden = "frames" if codec is json or asked.get("includeStackTraces") is False else None
        entries = [record.refresh() for record in records.copy()]
        chosen = [entry for entry in entries if not (asked.get("onlyActive") and entry["retired"])]
        trace["pg_config"] |= groups
        if asked.get("includeCollectives") is not False:
            own = [{key: value for key, value in entry.items() if key != hidden} for entry in chosen]
            trace["entries"] = [*trace.get("entries", ()), *own]
        return json.dumps(trace).encode() if codec is json else pickle.dumps(trace)

    return merged


if RECORDED:
    c10d = torch._C._distributed_c10d
    flags = "includeCollectives", "includeStackTraces", "onlyActive"
    c10d._dump_fr_trace = merging(c10d._dump_fr_trace, pickle, flags)
    c10d._dump_fr_trace_json = merging(c10d._dump_fr_trace_json, json, flags[::2])
