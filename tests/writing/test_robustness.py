"""A writer keeps all that it accepted, or stays failed; and its costs follow the size of the job."""

import contextlib
import itertools
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from interrupts import at_point

from pyloader import Dataset, Dict, Schema, SchemaError, UsageError, Writer
from pyloader.schema import infer
from pyloader.storage.encoding import encoder

from support import assert_same, write


def row(i, width):
    return {"id": i, **{f"c{k}": None if (i + k) % 7 == 3 else i for k in range(width)}}


def fill(writer, width, accepted):
    """Goes on after an interrupt, as a user would."""
    for first in range(0, 12, 3):
        rows = [row(i, width) for i in range(first, first + 3)]
        for part in ([rows[0]], rows[1:]):
            with contextlib.suppress(KeyboardInterrupt):
                if len(part) == 1:
                    writer.write(part[0])
                else:
                    writer.write_batch({key: [one[key] for one in part] for key in part[0]})
                accepted += part
    with contextlib.suppress(KeyboardInterrupt):
        writer.close()
    writer.close()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("width, chunk_bytes", [(2, 100), (2, 10**6), (20, 800)])
def test_an_interrupt_loses_no_accepted_row(tmp_path, width, chunk_bytes):
    folders = (tmp_path / str(number) for number in itertools.count())

    def trial(point):
        """Whether it was interrupted, and whether the dataset was published."""
        writer, accepted, fired = Writer(folder := next(folders), chunk_bytes=chunk_bytes, durable=False), [], []
        try:
            with at_point(point) as fired:
                fill(writer, width, accepted)
                sys.setprofile(None)
        except KeyboardInterrupt:  # In the test's own code.
            writer.abort()
            return True, False
        except UsageError:
            for call in (lambda: writer.write(row(0, width)), lambda: writer.write_batch({"id": [0]}), writer.close):
                with pytest.raises(UsageError, match="interrupted"):
                    call()
            return True, False
        stored = Dataset(folder)[:]
        assert stored == [row(i, width) for i in sorted({one["id"] for one in stored})], fired
        assert [one for one in accepted if one not in stored] == [], fired
        return bool(fired), True

    trial(-1)
    points = next(count for count in itertools.count(0, 2000) if not trial(count)[0])
    outcomes = [trial(point) for point in random.Random(0).sample(range(points), 400)]
    assert outcomes.count((True, True)) > 50 and outcomes.count((True, False)) > 50


def test_a_close_that_failed_says_so_again(tmp_path, monkeypatch):
    writer = Writer(tmp_path)
    writer.write(1)
    monkeypatch.setattr("os.replace", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        writer.close()
    for _ in range(2):
        with pytest.raises(UsageError, match="may have published nothing"):
            writer.close()
        writer.abort()


@pytest.mark.slow
def test_threads_can_share_a_writer(tmp_path):
    def add(first):
        for i in range(first, first + 300, 3):
            writer.write({**row(i, 20), "x": np.full(i % 5, i, ">i4")})
            rows = [{**row(n, 20), "x": np.full(n % 5, n, "i4")} for n in (i + 1, i + 2)]
            writer.write_batch({key: [one[key] for one in rows] for key in rows[0]})

    with Writer(tmp_path, chunk_bytes=3000, durable=False) as writer, ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(0, 1200, 300)))
    stored = sorted(Dataset(tmp_path), key=lambda one: one["id"])
    assert [one.pop("x").tolist() for one in stored] == [[i] * (i % 5) for i in range(1200)]
    assert stored == [row(i, 20) for i in range(1200)]


VALUES = [None, 1, 2.5, 2**60, "a", [], [1], [None], {"a": 1}, {"a": None}, (1,)]
cells = st.dictionaries(st.integers(0, 3), st.sampled_from(VALUES), max_size=2)


