"""Whole programs under torchrun, which find the backend through the package's entry point."""

import os
import subprocess
import sys

import pytest
import tomllib
from ranks import ROOT, TUTTI


@pytest.fixture
def installed(tmp_path):
    """An environment with the package's metadata on the path, as pip would install it."""
    metadata = tmp_path / "tutti_ccl-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tutti-ccl\nVersion: 0\n")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {target}\n" for group in groups for name, target in groups[group].items()]
    (metadata / "entry_points.txt").write_text("".join(lines))
    return os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT / 'python'}", "TMPDIR": str(tmp_path)}


@pytest.fixture
def torchrun(installed):
    def run(size, script):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", "--rdzv-backend=c10d"]
        command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", ROOT / script]
        done = subprocess.run(command, env=installed, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_ddp_and_fsdp_match_a_single_process(torchrun):
    lines = torchrun(3, "examples/train.py").splitlines()
    differences = {line.split(":")[0]: float(line.split()[-1]) for line in lines}
    assert differences.keys() == {"DDP", "FSDP2"}
    assert max(differences.values()) < 1e-12


def test_the_array_api_joins_through_torchrun_s_store(torchrun):
    assert torchrun(2, "examples/all_reduce.py") == "2 ranks: pi is about 3.141593\n"


def test_a_script_for_gloo_runs_unedited(installed):
    script = """
import torch, torch.distributed as dist
dist.init_process_group()
dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="gloo"))
assert (total, dist.group.WORLD.is_tutti, dist.get_backend_config()) == (2, True, "cpu:gloo")
dist.destroy_process_group()
"""
    variables = installed | {"CUDA_VISIBLE_DEVICES": ""}
    del variables["NCCL_SOCKET_IFNAME"]  # GLOO_SOCKET_IFNAME stays
    command = [TUTTI, "run", "-n", "2", "--replace-gloo", sys.executable, "-c", script]
    done = subprocess.run(command, env=variables | {"NCCL_DEBUG": "INFO"}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Gloo groups on Tutti") == 1
    assert "NCCL_SOCKET_IFNAME==lo" in done.stdout


def test_the_hook_compresses_gradients_between_hosts(installed):
    script = """
import os, torch, torch.distributed as dist
from tutti_ccl.pytorch.hooks import compressed_hook
os.environ["NCCL_HOSTID"] = os.environ["RANK"]
dist.init_process_group("tutti")
inputs = torch.randn(2, 1, 999, generator=torch.manual_seed(0))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(999, 1, bias=False))
model.register_comm_hook(None, compressed_hook)
model(inputs[dist.get_rank()]).backward()
assert 1e-4 < (model.module.weight.grad - inputs.mean(0)).abs().max() < inputs.abs().max() / 62
dist.destroy_process_group()
"""
    command = [TUTTI, "run", "-n", "2", sys.executable, "-c", script]
    done = subprocess.run(command, env=installed, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
