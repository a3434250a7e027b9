"""Unmodified PyTorch on Tutti. Gradients are compared with those of one process that has the whole batch."""

import os

import torch
import torch.distributed as dist
from scenarios import DEVICE, RANK, SIZE, run
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

TOTAL = SIZE * (SIZE + 1) // 2


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(257, 1200), nn.Tanh(), nn.Linear(1200, 33)).double().cuda()


def make_batch(step: int) -> Tensor:
    return torch.randn(SIZE, 8, 257, dtype=torch.double, generator=torch.Generator().manual_seed(step)).cuda()


def backward(model: nn.Module, batch: Tensor) -> None:
    model(batch).square().mean().backward()


def expect_gradients(model: nn.Module, step: int) -> None:
    alone = make_model()
    backward(alone, make_batch(step).flatten(0, 1))
    for ours, reference in zip(model.parameters(), alone.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        assert_close(gradient, reference.grad, rtol=1e-9, atol=1e-13)


def filled(value: float, count: int = 1001, dtype: torch.dtype = torch.float) -> Tensor:
    return torch.full((count,), value, dtype=dtype, device="cuda")


def collectives() -> None:
    for dtype in [torch.bfloat16, torch.half, torch.float, torch.int64]:
        for count in [0, 1, 3_000_001]:
            data = filled(RANK + 1, count, dtype)
            dist.all_reduce(data, async_op=True).wait()
            dist.all_reduce(data, dist.ReduceOp.MAX)
            assert_close(data, filled(TOTAL, count, dtype))
    data = filled(RANK + 1)
    dist.all_reduce(data, dist._make_nccl_premul_sum(torch.tensor([2.0], device="cuda")))
    assert_close(data, filled(2 * TOTAL))
    gathered = [filled(0) for _ in range(SIZE)] if RANK == 0 else None
    dist.gather(filled(RANK), gathered)
    dist.scatter(data, gathered)
    assert_close(data, filled(RANK))
    incoming = filled(-1, RANK * SIZE)
    dist.all_to_all_single(incoming, filled(RANK, TOTAL - SIZE), [RANK] * SIZE, list(range(SIZE)))
    assert incoming.tolist() == [peer for peer in range(SIZE) for _ in range(RANK)]
    names = [None] * SIZE
    dist.all_gather_object(names, f"rank {RANK}")
    assert names == [f"rank {peer}" for peer in range(SIZE)]
    dist.barrier()


def data_parallel() -> None:
    model = nn.parallel.DistributedDataParallel(make_model(), device_ids=[DEVICE], bucket_cap_mb=0.2)
    for step in range(3):
        model.zero_grad()
        backward(model, make_batch(step)[RANK])
        expect_gradients(model, step)


def fully_sharded() -> None:
    model = make_model()
    mesh = init_device_mesh("cuda", (SIZE,))
    for module in [model[0], model[2], model]:
        fully_shard(module, mesh=mesh)
    for step in range(2):
        model.zero_grad()
        backward(model, make_batch(step)[RANK])
        expect_gradients(model, step)


def tensor_parallel() -> None:
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model(), init_device_mesh("cuda", (SIZE,)), plan)
    backward(model, make_batch(0).flatten(0, 1))
    expect_gradients(model, 0)


def sends_and_receives() -> None:
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    for count in [0, 5, 2_000_003]:
        incoming = filled(-1, count)
        batch = [dist.P2POp(dist.isend, filled(RANK, count), after), dist.P2POp(dist.irecv, incoming, before)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert_close(incoming, filled(before, count))
    token = filled(RANK)
    if RANK > 0:
        dist.recv(token, before)
    if after > 0:
        dist.send(token + 2, after)
    assert_close(token, filled(2 * RANK))


def sends_run_ahead() -> None:
    """Both ranks of a pair send before they receive, with no group."""
    partner = RANK ^ 1
    for count in [256, 65_536] if partner < SIZE else []:
        incoming = filled(-1, count)
        dist.send(filled(RANK, count), partner)
        dist.recv(incoming, partner)
        assert_close(incoming, filled(partner, count))


def roots_run_ahead() -> None:
    """DDP refuses a model whose shape differs from rank 0's. Rank 0 goes on to broadcast its weights to nobody."""
    doomed, through_gloo = dist.new_group(), dist.new_group(backend="gloo")
    refused = torch.zeros(1)
    try:
        model = nn.Linear(500 if RANK == 0 else 50, 10).cuda()
        nn.parallel.DistributedDataParallel(model, device_ids=[DEVICE], process_group=doomed)
    except RuntimeError:
        refused += 1
    torch.cuda.synchronize()
    dist.all_reduce(refused, group=through_gloo)
    assert refused.item() == SIZE - 1
    dist.destroy_process_group(doomed)


def subgroups() -> None:
    for members in [list(range(0, SIZE, 2)), list(range(1, SIZE)), list(range(SIZE))]:
        group = dist.new_group(members)
        if RANK in members:
            data = filled(RANK)
            dist.all_reduce(data, group=group)
            assert_close(data, filled(sum(members)))
            dist.destroy_process_group(group)


def graphed_step() -> None:
    model, batch = make_model(), make_batch(0)[RANK].clone()

    def step() -> None:
        backward(model, batch)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for number in range(1, 4):
        batch.copy_(make_batch(number)[RANK])
        graph.replay()
        eager = filled(RANK + 1)
        dist.all_reduce(eager)
        assert_close(eager, filled(TOTAL))
        expect_gradients(model, number)


def allocator_is_as_asked() -> None:
    asked = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "cudaMallocAsync" in asked:
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    else:
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()) == ("expandable" in asked)


if __name__ == "__main__":
    torch.cuda.set_device(DEVICE)
    # With a device, PyTorch makes its communicator at once and splits it for subgroups. Without, it makes each anew.
    eager_init = os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING") == "1"
    dist.init_process_group("nccl", device_id=torch.device("cuda", DEVICE) if eager_init else None)
    run(
        collectives,
        data_parallel,
        fully_sharded,
        tensor_parallel,
        sends_and_receives,
        sends_run_ahead,
        roots_run_ahead,
        subgroups,
        graphed_step,
        allocator_is_as_asked,
    )
    dist.destroy_process_group()
