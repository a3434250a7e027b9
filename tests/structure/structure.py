"""Checks that the library has no call cycle between files, no type tag defined twice and no call against its layers.

Usage: structure.py SOURCE_ROOT BUILD_DIRECTORY

A file calls another if its object refers to a function or a variable that the other defines.
"""

import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ENGINES = {"host", "gpu"}
FRONT = {"api", "core"}
LOWER = {"transport", "mem", "topo", "bootstrap", "diag", "rma"}

# Every directory of src/ with host code has a row. From each engine, FRONT may use only its one table of operations.
MAY_NOT_CALL = {
    "api": set(),
    "core": {"api"},
    "gpu": FRONT,
    "host": FRONT | {"gpu"},
    "bootstrap": FRONT | ENGINES,
    "diag": FRONT | ENGINES,
    "rma": FRONT | ENGINES | {"plan", "mem"},
    "transport": FRONT | ENGINES | {"plan", "rma"},
    "mem": FRONT | ENGINES | {"plan", "transport"},
    "topo": FRONT | ENGINES | {"plan", "transport"},
    "plan": FRONT | ENGINES | LOWER,
    "launch": FRONT | ENGINES | LOWER | {"plan"},
    "reduce": FRONT | ENGINES | LOWER | {"plan"},
    "base": FRONT | ENGINES | LOWER | {"plan", "reduce"},
}

COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL)
TAG_DEFINITION = re.compile(
    r"\b(?:struct|union|enum)\s+(?:__attribute__\s*\(\([^{};]*\)\)\s*)?(\w+)[\s\\]*(?::[\w\s]+)?\{"
)


def objects(source, build):
    """Maps each file of src/ to its object. Only the build's own list leaves out the objects of deleted files."""
    found = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        output = Path(entry["directory"], words[words.index("-o") + 1]).resolve()
        file = Path(entry["directory"], entry["file"]).resolve()
        if file.is_relative_to(source) and output.is_relative_to(build / "src"):
            if not output.exists():
                sys.exit(f"{output} is missing: build the library first")
            found[str(file.relative_to(source))] = output
    if not found:
        sys.exit(f"{build} compiles no file of {source}")
    return found


def read_calls(files):
    """Returns the symbols of each (caller, callee) pair, and the names of all functions."""
    owners, functions, uses = {}, set(), []
    for file, path in files.items():
        table = subprocess.run(["nm", "-gP", path], check=True, stdout=subprocess.PIPE, text=True).stdout
        for name, kind, *_ in map(str.split, table.splitlines()):
            if kind in "Uwv":
                uses.append((file, name))
            else:
                owners[name] = file
            if kind in "TWi":
                functions.add(name)
    calls = defaultdict(list)
    for file, name in sorted(uses):
        if name in owners:
            calls[file, owners[name]].append(name)
    return dict(sorted(calls.items())), functions


def describe(calls):
    return "".join(f"\n  {caller} -> {callee}: {' '.join(names)}" for (caller, callee), names in calls.items())


def cycles(files, calls):
    reach = {file: {callee for caller, callee in calls if caller == file} for file in files}
    for middle in files:
        for file in files:
            if middle in reach[file]:
                reach[file] |= reach[middle]
    components = {tuple(sorted(other for other in reach[file] if file in reach[other])) for file in files}
    for members in sorted(components - {()}):
        inside = {pair: names for pair, names in calls.items() if set(pair) <= set(members)}
        yield f"call cycle among {len(members)} files:{describe(inside)}"


def repeated_tags(source):
    places = defaultdict(list)
    for path in sorted(source.rglob("*.[ch]")):
        code = COMMENT_OR_LITERAL.sub(lambda match: " " + "\n" * match[0].count("\n"), path.read_text())
        for match in TAG_DEFINITION.finditer(code):
            line = code.count("\n", 0, match.start()) + 1
            places[match[1]].append(f"{path.relative_to(source)}:{line}")
    for tag, lines in sorted(places.items()):
        if len(lines) > 1:
            yield f"tag {tag} is defined {len(lines)} times: {' '.join(lines)}"


def layer(file):
    return file.split("/")[0]


def between(calls, callers, callee):
    return {pair: names for pair, names in calls.items() if layer(pair[0]) in callers and layer(pair[1]) == callee}


def calls_against_layers(files, calls, functions):
    for directory in sorted({layer(file) for file in files} - MAY_NOT_CALL.keys()):
        yield f"{directory}/ is not a layer: it has no row in MAY_NOT_CALL"
    for caller, callees in MAY_NOT_CALL.items():
        for callee in sorted(callees):
            if found := between(calls, {caller}, callee):
                yield f"{caller}/ may not call {callee}/:{describe(found)}"
    for engine in sorted(ENGINES):
        found = between(calls, FRONT, engine)
        used = set().union(*found.values())
        if len(used) > 1 or used & functions:
            yield f"api/ and core/ may use only one table of operations from {engine}/:{describe(found)}"


def main():
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    source, build = Path(sys.argv[1], "src").resolve(), Path(sys.argv[2]).resolve()
    files = objects(source, build)
    calls, functions = read_calls(files)
    faults = [*cycles(files, calls), *repeated_tags(source), *calls_against_layers(files, calls, functions)]
    print(*faults, f"{len(files)} files, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
