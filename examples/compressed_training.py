"""Fine-tunes distilgpt2 with exact and with compressed gradients, and prints both held-out losses. It needs the
`transformers` package. Each rank counts as a host of its own, since only the network's traffic is compressed.

    NCCL_SOCKET_IFNAME=lo tutti run -n 2 python examples/compressed_training.py
"""

import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from tutti_ccl.pytorch.hooks import compressed_hook

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH, HELD_OUT = 30, 2, 64, 32


def held_out_loss(samples: torch.Tensor, steps: int, compresses: bool) -> float:
    torch.manual_seed(dist.get_rank())
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    if compresses:
        parallel.register_comm_hook(None, compressed_hook)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for batch in samples[HELD_OUT + dist.get_rank() :: dist.get_world_size()].split(BATCH)[:steps]:
        parallel(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(model.eval()(samples[:HELD_OUT], labels=samples[:HELD_OUT]).loss)


os.environ["NCCL_HOSTID"] = os.environ["RANK"]
dist.init_process_group("tutti")
# The text is Python's own reference manual.
tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(dict.fromkeys(topics.values())), verbose=False).input_ids
samples = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
samples = samples[torch.randperm(len(samples), generator=torch.manual_seed(0))]
for name, steps, compresses in ("untrained", 0, False), ("exact", STEPS, False), ("compressed", STEPS, True):
    loss = held_out_loss(samples, steps, compresses)
    if dist.get_rank() == 0:
        print(f"{name}: {loss:.4f}", flush=True)
dist.destroy_process_group()
