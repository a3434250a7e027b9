"""`tutti run`."""

import shutil
import signal
import tempfile
import time
import unittest
from pathlib import Path

from programs import BUILD, SANITIZED, TUTTI, finish, run, run_ranks, start


def is_running(pid: int) -> bool:
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


class Run(unittest.TestCase):
    def test_variables(self) -> None:
        script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT"
        lines = sorted(run_ranks(3, "sh", "-c", script).stdout.splitlines())
        port = int(lines[0].split()[-1])
        self.assertEqual(lines, [f"{rank} {rank} 3 3 127.0.0.1 {port}" for rank in range(3)])

    def test_each_job_has_its_own_key(self) -> None:
        jobs = [set(run_ranks(2, "printenv", "TUTTI_KEY").stdout.split()) for _ in range(2)]
        self.assertEqual([len(jobs[0]), len(jobs[1]), len(jobs[0] | jobs[1])], [1, 1, 2])
        self.assertEqual(run_ranks(1, "printenv", "TUTTI_KEY", TUTTI_KEY="mine").stdout, "mine\n")

    def test_arguments_stay_as_given(self) -> None:
        self.assertEqual(run_ranks(1, "printf", "%s|", "-n", "a b", "$HOME;*").stdout, "-n|a b|$HOME;*|")

    def test_library_of_a_moved_copy_is_used(self) -> None:
        for folder in ("plain", "with space"):
            with tempfile.TemporaryDirectory() as scratch:
                root = Path(scratch).resolve() / folder
                for part in ("bin/tutti", "lib/libnccl.so.2"):
                    (root / part).parent.mkdir(parents=True)
                    shutil.copy(BUILD / part, root / part)
                look = ["printenv", "LD_LIBRARY_PATH"] if SANITIZED else ["cat", "/proc/self/maps"]
                self.assertIn(str(root / "lib"), run(root / "bin/tutti", "run", "-n", 1, *look).stdout)

    def test_first_failure_is_reported_and_the_rest_end(self) -> None:
        result = run_ranks(3, "sh", "-c", "[ $RANK = 1 ] && exit 7; sleep 600 & echo $!; wait")
        self.assertEqual(result.returncode, 7)
        self.assertRegex(result.stderr, r"^tutti: rank 1 \(pid \d+\) failed first: exit status 7\n$")
        self.assertFalse(any(is_running(int(pid)) for pid in result.stdout.split()))

    def test_death_by_signal(self) -> None:
        result = run_ranks(2, "sh", "-c", "[ $RANK = 0 ] || kill -KILL $$")
        self.assertEqual(result.returncode, 128 + signal.SIGKILL)
        self.assertRegex(result.stderr, "rank 1 .* signal 9")

    def test_daemons_do_not_outlive_a_job(self) -> None:
        result = run_ranks(2, "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!")
        self.assertEqual([is_running(int(pid)) for pid in result.stdout.split()], [False, False])

    def test_signals_are_passed_on(self) -> None:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            launcher = start(
                TUTTI,
                "run",
                "-n",
                2,
                "sh",
                "-c",
                f"trap 'echo got; exit' {number:d}; echo; while :; do sleep 0.05; done",
            )
            assert launcher.stdout
            launcher.stdout.read(2)
            launcher.send_signal(number)
            self.assertEqual(finish(launcher).stdout, "got\ngot\n")

    def test_ranks_die_with_the_launcher(self) -> None:
        launcher = start(TUTTI, "run", "-n", 1, "sh", "-c", "echo $$; exec sleep 600")
        assert launcher.stdout
        pid = int(launcher.stdout.readline())
        launcher.kill()
        finish(launcher)
        deadline = time.monotonic() + 30
        while is_running(pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.assertFalse(is_running(pid))

    def test_bad_input(self) -> None:
        for words, status, cause in (
            (["-n", "0", "true"], 2, '"0"'),
            (["-n", "two", "true"], 2, '"two"'),
            (["-n", "1000000", "true"], 2, "to 4096"),
            (["-n", "2"], 2, "a command"),
            (["-n", "2", "no-such-program"], 127, "no-such-program"),
        ):
            result = run(TUTTI, "run", *words)
            self.assertEqual(result.returncode, status)
            self.assertIn(cause, result.stderr)


if __name__ == "__main__":
    unittest.main()
