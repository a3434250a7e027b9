"""Runs a perf program, an example and `tutti doctor` under a real launcher, in namespaces that have only loopback.

Usage: test_real_launcher.py openmpi|mpich|slurm|torchrun [PATH_OF_THE_LAUNCHER]
"""

import os
import sys
import time
from pathlib import Path

from programs import TUTTI, WORLD, isolate, passed, perf, require, run, shell

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/spool
# The last job may not get to clean up, and what it leaves in /tmp would fail the next run.
TmpFS=/run/slurm
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=3
PartitionName=test Nodes=localhost Default=YES
"""


def start_slurm() -> None:
    Path("/run/slurm/spool").mkdir(parents=True)
    Path("/run/slurm/slurm.conf").write_text(SLURM_CONF)
    # This version asks nothing of the machine's control groups until a job is confined, which none is.
    Path("/run/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    os.environ["SLURM_CONF"] = "/run/slurm/slurm.conf"
    # Slurm resolves no IPv4 address while 127.0.0.1 is the only one.
    shell("ip address add 127.0.0.2/8 dev lo; slurmctld; slurmd")
    for _ in range(300):
        if "idle\n" in run("sinfo", "--format=%t", SLURM_CONF=os.environ["SLURM_CONF"]).stdout:
            return
        time.sleep(0.1)
    sys.exit("Slurm did not start")


LAUNCHERS = {
    "openmpi": ("mpirun.openmpi", ["--allow-run-as-root --oversubscribe -n 3"]),
    "mpich": ("mpiexec.hydra", ["-n 3", "-pmi-port -n 3"]),
    "slurm": ("srun", ["--mpi=none -n 3", "--mpi=pmi2 -n 3", "--mpi=pmix -n 3"]),
    "torchrun": (
        "torchrun",
        ["--no-python --nproc-per-node 3", "--no-python --standalone --local-addr 127.0.0.1 --nproc-per-node 3"],
    ),
}


def main() -> None:
    default, modes = LAUNCHERS[sys.argv[1]]
    (launcher,) = require(sys.argv[2] if len(sys.argv) > 2 else default)
    if default == "srun":
        require("slurmctld", "slurmd")
    isolate()
    if default == "srun":
        start_slurm()
    for mode in modes:
        words = [launcher, *mode.split()]
        variables = {"SLURM_CONF": "/run/slurm/slurm.conf", "TMPDIR": "/run"}
        passed(run(*words, perf("alltoall"), "-g", 2, "-b", "1K", "-e", "4K", "-f", 2, "-n", 2, **variables), 6)
        world = run(*words, WORLD, **variables)
        assert (world.returncode, world.stdout.count("add up to 3")) == (0, 3), world
        report = run(*words, TUTTI, "doctor", **variables)
        assert "tested 3 of 3" in report.stdout, report
        print(*words, "joined as", report.stdout.split("3 ranks ")[1].split("\n")[0])


if __name__ == "__main__":
    main()
