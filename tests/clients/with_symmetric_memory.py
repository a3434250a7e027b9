"""PyTorch's symmetric memory on Tutti, through its NCCL backend. A rendezvous needs windows and the device API."""

import os

import torch
import torch.distributed as dist
from scenarios import DEVICE, RANK, SIZE, run
from torch import Tensor
from torch.distributed import _symmetric_memory as symmetric
from torch.testing import assert_close

COUNT = 300_000
RANKS_A_HOST = int(os.environ.get("RANKS_A_HOST", SIZE))
TOTAL = SIZE * (SIZE + 1) // 2
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def pattern(factor: int) -> Tensor:
    return (torch.arange(COUNT, device="cuda") % 1009 + 1).float() * factor


def meet(group: dist.ProcessGroup | None = None) -> None:
    torch.cuda.synchronize()
    dist.barrier(group, device_ids=[DEVICE])


def shared(group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's has been filled when this returns."""
    meet(group)  # a rendezvous needs the group to have its communicator already
    tensor = symmetric.empty(COUNT, device=torch.device("cuda", DEVICE))
    handle = symmetric.rendezvous(tensor, group or dist.group.WORLD)
    assert (handle.rank, handle.world_size) == (dist.get_rank(group), dist.get_world_size(group))
    if handle.world_size <= RANKS_A_HOST:
        handle.get_signal_pad(handle.rank, [], torch.int).zero_()  # neither PyTorch nor ncclMemAlloc clears it
    tensor.copy_(pattern(RANK + 1))
    meet(group)
    return tensor


def collectives() -> None:
    tensor = shared()
    dist.all_reduce(tensor)
    assert_close(tensor, pattern(TOTAL))
    tensor.copy_(pattern(RANK + 1))
    dist.broadcast(tensor, SIZE - 1)
    assert_close(tensor, pattern(SIZE))


def buffers_of_the_host() -> None:
    host, _ = dist.new_subgroups(RANKS_A_HOST)
    tensor = shared(host)
    handle = symmetric.rendezvous(tensor, host)
    buffers = [handle.get_buffer(peer, (COUNT,), torch.float) for peer in range(RANKS_A_HOST)]
    for peer, buffer in enumerate(buffers):
        assert_close(buffer, pattern(RANK - handle.rank + peer + 1))
    meet(host)
    buffers[(handle.rank + 1) % RANKS_A_HOST].neg_()
    meet(host)
    assert_close(tensor, pattern(-RANK - 1))


def one_shot_all_reduce() -> None:
    assert_close(torch.ops.symm_mem.one_shot_all_reduce(shared(), "sum", dist.group.WORLD.group_name), pattern(TOTAL))


def put_and_get() -> None:
    tensor = shared()
    if RANK == 0:
        torch.ops.symm_mem.nccl_put(tensor, NEXT)
    meet()
    assert_close(tensor, pattern(1 if PREVIOUS == 0 else RANK + 1))
    tensor.copy_(pattern(RANK + 1))
    meet()
    if RANK == 0:
        torch.ops.symm_mem.nccl_get(tensor, NEXT)
    meet()
    assert_close(tensor, pattern((NEXT if RANK == 0 else RANK) + 1))


if __name__ == "__main__":
    torch.cuda.set_device(DEVICE)
    symmetric.set_backend("NCCL")
    dist.init_process_group("nccl")
    # PyTorch's own kernels use loads and stores, which reach no other host.
    run(collectives, buffers_of_the_host, *([one_shot_all_reduce, put_and_get] if RANKS_A_HOST == SIZE else []))
    dist.destroy_process_group()
