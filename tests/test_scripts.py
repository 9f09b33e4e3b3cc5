"""The pins that ./run installs under, the runner of the GPU check, and what the tests themselves rest on."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess

import pytest

from scripts import environment, gpu_check, minimums
from scripts.gpu_check import Part, Verdict

from support import TESTS, python, run_python


def names(pins):
    return {environment.name_of(pin) for pin in pins if not pin.startswith("#")}


def test_the_pins_name_releases_and_no_index():
    for path in (environment.PINS, minimums.MINIMUM_PINS):
        text = path.read_text()
        assert "://" not in text and all(re.match(r"#|[\w.-]+==[\w.]+( ;|$)", line) for line in text.splitlines())


def test_the_minimums_that_are_tested_are_those_declared():
    declared = re.search(r"^dependencies = \[(.*?)^\]", (environment.ROOT / "pyproject.toml").read_text(), re.S | re.M)
    pinned = dict(re.findall(r"^(.*)==(.*)", minimums.MINIMUM_PINS.read_text(), re.M))
    for requirement in re.findall(r'"(.*)"', declared[1]):
        name, lowest = requirement.partition(";")[0].split(">=")
        assert f"{pinned[environment.name_of(name)]}.".startswith(f"{lowest}."), requirement


def test_a_torch_of_the_users_own_stays_and_its_stack_is_unpinned():
    torch = importlib.metadata.distribution("torch")
    everything, beside = map(environment.pins_beside, (None, torch))
    stack = {"torchvision", "triton", "sympy", "mpmath", "nvidia-cublas", "cuda-toolkit"}
    assert stack <= names(everything) and not stack & names(beside) and {"litdata", "torchmetrics"} <= names(beside)
    assert [pin for pin in beside if environment.name_of(pin) == "torch"] == [f"torch=={torch.version}"]


def part(code, failure=Verdict.BROKEN, seconds=60):
    return Part("a part", seconds, ["-c", code], failure)


def checked(parts, folder):
    status = gpu_check.check(parts, folder, os.environ, gpu_check.Report(folder), gpu_check.SECONDS)
    return status, {result["part"]: result["verdict"] for result in json.loads((folder / "results.json").read_text())}


def test_the_gpu_check_goes_on_and_writes_each_result_as_it_ends(tmp_path):
    parts = {
        "wrong": part("exit('its message')", Verdict.WRONG),
        "crashed": part("import os; os.kill(os.getpid(), 9)", Verdict.WRONG),
        "hung": part("import time; time.sleep(600)", seconds=0.5),
        "slow": part(f"exit({Verdict.MISSED.value})"),
        "last": part("text = open('report.txt').read(); assert 'its message' in text and 'MISSED' in text"),
    }
    verdicts = {"wrong": "WRONG", "crashed": "BROKEN", "hung": "BROKEN", "slow": "MISSED", "last": "PASSED"}
    assert checked(parts, tmp_path) == (1, verdicts)


@pytest.mark.parametrize(("verdict", "status"), [(Verdict.SKIPPED, 0), (Verdict.MISSED, 3), (Verdict.WRONG, 1)])
def test_its_exit_status_tells_a_missed_target_from_a_wrong_result(tmp_path, verdict, status):
    assert checked({"one": part(f"exit({verdict.value})"), "other": part("")}, tmp_path)[0] == status


def test_in_ci_a_test_cannot_skip_for_a_missing_package(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_a.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    (tmp_path / "test_b.py").write_text("import pytest\ndef test(): pytest.importorskip('no_such_package')")
    command = [*python(), "-m", "pytest", "-q", "--continue-on-collection-errors", f"-o=pythonpath={TESTS}"]
    for variables, ending in [({"CI": ""}, "2 skipped"), ({"CI": "1"}, "1 failed, 1 error")]:
        done = subprocess.run(command, cwd=tmp_path, env={**os.environ, **variables}, capture_output=True, text=True)
        assert done.stdout.splitlines()[-1].startswith(ending), done.stdout


def test_a_forked_python_starts_and_ends_as_a_new_one():
    draws = """
        import atexit, numpy, random, torch
        atexit.register(print, torch.rand(1).item(), numpy.random.rand(), random.random())
    """
    first, second = (run_python(draws).stdout.split() for _ in range(2))
    assert len({*first, *second}) == 6
    for code, status in [("1 / 0", 1), ("exit(7)", 7), ("import os; os.abort()", -6)]:
        assert subprocess.run([*python(), "-c", code], capture_output=True).returncode == status
