"""Collective communication between processes, on NumPy arrays and DLPack tensors in host memory."""

from .buffers import Array, Op
from .communicator import Communicator, unique_id
from .errors import ArgumentError, Error, RemoteError, Timeout, UsageError
from .launch import init, register_torch_backend
from .stream import Work

__all__ = [
    "ArgumentError",
    "Array",
    "Communicator",
    "Error",
    "Op",
    "RemoteError",
    "Timeout",
    "UsageError",
    "Work",
    "init",
    "register_torch_backend",
    "unique_id",
]
