"""`tutti doctor` on one machine."""

import json
import unittest

from programs import TUTTI, run, run_ranks


class Doctor(unittest.TestCase):
    def test_sound_machine(self) -> None:
        result = run(TUTTI, "doctor")
        for line in ("Library +Tutti", "GPUs +none", "lo 127.0.0.1", "open files: ", "Self-test +two ranks"):
            self.assertRegex(result.stdout, line)
        self.assertNotIn("cannot talk", result.stdout)

    def test_problems_come_with_remedies(self) -> None:
        for script, problem in (
            ("ulimit -n 200", "1024 files"),
            ("export NCCL_SOCKET_IFNAME=nosuch0", "nosuch0"),
            ("export TUTTI_TIMEOUT=soon", "soon"),
            ("export TUTTI_DEVICE=hip HIP_VISIBLE_DEVICES=-1", "asks for hip"),
        ):
            with self.subTest(script):
                result = run("sh", "-c", f'{script}; exec "$0" doctor', TUTTI)
                self.assertEqual(result.returncode, 1)
                self.assertRegex(result.stdout, f"(?s)Problem: .*{problem}.*\n  Remedy: ")

    def test_json(self) -> None:
        script = '[ $RANK != 1 ] || ulimit -n 200; NCCL_HOSTID="$1$(printf "\\377")" exec "$0" doctor --json'
        result = run_ranks(2, "sh", "-c", script, TUTTI, 'a"b\n')
        report = json.loads(result.stdout)
        self.assertEqual((result.returncode, report["version"]), (1, 1))
        self.assertIn("Library", [fact["topic"] for fact in report["facts"]])
        (problem,) = (problem for problem in report["problems"] if "1024 files" in problem["text"])
        self.assertEqual((problem["rank"], problem["host"]), (1, 'a"b\n?'))
        self.assertIn("ulimit", problem["remedy"])

    def test_every_pair_is_tested_and_every_rank_heard(self) -> None:
        result = run_ranks(5, "sh", "-c", '[ $RANK != 3 ] || ulimit -n 200; exec "$0" doctor', TUTTI)
        self.assertIn("tested 10 of 10", result.stdout)
        self.assertIn("(rank 3):\nProblem: fewer than 1024 files", result.stdout)
        self.assertIn("round 5 of 5", result.stderr)
        self.assertNotIn("broken", result.stdout)


if __name__ == "__main__":
    unittest.main()
