"""The perf programs, `tutti run` and `tutti doctor` on the stand-in GPUs that TUTTI_DEVICE names."""

import os
import re
import unittest

from programs import ENVIRONMENT, TUTTI, passed, perf, rows, run, run_ranks

ENVIRONMENT |= {name: value for name, value in os.environ.items() if re.match("LD_LIBRARY|TUTTI_DEVICE|STANDIN", name)}
SMALL = ("-b", "4K", "-e", "4K", "-n", 2, "-w", 0)


class PerfOnGpu(unittest.TestCase):
    def test_ranks_share_too_few_gpus(self) -> None:
        result = passed(run(perf("all_reduce"), "-g", 3, *SMALL, STANDIN_DEVICES=2), 3)
        self.assertEqual(re.findall(r"device +(\d)", result.stdout), ["0", "1", "0"])
        result = run_ranks(3, "sh", "-c", "echo $RANK$LOCAL_RANK", STANDIN_DEVICES=2)
        self.assertEqual(sorted(result.stdout.split()), ["00", "11", "20"])

    def test_ranks_that_share_an_nvidia_gpu_get_one_queue(self) -> None:
        show = ("sh", "-c", "echo ${CUDA_DEVICE_MAX_CONNECTIONS-unset}")
        shared = "1" if ENVIRONMENT["TUTTI_DEVICE"] == "cuda" else "unset"
        self.assertEqual(run_ranks(2, *show).stdout.split(), [shared, shared])
        self.assertEqual(run_ranks(2, *show, STANDIN_DEVICES=2).stdout.split(), ["unset", "unset"])
        self.assertEqual(run_ranks(2, *show, CUDA_DEVICE_MAX_CONNECTIONS=4).stdout.split(), ["4", "4"])

    def test_all_types_and_operators(self) -> None:
        result = run(perf("reduce_scatter"), "-g", 3, "-d", "all", "-o", "all", *SMALL, "-n", 1, "-O", 1)
        self.assertEqual(len(rows(passed(result, 3))), 12 * 6)

    def test_modes(self) -> None:
        for name, flags in (
            ("all_reduce", "-G 2 -u 1"),
            ("hypercube", "-G 1 -m 2"),
            ("all_gather", "-I 1 -M 1 -R 1 -Y fine -F 2 -U ff,0"),
            ("alltoallv", "-y 1 -Y managed"),
            ("broadcast", "-z 1 -Y host -r 1"),
            ("all_reduce", "-R 2 -A 1"),
        ):
            with self.subTest(f"{name} {flags}"):
                passed(run_ranks(2, perf(name), *SMALL, *flags.split(), STANDIN_DEVICES=2), 2)

    def test_device_api(self) -> None:
        flags = (*SMALL, "-R", 2, "-D", 1, "-V", 2)
        result = passed(run(perf("all_reduce"), "-g", 3, *flags, "-d", "all", "-o", "all", "-n", 1, "-O", 1), 3)
        self.assertEqual(len(rows(result)), 12 * 5)
        self.assertIn("mulsum is left out", result.stdout)
        passed(run_ranks(2, perf("all_reduce"), *flags, "-u", 1, STANDIN_DEVICES=2), 2)
        self.assertIn("-V can be at most", run(perf("all_reduce"), "-g", 2, *flags, "-V", 64).stderr)
        self.assertIn("-D is for all_reduce_perf", run(perf("broadcast"), *flags).stderr)

    def test_every_rank_hears_that_a_gpu_is_full(self) -> None:
        script = '[ $RANK = 0 ] || export STANDIN_MEMORY=12000000; exec "$@"'
        result = run_ranks(2, "sh", "-c", script, "sh", perf("all_reduce"), *SMALL)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, r"(?i)error 1 .*out.?of.?memory")
        self.assertRegex(result.stderr, r"(?i)error 6 .*rank 1 .*out.?of.?memory")

    def test_threads(self) -> None:
        passed(run(perf("all_reduce"), "-t", 2, "-p", 1, "-G", 1, *SMALL), 2)

    def test_doctor_names_missing_peer_access(self) -> None:
        result = run(TUTTI, "doctor", STANDIN_DEVICES=2, STANDIN_FAIL="peer_access")
        self.assertIn("Problem: GPU 0 has no peer access to GPU 1", result.stdout)
        self.assertIn("Self-test", result.stdout)


if __name__ == "__main__":
    unittest.main()
