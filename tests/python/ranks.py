"""Runs a function as each rank of a job, in forked processes, which spares each one the imports."""

import multiprocessing
import os
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[2]
TUTTI = Path(os.environ.get("BUILD", ROOT / "build")) / "bin/tutti"
PATIENCE = 120

context = multiprocessing.get_context("fork")


def run_ranks(size: int, main: Callable[[int], None], killed: int | None = None) -> None:
    processes = [context.Process(target=main, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert codes == [-9 if rank == killed else 0 for rank in range(size)]
