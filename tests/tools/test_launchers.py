"""The perf programs and tuttiCommInitWorld join one job under each launcher that needs nothing installed."""

import json
import os
import sys
import unittest

from programs import WORLD, finish, free_port, passed, perf, run, run_ranks, start

COMMAND = (perf("all_reduce"), "-b", "1K", "-e", "1K", "-n", 1)


class Launchers(unittest.TestCase):
    def test_script_with_several_programs(self) -> None:
        result = run_ranks(2, "sh", "-c", '"$@" >/dev/null && "$@"', "-", *COMMAND)
        passed(result, 2)

    def test_world(self) -> None:
        self.assertEqual(run(WORLD).stdout, "rank 0: the ranks add up to 0\n")
        result = run_ranks(3, "sh", "-c", '"$0" && "$0"', WORLD)
        self.assertEqual((result.returncode, result.stdout.count("add up to 3")), (0, 6), result.stderr)
        variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "PMI_SIZE": 9}
        for process in [start(WORLD, RANK=rank, **variables) for rank in range(2)]:
            self.assertIn("add up to 1", finish(process).stdout)

    def test_world_names_what_is_wrong(self) -> None:
        self.assertIn("PMI_SIZE=2 says", run(WORLD, PMI_SIZE=2).stderr)
        self.assertIn("rank 1 has exited", run_ranks(2, "sh", "-c", "[ $RANK = 1 ] || exec $0", WORLD).stderr)
        late = run_ranks(2, "sh", "-c", "[ $RANK = 1 ] && exec sleep 30 || exec $0", WORLD, TUTTI_TIMEOUT=0.1)
        self.assertIn("timed out waiting for rank 1", late.stderr)

    def test_bind_shares_out_the_processors(self) -> None:
        allowed = sorted(os.sched_getaffinity(0))
        script = "import os; os.write(1, f'{[*os.sched_getaffinity(0)]}\\n'.encode())"
        result = run_ranks(min(len(allowed), 2), "--bind", sys.executable, "-c", script)
        self.assertEqual(sorted(sum(map(json.loads, result.stdout.splitlines()), [])), allowed)

    def test_wrapper_that_closes_descriptors(self) -> None:
        wrapper = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
        passed(run_ranks(2, sys.executable, "-c", wrapper, *COMMAND), 2)

    def test_rank_that_never_joins(self) -> None:
        result = run_ranks(2, "sh", "-c", '[ $RANK = 1 ] || exec "$@"', "-", *COMMAND)
        self.assertEqual(result.returncode, 1)
        self.assertIn("rank 1 has exited", result.stderr)

    def test_ranks_with_different_flags(self) -> None:
        result = run_ranks(2, "sh", "-c", 'exec "$@" -w $RANK', "-", *COMMAND)
        self.assertEqual(result.returncode, 2)
        self.assertIn("other flags", result.stderr)

    def test_variables_alone(self) -> None:
        pytorch = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1"}
        slurm = {"SLURM_STEP_NUM_TASKS": 3, "SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0}
        for rank_name, variables in (
            ("RANK", pytorch),
            ("SLURM_PROCID", slurm | {"SLURM_STEP_NODELIST": "one-node"}),
            ("SLURM_PROCID", slurm | {"SLURM_STEP_NODELIST": "127.0.0.[1-2,5],127.0.0.9"}),
        ):
            port = free_port()
            processes = [start(*COMMAND, **variables, **{rank_name: rank}, MASTER_PORT=port) for rank in range(3)]
            results = [finish(process) for process in processes]
            passed(results[0], 3)
            self.assertEqual([(result.returncode, result.stdout) for result in results[1:]], [(0, "")] * 2)

    def test_missing_rank_is_named(self) -> None:
        result = run(
            *COMMAND, RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), TUTTI_TIMEOUT=0.2
        )
        self.assertIn("rank 1 did not join", result.stderr)

    def test_batch_script_is_one_process(self) -> None:
        passed(run(*COMMAND, SLURM_NTASKS=8, SLURM_PROCID=0, SLURM_JOB_ID=5), 1)

    def test_launcher_that_cannot_be_joined_is_refused(self) -> None:
        for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE", "PALS_RANKID"):
            result = run(*COMMAND, **{name: 2})
            self.assertEqual([result.returncode, result.stdout], [1, ""])
            self.assertIn(f"{name}=2", result.stderr)


if __name__ == "__main__":
    unittest.main()
