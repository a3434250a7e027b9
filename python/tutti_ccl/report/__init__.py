"""tutti-report: turns results of the perf suite, nccl-tests and rccl-tests into one page, and compares them."""

from .command import main

__all__ = ["main"]
