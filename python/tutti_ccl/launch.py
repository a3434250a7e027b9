"""Joins the job that a launcher started. `import torch` loads this, so PyTorch is imported only inside functions."""

import os
from typing import Any

from .communicator import Communicator, unique_id
from .errors import UsageError
from .library import setting

OTHER_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def variable(name: str) -> str:
    if not os.environ.get(name):
        raise UsageError(f"{name} is not set. Start the ranks with `tutti run` or torchrun, or use Communicator")
    return os.environ[name]


def number(name: str) -> int:
    if not (text := variable(name)).isdecimal():
        raise UsageError(f"{name} is {text!r}, but must be a whole number")
    return int(text)


def init(*, name: str | None = None, timeout: float | None = None, interruptible: bool = True) -> Communicator:
    """A communicator of all the processes of `tutti run` or torchrun, or of this one alone if there is no launcher."""
    options: dict[str, Any] = {"name": name, "timeout": timeout, "interruptible": interruptible}
    if not any(key in os.environ for key in ("RANK", "WORLD_SIZE", *OTHER_LAUNCHERS)):
        return Communicator(unique_id(), 0, 1, **options)
    rank, size, host = number("RANK"), number("WORLD_SIZE"), variable("MASTER_ADDR")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's own store has taken the port.
        from torch.distributed import rendezvous

        return meet_at_store(next(rendezvous("env://"))[0], rank, size, **options)[0]
    with setting("NCCL_COMM_ID", f"{f'[{host}]' if ':' in host else host}:{number('MASTER_PORT')}"):
        return Communicator(unique_id(), rank, size, **options)


def meet_at_store(store: Any, rank: int, size: int, **options: Any) -> tuple[Communicator, bytes]:
    """A communicator and its id, which goes through one of PyTorch's stores."""
    key = "tutti/id"
    if rank == 0:
        store.set(key, unique_id())
    id = store.get(key)
    communicator = Communicator(id, rank, size, **options)
    # The next meeting may use the same store, and must not find this id.
    if rank == 0:
        store.delete_key(key)
    communicator.barrier()
    return communicator, id


def register_torch_backend() -> None:
    """Adds "tutti" to torch.distributed's backends. `import torch` does this when the wheel is installed."""
    import torch.distributed as dist

    def create(arguments: Any, options: Any) -> Any:
        from .pytorch.group import ProcessGroupTutti

        return ProcessGroupTutti(arguments, options)

    if dist.is_available():
        dist.Backend.register_backend("tutti", create, extended_api=True, devices=["cpu"])
