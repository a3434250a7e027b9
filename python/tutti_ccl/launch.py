"""Joins the job that a launcher started. `import torch` loads this, so PyTorch is imported only inside functions."""

from ctypes import byref

from .communicator import Communicator
from .library import library, nonblocking_config


def init(*, name: str | None = None, timeout: float | None = None, interruptible: bool = True) -> Communicator:
    """A communicator of all the processes that a launcher started, or of this one alone if there is no launcher."""
    world = Communicator.__new__(Communicator)
    world._configure(timeout, interruptible)
    world._open(lambda place: library().tuttiCommInitWorld(place, byref(nonblocking_config(name))))
    return world


def register_torch_backend() -> None:
    """Adds "tutti" to torch.distributed's backends. `import torch` does this when the wheel is installed."""
    import torch.distributed as dist

    if dist.is_available():
        from .pytorch.registration import register

        register()
