"""mode="resume" goes on only with the call that made the data; and on_error="skip"."""

import collections
import functools
import json
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch

import pyloader
from pyloader import CorruptDataError, Dataset, SchemaError, UsageError, WorkerError

from support import TESTS, edit_manifest, write


def resume(fn, inputs, folder, **options):
    options = {"num_workers": 0, "progress": False, "durable": False, "mode": "resume", **options}
    return pyloader.optimize(fn, inputs, folder, **options)


def test_other_inputs_are_refused(tmp_path):
    assert len(resume(str, range(10), tmp_path)) == 10
    for same in (range(10), list(range(10)), iter(range(10))):
        assert list(resume(str, same, tmp_path)) == list("0123456789")
    changed = [[*range(9), 10], [1, 0, *range(2, 10)], [0.0, *range(1, 10)]]
    for other in (range(50), range(9), range(1, 11), [], *changed):
        for inputs in (other, iter(other)):
            with pytest.raises(UsageError, match=r'other inputs.*mode="overwrite".*mode="append"'):
                resume(str, inputs, tmp_path)
    with pytest.raises(UsageError, match="asks for Schema"):
        resume(str, range(10), tmp_path, schema=bytes)
    assert len(resume(str, range(50), tmp_path, mode="overwrite")) == len(resume(str, range(50), tmp_path)) == 50
    assert len(os.listdir(tmp_path)) == 2 and Dataset(tmp_path).metadata == {}


class Scene:
    def __init__(self, number):
        self.number = number


def dispatching(number):
    (function := functools.singledispatch(str)).register(int, lambda _: number)
    return function


def test_a_change_behind_a_module_that_the_function_imports_is_refused(tmp_path, monkeypatch):
    def function(number):
        from late.steps import scaled

        return scaled(number)

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late").mkdir()
    (tmp_path / "late" / "steps.py").write_text("from . import sizes\nscaled = lambda n: n * sizes.SCALE")
    (tmp_path / "late" / "sizes.py").write_text("SCALE = 2")
    assert list(resume(function, [1], tmp_path / "data")) == list(resume(function, [1], tmp_path / "data")) == [2]
    (tmp_path / "late" / "sizes.py").write_text("SCALE = 30")
    with pytest.raises(UsageError, match="another function"):
        resume(function, [1], tmp_path / "data")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"a": [n, {"b": (1.5, None)}], "c": {"x", "y"}},
        lambda n: np.arange(6).reshape(2, 3).T + n,
        lambda n: np.array([n, "a"], object),
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: pa.table({"a": [n]}),
        lambda n: pytest.importorskip("pandas").DataFrame({"a": [n], "b": ["text"]}),
        lambda n: collections.defaultdict(list, a=[n]),
        lambda n: dict.fromkeys("ab"[:: 1 if n == 1 else -1], 0),
        dispatching,
        lambda n: Dataset(pa.table({"a": [n]})),
        lambda n: [threading.Lock(), Scene(n)],
        lambda n: functools.reduce(lambda inner, _: [inner], range(150), n),
        lambda n: lambda: n,
    ],
)
def test_values_of_any_kind_count_as_inputs_and_in_a_closure(tmp_path, make):
    def holding(value):
        return lambda _: int(value is None)

    resume(holding(make(1)), [make(1)], tmp_path)
    assert list(resume(holding(make(1)), [make(1)], tmp_path)) == [0]
    with pytest.raises(UsageError, match="other inputs"):
        resume(holding(make(1)), [make(2)], tmp_path)
    with pytest.raises(UsageError, match="another function"):
        resume(holding(make(2)), [make(1)], tmp_path)


