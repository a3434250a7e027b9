"""Reads PyTorch's flight recorder."""

import pickle

import torch


def recorded(*keys, **flags):
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(**flags))["entries"]
    return [tuple(entry[key] for key in keys) for entry in entries]
