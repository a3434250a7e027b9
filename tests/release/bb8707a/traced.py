"""The program whose trace is trace.json."""

import numpy as np
import tutti_ccl

with tutti_ccl.init(name="released") as comm:
    data, received = np.ones(3, np.float32), np.empty(3, np.float32)
    comm.all_reduce(data, op="max")
    comm.broadcast(np.ones(5, np.int64), root=0)
    with comm.group():
        comm.send(data, comm.size - 1)
        comm.recv(received, comm.rank)
    comm.barrier()
