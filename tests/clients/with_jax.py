"""Unmodified JAX on Tutti, with a process for each rank."""

import os
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scenarios import DEVICE, RANK, SIZE, run

# Row r is rank r's input: a block for each rank.
WHOLE = np.arange(SIZE * SIZE * 1001, dtype=np.float32).reshape(SIZE, SIZE, 1001)


def expect(collective: Callable[[jax.Array], jax.Array], expected: np.ndarray) -> None:
    mesh, rows = Mesh(np.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
    inputs = jax.make_array_from_process_local_data(NamedSharding(mesh, rows), WHOLE[RANK : RANK + 1])
    each = jax.shard_map(lambda row: collective(row[0])[None], mesh=mesh, in_specs=rows, out_specs=rows)
    np.testing.assert_array_equal(np.asarray(jax.jit(each)(inputs).addressable_data(0))[0], expected)


def psum() -> None:
    expect(lambda row: jax.lax.psum(row, "ranks"), WHOLE.sum(0))


def all_gather() -> None:
    expect(lambda row: jax.lax.all_gather(row, "ranks"), WHOLE)


def all_to_all() -> None:
    expect(lambda row: jax.lax.all_to_all(row, "ranks", 0, 0), WHOLE[:, RANK])


def psum_scatter() -> None:
    expect(lambda row: jax.lax.psum_scatter(row, "ranks"), WHOLE.sum(0)[RANK])


def ppermute() -> None:
    ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
    expect(lambda row: jax.lax.ppermute(row, "ranks", ring), WHOLE[RANK - 1])


if __name__ == "__main__":
    # By default each process would take three quarters of a GPU that it may be sharing.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, SIZE, RANK, local_device_ids=[DEVICE], coordinator_bind_address=address)
    run(psum, all_gather, all_to_all, psum_scatter, ppermute)
