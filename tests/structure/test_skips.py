"""Runs scripts/ctest_without_skips.py on made-up tests."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/ctest_without_skips.py"
PYTEST = f"{sys.executable} -B -m pytest -q -p no:cacheprovider"
NO_GPU = """
import pytest
@pytest.mark.parametrize("vendor", ["cuda"])
def {}(vendor): pytest.skip("there is no such GPU")
"""
UNITTEST = """
import unittest
class Cases(unittest.TestCase):
    def test_one(self): pass
    def test_two(self): self.skipTest("no")
"""
CMOCKA = """
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <cmocka.h>
static void lazy(void **state) { skip(); }
int main(void) { const struct CMUnitTest all[] = {cmocka_unit_test(lazy)}; return cmocka_run_group_tests(all, 0, 0); }
"""


def ctest(folder, name, script, properties="SKIP_RETURN_CODE 77"):
    (folder / "CTestTestfile.cmake").write_text(
        f'add_test(other true)\nadd_test({name} sh -ec "{script}")\n'
        f"set_tests_properties({name} PROPERTIES {properties})\n"
    )
    result = subprocess.run([SCRIPT, "--test-dir", folder], stdout=subprocess.PIPE, text=True, check=False)
    return result.returncode, result.stdout.partition("need hardware may be:\n")[2].strip()


def test_passes_and_failures_are_ctests(tmp_path):
    assert ctest(tmp_path, "one", "echo 8 runs: 0 failed, 0 skipped") == (0, "")
    assert ctest(tmp_path, "reduce_avx512", "false") == (8, "")


def test_a_failed_case_is_repeated_at_the_end(tmp_path):
    script = "seq -f 'ok: %g' 500; echo FAILED: two; echo the cause; seq -f 'ok: %g' 500; false"
    (tmp_path / "CTestTestfile.cmake").write_text(f'add_test(one sh -c "{script}")\n')
    result = subprocess.run([SCRIPT, "--test-dir", tmp_path], stdout=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 8 and result.stdout.endswith("one: FAILED: two\nthe cause\n")


def test_a_whole_test_is_skipped_only_for_hardware(tmp_path):
    assert ctest(tmp_path, "reduce_avx512", "exit 77") == (0, "")
    assert ctest(tmp_path, "reduce_avx512_more", "exit 77") == (1, "reduce_avx512_more")
    assert ctest(tmp_path, "one", "true", "DISABLED ON") == (1, "one")


def test_a_case_after_much_output(tmp_path):
    assert ctest(tmp_path, "one", "seq 100000; echo SKIPPED: two; seq 100000") == (1, "one: SKIPPED: two")


@pytest.mark.parametrize(("case", "status"), [("test_on_gpu", 0), ("test_on_stand_in", 1)])
def test_a_case_of_pytest(tmp_path, case, status):
    (tmp_path / "test_run.py").write_text(NO_GPU.format(case))
    result, listed = ctest(tmp_path, "device_api_pytest", PYTEST)
    assert result == status and (case in listed) == status


def test_a_case_of_unittest(tmp_path):
    (tmp_path / "test_cases.py").write_text(UNITTEST)
    assert ctest(tmp_path, "one", f"{sys.executable} -B -m unittest") == (1, "one: OK (skipped=1)")


def test_a_case_of_cmocka(tmp_path):
    (tmp_path / "cases.c").write_text(CMOCKA)
    status, listed = ctest(tmp_path, "one", "cc cases.c -lcmocka; ./a.out")
    assert status == 1 and "lazy" in listed
