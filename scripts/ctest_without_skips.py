#!/usr/bin/env python3
"""Runs ctest with the given arguments, and fails if a test, or a case inside one, is skipped and needs no hardware.

After a failed run, it repeats the failed cases.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

# Each pattern matches the whole of "TEST" or of "TEST: THE LINE THAT REPORTS A CASE".
NEED_HARDWARE = [
    r"reduce_avx2",
    r"reduce_avx512",
    r"device_api_pytest: SKIPPED \S+::test_on_gpu\[\S+ - Skipped: there is no such GPU",
]

# pytest, cmocka and the project's own runners print SKIPPED for a case, and unittest gives a count.
SKIPPED_CASE = re.compile(r"^.*(?:\bSKIPPED\b|\bskipped=[1-9]).*$", re.MULTILINE)
# The project's runners print FAILED for a case, and then what it wrote.
FAILED_CASE = re.compile(r"^FAILED: .*(?:\n(?!ok: ).*){0,8}", re.MULTILINE)
MOST_REPEATED = 3


def failed_cases(report: Path) -> Iterator[str]:
    for test in ElementTree.parse(report).iter("testcase"):
        if test.attrib["status"] == "fail":
            cases = FAILED_CASE.findall(test.findtext("system-out", ""))
            yield from (f"{test.attrib['name']}: {case}" for case in cases[:MOST_REPEATED])


def skips(report: Path) -> Iterator[str]:
    for test in ElementTree.parse(report).iter("testcase"):
        name = test.attrib["name"]
        if test.attrib["status"] == "run":
            yield from (f"{name}: {line}" for line in SKIPPED_CASE.findall(test.findtext("system-out", "")))
        else:
            yield name


def main() -> int:
    environment = os.environ | {"PYTEST_ADDOPTS": "-rfEs --no-fold-skipped --color=no"}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        # By default the report has only the first kilobyte of what a passing test printed.
        command = ["ctest", "--output-junit", str(report), "--test-output-size-passed", str(2**30), *sys.argv[1:]]
        if status := subprocess.run(command, env=environment, check=False).returncode:
            # A failed case may lie among hundreds that passed, and a log that is shortened keeps its end.
            if report.exists():
                print(*failed_cases(report), sep="\n")
            return status
        unlisted = [skip for skip in skips(report) if not re.fullmatch("|".join(NEED_HARDWARE), skip)]
    if unlisted:
        print("These were skipped, and only tests that need hardware may be:", *unlisted, sep="\n  ")
    return 1 if unlisted else 0


if __name__ == "__main__":
    sys.exit(main())
