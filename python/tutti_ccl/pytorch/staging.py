"""Presents tensors to the library as contiguous memory, through copies where they are not."""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ..buffers import Buffer, Element, element_named
from ..errors import ArgumentError

PLAIN_TYPES = Tensor, torch.nn.Parameter
# The library has no 16-bit integers to reduce.
WIDENED = {torch.int16: torch.int32, torch.uint16: torch.int32}


@functools.cache
def element_of(dtype: torch.dtype) -> Element:
    return element_named(str(dtype).removeprefix("torch."), dtype.itemsize)


def wrap(tensor: Tensor) -> Buffer:
    element = element_of(tensor.dtype)
    return Buffer(tensor.data_ptr(), tensor.numel() * element.lanes, element, tensor)


def check_dense(tensor: Tensor) -> None:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized:
        raise ArgumentError(f"this call takes dense CPU tensors, not {tensor.type()} on {tensor.device}")


def is_usable_in_place(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_quantized
    return (
        is_dense
        and type(tensor) in PLAIN_TYPES
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


class Staging:
    """The copies of one operation."""

    __slots__ = ("delivering", "results", "widened")

    def __init__(self, reduces: bool = False) -> None:
        self.widened = WIDENED if reduces else {}
        self.delivering = threading.Lock()
        self.results: list[tuple[Tensor, Tensor]] = []  # each output, and where the library puts it

    def buffer(self, tensor: Tensor, *, read: bool = False, written: bool = False) -> Buffer:
        if is_usable_in_place(tensor) and tensor.dtype not in self.widened:
            return wrap(tensor)
        check_dense(tensor)
        return self.joined([tensor], read=read, written=written)

    def joined(self, tensors: Sequence[Tensor], *, read: bool = False, written: bool = False) -> Buffer:
        """A copy that holds the tensors end to end."""
        dtype, counts = tensors[0].dtype, [tensor.numel() for tensor in tensors]
        whole = torch.empty(sum(counts), dtype=self.widened.get(dtype, dtype), device="cpu")
        for tensor, share in zip(tensors, whole.split(counts), strict=True):
            check_dense(tensor)
            if tensor.dtype != dtype:
                raise ArgumentError(f"the list mixes {dtype} with {tensor.dtype}")
            if read:
                with torch.no_grad():
                    share.view(tensor.shape).copy_(tensor)
            if written:
                self.results.append((tensor, share.view(tensor.shape)))
        return wrap(whole)

    def deliver(self) -> None:
        # This mode may write to any tensor: a parameter, or one that was made in it.
        with self.delivering, torch.inference_mode():
            for tensor, share in self.results:
                tensor.copy_(share)
            self.results = []


NO_COPIES = Staging()
