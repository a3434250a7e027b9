"""PyTorch's own tests of Gloo, from the installed package, with Tutti in Gloo's place.

One set of 4 ranks runs all the cases, each in a new default group, and then 8 ranks run those that ask for more.
To see what Gloo passes, set TUTTI_REPLACE_GLOO=0.
CASES in the environment is a regular expression that picks some.
"""

import json
import os
import re
import sys
import time
import traceback
import types
import unittest
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import tutti_ccl
from ranks import context

RANKS, MORE_RANKS = 4, 8
REPLACES = os.environ.get("TUTTI_REPLACE_GLOO", "1") == "1"
VARIABLES = {"BACKEND": "gloo", "WORLD_SIZE": str(RANKS), "CUDA_VISIBLE_DEVICES": "", "INIT_METHOD": "file://"}

with mock.patch.dict(os.environ, VARIABLES):
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.distributed import distributed_test as suite

SKIPS = {skip.exit_code: "too few ranks" if why == "small_worldsize" else "skipped" for why, skip in TEST_SKIPS.items()}
# DDP's log names the backend that really runs, and this compares that with the name that was asked for.
ASK_FOR_TUTTI = {"test_ddp_logging_data_cpu"}
LEAST_PASSED = 128  # in PyTorch 2.11, every case that needs no GPU and that PyTorch has not switched off


class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    __test__ = False  # pytest itself would start no ranks


def is_wanted(name):
    """The all-to-alls are marked as MPI's, though Gloo has some of them too."""
    case = getattr(Cases, name)
    return not getattr(case, "__unittest_skip__", False) or case.__unittest_skip_why__.startswith("Only MPI supports")


def run_case(name, rank, size, folder):
    case = Cases(name)
    suite.INIT_METHOD = f"file://{folder}/{name}-again"
    case.rank, case.file_name = rank, f"{folder}/{name}"
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, 30))
    dist.init_process_group(
        "tutti" if REPLACES and name in ASK_FOR_TUTTI else "gloo", case.init_method, timeout, size, rank
    )
    try:
        assert hasattr(dist.group.WORLD, "is_tutti") == REPLACES
        torch.manual_seed(0)
        getattr(case, name)()
        return "passed"
    except unittest.SkipTest:
        return "skipped"
    except (Exception, SystemExit) as error:
        code = error.code if isinstance(error, SystemExit) else 1
        return "passed" if not code else SKIPS.get(code) or traceback.format_exc()


def run_cases(names, rank, size, folder, barrier):
    os.environ |= VARIABLES | {
        "WORLD_SIZE": str(size),
        "TEMP_DIR": str(folder),
        "TUTTI_REPLACE_GLOO": str(int(REPLACES)),
    }
    tutti_ccl.register_torch_backend()
    # The suite's barrier polls ten times a second.
    suite.time = types.SimpleNamespace(**vars(time) | {"sleep": lambda span: time.sleep(span if span > 0.1 else 0.005)})
    outcomes, environment = {}, dict(os.environ)
    for name in names:
        suite.Barrier.barrier_id = 0
        outcomes[name] = run_case(name, rank, size, folder)
        if outcomes[name] not in ("passed", *SKIPS.values()):
            print(f"{name} on rank {rank}: {outcomes[name]}", file=sys.stderr)
        barrier.wait()
        if dist.is_initialized():
            dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
        dist.set_debug_level_from_env()
        if rank == 0:
            suite.Barrier.init()
        barrier.wait()
    (folder / f"outcomes {rank}").write_text(json.dumps(outcomes))


def outcomes_on(size, names, folder):
    """For each case, the set of its ranks' outcomes."""
    for name in "barrier", "test_dir":
        (folder / name).mkdir(parents=True)
    barrier = context.Barrier(size, timeout=120)
    processes = [context.Process(target=run_cases, args=(names, rank, size, folder, barrier)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + 280
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        assert [process.exitcode for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    ranks = [json.loads((folder / f"outcomes {rank}").read_text()) for rank in range(size)]
    return {name: {outcomes[name] for outcomes in ranks} for name in names}


def test_every_case_that_gloo_passes(tmp_path):
    chosen = re.compile(os.environ.get("CASES", ""))
    names = [name for name in dir(Cases) if name.startswith("test_") and chosen.search(name) and is_wanted(name)]
    outcomes = outcomes_on(RANKS, names, tmp_path / "few")
    left = [name for name in names if outcomes[name] == {"too few ranks"}]
    outcomes |= outcomes_on(MORE_RANKS, left, tmp_path / "more")
    passed = [name for name in names if outcomes[name] == {"passed"}]
    (tmp_path / "passed").write_text("\n".join(passed))
    print(f"{len(passed)} cases passed; the others need GPUs or another backend")
    assert [name for name in names if outcomes[name] not in ({"passed"}, {"skipped"})] == []
    assert len(passed) >= (1 if chosen.pattern else LEAST_PASSED)