@pytest.mark.slow
@given(st.lists(st.tuples(cells, st.one_of(st.none(), cells)), min_size=1, max_size=8), st.sampled_from([200, 10**6]))
def test_fields_that_widen_apart_give_what_the_whole_would(tmp_path_factory, changes, chunk_bytes):
    def wide(changed):
        return {f"c{k}": changed.get(k, None if k % 2 else 0) for k in range(18)}

    def outcome():
        refused = []
        with Writer(folder := tmp_path_factory.mktemp("data"), chunk_bytes=chunk_bytes, durable=False) as writer:
            for outer, inner in changes:
                try:
                    writer.write({**wide(outer), "inner": inner if inner is None else wide(inner)})
                except SchemaError as error:
                    refused.append(str(error).partition(",")[0])
        return refused, repr(Dataset(folder).schema), Dataset(folder)[:]

    apart = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "_MOST_FIELDS_TOGETHER", 1000)
        assert_same(apart, outcome())


@pytest.fixture
def values_seen(monkeypatch):
    """By inference in Python."""
    seen, leaf_type = [], infer._leaf_type
    monkeypatch.setattr(infer, "_leaf_type", lambda value: seen.append(None) or leaf_type(value))
    return seen


@pytest.mark.parametrize("usual, rare", [(1, None), (None, 1), (1, 0.5), ([], [1])])
def test_a_field_that_widens_costs_the_others_nothing(tmp_path, values_seen, usual, rare):
    samples = [{f"c{k}": rare if k == i else usual for k in range(200)} for i in range(200)]
    assert write(tmp_path, samples)[:] == samples and len(values_seen) < 20 * 200


def test_a_long_list_is_inferred_from_its_ends(tmp_path, values_seen):
    samples = [{"a": [None, *range(100_000)], "b": dict.fromkeys(range(100_000), "b")}]
    assert write(tmp_path / "data", samples)[:] == samples and len(values_seen) < 100
    with pytest.raises(SchemaError, match=r"\[99\]"):
        write(tmp_path / "odd", [[*range(99), "a"]])


def test_a_large_first_sample_is_not_spelled_out(tmp_path):
    sample = {"blob": bytes(1 << 24), "inner": [Dict({"a": bytearray(1 << 20)})]}
    tracemalloc.start()
    try:
        write(tmp_path, [sample])
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()


def nest(level, leaf, depth):
    return leaf if depth == 0 else level(nest(level, leaf, depth - 1))


@pytest.mark.slow
@pytest.mark.parametrize("level", [lambda x: {"a": x, "b": x}, lambda x: (x, x), lambda x: [x, x]])
def test_levels_that_share_their_children_are_refused_at_once(tmp_path, values_seen, level):
    with pytest.raises(SchemaError, match="at most"):
        write(tmp_path, [nest(level, 1, 31)])
    assert len(values_seen) < 100_000
    if not isinstance(level(0), list):
        with pytest.raises(SchemaError, match="at most"):
            Schema(nest(level, int, 31))


def test_a_dict_of_too_many_keys_is_refused_at_once(tmp_path, values_seen):
    with pytest.raises(SchemaError, match="20000 fields at most"):
        write(tmp_path, [dict.fromkeys(map(str, range(200_000)), 1)])
    assert len(values_seen) < 10


@pytest.mark.parametrize("leaf", [1, np.ones(2), [np.ones(2), np.ones((1, 1))]], ids=["number", "array", "arrays"])
@pytest.mark.parametrize("root", [lambda x: x, lambda x: {"a": x}], ids=["bare", "field"])
def test_deep_dicts_are_stored_or_refused_by_us(tmp_path, leaf, root):
    stored = 0
    for depth in range(28, 34):
        with contextlib.suppress(SchemaError):
            sample = root(nest(lambda x: {1: x}, leaf, depth))
            assert_same(write(tmp_path / str(depth), [sample], compression="lz4")[0], sample)
            stored += 1
    assert 0 < stored < 6
    with pytest.raises(SchemaError, match="each Dict takes two"):
        Writer(tmp_path / "declared", schema=nest(lambda x: Dict(int, x), int, 32))
