"""Checks "cpu:tutti,cuda:nccl" on a real GPU.

tutti run -n 2 python tests/python/with_nccl.py
"""

import os

import torch
import torch.distributed as dist
import tutti_ccl
from torch.distributed.fsdp import fully_shard

tutti_ccl.register_torch_backend()
gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(gpu)
dist.init_process_group("cpu:tutti,cuda:nccl", device_id=gpu)
rank, size = dist.get_rank(), dist.get_world_size()
dist.barrier()

for group in dist.group.WORLD, dist.new_group():
    for device in "cpu", gpu:
        own = torch.full([4], rank + 1.0, device=device)
        dist.all_gather_into_tensor(whole := own.new_empty(4 * size), own, group)
        assert whole[::4].tolist() == list(range(1, size + 1))
        dist.all_reduce(own, group=group, async_op=True).wait()
        assert own.tolist() == [size * (size + 1) / 2] * 4
    dist.all_gather_object(ranks := [None] * size, rank, group)
    assert ranks == list(range(size))
    dist.barrier(group)

for wrap in torch.nn.parallel.DistributedDataParallel, fully_shard:
    layer = torch.nn.Linear(1, size, device=gpu)
    model = wrap(layer)
    model(torch.full([1, 1], 2.0 * rank, device=gpu)).sum().backward()
    gradient = layer.weight.grad.full_tensor() if wrap is fully_shard else layer.weight.grad
    assert gradient.flatten().tolist() == [size - 1] * size

sent, received = torch.full([1], rank, device=gpu), torch.full([1], -1, device=gpu)
batch = [dist.P2POp(dist.isend, sent, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
try:
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert received.item() == (rank - 1) % size
except tutti_ccl.UsageError:
    assert torch.__version__ < "2.16"
dist.destroy_process_group()
print(f"rank {rank} of {size} passed")
