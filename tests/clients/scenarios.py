"""What the client tests share. Each is one rank of a job that `tutti run` started."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
DEVICE = int(os.environ["LOCAL_RANK"])
if "RANKS_A_HOST" in os.environ:
    os.environ["NCCL_HOSTID"] = f"pretended-{RANK // int(os.environ['RANKS_A_HOST'])}"


def it_was_tutti() -> None:
    """The preloaded file is mapped, and so is a journal, which only a live communicator of Tutti has."""
    mappings = Path("/proc/self/maps").read_text()
    preloaded = Path(os.environ["LD_PRELOAD"].split(":")[0]).resolve()
    assert str(preloaded) in mappings
    assert "memfd:tutti-journal" in mappings


def run(*scenarios: Callable[[], None]) -> None:
    """Runs the scenarios named on the command line, or else all."""
    known = {scenario.__name__: scenario for scenario in scenarios}
    for scenario in [*(known[name] for name in sys.argv[1:] or known), it_was_tutti]:
        start = time.monotonic()
        scenario()
        if RANK == 0:
            print(f"ok {scenario.__name__} ({SIZE} ranks, {time.monotonic() - start:.2f} s)", flush=True)
