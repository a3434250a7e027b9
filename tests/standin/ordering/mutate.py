"""Narrows and removes each fence of the kernels in turn, and says which of the ordering tests notices.

usage: mutate.py BUILD [FILE[:LINE]...]
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
DEVICE_API = [ROOT / "include/tutti_device" / name for name in ("functions.h", "gin.h")]
FENCE = re.compile(
    r"\b((acquire_|release_)?fence|publish|store_release|load_acquire|acquire_if|tutti(Acquire|Release))\("
)
WEAKER = {"system": ["device", "none"], "device": ["none"]}


def mutations() -> Iterator[str]:
    """Gives values of STANDIN_WEAKEN. `publish` holds a fence of each scope."""
    for source in [*sorted((ROOT / "src/kernels").glob("*.[ch]")), *DEVICE_API]:
        for number, line in enumerate(source.read_text().splitlines(), 1):
            found = FENCE.search(line)
            if not found or line.startswith("#") or source.name.startswith("intrinsics"):
                continue
            scopes = list(WEAKER) if found[1] == "publish" else ["device" if "device)" in line else "system"]
            yield from (f"{source.name}:{number}:{scope}:{weaker}" for scope in scopes for weaker in WEAKER[scope])


def tests(build: str) -> Iterator[tuple[str, list[str], dict[str, str]]]:
    """Gives each test's name, command and environment."""
    listing = subprocess.check_output(["ctest", "--test-dir", build, "--show-only=json-v1", "-R", "^ordering_in_"])
    for test in json.loads(listing)["tests"]:
        (settings,) = (entry["value"] for entry in test["properties"] if entry["name"] == "ENVIRONMENT")
        yield test["name"], test["command"], os.environ | dict(setting.split("=", 1) for setting in settings)


def notices(command: list[str], environment: dict[str, str]) -> bool:
    """Stops at the first report, without waiting for the test's other cases."""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as test:
        reported = any("memory ordering:" in line for line in test.stdout or ())
        test.kill()
    return reported


def main(build: str, chosen: list[str]) -> int:
    wanted = [each for each in mutations() if not chosen or each.startswith(tuple(f"{name}:" for name in chosen))]
    if not wanted:
        sys.exit("there is no such fence")
    unnoticed = list(wanted)
    for name, command, environment in tests(build):
        if not unnoticed:
            break
        listing = environment | {"STANDIN_LIST_FENCES": "1"}
        intact = subprocess.run(command, env=listing, capture_output=True, text=True, check=False)
        output = intact.stdout + intact.stderr
        if intact.returncode:
            sys.exit(f"{output}{name} fails with every fence in place")
        for mutation in [each for each in unnoticed if f"fence at {each.rpartition(':')[0]}\n" in output]:
            if notices(command, environment | {"STANDIN_WEAKEN": mutation}):
                unnoticed.remove(mutation)
                print(f"{mutation:36} fails {name}", flush=True)
    for mutation in unnoticed:
        print(f"{mutation:36} is UNNOTICED")
    print(f"{len(wanted) - len(unnoticed)} of {len(wanted)} mutations make a test fail")
    return bool(unnoticed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
