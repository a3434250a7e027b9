import os

import pytest
from ranks import run_ranks

os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
for inherited in "RANK", "WORLD_SIZE", "TUTTI_TIMEOUT", "NCCL_COMM_ID":
    os.environ.pop(inherited, None)


@pytest.fixture
def job(tmp_path):
    """Runs `body(rank)` on each rank of a process group."""
    import torch.distributed as dist  # the array API's tests do without it

    def run(size, body, backend="tutti", killed=None, url=f"file://{tmp_path}/store", **options):
        def main(rank):
            dist.init_process_group(backend, url, rank=rank, world_size=size, **options)
            body(rank)
            dist.destroy_process_group()

        run_ranks(size, main, killed)

    return run
