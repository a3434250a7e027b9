"""`tutti status` names a rank that is late at each step of an unmodified DDP job."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from scenarios import DEVICE, RANK, SIZE, run
from torch import nn

LATE = SIZE - 1
TUTTI = Path(os.environ["LD_PRELOAD"].split(":")[0]).parent.parent / "bin" / "tutti"


def first_stragglers(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        status = json.loads(subprocess.check_output([TUTTI, "status", "--json", str(os.getpid())]))
        if named := status["communicators"][0]["stragglers"]:
            print(status["jobs"][0]["verdict"], flush=True)
            return named
        time.sleep(0.2)
    return []


def late_rank_is_named():
    model = nn.parallel.DistributedDataParallel(nn.Linear(512, 512).cuda(), device_ids=[DEVICE])
    batch, done = torch.randn(8, 512, device="cuda"), torch.zeros(1, device="cuda")
    model(batch).sum().backward()
    with ThreadPoolExecutor() as pool:
        named = pool.submit(first_stragglers, 20) if RANK == 0 else None
        while not done.item():
            time.sleep(0.02 if RANK == LATE else 0)
            model(batch).sum().backward()
            dist.all_reduce(done.fill_(named is not None and named.done()))
    assert named is None or named.result() == [LATE], named.result()


if __name__ == "__main__":
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl")
    run(late_rank_is_named)
    dist.destroy_process_group()
