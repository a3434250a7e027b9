"""Checks the AMD code objects' metadata and disassembly. usage: code_objects.py BUILD CLANG ARCHITECTURE..."""

import ctypes
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[2] / "src/kernels"
ACCESS = re.compile(r"(global|flat|buffer)_(store|atomic)|s_barrier|s_endpgm|s_setpc")


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def metadata_faults(notes: str, architecture: str, host_build: ctypes.CDLL) -> Iterator[str]:
    """A launch passes one struct, whose size is the host compiler's. The loops that move data are in the kernels."""
    if f"amdgcn-amd-amdhsa--{architecture}" not in notes:
        yield "is for another architecture"
    kernels = re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]
    if not kernels:
        yield "has no kernel"
    for kernel in kernels:
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)", kernel, flags=re.MULTILINE))
        name = fields["name"]
        size = (ctypes.c_size_t * 2).in_dll(host_build, f"standin_kernel_{name}")[1]
        arguments = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", kernel)
        if arguments != [("0", str(size))]:
            yield f"{name} takes {arguments}, and a launch passes {size} bytes"
        wanted = {
            "wavefront_size": "64" if architecture.startswith("gfx9") else "32",
            "max_flat_workgroup_size": "1024",
            "uses_dynamic_stack": "false",
            "vgpr_spill_count": "0",
        }
        # It has half of its successors' vector registers, which the loops of the uncommon reductions outgrow.
        if (architecture, name) == ("gfx908", "run_reductions"):
            del wanted["vgpr_spill_count"]
        for field, value in wanted.items():
            if fields[field] != value:
                yield f"{name} has {field} {fields[field]}"


def release_faults(assembly: str) -> Iterator[str]:
    """Nothing may be stored between a write-back of the cache and the wait for it."""
    pending = None
    for line in assembly.splitlines():
        if "buffer_wbl2" in line or "global_wb" in line:
            pending = line
        elif re.search(r"s_waitcnt.*vmcnt\(0\)|s_wait_storecnt\w* 0x0", line):
            pending = None
        elif pending and ACCESS.search(line):
            yield f"does not wait after {' '.join(pending.split())}"
            pending = None


def main(build: Path, clang: str, architectures: list[str]) -> int:
    assert list(release_faults("buffer_wbl2 sc0 sc1\nglobal_store_dword v0, v1, s[0:1]\ns_waitcnt vmcnt(0)"))
    readelf, objdump = (output(clang, f"-print-prog-name=llvm-{tool}").strip() for tool in ("readelf", "objdump"))
    host_build = ctypes.CDLL(str(build / "tests/standin-hip/libamdhip64.so"))
    faults = []
    for architecture in architectures:
        images = [build / f"src/kernels/{source.stem}.{architecture}" for source in KERNELS.glob("*.c")]
        if "generic" not in architecture:
            images.append(build / f"tests/ir-device/O2.{architecture}")
        write_backs = 0
        for image in images:
            assembly = output(objdump, "-d", image)
            write_backs += assembly.count("buffer_wbl2")
            notes = output(readelf, "--notes", image)
            for fault in (*metadata_faults(notes, architecture, host_build), *release_faults(assembly)):
                faults.append(f"{image.name}: {fault}")
        print(f"{architecture}: {len(images)} code objects, {write_backs} write-backs")
        if architecture >= "gfx90a" and not write_backs:
            faults.append(f"{architecture}: there was nothing to check")
    print("\n".join(faults))
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
