"""Runs the kernels: on a real GPU through the bitcode, and on the stand-ins from the same source."""

from pathlib import Path

import pytest
from conftest import BUILD, Run, amd_architectures

JOBS = [
    pytest.param(group, ranks, layout, marks=getattr(pytest.mark, group))
    for group, ranks, layout in [
        ("peer_pointer", "2", "threads"),
        ("peer_pointer", "4", "processes"),
        ("coop", "1", "threads"),
        ("lsa_barrier", "2", "processes"),
        ("lsa_barrier", "4", "threads"),
        ("gin", "2", "threads"),
    ]
]


@pytest.mark.parametrize("level", ["O0", "O2"])
@pytest.mark.parametrize("vendor", ["cuda", "hip"])
@pytest.mark.parametrize(("group", "ranks", "layout"), JOBS)
def test_on_gpu(run: Run, program: Path, group: str, ranks: str, layout: str, vendor: str, level: str) -> None:
    run(program, "-d", vendor, "-i", BUILD / "tests/ir-device" / level, f"{group}/{ranks}_{layout}")


@pytest.mark.parametrize("gpu", ["cuda", *amd_architectures()])
@pytest.mark.parametrize(("group", "ranks", "layout"), JOBS)
def test_on_stand_in(run: Run, program: Path, group: str, ranks: str, layout: str, gpu: str) -> None:
    vendor = "cuda" if gpu == "cuda" else "hip"
    if vendor == "hip" and not (BUILD / f"tests/ir-device/O2.{gpu}").exists():
        pytest.skip(f"{gpu} is not in the build's TUTTI_AMD_ARCHITECTURES")
    driver = str(BUILD / f"tests/standin-{vendor}")
    case = f"{group}/{ranks}_{layout}"
    machine = {"STANDIN_ARCHITECTURE": gpu, "STANDIN_THREADS": "256", "NCCL_CUMEM_ENABLE": "1"}
    run(program, "-d", vendor, case, LD_LIBRARY_PATH=driver, **machine)
