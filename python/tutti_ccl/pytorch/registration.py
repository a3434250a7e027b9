"""Makes the backend known to PyTorch. `import torch` runs this, so the rest is imported only when a group is made."""

import contextvars
import functools
import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ..errors import ArgumentError

# The backend that was asked for on each device, while a group is being made in Gloo's place.
replaced: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("replaced", default=None)


def create(arguments: Any, options: Any) -> Any:
    from .group import ProcessGroupTutti

    return ProcessGroupTutti(arguments, options, replaced.get())


def replaces_gloo() -> bool:
    value = os.environ.get("TUTTI_REPLACE_GLOO", "").strip().lower()
    if value not in ("", "0", "1", "false", "true"):
        raise ArgumentError(f'TUTTI_REPLACE_GLOO is "{value}", but must be 0 or 1')
    return value in ("1", "true")


@functools.cache
def announce(text: str) -> None:
    print(f"tutti: {text} (TUTTI_REPLACE_GLOO=1)", file=sys.stderr)


def replacing_gloo(make_group: Callable[..., Any]) -> Callable[..., Any]:
    """The group keeps the backend's name that it was asked for, since libraries decide by that name."""

    @functools.wraps(make_group)
    def make(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(make_group).bind(*arguments, **keywords)
        asked = call.arguments["backend"]
        config = c10d.BackendConfig(asked)
        backends = config.get_device_backend_map()
        if backends.get("cpu") != "gloo" or not replaces_gloo():
            return make_group(*arguments, **keywords)
        if not {f"{device}:{name}" for device, name in backends.items()} <= {"cpu:gloo", "cuda:gloo", "cuda:nccl"}:
            announce(f'leaving "{config}" to Gloo, since only NCCL or Gloo can serve the GPUs of a group of Tutti\'s')
            return make_group(*arguments, **keywords)
        if call.arguments["group_rank"] == 0 and not hasattr(dist.group.WORLD, "is_tutti"):
            announce("running torch.distributed's Gloo groups on Tutti")
        call.arguments["backend"] = "tutti"
        token = replaced.set(backends)
        try:
            group, store = make_group(*call.args, **call.kwargs)
        finally:
            replaced.reset(token)
        if store is not None:
            c10d._world.pg_map[group] = asked, store
            c10d._world.pg_backend_config[group] = str(config)
        return group, store

    return make


def admitting_tutti(monitored_barrier: Callable[..., None]) -> Callable[..., None]:
    """Older PyTorch lets only a group that is named "gloo" through."""

    @functools.wraps(monitored_barrier)
    def barrier(group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False) -> None:
        chosen = group or dist.group.WORLD
        if not getattr(chosen, "is_tutti", False):
            return monitored_barrier(group, timeout, wait_all_ranks)
        limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        chosen.monitored_barrier(limit, wait_all_ranks=wait_all_ranks)

    return barrier


@functools.cache
def add_backend() -> None:
    dist.Backend.register_backend("tutti", create, extended_api=True, devices=["cpu"])
    dist.monitored_barrier = c10d.monitored_barrier = admitting_tutti(c10d.monitored_barrier)


@functools.cache
def replace_gloo() -> None:
    c10d._new_process_group_helper = replacing_gloo(c10d._new_process_group_helper)


def register() -> None:
    add_backend()
    if os.environ.get("TUTTI_REPLACE_GLOO"):
        replace_gloo()
