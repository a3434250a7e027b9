"""Loads libtutti.so and declares its functions. ctypes releases the GIL around each call."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from importlib import metadata

from .errors import ArgumentError, Error, RemoteError, Timeout, UsageError

FILE_NAME = "libtutti.so"
IN_PROGRESS = 7
DEVICE_HOST = 1
UNDEFINED = -(2**31)
EXCEPTIONS: dict[int, type[Error]] = {4: ArgumentError, 5: UsageError, 6: RemoteError, 8: Timeout}


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


class Config(ctypes.Structure):
    """ncclConfig_t, as far as commName. The size and version tell the library that the rest is missing."""

    _fields_ = [
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("block_hints", c_int * 3),
        ("net_name", c_char_p),
        ("net_hints", c_int * 2),
        ("name", c_char_p),
    ]


def nonblocking_config(name: str | None) -> Config:
    encoded = name.encode() if name else None
    return Config(ctypes.sizeof(Config), 0xCAFEBEEF, 22700, 0, (UNDEFINED,) * 3, None, (UNDEFINED,) * 2, encoded)


QUEUE: list[type] = [c_void_p, c_void_p]  # the communicator and stream that end a call's arguments
COPY = [c_void_p, c_void_p, c_size_t, c_int]  # send, recv, count and type
PARAMETERS: dict[str, list[type]] = {
    "ncclGetLastError": [c_void_p],
    "ncclGetUniqueId": [c_void_p],
    "ncclCommInitRankConfig": [c_void_p, c_int, UniqueId, c_int, c_void_p],
    "ncclCommSplit": [c_void_p, c_int, c_int, c_void_p, c_void_p],
    "ncclCommShrink": [c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int],
    "tuttiCommRecover": [c_void_p, c_void_p, c_void_p, c_void_p],
    "tuttiCommGetFailedRanks": [c_void_p, c_void_p, c_void_p],
    "ncclCommGetAsyncError": [c_void_p, c_void_p],
    "ncclCommCount": [c_void_p, c_void_p],
    "ncclCommUserRank": [c_void_p, c_void_p],
    "ncclCommDestroy": [c_void_p],
    "ncclCommAbort": [c_void_p],
    "ncclAllReduce": [*COPY, c_int, *QUEUE],
    "ncclReduceScatter": [*COPY, c_int, *QUEUE],
    "ncclReduce": [*COPY, c_int, c_int, *QUEUE],
    "ncclAllGather": [*COPY, *QUEUE],
    "ncclAlltoAll": [*COPY, *QUEUE],
    "ncclBroadcast": [*COPY, c_int, *QUEUE],
    "ncclGather": [*COPY, c_int, *QUEUE],
    "ncclScatter": [*COPY, c_int, *QUEUE],
    "ncclSend": [c_void_p, c_size_t, c_int, c_int, *QUEUE],
    "ncclRecv": [c_void_p, c_size_t, c_int, c_int, *QUEUE],
    "ncclAlltoAllv": [*[c_void_p] * 6, c_int, *QUEUE],
    "tuttiAllGatherv": [*[c_void_p] * 4, c_int, *QUEUE],
    "tuttiReduceScatterv": [*[c_void_p] * 4, c_int, c_int, *QUEUE],
    "tuttiAllReduceAddRMSNorm": [*[c_void_p] * 4, c_size_t, c_size_t, ctypes.c_float, c_int, *QUEUE],
    "tuttiBarrier": QUEUE,
    "tuttiProbe": [c_int, c_void_p, c_uint64],
    "tuttiCommInitWorld": [c_void_p, c_void_p],
    "tuttiCommSetLabels": [c_void_p, c_char_p, c_void_p],
    "tuttiCommGetCounters": [c_void_p, c_void_p, c_size_t],
    "tuttiCommGetLinkCounters": [c_void_p, c_int, c_void_p, c_size_t],
    "tuttiGetDeviceKind": [c_void_p],
    "tuttiSetDeviceKind": [c_int],
    "tuttiHostStreamCreate": [c_void_p],
    "tuttiHostStreamDestroy": [c_void_p],
    "tuttiHostStreamMark": [c_void_p, c_void_p],
    "tuttiHostStreamWait": [c_void_p, c_uint64, c_uint64],
}


def locate() -> str:
    """The wheel's own copy, or else a name for the dynamic loader to search for."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("tutti-ccl") or ():
            if file.name == FILE_NAME:
                return str(file.locate())
    return FILE_NAME


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(locate())
    except OSError as error:
        raise Error(f"{error}. Install the tutti-ccl wheel, or add Tutti's lib directory to LD_LIBRARY_PATH") from None
    for name, parameters in PARAMETERS.items():
        getattr(loaded, name).argtypes = parameters
    loaded.ncclGetLastError.restype = c_char_p
    return loaded


def check(result: int, handle: int | None = None) -> None:
    if result not in (0, IN_PROGRESS):
        raise EXCEPTIONS.get(result, Error)(library().ncclGetLastError(handle).decode(errors="replace"))


environment_lock = threading.RLock()


@contextmanager
def settings(values: Mapping[str, object]) -> Iterator[None]:
    """Gives the library settings for the communicators made inside, except where the environment has its own."""
    with environment_lock:
        added = {name: str(value) for name, value in values.items() if value is not None and name not in os.environ}
        try:
            os.environ.update(added)
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)


@contextmanager
def on_host() -> Iterator[None]:
    previous = c_int()
    check(library().tuttiGetDeviceKind(ctypes.byref(previous)))
    check(library().tuttiSetDeviceKind(DEVICE_HOST))
    try:
        yield
    finally:
        library().tuttiSetDeviceKind(previous)
