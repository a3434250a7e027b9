"""Trains a model on CPUs with DDP and with FSDP2, and compares each with a single process.

torchrun --nproc-per-node 2 train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(17, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 5)).double()


def train(model: nn.Module, share: slice) -> None:
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        batch = torch.randn(8 * dist.get_world_size(), 17, dtype=torch.double)[share]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch[:, :5].sin()).backward()
        optimizer.step()


def report(name: str, weights: list[torch.Tensor]) -> None:
    worst = torch.stack([(a - b).abs().max() for a, b in zip(weights, single.parameters(), strict=True)]).max().detach()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{name}: weights differ from a single process's by at most {worst.item():.1e}")


dist.init_process_group("tutti")
own = slice(dist.get_rank(), None, dist.get_world_size())

single = make_model()
train(single, slice(None))

replicated = nn.parallel.DistributedDataParallel(make_model(), bucket_cap_mb=0.01)
train(replicated, own)
report("DDP", list(replicated.parameters()))

sharded, mesh = make_model(), init_device_mesh("cpu", (dist.get_world_size(),))
for module in *sharded[::2], sharded:
    fully_shard(module, mesh=mesh)
train(sharded, own)
report("FSDP2", [weight.full_tensor() for weight in sharded.parameters()])

dist.destroy_process_group()
