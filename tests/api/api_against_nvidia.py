"""Compares our header and exports with NVIDIA's: every constant, field, initializer, signature and name.

Takes the build directory. NVIDIA's files come from NCCL_HOME if it is set, or else from their wheel.
"""

import difflib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

WHEEL = "nvidia-nccl-cu13==2.32.3"
EXIT_SKIPPED = 77

CUDA_RUNTIME = """
#include <stddef.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
"""

PROLOGUE = r"""
#include <nccl.h>
#include <cstdio>
#include <typeinfo>
#define VALUE(name) printf(#name " %f\n", (double)(long)(name));
#define TYPE(function) printf(#function " %s\n", typeid(function).name());
#define SIZE(type) printf(#type " %zu\n", sizeof(type));
#define FIELD(type, field) printf(#type "." #field " %zu %zu\n", offsetof(type, field), sizeof(type::field));
#define INITIAL(type, initializer) { \
    static const type value = initializer; \
    for (size_t i = 0; i < sizeof value; i++) printf("%02x", ((const unsigned char *)&value)[i]); \
    puts(" " #initializer); }
int main() {
VALUE(NCCL_VERSION(2, 8, 4)) VALUE(NCCL_VERSION(2, 9, 0)) VALUE(NCCL_VERSION(3, 0, 1))
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def nvidia_home(scratch: Path) -> Path:
    if "NCCL_HOME" in os.environ:
        return Path(os.environ["NCCL_HOME"])
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(scratch), WHEEL]
    if subprocess.run(install, check=False).returncode:
        print(f"SKIPPED: cannot install {WHEEL}, and NCCL_HOME is not set")
        sys.exit(EXIT_SKIPPED)
    return scratch / "nvidia/nccl"


def questions(header: str) -> list[str]:
    """A C++ statement for each thing that the header declares."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    asked = [f"VALUE({name})" for name in re.findall(r"#define (NCCL_\w+) +[^\s{]", text)]
    for body, name in re.findall(r"typedef enum *{([^}]*)} *(\w+);", text):
        if "dummy" not in name:
            asked += [f"SIZE({name})", *(f"VALUE({member})" for member in re.findall(r"(\w+)\s*=", body))]
    flat = re.sub(r"(?<!typedef )(struct|union) {[^{}]*}", "", text)
    for body, name in re.findall(r"typedef struct *\w* *{([^}]*)} *(\w+);", flat):
        asked += [f"SIZE({name})", *(f"FIELD({name}, {field})" for field in re.findall(r"(\w+)(?:\[\w+\])?;", body))]
    for initializer, name in re.findall(r"#define (\w+_INITIALIZER) {[\s\\]*sizeof\((\w+)\)", text):
        asked.append(f"INITIAL({name}, {initializer})")
    return asked + [f"TYPE({name})" for name in sorted(set(re.findall(r"\s(p?nccl\w+)\([^;#]*\);", text)))]


def answers(program: str, include: Path, scratch: Path) -> list[str]:
    (scratch / "probe.cpp").write_text(program)
    output("g++", "-w", "-DNCCL_OS_LINUX", "-I", include, "-I", scratch, scratch / "probe.cpp", "-o", scratch / "probe")
    return output(scratch / "probe").splitlines()


def exports(library: Path) -> set[str]:
    return {name for name in output("nm", "-Dj", "--defined-only", library).split() if re.match("p?nccl", name)}


def compare(build: Path, scratch: Path) -> int:
    home = nvidia_home(scratch)
    asked = [line for line in questions((home / "include/nccl.h").read_text()) if line != "VALUE(NCCL_SUFFIX)"]
    program = PROLOGUE + "\n".join(asked) + "\n}\n"
    (scratch / "cuda_runtime.h").write_text(CUDA_RUNTIME)
    for name in ["cuda_fp16.h", "cuda_bf16.h"]:
        (scratch / name).touch()
    theirs, ours = (answers(program, root / "include", scratch) for root in (home, build))
    faults = list(difflib.unified_diff(theirs, ours, "NVIDIA", "Tutti", lineterm="", n=0))
    names = exports(next((home / "lib").glob("libnccl.so.2*")))
    faults += [f"not exported: {name}" for name in sorted(names - exports(build / "lib/libnccl.so.2"))]
    if len(theirs) < 280 or len(names) < 190:
        faults.append("too little was read from NVIDIA's files")
    print(*faults, f"compared {len(theirs)} facts of the header and {len(names)} exports", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(compare(Path(sys.argv[1]).resolve(), Path(folder)))
