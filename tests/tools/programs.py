"""Runs the built tools. BUILD names the build folder."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

BUILD = Path(os.environ["BUILD"]).resolve()
SANITIZED = bool(os.environ.get("SANITIZE"))
TUTTI = BUILD / "bin/tutti"
WORLD = BUILD / "tests/world"
ENVIRONMENT: dict[str, str] = {
    **{name: value for name, value in os.environ.items() if name in ("PATH", "HOME") or name.endswith("SAN_OPTIONS")},
    "TUTTI_DEVICE": "host",
    "NCCL_SOCKET_IFNAME": "lo",
}

Result = subprocess.CompletedProcess[str]


def perf(name: str) -> Path:
    return BUILD / f"bin/{name}_perf"


def start(*command: object, **variables: object) -> subprocess.Popen[str]:
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(
        [str(word) for word in command],
        env=environment,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process: subprocess.Popen[str]) -> Result:
    with process:
        try:
            output, errors = process.communicate(timeout=150)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(*command: object, **variables: object) -> Result:
    return finish(start(*command, **variables))


def run_ranks(count: int, *command: object, **variables: object) -> Result:
    return run(TUTTI, "run", "-n", count, *command, **variables)


def rows(result: Result) -> list[list[str]]:
    return [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]


def passed(result: Result, ranks: int) -> Result:
    """Asserts that one job of that many ranks measured something, and found nothing wrong."""
    story = f"{result.args}\n{result.stdout}{result.stderr}"
    assert result.returncode == 0, story
    assert result.stdout.count("# Out of bounds values : 0 OK\n") == 1, story
    assert result.stdout.count("#  Rank ") == ranks, story
    assert rows(result), story
    return result


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def require(*names: str) -> list[str]:
    """Finds programs, or skips the whole test file."""
    paths = [shutil.which(name) for name in names]
    if None in paths:
        print(f"skipped: needs {', '.join(names)}")
        sys.exit(77)
    return [path for path in paths if path]


def isolate() -> None:
    """Runs this test file again in namespaces of its own. They have only loopback, and all in them ends with it."""
    if os.getpid() != 1:
        command = ["unshare", "--net", "--uts", "--mount-proc", "--pid", "--kill-child"]
        if subprocess.run([*command, "true"], check=False).returncode:
            print("skipped: needs the right to make namespaces")
            sys.exit(77)
        os.execvp("unshare", [*command, sys.executable, "-B", *sys.argv])
    socket.sethostname("localhost")
    shell("mount -t tmpfs none /run; mount -t sysfs none /sys; ip link set lo up")


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)
