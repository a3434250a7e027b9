"""Removes and narrows each fence of the kernels in turn, and says which of the ordering tests notices.

usage: mutate.py BUILD [FILE:LINE...]
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
FENCE = re.compile(r"(?<!#define )\b(fence|publish|store_release|load_acquire|acquire_if|tuttiAcquire|tuttiRelease)\(")
# How many scopes each takes away. Narrowing leaves nothing of a fence at device scope.
MUTATIONS = {"narrowed": 1, "removed": 2}


def fences() -> list[str]:
    sources = [*sorted((ROOT / "src/kernels").glob("*.[ch]")), ROOT / "include/tutti_device/functions.h"]
    return [
        f"{source.name}:{number}"
        for source in sources
        for number, line in enumerate(source.read_text().splitlines(), 1)
        if FENCE.search(line) and not line.startswith("#") and not source.name.startswith("intrinsics")
    ]


def run(build: str, test: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = ["ctest", "--test-dir", build, "--verbose", "--no-tests=error", "-R", f"^{test}$"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def main(build: str, chosen: list[str]) -> int:
    listing = subprocess.check_output(["ctest", "--test-dir", build, "--show-only=json-v1", "-R", "^ordering_in_"])
    reached = {}
    for test in (entry["name"] for entry in json.loads(listing)["tests"]):
        done = run(build, test, STANDIN_LIST_FENCES="1")
        if done.returncode:
            sys.exit(f"{test} fails with every fence in place")
        reached[test] = set(re.findall(r"fence at (\S+)", done.stdout))

    def noticer(fence: str, steps: int) -> str | None:
        for test in (test for test in reached if fence in reached[test]):
            if "memory ordering:" in run(build, test, STANDIN_WEAKEN=f"{fence}:{steps}").stdout:
                return test
        return None

    unnoticed = 0
    for fence in chosen or fences():
        if not any(fence in sites for sites in reached.values()):
            findings = ["no test reaches it"]
            unnoticed += 1
        else:
            tests = {name: noticer(fence, steps) for name, steps in MUTATIONS.items()}
            findings = [f"{name}: {test or 'UNNOTICED'}" for name, test in tests.items()]
            unnoticed += None in tests.values()
        print(f"{fence:20} {', '.join(findings)}", flush=True)
    return bool(unnoticed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
