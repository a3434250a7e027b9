"""Times all_reduce, and a small send and receive, on CPU tensors with Tutti and with Gloo, in the same processes.

    torchrun --nproc-per-node 2 bench/versus_gloo.py

The two take turns, and each figure is the median round of the slowest rank. Each rank is pinned to a processor and
runs under SCHED_BATCH, which Gloo needs for its best times.
"""

import os
import statistics
import time

import torch
import torch.distributed as dist
import tutti_ccl

SIZES = [1 << 10, 1 << 16, 1 << 20, 1 << 24]
ROUNDS = 7


def microseconds(group: dist.ProcessGroup, size: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tensor = torch.full([size // 4], rank + 1.0)
    dist.all_reduce(tensor, group=group)
    if not tensor.eq(ranks * (ranks + 1) // 2).all():
        raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum at {size} bytes")
    tensor.zero_()
    calls = max(5, min(200, (1 << 25) // size))
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    slowest = torch.tensor((time.perf_counter() - start) / calls * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def transfer_microseconds(group: dist.ProcessGroup, size: int) -> float:
    """Half of a round trip between ranks 0 and 1."""
    rank, tensor, trips = dist.get_rank(), torch.zeros(size // 4), 200
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(trips if rank < 2 else 0):
        for call in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            call(tensor, 1 - rank, group)
    return (time.perf_counter() - start) / trips / 2 * 1e6


def main() -> None:
    processors = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [processors[int(os.environ["LOCAL_RANK"]) % len(processors)]])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    tutti_ccl.register_torch_backend()
    dist.init_process_group("tutti")
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    lines = [
        f"{dist.get_world_size()} ranks, PyTorch {torch.__version__}",
        "call            bytes  tutti (us)   gloo (us)   ratio",
    ]
    cases = [("all_reduce", microseconds, size) for size in SIZES] + [("send", transfer_microseconds, SIZES[0])]
    for name, measure, size in cases:
        rounds = [[measure(group, size) for group in groups] for _ in range(ROUNDS)]
        tutti, gloo = map(statistics.median, zip(*rounds, strict=True))
        lines.append(f"{name:10} {size:10} {tutti:11.1f} {gloo:11.1f} {gloo / tutti:7.1f}")
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