SCRIPT = """
import argparse, dataclasses, functools, logging, os, re, sys, threading
import numpy as np, torch

options = argparse.Namespace(scale=2, rank=0)
STOP, WORD = {"a", "the"}, re.compile("w+")
LOCK, LOG, NOISE = threading.Lock(), logging.getLogger(), np.random.default_rng()
unused = 1

@functools.lru_cache
def cached(i):
    return i + 10

@torch.no_grad()
def wrapped(i, shift=3):
    return sorted([i], reverse=False)[0] + shift + cached(i)

@dataclasses.dataclass
class Model:
    weight: int = 4
    BIAS = 5

    def __call__(self, i):
        return self.inner(i) if i > 0 else self(1)

    def inner(self, i):
        return self.weight * i + self.BIAS

model, partial = Model(), functools.partial(pow, exp=6)

def make(i):
    "What it does."
    with LOCK:
        LOG.debug(os.environ.get("RANK"), NOISE.random())
    return [wrapped(i) * options.scale + len(STOP) + len(WORD.pattern) + model(j) + partial(j) for j in range(7)]
"""


def made_by(script, name="script.py"):
    exec(compile(script, name, "exec"), space := {"__name__": "__main__"})
    return space["make"]


def test_what_the_function_reads_counts_and_nothing_else(tmp_path):
    expected = list(resume(made_by(SCRIPT), range(3), tmp_path))
    harmless = [("rank=0", "rank=1"), ("unused = 1", "unused = 2"), ("What it", "How it"), ("\n@", "\n# More.\n\n@")]
    for old, new in harmless:
        assert list(resume(made_by(SCRIPT.replace(old, new), "elsewhere/copy.py"), range(3), tmp_path)) == expected
    changes = {"scale=2": "scale=1", '"the"': '"an"', "w+": "x+", "+ 10": "- 10", "shift=3": "shift=1", "= 4": "= 1"}
    changes |= {"= 5": "= 1", "Model()": "Model(1)", "weight * i": "weight + i", "exp=6": "exp=1", "(7)": "(8)"}
    for old, new in (*changes.items(), ("reverse=False", "key=False")):
        with pytest.raises(UsageError, match=r'another function.*pass version=.*mode="overwrite"'):
            resume(made_by(SCRIPT.replace(old, new)), range(3), tmp_path)


def test_a_large_mapped_array_counts_by_a_sample(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=1 << 26)
    for _ in range(2):
        assert list(resume(lambda i: int(tokens[i]), range(2), tmp_path / "data")) == [0, 0]
    tokens[0] = 1
    with pytest.raises(UsageError, match="another function"):
        resume(lambda i: int(tokens[i]), range(2), tmp_path / "data")


def test_a_function_that_fills_a_cache_is_still_the_same(tmp_path):
    seen = {}
    for _ in range(2):
        assert list(resume(lambda i: seen.setdefault(i, i), range(3), tmp_path)) == [0, 1, 2]


def test_a_version_stands_for_the_function(tmp_path):
    resume(str, range(3), tmp_path, version="1")
    assert list(resume(float, range(3), tmp_path, version="1")) == ["0", "1", "2"]
    for version in (None, 1, "2", ("1",)):
        with pytest.raises(UsageError, match=r"another function.*pass version='1'"):
            resume(str, range(3), tmp_path, version=version)
    with pytest.raises(UsageError, match="other inputs"):
        resume(str, range(4), tmp_path, version="1")


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_mended_function_does_not_join_the_old_ones_rows(tmp_path, num_workers):
    def broken(i):
        return 1.0 + 0 / (i - 6)

    with pytest.raises(WorkerError):
        resume(broken, range(10), tmp_path, num_workers=num_workers)
    for inputs in (range(50), range(20, 30)):
        with pytest.raises(UsageError, match="other inputs"):
            resume(broken, inputs, tmp_path)
    with pytest.raises(UsageError, match="another function") as caught:
        resume(lambda i: 2.0, range(10), tmp_path)
    vouched = resume(lambda i: 2.0, range(10), tmp_path, version=str(caught.value).split("'")[-2])
    assert (vouched[0], vouched[6]) == (1.0, 2.0) or num_workers
    assert len(vouched) == 10


def test_a_function_that_made_nothing_may_be_mended(tmp_path):
    write(tmp_path, [7])
    with pytest.raises(WorkerError):
        resume(lambda i: i.typo, range(3), tmp_path, mode="append")
    assert list(resume(abs, range(3), tmp_path)) == [7, 0, 1, 2]


