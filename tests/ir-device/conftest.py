"""Builds what the device API's tests need, and keeps a log of every command. docs/device-api.md lists the variables."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("RCCL_BUILD", ROOT / "build")).resolve()
OUT = Path(os.environ.get("IR_OUTDIR", BUILD / "tests/ir-device/out")).resolve()
ROCM = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
SKIPPED = 77

Run = Callable[..., str]


def cached(name: str, default: str = "") -> str:
    """A variable of the configured build."""
    cache = BUILD / "CMakeCache.txt"
    found = re.search(rf"^{name}:\w+=(.*)$", cache.read_text(), re.MULTILINE) if cache.exists() else None
    return found[1] if found else default


def amd_architectures() -> list[str]:
    listed = os.environ.get("ARCH") or cached("TUTTI_AMD_ARCHITECTURES", "gfx90a;gfx942;gfx1100")
    return [name for name in re.findall(r"gfx[\w-]+", listed) if "generic" not in name]


def tool(*names: str | Path) -> str:
    for name in names:
        if found := shutil.which(name):
            return found
    pytest.skip(f"{Path(names[-1]).name} is not installed")


def logged(log: str, *command: str | Path, **environment: str) -> str:
    OUT.mkdir(parents=True, exist_ok=True)
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
    )
    with (OUT / f"{log}.log").open("a") as file:
        file.write(f"$ {shlex.join(words)}\n{done.stdout}exit status {done.returncode}\n")
    if done.returncode == SKIPPED:
        pytest.skip("there is no such GPU")
    assert done.returncode == 0, f"{shlex.join(words)}\n{done.stdout}"
    return done.stdout


def build_if_missing(targets: list[str], *files: str) -> None:
    if all((BUILD / file).exists() for file in files):
        return
    cmake = tool("cmake")
    if cached("TUTTI_TESTS") != "ON":
        logged("build", cmake, "-S", ROOT, "-B", BUILD, "-DTUTTI_TESTS=ON")
    logged("build", cmake, "--build", BUILD, "--parallel", str(os.cpu_count()), "--target", *targets)


@pytest.fixture
def run(request: pytest.FixtureRequest) -> Run:
    log = re.sub(r"\W+", "-", request.node.name).strip("-")
    (OUT / f"{log}.log").unlink(missing_ok=True)
    return lambda *command, **environment: logged(log, *command, **environment)


@pytest.fixture(scope="session")
def bitcode() -> dict[str, Path]:
    files = {"cuda": "lib/libnccl_device.bc", "hip": "lib/librccl_device.bc"}
    build_if_missing(["device_bitcode"], *files.values())
    return {vendor: BUILD / file for vendor, file in files.items()}


@pytest.fixture(scope="session")
def program(bitcode: dict[str, Path]) -> Path:
    build_if_missing(["device_test", "standin"], "tests/device_test", "tests/standin-cuda", "tests/standin-hip")
    return BUILD / "tests/device_test"
