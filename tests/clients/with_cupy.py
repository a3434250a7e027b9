"""CuPy's communicator on Tutti."""

import os
import time
from multiprocessing.connection import Client, Listener

import cupy as cp
from cupy.cuda import nccl
from scenarios import DEVICE, RANK, SIZE, run

COUNT = 100_003


def shared_id() -> object:
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if RANK == 0:
        unique = nccl.get_unique_id()
        with Listener(address, backlog=SIZE) as listener:
            for _ in range(1, SIZE):
                listener.accept().send(unique)
        return unique
    while True:
        try:
            return Client(address).recv()
        except ConnectionRefusedError:
            time.sleep(0.02)


def input_of(rank: int) -> cp.ndarray:
    return cp.arange(COUNT, dtype=cp.float32) + rank


def all_reduce() -> None:
    data = input_of(RANK)
    comm.allReduce(data.data.ptr, data.data.ptr, COUNT, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
    cp.testing.assert_array_equal(data, sum(input_of(rank) for rank in range(SIZE)))


def all_gather_and_reduce_scatter() -> None:
    own, every = input_of(RANK), cp.zeros((SIZE, COUNT), cp.float32)
    comm.allGather(own.data.ptr, every.data.ptr, COUNT, nccl.NCCL_FLOAT32, stream.ptr)
    comm.reduceScatter(every.data.ptr, own.data.ptr, COUNT, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
    cp.testing.assert_array_equal(every, cp.stack([input_of(rank) for rank in range(SIZE)]))
    cp.testing.assert_array_equal(own, SIZE * input_of(RANK))


def broadcast() -> None:
    data = input_of(RANK)
    comm.bcast(data.data.ptr, COUNT, nccl.NCCL_FLOAT32, SIZE - 1, stream.ptr)
    cp.testing.assert_array_equal(data, input_of(SIZE - 1))


def ring() -> None:
    outgoing, incoming = input_of(RANK), cp.zeros(COUNT, cp.float32)
    nccl.groupStart()
    comm.send(outgoing.data.ptr, COUNT, nccl.NCCL_FLOAT32, (RANK + 1) % SIZE, stream.ptr)
    comm.recv(incoming.data.ptr, COUNT, nccl.NCCL_FLOAT32, (RANK - 1) % SIZE, stream.ptr)
    nccl.groupEnd()
    cp.testing.assert_array_equal(incoming, input_of((RANK - 1) % SIZE))
    comm.check_async_error()


if __name__ == "__main__":
    with cp.cuda.Device(DEVICE), cp.cuda.Stream() as stream:
        comm = nccl.NcclCommunicator(SIZE, shared_id(), RANK)
        assert (comm.rank_id(), comm.size(), comm.device_id()) == (RANK, SIZE, DEVICE)
        run(all_reduce, all_gather_and_reduce_scatter, broadcast, ring)
        comm.destroy()
