"""Holds the build to what each release offered. README.md describes the files."""

import csv
import inspect
import itertools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import tutti_ccl

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ["BUILD"]).resolve()
ENVIRONMENT = {
    **{name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONPATH")},
    "PATH": f"{BUILD}/bin:{os.environ['PATH']}",
    "PYTHONDONTWRITEBYTECODE": "1",
    "TUTTI_DEVICE": "host",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_CONF_FILE": os.devnull,
}
REPORT = [sys.executable, "-m", "tutti_ccl.report"]
HEADER_MACROS = """
#define TYPE(name, ...) __builtin_types_compatible_p(__typeof__(name), __VA_ARGS__)
#define FIELD(type, field, offset, bytes) (offsetof(type, field) == offset && sizeof((type *)0)->field == bytes)
"""


def released(name):
    paths = sorted(HERE.glob(f"*/{name}"))
    assert paths, f"no release has {name}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


def lines(path):
    found = [line for line in path.read_text().splitlines() if line and not line.startswith("# ")]
    assert found, f"{path} is empty"
    return found


def cases(path):
    for line in lines(path):
        given, _, expected = line.partition(" => ")
        pieces = re.split(r"\{(.*?)\}", given)
        for chosen in itertools.product(*(piece.split("|") if i % 2 else [piece] for i, piece in enumerate(pieces))):
            yield "".join(chosen), expected.replace("$1", "".join(chosen[1:2]))


def run(*command, cwd=None, input="", **variables):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=cwd, input=input, env=ENVIRONMENT | variables, timeout=120, **merged)


def output(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def assert_none(lost):
    assert not lost, "\n".join(["these were released, and no longer hold:", *lost])


@pytest.mark.parametrize("library", ["libtutti.so", "libnccl.so.2", "librccl.so.1"])
@released("exports.txt")
def test_exports(path, library):
    exported = output("nm", "-Dj", "--defined-only", BUILD / "lib" / library).split()
    assert_none([name for name in lines(path) if name not in exported])


@pytest.mark.parametrize("bitcode", ["libnccl_device.bc", "librccl_device.bc"])
@released("device_exports.txt")
def test_device_exports(path, bitcode):
    nm = output(os.environ["CLANG"], "-print-prog-name=llvm-nm").strip()
    exported = output(nm, "-gj", "--defined-only", BUILD / "lib" / bitcode).split()
    assert_none([name for name in lines(path) if name not in exported])


@released("headers.txt")
def test_headers(path):
    program = HEADER_MACROS
    for line in lines(path):
        if line.startswith("#include"):
            program += f"{line}\n"
        elif line.startswith("defined("):
            program += f"#if !{line}\n#error {line}\n#endif\n"
        else:
            program += f'_Static_assert({line}, "{line}");\n'
    output("cc", "-xc", "-fsyntax-only", "-DTUTTI_NO_GPU_HEADERS", "-I", BUILD / "include", "-", input=program)


@released("settings.txt")
def test_settings(path):
    lost = []
    for setting, shown in cases(path):
        name, value = setting.split("=", 1)
        result = run("tutti", "env", "--set", **{name: value})
        if result.returncode or f"{name}={shown or value}" not in result.stdout.splitlines():
            lost.append(f"{setting}\n{result.stdout}")
    assert_none(lost)


@released("commands.txt")
def test_commands(path, tmp_path):
    shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True)
    lost = []
    for command, text in cases(path):
        result = run(
            "bash",
            "-ec",
            f'tutti-report() {{ "$0" -m tutti_ccl.report "$@"; }}; {command}',
            sys.executable,
            cwd=tmp_path,
        )
        if result.returncode or text not in " ".join(result.stdout.split()):
            lost.append(f"{command} => {text}\n{result.stdout[-500:]}")
    assert_none(lost)


def takes_the_same_calls(new, old):
    """The old arguments keep their names, defaults and positions, and a call need give no others."""
    new, old = (inspect.signature(function).parameters for function in (new, old))
    positional = [[name for name, p in each.items() if p.kind == p.POSITIONAL_OR_KEYWORD] for each in (new, old)]
    required = [{name for name, p in each.items() if p.default is p.empty} for each in (new, old)]
    return (
        positional[0][: len(positional[1])] == positional[1]
        and required[0] <= required[1]
        and all(name in new and p.default in (p.empty, new[name].default) for name, p in old.items())
    )


def lost_names(prefix, stub, real):
    for name, old in stub.items():
        new = getattr(real, name, None)
        if inspect.isfunction(old):
            holds = new and takes_the_same_calls(new, old)
        elif name.startswith("_") or old is typing.Literal:
            continue
        elif inspect.isclass(old):
            holds = new and {base.__name__ for base in old.__mro__} <= {base.__name__ for base in new.__mro__}
            yield from lost_names(f"{prefix}.{name}", vars(old), new)
        else:
            holds = new is not None and set(typing.get_args(old)) <= set(typing.get_args(new))
        if not holds:
            yield f"{prefix}.{name}"


@released("tutti_ccl.pyi")
def test_python(path):
    assert_none(list(lost_names("tutti_ccl", runpy.run_path(str(path)), tutti_ccl)))


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@released("results.csv")
def test_results(path, tmp_path):
    output(*REPORT, *sorted(path.with_name("results").iterdir()), "--csv", "now.csv", cwd=tmp_path)
    then, now = rows(path), rows(tmp_path / "now.csv")
    assert [{title: row[title] for title in then[0]} for row in now] == then


def events(path):
    """Without the fields that differ from run to run."""

    def steady(fields):
        return {key: type(value) if key in ("pid", "ts", "job") else value for key, value in fields.items()}

    return json.loads(path.read_text(), object_hook=steady)


@released("trace.json")
def test_trace(path, tmp_path):
    output(sys.executable, path.with_name("traced.py"), TUTTI_TRACE_FILE=tmp_path / "now.json")
    assert events(tmp_path / "now.json") == events(path)


@released("nccl.conf")
def test_configuration_file(path):
    shown = output("env", "-i", f"NCCL_CONF_FILE={path}", BUILD / "bin/tutti", "env", "--set")
    settings = [line for line in lines(path) if not line.startswith("NCCL_CONF_FILE=")]
    assert_none([line for line in settings if f"# Set in {path}.\n{line}\n" not in shown])
