"""Times PyTorch steps with all ranks on one GPU: under Tutti, under NCCL and under Gloo.

usage: gpu_train.py RANKS PATH_OF_TUTTI PATH_OF_NCCL

A process can hold only one libnccl, so the three jobs start together and take turns to measure.
"""

import fcntl
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

WIDTH, LAYERS, BATCHES, STEPS = 512, 6, 5, 4
# The floors are the same steps with collectives that exchange nothing.
TRAININGS = ("DDP floor", "DDP", "FSDP2 floor", "FSDP2")
Step = Callable[[], Any]


def idle_group(torch: Any) -> Any:
    """A group whose collectives exchange nothing."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return torch.distributed.new_group(backend="fake")


def training(torch: Any, spread: str) -> Step:
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 8, dropout=0.0, batch_first=True) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*layers).cuda()
    if spread.startswith("FSDP2"):
        group = torch.distributed.group.WORLD if spread == "FSDP2" else idle_group(torch)
        mesh = DeviceMesh.from_group(group, "cuda")
        for part in [*layers, model]:
            fully_shard(part, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if spread == "DDP floor":
        model.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + torch.distributed.get_rank())
    batch, target = torch.randn(2, 8, 128, WIDTH, device="cuda")

    def step() -> Any:
        optimizer.zero_grad()
        loss = (model(batch) - target).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def decoding(torch: Any) -> Step:
    """Sixteen small matrix products, each followed by an all-reduce."""
    torch.manual_seed(torch.distributed.get_rank())
    weight = torch.randn(1024, 1024, device="cuda") / (1024 * torch.distributed.get_world_size()) ** 0.5
    token = torch.randn(8, 1024, device="cuda")

    def step() -> Any:
        state = token
        for _ in range(16):
            state = state @ weight
            torch.distributed.all_reduce(state)
        return state.square().mean()

    return step


def overlap(torch: Any, multiplies: bool, sums: bool) -> Step:
    """An all-reduce of 64 MiB beside a bfloat16 product of two 8192 x 8192 matrices, or either alone."""
    torch.manual_seed(torch.distributed.get_rank())
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    gradient = torch.rand(16 << 20, device="cuda")

    def step() -> Any:
        work = torch.distributed.all_reduce(gradient, async_op=True) if sums else None
        product = matrix @ matrix if multiplies else matrix
        if work:
            work.wait()
        return gradient[0].log() + product[0, 0]

    return step


def run_rank(backend: str, name: str, rank: int, nranks: int, folder: Path) -> None:
    import torch

    group = torch.distributed
    group.init_process_group(backend, f"file://{folder}/{name}.store", rank=rank, world_size=nranks)
    pause = group.new_group(backend="gloo")
    steps = {spread: training(torch, spread) for spread in TRAININGS}
    steps |= {"decoding": decoding(torch), "product": overlap(torch, True, False)}
    steps |= {"sum": overlap(torch, False, True), "both": overlap(torch, True, True)}
    for step in 3 * list(steps.values()):
        step().item()
    (folder / f"{name}.{rank}.ready").touch()
    while len(list(folder.glob("*.ready"))) < 3 * nranks:
        time.sleep(0.05)

    times: dict[str, list[float]] = {workload: [] for workload in steps}
    values = {}
    for _ in range(BATCHES):
        with open(folder / "turn", "w") as turn:
            if rank == 0:
                fcntl.flock(turn, fcntl.LOCK_EX)
            for workload, step in steps.items():
                group.barrier(pause)
                start = time.perf_counter()
                values[workload] = [step() for _ in range(STEPS)][-1].item()
                group.barrier(pause)
                times[workload].append((time.perf_counter() - start) / STEPS * 1e3)
        time.sleep(0.01)
    if rank == 0:
        results = {workload: (statistics.median(times[workload]), values[workload]) for workload in steps}
        (folder / f"{name}.json").write_text(json.dumps(results))
    while len(list(folder.glob("*.json"))) < 3:
        time.sleep(0.05)
    os._exit(0)


def compare(nranks: int, tutti: str, nccl: str) -> None:
    sharing = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": str(128 // nranks)}
    launched = {"LD_PRELOAD": tutti, "CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # as by `tutti run`
    jobs = {"Tutti": launched, "NCCL": {"LD_PRELOAD": nccl, **sharing}, "Gloo": {}}
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, "nccl" if settings else "gloo", name, str(rank), str(nranks), folder],
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **settings},
            )
            for name, settings in jobs.items()
            for rank in range(nranks)
        ]
        try:
            while any(rank.poll() is None for rank in ranks) and not any(rank.poll() for rank in ranks):
                time.sleep(0.1)
            if any(rank.poll() for rank in ranks):
                sys.exit("a rank has failed")
        finally:
            for rank in ranks:
                rank.kill()
        results = {name: json.loads(Path(folder, f"{name}.json").read_text()) for name in jobs}
    print(f"\n# PyTorch, {nranks} processes; milliseconds a step of {', '.join(jobs)}; the better peer over Tutti")
    for workload, (ours, value) in results["Tutti"].items():
        peers = [results[name][workload] for name in ("NCCL", "Gloo")]
        if not workload.endswith("floor") and not all(abs(value - theirs) <= 1e-3 * abs(theirs) for _, theirs in peers):
            sys.exit(f"{workload}: the results differ: {value}, {peers}")
        print(f"{workload:11} {ours:8.1f} {peers[0][0]:8.1f} {peers[1][0]:8.1f} ({min(peers)[0] / ours:.2f}x)")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        compare(int(sys.argv[1]), sys.argv[2], sys.argv[3])
    elif len(sys.argv) == 6:
        run_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
    else:
        sys.exit(__doc__)
