"""Checks the libraries' exports, the headers and the reference pages against each other. Takes the build directory."""

import ctypes
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(sys.argv[1]).resolve()
LIBRARIES = ["libtutti.so", "libnccl.so.2", "librccl.so.1"]
NAMES = (SOURCE / "src/api/exports.txt").read_text().split()

PROGRAM = """
#include <rccl/rccl.h>
#include <tutti.h>
ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
ncclCollConfig_t call_config = NCCL_COLLCONFIG_INITIALIZER;
ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
ncclResult_t either(ncclComm_t comm, hipStream_t stream)
{
    return pncclAllReduce(0, 0, 0, ncclInt, tuttiBitOr, comm, stream);
}
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Surface(unittest.TestCase):
    def test_libraries_export_the_list_and_need_only_libc(self) -> None:
        expected = set(NAMES) | {"p" + name for name in NAMES if name.startswith("nccl")}
        for name in LIBRARIES:
            path = BUILD / "lib" / name
            self.assertEqual(set(output("nm", "-Dj", "--defined-only", path).split()), expected)
            dynamic = output("readelf", "-d", path)
            self.assertIn(f"soname: [{name}]", dynamic)
            self.assertIn("SYMBOLIC", dynamic)
            for needed in re.findall(r"Shared library: \[(.*)\]", dynamic):
                self.assertRegex(needed, r"^(lib(c|m|dl|pthread)\.so|ld-linux)")
            self.assertLess(path.stat().st_size, 10_000_000)

    def test_all_three_load_into_one_process(self) -> None:
        for name in ["libtutti.so", "libnccl.so", "librccl.so"]:
            version = ctypes.c_int()
            ctypes.CDLL(str(BUILD / "lib" / name), os.RTLD_NOW).pncclGetVersion(ctypes.byref(version))
            self.assertEqual(version.value, 23203)

    def test_every_declared_function_is_exported(self) -> None:
        for header in ["nccl.h", "rccl/rccl.h", "tutti.h"]:
            text = (BUILD / "include" / header).read_text()
            declared = set(re.findall(r"^(?:ncclResult_t |void |const char \*)(\w+)\(", text, re.MULTILINE))
            aliased = {"nccl" + name for name in re.findall(r"TUTTI_ALIAS\(([A-Z]\w+)\)", text)}
            self.assertTrue(declared)
            self.assertEqual(declared - set(NAMES), set())
            self.assertEqual(aliased, {name for name in declared if name.startswith("nccl")})

    def test_headers_compile_as_c_and_cpp(self) -> None:
        for language in [["gcc", "-xc", "-std=c11"], ["g++", "-xc++", "-std=c++11"]]:
            for platform in ["-DTUTTI_NO_GPU_HEADERS", "-D__HIP_PLATFORM_AMD__"]:
                command = [*language, platform, "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
                subprocess.run([*command, "-I", BUILD / "include", "-"], input=PROGRAM, text=True, check=True)

    def test_the_settings_page_is_current(self) -> None:
        page = output(BUILD / "bin/tutti", "env", "--markdown")
        current = page == (SOURCE / "docs/settings.md").read_text()
        self.assertTrue(current, "run: build/bin/tutti env --markdown > docs/settings.md")

    def test_the_compatibility_page_is_complete(self) -> None:
        listed = set(re.findall(r"`(\w+)`", (SOURCE / "docs/compatibility.md").read_text()))
        settings = re.findall(r"^NCCL_\w+", output(BUILD / "bin/tutti", "env"), re.MULTILINE)
        self.assertEqual({name for name in NAMES + settings if not name.startswith("tutti")} - listed, set())

    def test_env_reports_mistakes(self) -> None:
        for name, value, status, text in [
            ("TUTTI_TIMEOUT", "1.50", 0, "# Set in the environment.\nTUTTI_TIMEOUT=1.5\n"),
            ("TUTTI_KEY", "swordfish", 0, "TUTTI_KEY=(set)"),
            ("TUTTI_KEY", "(set)", 1, "must be the secret itself"),
            ("TUTTI_TIMEOUT", "soon", 1, '"soon"'),
            ("TUTTI_TIMOUT", "1", 1, "Did you mean TUTTI_TIMEOUT?"),
            ("NCCL_ALGO", "Spiral", 1, "Spiral"),
        ]:
            command = [str(BUILD / "bin/tutti"), "env", "--set"]
            ran = subprocess.run(command, env={name: value}, capture_output=True, text=True, check=False)
            self.assertEqual(ran.returncode, status)
            self.assertIn(text, ran.stdout + ran.stderr)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
