"""A communication hook for DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ArgumentError
from .group import ProcessGroupTutti


def compressed_hook(group: dist.ProcessGroup | None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages gradients in 8 bits between hosts. Give it to `model.register_comm_hook`, after DDP's group or None."""
    group = group or dist.group.WORLD
    if not isinstance(group, ProcessGroupTutti):
        raise ArgumentError('compressed_hook needs a group of the "tutti" backend')
    work = group.run_on_cpu("compressed_average", [[bucket.buffer()], dist.AllreduceOptions()])
    return work.get_future().then(lambda done: done.value()[0])
