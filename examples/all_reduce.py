"""Integrates pi, with each rank taking a share of the points.

tutti run -n 4 python all_reduce.py
"""

import numpy as np
import tutti_ccl

POINTS = 1_000_000

with tutti_ccl.init() as comm:
    x = (np.arange(comm.rank, POINTS, comm.size) + 0.5) / POINTS
    area = np.array([np.sum(4 / (1 + x * x)) / POINTS])
    comm.all_reduce(area)
    if comm.rank == 0:
        print(f"{comm.size} ranks: pi is about {area[0]:.6f}")
