"""Links the bitcode into C++ kernels, as users do. These need compilers, and no GPU."""

import re
from pathlib import Path

import pytest
from conftest import BUILD, OUT, ROCM, ROOT, Run, amd_architectures, cached, tool

pytestmark = [pytest.mark.peer_pointer, pytest.mark.coop, pytest.mark.lsa_barrier]

KERNEL = Path(__file__).with_name("user_kernel.cpp")
COMMON = ["-Wall", "-Werror", "-DTUTTI_NO_GPU_HEADERS", f"-I{ROOT}/include", KERNEL]
NO_TOOLKIT = ["-nogpuinc", "-nogpulib", "--offload-device-only"]


def clang() -> str:
    return tool(ROCM / "llvm/bin/clang", cached("TUTTI_CLANG", "clang-19"))


def linking(way: str, bitcode: Path) -> list[str | Path]:
    ways: dict[str, list[str | Path]] = {
        "builtin": ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", bitcode],
        "lto": ["-foffload-lto", "-Xoffload-linker", bitcode],
        "linker": ["-Xoffload-linker", bitcode],
        "header": ["-DTUTTI_DEVICE_INLINE"],
    }
    return ways[way]


@pytest.mark.parametrize("way", ["builtin-O0", "builtin-O2", "lto-O2", "linker-O0", "header-O2"])
@pytest.mark.parametrize("architecture", amd_architectures())
def test_hip(run: Run, bitcode: dict[str, Path], architecture: str, way: str) -> None:
    how, level = way.split("-")
    image = OUT / f"user-{way}.{architecture}"
    target = ["-x", "hip", f"--offload-arch={architecture}", "--no-gpu-bundle-output", *NO_TOOLKIT]
    run(clang(), *target, f"-{level}", *COMMON, *linking(how, bitcode["hip"]), "-o", image)
    listing = run(
        run(clang(), "-print-prog-name=llvm-objdump").strip(), "-t", "--disassemble-symbols=user_kernel", image
    )
    assert "user_kernel.kd" in listing
    assert "*UND*" not in listing
    if level == "O2":
        assert "s_barrier" in listing
        assert "s_swappc" not in listing


@pytest.mark.parametrize("way", ["builtin-O0", "builtin-O2", "header-O2"])
def test_cuda_with_clang(run: Run, bitcode: dict[str, Path], way: str) -> None:
    how, level = way.split("-")
    target = ["-x", "cuda", "--offload-arch=sm_90", "--cuda-feature=+ptx78", "--cuda-path=/dev/null", *NO_TOOLKIT]
    ptx = run(clang(), *target, f"-{level}", *COMMON, *linking(how, bitcode["cuda"]), "-S", "-o", "-")
    assert "ld.relaxed.sys" in ptx
    assert ".extern .func" not in ptx
    if level == "O2":
        assert not re.search(r"\bcall\b", ptx)


def test_cuda_with_nvcc(run: Run) -> None:
    nvcc = [tool("/usr/local/cuda/bin/nvcc", "nvcc"), "-arch=sm_80", "--Werror=all-warnings", f"-I{ROOT}/include"]
    run(*nvcc, "-x", "cu", "-c", KERNEL, "-o", OUT / "user_kernel.o")
    run(*nvcc, "-c", ROOT / "examples/fused_rmsnorm.cu", "-o", OUT / "fused_rmsnorm.o")


def test_bitcode_defines_all_that_the_header_declares(run: Run, bitcode: dict[str, Path]) -> None:
    header = (ROOT / "include/nccl_device_wrapper.h").read_text()
    declared = set(re.findall(r"^TUTTI_DEVICE_CALL [^(]*?(\w+)\(", header, re.MULTILINE))
    assert "ncclGetPeerPointerTeam" in declared
    for file in bitcode.values():
        symbols = run(run(clang(), "-print-prog-name=llvm-nm").strip(), "--extern-only", file)
        assert set(symbols.split()[2::3]) == declared
        assert " U " not in symbols


@pytest.mark.parametrize(("variant", "gpu"), [("sm_70", "sm_75"), ("ptx", "sm_120")])
def test_the_kernels_assemble(run: Run, variant: str, gpu: str) -> None:
    """This module has every conversion between floating-point types."""
    ptxas = tool("/usr/local/cuda/bin/ptxas", "ptxas")
    run(ptxas, f"-arch={gpu}", BUILD / f"src/kernels/ll.{variant}", "-o", OUT / f"ll.{gpu}")
