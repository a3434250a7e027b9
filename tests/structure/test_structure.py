"""Runs structure.py on tiny trees, each with one fault or none."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest


def function(name, *callees):
    return (
        "".join(f"void {c}(void);" for c in callees) + f"void {name}(void) {{ {''.join(f'{c}();' for c in callees)} }}"
    )


def compile_tree(root, files):
    commands = []
    for name, text in files.items():
        source, output = root / "src" / name, root / "build/src" / f"{name}.o"
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
        if name.endswith(".c") and not name.startswith("kernels/"):
            output.parent.mkdir(parents=True, exist_ok=True)
            command = ["cc", "-o", f"src/{name}.o", "-c", str(source)]
            subprocess.run(command, cwd=root / "build", check=True)
            commands.append({"directory": str(root / "build"), "command": shlex.join(command), "file": str(source)})
    (root / "build/compile_commands.json").write_text(json.dumps(commands))


def check(root):
    command = [sys.executable, Path(__file__).with_name("structure.py"), root, root / "build"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def faults(root, files):
    compile_tree(root, files)
    result = check(root)
    *lines, summary = result.stdout.splitlines()
    assert summary.endswith(" faults") and result.returncode == bool(lines), result
    return lines


def test_a_sound_tree_passes(tmp_path):
    files = {
        "api/a.c": function("api", "core", "base"),
        "core/a.c": "extern int host_ops, gpu_ops; int core(void) { return host_ops + gpu_ops; }",
        "gpu/proxy/a.c": "const int gpu_ops = 1;" + function("gpu", "host", "plan"),
        "host/a.c": "int host_ops = 1;" + function("host", "plan", "host"),
        "plan/a.c": function("plan", "base"),
        "base/a.c": function("base", "sync"),
        "base/a.h": 'struct one { int a; }; /* struct one { */ char *s = "struct one {"; // struct one {\n',
        "base/b.h": "struct one; struct one f(void) { return (struct one){0}; } enum { A }; enum { B };",
    }
    assert faults(tmp_path, files) == []


def test_each_cycle_is_shown_with_its_own_edges(tmp_path):
    files = {
        "base/a.c": function("a", "b", "b2"),
        "base/b.c": function("b", "c") + function("b2"),
        "base/c.c": function("c", "a", "x"),
        "base/outside.c": function("outside", "a"),
        "base/x.c": "int counter;" + function("x", "y"),
        "base/y.c": "extern int counter; void y(void) { counter++; }",
    }
    assert faults(tmp_path, files) == [
        "call cycle among 3 files:",
        "  base/a.c -> base/b.c: b b2",
        "  base/b.c -> base/c.c: c",
        "  base/c.c -> base/a.c: a",
        "call cycle among 2 files:",
        "  base/x.c -> base/y.c: y",
        "  base/y.c -> base/x.c: counter",
    ]


@pytest.mark.parametrize(
    "second",
    [
        "union job { int a; };",
        "enum job { A };",
        "typedef struct job\n{ int a; } job_t;",
        "struct __attribute__((aligned(16))) job { int a; };",
        "struct outer { struct job { int a; } inner; };",
    ],
)
def test_a_tag_defined_twice(tmp_path, second):
    files = {"base/a.c": "/* One\n * job. */\nstruct job { int a; };", "kernels/b.c": second}
    assert faults(tmp_path, files) == ["tag job is defined 2 times: base/a.c:3 kernels/b.c:1"]


@pytest.mark.parametrize(
    "pair", ["core api", "diag api", "gpu core", "host gpu", "plan diag", "plan host", "mem transport", "base reduce"]
)
def test_a_call_against_the_layers(tmp_path, pair):
    caller, callee = pair.split()
    files = {f"{caller}/a.c": function("a", "b"), f"{callee}/deep/b.c": function("b")}
    assert faults(tmp_path, files) == [f"{caller}/ may not call {callee}/:", f"  {caller}/a.c -> {callee}/deep/b.c: b"]


def test_a_call_past_an_engines_table(tmp_path):
    files = {"api/a.c": function("a", "b"), "gpu/b.c": function("b")}
    assert faults(tmp_path, files) == [
        "api/ and core/ may use only one table of operations from gpu/:",
        "  api/a.c -> gpu/b.c: b",
    ]


def test_a_second_table(tmp_path):
    files = {"api/a.c": "extern int x; int *a = &x;", "core/b.c": "extern int y; int *b = &y;", "host/c.c": "int x, y;"}
    assert faults(tmp_path, files)[1:] == ["  api/a.c -> host/c.c: x", "  core/b.c -> host/c.c: y"]


def test_a_directory_without_a_rule(tmp_path):
    assert faults(tmp_path, {"misc/a.c": function("a")}) == ["misc/ is not a layer: it has no row in MAY_NOT_CALL"]


def test_a_build_that_shows_nothing_does_not_pass(tmp_path):
    compile_tree(tmp_path, {"base/a.c": function("a")})
    (tmp_path / "build/src/base/a.c.o").unlink()
    result = check(tmp_path)
    assert result.returncode == 1 and "build the library first" in result.stderr
    compile_tree(tmp_path, {})
    result = check(tmp_path)
    assert result.returncode == 1 and "compiles no file" in result.stderr