def test_data_without_a_record_opens_and_a_damaged_record_does_not(tmp_path):
    identity = resume(str, range(3), tmp_path).identity
    write(tmp_path, [], mode="append")
    with pytest.raises(UsageError, match="other inputs"):
        resume(str, range(4), tmp_path)
    edit_manifest(tmp_path, lambda data: data["made_by"].update(skipped=[1]))
    with pytest.raises(CorruptDataError, match="made_by"):
        resume(str, range(3), tmp_path)
    edit_manifest(tmp_path, lambda data: data.pop("made_by"))
    assert resume(float, range(50), tmp_path).identity == identity


@pytest.mark.slow
def test_the_same_script_on_other_ranks_and_in_other_folders(tmp_path):
    """All at once, each with another order of its sets. The last has another helper, which it imports as it runs."""
    main = """
        import pyloader
        def outer(words):
            import helper
            return make(len(words)) + [helper.VALUE, int("a" in {"a", "b", "c"})]
        inputs = ({str(n) for n in range(i)} for i in range(9))
        print(len(pyloader.optimize(outer, inputs, sys.argv[1], mode="resume", num_workers=1, progress=False)))
        open(sys.path[0] + "/helper.py", "w").write("VALUE = 2") if sys.stdin.readline() else sys.exit()
        pyloader.optimize(outer, [], sys.argv[1], mode="resume")
    """
    jobs = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        (folder / "helper.py").write_text("VALUE = 1")
        (folder / "main.py").write_text(SCRIPT.replace("rank=0", f"rank={rank}") + textwrap.dedent(main))
        environment = {**os.environ, "RANK": str(rank), "PYTHONHASHSEED": str(rank), "PYTHONPATH": str(TESTS.parent)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "main.py", tmp_path / "data"]
        jobs.append(subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes))
    assert [job.stdout.readline() for job in jobs] == ["9\n"] * 2
    assert "Error" not in jobs[0].communicate()[1] and "another function" in jobs[1].communicate("go\n")[1]


@pytest.mark.parametrize(("num_workers", "chunk_bytes"), [(0, 30), (2, "1MB")])
def test_skipping_leaves_out_all_of_a_failing_input(tmp_path, capsys, monkeypatch, num_workers, chunk_bytes):
    def make(i):
        yield from (10 * i + n for n in range(i % 7))
        if i % 5 == 3:
            raise OSError(f"cannot read {i}")
        yield "text" if i == 20 else 10 * i + 9

    monkeypatch.setattr("pyloader.writing.optimize_workers._TASKS", 3)
    options = {"on_error": "skip", "schema": int, "num_workers": num_workers, "chunk_bytes": chunk_bytes}
    failing = [3, 8, 13, 18, 20, 23, 28]
    for _ in range(2):
        dataset = resume(make, range(30), tmp_path, **options)
        assert list(dataset) == [sample for i in range(30) if i not in failing for sample in make(i)]
        assert dataset.skipped == failing and dataset.skipped[1].reason == "OSError: cannot read 8"
        assert "lacks 7 inputs that failed" in capsys.readouterr().err
    assert [
        number for number, _ in json.loads((tmp_path / "manifest.json").read_text())["made_by"]["skipped"]
    ] == failing
    with pytest.raises(UsageError, match='lacks 7 inputs, by on_error="skip"'):
        resume(make, range(30), tmp_path)


def test_what_skipping_does_not_hide(tmp_path):
    with pytest.raises(WorkerError, match=r"failed on all 3 inputs. The first: AttributeError"):
        resume(lambda i: i.typo, range(3), tmp_path / "a", on_error="skip")
    with pytest.raises(SchemaError, match="expected int, found str"):
        resume(lambda i: i, [1, "a"], tmp_path / "a", on_error="skip")
    with pytest.raises(UsageError, match="on_error must be one of"):
        resume(str, [1], tmp_path, on_error="ignore")


def test_a_failed_call_can_go_on_by_skipping(tmp_path):
    with pytest.raises(WorkerError):
        resume(int, ["1", "x", "3"], tmp_path)
    assert list(resume(int, ["1", "x", "3"], tmp_path, on_error="skip")) == [1, 3]
