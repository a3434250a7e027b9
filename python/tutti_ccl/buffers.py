"""Turns arrays into the addresses, counts, types and operators that the library takes."""

import ctypes
import functools
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from .errors import ArgumentError

Op = Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor", "compressed_sum", "compressed_avg"]

ARITHMETIC = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
COMPRESSED = {"compressed_sum": 0x7FFFFF10, "compressed_avg": 0x7FFFFF11}
BITWISE = {"and": 0x7FFFFF00, "or": 0x7FFFFF01, "xor": 0x7FFFFF02}
INTEGERS = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
FLOATS = {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9, "float8_e4m3fn": 10, "float8_e5m2": 11}
COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True, slots=True)
class Element:
    """An array's element, as `lanes` elements of the library's type `code`."""

    name: str
    code: int
    lanes: int
    operators: dict[str, int]

    def operator(self, op: str) -> int:
        if op not in self.operators:
            offered = ", ".join(self.operators) or "none"
            raise ArgumentError(f"{op!r} is not an operator for {self.name}, which has: {offered}")
        return self.operators[op]


@functools.cache
def element_named(name: str, size: int) -> Element:
    if name in INTEGERS:
        return Element(name, INTEGERS[name], 1, ARITHMETIC | BITWISE)
    if name in FLOATS:
        return Element(name, FLOATS[name], 1, ARITHMETIC | (COMPRESSED if size in (2, 4) else {}))
    if name in COMPLEX_PARTS:
        return Element(name, FLOATS[COMPLEX_PARTS[name]], 2, {op: ARITHMETIC[op] for op in ("sum", "avg")})
    if name == "bool":
        either, both = ARITHMETIC["max"], ARITHMETIC["min"]
        return Element(name, INTEGERS["uint8"], 1, {"sum": either, "prod": both, "max": either, "min": both} | BITWISE)
    return Element(name, INTEGERS["uint8"], size, BITWISE if name in ("int16", "uint16") else {})


@dataclass(slots=True)
class Buffer:
    """Contiguous host memory, which stays valid while `owner` lives. `count` is in the library's elements."""

    address: int
    count: int
    element: Element
    owner: object


class SupportsDLPack(Protocol):
    def __dlpack__(self, *arguments: Any, **keywords: Any) -> object: ...


Array = np.ndarray[Any, Any] | SupportsDLPack | Buffer


def buffer_of(array: Array, written: bool) -> Buffer:
    if isinstance(array, Buffer):
        return array
    if isinstance(array, np.ndarray):
        return from_numpy(array, written)
    if hasattr(array, "__dlpack__"):
        return from_dlpack(array, written)
    raise ArgumentError(f"expected a NumPy array or a DLPack tensor, not {type(array).__name__}")


def not_contiguous() -> ArgumentError:
    return ArgumentError("the array is not contiguous in row-major order. Pass a contiguous copy")


@functools.cache
def numpy_element(dtype: np.dtype[Any]) -> Element:
    if dtype.hasobject:
        raise ArgumentError(f"elements of type {dtype} point into this process, so they cannot be sent")
    return element_named(str(dtype), dtype.itemsize)


def from_numpy(array: np.ndarray[Any, Any], written: bool) -> Buffer:
    flags, element = array.flags, numpy_element(array.dtype)
    if not flags.c_contiguous:
        raise not_contiguous()
    if written and not flags.writeable:
        raise ArgumentError("the array for the result is read-only")
    return Buffer(array.ctypes.data, array.size * element.lanes, element, array)


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


DLPACK_HOST_DEVICES = (1, 3, 11)  # plain memory, and CUDA's and ROCm's pinned memory
DLPACK_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
DLPACK_NAMES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
DLPACK_READ_ONLY, DLPACK_COPIED = 1, 2
open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class DLVersionedTensor(ctypes.Structure):
    _fields_ = [("version", c_int32 * 2), ("owner", c_void_p * 2), ("flags", c_uint64), ("tensor", DLTensor)]


def export(array: SupportsDLPack, written: bool) -> tuple[object, DLTensor]:
    """Only DLPack 1.0 says whether a tensor may be written. JAX's arrays never may, and come in the older form."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__()
    name = capsule_name(capsule)
    if name == b"dltensor_versioned":
        versioned = DLVersionedTensor.from_address(open_capsule(capsule, name))
        tensor, writable = versioned.tensor, not versioned.flags & (DLPACK_READ_ONLY | DLPACK_COPIED)
    else:
        tensor = DLTensor.from_address(open_capsule(capsule, b"dltensor"))
        writable = not type(array).__module__.startswith("jax")
    if written and not writable:
        raise ArgumentError("the array for the result is read-only")
    return capsule, tensor


def from_dlpack(array: SupportsDLPack, written: bool) -> Buffer:
    """Reads the capsule itself, since NumPy has no bfloat16 or fp8. Left unconsumed, it frees the tensor as it dies."""
    capsule, tensor = export(array, written)
    if tensor.device_type not in DLPACK_HOST_DEVICES:
        raise ArgumentError(f"the tensor is on DLPack device type {tensor.device_type}, but must be in host memory")
    if tensor.lanes != 1 or tensor.bits % 8:
        raise ArgumentError(
            f"the tensor's elements are {tensor.lanes} x {tensor.bits} bits, not scalars of whole bytes"
        )
    shape = tensor.shape[: tensor.ndim]
    count = math.prod(shape)
    if count and tensor.strides:
        for axis, extent in enumerate(shape):
            if extent > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise not_contiguous()
    name = DLPACK_NAMES.get(tensor.code, f"DLPack type {tensor.code}").format(tensor.bits)
    element = element_named(name, tensor.bits // 8)
    return Buffer((tensor.data or 0) + tensor.byte_offset, count * element.lanes, element, capsule)
