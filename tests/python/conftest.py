import os

os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
for inherited in "RANK", "WORLD_SIZE", "TUTTI_TIMEOUT", "NCCL_COMM_ID":
    os.environ.pop(inherited, None)
