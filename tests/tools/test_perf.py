"""The perf programs, on host memory."""

import csv
import json
import re
import tempfile
import unittest
from pathlib import Path

from programs import BUILD, Result, passed, perf, rows, run, run_ranks

# Bus bandwidth over size divided by time, at four ranks.
BUS_FACTORS = {
    "all_reduce": 1.5,
    "all_gather": 0.75,
    "broadcast": 1,
    "reduce": 1,
    "reduce_scatter": 0.75,
    "alltoall": 0.75,
    "alltoallv": 0.75,
    "gather": 0.75,
    "scatter": 0.75,
    "sendrecv": 1,
    "hypercube": 0.75,
}
QUICK = ("-n", 1, "-w", 0)
SMALL = ("-b", "1K", "-e", "1K", *QUICK)


def with_fault(fault: str, name: str, *flags: object) -> Result:
    return run_ranks(2, perf(name), "--lib", BUILD / "tests/libfaulty.so", *SMALL, "-r", 1, *flags, FAULT=fault)


def with_old_library(name: str, *flags: object) -> Result:
    library = BUILD / "tests/libold.so"
    return run_ranks(3, perf(name), "--lib", library, *SMALL, *flags, REAL_LIBRARY=BUILD / "lib/libtutti.so")


class Perf(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def test_every_program_and_its_formula(self) -> None:
        for name, factor in BUS_FACTORS.items():
            with self.subTest(name):
                path = self.folder / f"{name}.json"
                passed(
                    run_ranks(2, perf(name), "-g", 2, "-b", 8, "-e", "2M", "-f", 64, "-r", "all", *QUICK, "-J", path), 4
                )
                last = json.loads(path.read_text())["results"][-1]
                half = last["out_of_place"]
                self.assertAlmostEqual(last["size"], 2**21, delta=48)
                self.assertAlmostEqual(half["bus_bw"] * half["time"] * 1000 / last["size"], factor, places=5)
                self.assertEqual(half["nwrong"], 0)

    def test_compressed_and_fused_sums(self) -> None:
        apart = "sh", "-c", 'NCCL_SOCKET_IFNAME=lo NCCL_HOSTID=$RANK exec "$0" "$@"', perf("all_reduce")
        for op in "sum8", "norm":
            table = rows(
                passed(run_ranks(3, *apart, "-o", op, "-d", "all", "-b", 100, "-e", "40K", "-f", 400, *QUICK), 3)
            )
            self.assertEqual(
                {(row[2], row[3]) for row in table}, {(name, op) for name in ("half", "float", "bfloat16")}
            )
            self.assertIn("takes -d float", run(perf("all_reduce"), "-o", op, "-d", "int8").stderr)

    def test_all_types_and_operators(self) -> None:
        table = rows(passed(run_ranks(3, perf("all_reduce"), "-d", "all", "-o", "all", "-u", 1, *SMALL), 3))
        self.assertEqual(len({(row[2], row[3]) for row in table}), 12 * 6)

    def test_columns(self) -> None:
        lines = passed(run_ranks(3, perf("all_gather"), *SMALL), 3).stdout.splitlines()
        titles = "#       size         count      type   redop    root" + "     time   algbw   busbw  #wrong" * 2
        row = lines[lines.index(titles) + 2]
        self.assertEqual(row[:52], "        1008            84     float    none      -1")
        self.assertEqual([len(row), row[77:85]], [len(titles), "       0"])
        self.assertRegex(lines[-3], r"^# Avg bus bandwidth    : \d")

    def test_sizes(self) -> None:
        for flags, sizes in (
            (["-b", 0, "-e", 16, "-f", 4], [0, 1, 4, 16]),
            (["-b", "0.5k", "-e", "1.5K", "-i", 512], [512, 1024, 1536]),
            (["-b", 3, "-e", 3, "-N", 2], [3, 3]),
        ):
            table = rows(passed(run(perf("all_reduce"), "-d", "int8", *flags, *QUICK), 1))
            self.assertEqual([int(row[0]) for row in table], sizes)

    def test_modes(self) -> None:
        for flags, columns in (
            ("-p 1 -m 3 -z 1 -R 1 -M 1", 13),
            ("-z 3 -R 2 -x 1 -a 3 -C 1 -c 2", 13),
            ("-I 1 -K 1 -S 1 -A 1", 13 + 8 + 3 + 2),
            ("-O 0 -z 2 -y 1", 9),
        ):
            with self.subTest(flags):
                result = passed(run_ranks(2, perf("all_reduce"), "-t", 2, *SMALL, "-n", 3, *flags.split()), 4)
                self.assertEqual(len(rows(result)[0]), columns)

    def test_unchecked_is_not_zero(self) -> None:
        self.assertEqual(rows(run(perf("all_reduce"), *SMALL, "-c", 0))[0][8::4], ["N/A", "N/A"])
        self.assertEqual(rows(run(perf("alltoall"), *SMALL))[0][8::4], ["0", "N/A"])

    def test_the_fused_call_has_both_results_checked(self) -> None:
        passed(with_fault("none", "all_reduce", "-o", "norm"), 2)
        for fault in "flip", "residual":
            with self.subTest(fault):
                result = with_fault(fault, "all_reduce", "-o", "norm")
                self.assertEqual([result.returncode, rows(result)[0][-1]], [1, "1"])

    def test_one_corrupt_element_fails_every_program(self) -> None:
        passed(with_fault("none", "all_reduce"), 2)
        for name in BUS_FACTORS:
            with self.subTest(name):
                result = with_fault("flip", name, "-O", 1)
                self.assertEqual([result.returncode, rows(result)[0][-1]], [1, "1"])
                self.assertIn("# Out of bounds values : 1 FAILED", result.stdout)

    def test_other_faults_fail_in_place_too(self) -> None:
        for fault in ("overrun", "rotate", "operator", "skip"):
            with self.subTest(fault):
                result = with_fault(fault, "all_reduce")
                self.assertEqual(result.returncode, 1)
                self.assertIn("# Out of bounds values : 2 FAILED", result.stdout)

    def test_timeout(self) -> None:
        result = with_fault("stall", "all_reduce", "-T", 1)
        self.assertEqual(result.returncode, 1)
        self.assertIn("Test timeout", result.stderr)

    def test_least_bandwidth(self) -> None:
        result = run_ranks(2, perf("all_reduce"), *SMALL, NCCL_TESTS_MIN_BW=1e6)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stdout, r"Avg bus bandwidth    : \S+ FAILED")

    def test_missing_functions_turn_features_off(self) -> None:
        result = passed(with_old_library("all_reduce", "-o", "all", "-R", 1, "-A", 1), 3)
        self.assertEqual([row[3] for row in rows(result)], ["sum", "prod", "max", "min"])
        for note in ("Library: NCCL 2.7.8", "mulsum is left out", "-R 1 is off", "-A is off"):
            self.assertIn(note, result.stdout)
        for name in ("alltoall", "gather", "scatter"):
            passed(with_old_library(name, "-r", 1), 3)
        self.assertIn("needs ncclBroadcast", with_old_library("broadcast").stderr)

    def test_settings_reach_the_library(self) -> None:
        result = passed(run_ranks(4, perf("alltoall"), *SMALL, NCCL_DEBUG="INFO"), 4)
        self.assertEqual(result.stdout.count("4 ranks on this host via shared memory"), 4)
        files = re.findall(r"NCCL version \S+ in (\S+)", result.stdout)
        self.assertEqual([Path(file).name for file in files], ["libtutti.so"] * 4)
        result = run_ranks(2, perf("all_reduce"), *SMALL, "-A", 1, TUTTI_ALGO="ring")
        self.assertIn("ring", rows(passed(result, 2))[0])

    def test_ranks_under_different_names_form_one_job(self) -> None:
        script = '[ $RANK = 0 ] && name=libnccl.so.2 || name=librccl.so.1; exec "$@" --lib "$0/$name"'
        result = run_ranks(2, "sh", "-c", script, BUILD / "lib", perf("all_reduce"), *SMALL, NCCL_DEBUG="VERSION")
        for name in ("libnccl.so.2", "librccl.so.1"):
            self.assertRegex(passed(result, 2).stdout, f"NCCL version .*/{name}\n")

    def test_split(self) -> None:
        result = passed(run_ranks(4, perf("all_gather"), *SMALL, NCCL_TESTS_SPLIT="MOD 2"), 4)
        self.assertIn("Rank  3 Group  1", result.stdout)
        self.assertEqual(rows(result)[0][:2], ["1024", "128"])

    def test_the_split_mask_is_hexadecimal(self) -> None:
        for mask, group in ("10", 0), ("f", 1), ("0x1", 1):
            result = passed(run_ranks(2, perf("all_reduce"), *SMALL, NCCL_TESTS_SPLIT_MASK=mask), 2)
            self.assertIn(f"Rank  1 Group  {group}", result.stdout)
        result = passed(run_ranks(3, perf("all_reduce"), *SMALL, NCCL_TESTS_SPLIT_MASK="10"), 3)
        self.assertIn("Rank  2 Group  0", result.stdout)

    def test_non_blocking_communicators(self) -> None:
        for flags in ("-g", 2), ("-t", 2), ("-t", 2, "-p", 1, "-R", 2):
            passed(run(perf("all_reduce"), *SMALL, *flags, NCCL_COMM_BLOCKING=0), 2)

    def test_a_site_s_settings_only_get_a_notice(self) -> None:
        site = {"NCCL_NET": "AWS Libfabric", "NCCL_SOCKET_FAMILY": "IPv4", "NCCL_ALGO": "Ring,"}
        result = passed(run(perf("all_reduce"), *SMALL, "-g", 2, **site), 2)
        self.assertIn('NCCL_SOCKET_FAMILY is "IPv4"', result.stderr)

    def test_rccl_tests_older_flags(self) -> None:
        for flag in "-X", "--output_file":
            path = self.folder / flag
            passed(run(perf("all_reduce"), *SMALL, "-g", 2, flag, path, "--output_format", "json"), 2)
            self.assertIn("busBw", json.loads(path.read_text())[0])

    def test_traffic_matrix(self) -> None:
        path = self.folder / "matrix"
        path.write_text("100 200 0\r\n\r\n50 0 75\r\n300 150 200\r\n")
        result = run_ranks(3, perf("alltoallv"), *SMALL, NCCL_TESTS_ALLTOALLV_MATRIX_FILE=path)
        self.assertEqual(rows(passed(result, 3))[0][0], str(288 + 144 + 192))
        path.write_text("1 x\n3 4\n")
        self.assertIn("line 1", run(perf("alltoallv"), "-g", 2, *SMALL, NCCL_TESTS_ALLTOALLV_MATRIX_FILE=path).stderr)

    def test_files(self) -> None:
        document, records, table = (self.folder / name for name in ("a.json", "b.json", "c.csv"))
        document.write_text("earlier")
        passed(run_ranks(2, perf("all_reduce"), *SMALL, "-J", document, "-X", table, TUTTI_KEY="secret"), 2)
        passed(run_ranks(2, perf("all_reduce"), *SMALL, "-X", records, "-Z", "json"), 2)
        self.assertEqual(document.read_text(), "earlier")
        text = document.with_suffix(".json.0").read_text()
        self.assertNotIn("secret", text)
        self.assertEqual(json.loads(text)["out_of_bounds"], {"count": 0, "okay": True})
        lines = list(csv.DictReader(table.read_text().splitlines()))
        for line, record in zip(lines, json.loads(records.read_text()), strict=True):
            titles = [{"name": "collective", "wrong": "#wrong"}.get(key, key.lower()) for key in record]
            self.assertEqual([title.lower() for title in line], titles)
            self.assertEqual([line["size"], line["#wrong"], line["tutti_format"]], ["1024", "0", "1"])

    def test_bad_input(self) -> None:
        for flags, cause in (
            ("-b 12Q", '"12Q"'),
            ("-b -1", '"-1"'),
            ("-e 9999999G", "up to 1024G"),
            ("-b 2K -e 1K", "above the last"),
            ("-b 1 -i 0", "never grow"),
            ("-d complex", '"complex"'),
            ("-n 0", "--iters"),
            ("-r 1", "root"),
            ("-G 1", "needs a GPU"),
            ("-D 1", "add -R 2"),
            ("-D 1 -R 2", "needs a GPU"),
            ("-J out.txt", ".json or .csv"),
            ("--lib /nonexistent.so", "/nonexistent.so"),
            ("stray", '"stray"'),
        ):
            with self.subTest(flags):
                result = run(perf("broadcast"), *flags.split())
                self.assertIn(result.returncode, (1, 2))
                self.assertIn(cause, result.stderr)


if __name__ == "__main__":
    unittest.main()
