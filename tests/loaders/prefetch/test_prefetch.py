"""`prefetch` gives what a plain loop over its source would."""

import contextvars
import gc
import itertools
import pickle
import sqlite3
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from pyloader import Loader, UsageError, prefetch

from odd_batches import OddBatches
from own_code import OnlyIter, our_threads
from support import ids_of

DEPTHS = pytest.mark.parametrize("depth", [0, 1, 4])


class TestOddBatches(OddBatches):
    @pytest.fixture
    def device(self):
        return torch.device("cpu")


class Counting:
    """Stateful, and changes its one state dict in place."""

    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        while self.state["next"] < 10:
            self.state["next"] += 1
            yield self.state["next"] - 1
        self.state["next"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


def wait_for(condition):
    while not condition():
        time.sleep(0.001)


@DEPTHS
def test_every_kind_of_source(depth):
    class OnlyGetItem:
        def __getitem__(self, index):
            return [5, None][index]

    def run(source):
        return list(itertools.islice(prefetch(source, "cpu", depth=depth), 4))

    assert run(OnlyIter()) == run(itertools.count(1)) == run(i for i in range(1, 5)) == [1, 2, 3, 4]
    assert (run([]), run(OnlyGetItem())) == ([], [5, None])


def test_len_and_state_only_if_the_source_has_them():
    assert len(prefetch(range(5))) == 5 and len(prefetch(range(5), batch_size=2)) == 3
    assert not hasattr(prefetch(OnlyIter()), "__len__") and not hasattr(prefetch(range(5)), "state_dict")
    assert hasattr(prefetch(Counting()), "load_state_dict")
    assert not hasattr(prefetch(Counting(), track_state=False), "state_dict")


def test_loops_again_and_pickles():
    batches = prefetch(OnlyIter(), "cpu")
    assert list(batches) == list(batches) == list(pickle.loads(pickle.dumps(batches))) == [1, 2, 3, 4]
    assert list(zip(batches, batches, strict=True)) == [(i, i) for i in (1, 2, 3, 4)]


def test_grouping():
    def refilling():
        array = np.zeros(1, np.int64)
        for i in range(5):
            array[0] = i
            yield {"x": array}

    assert [batch.tolist() for batch in prefetch(OnlyIter(), batch_size=2)] == [[1, 2], [3, 4]]
    assert [batch["x"].tolist() for batch in prefetch(refilling(), batch_size=3)] == [[[0], [1], [2]], [[3], [4]]]
    assert list(prefetch(OnlyIter(), batch_size=3, collate_fn=sum)) == [6, 4]
    assert list(prefetch(OnlyIter(), collate_fn=str)) == ["1", "2", "3", "4"]


def test_copy_false_passes_host_tensors_through():
    tensor = torch.ones(3)
    assert next(iter(prefetch([tensor], "cpu", copy=False))) is tensor


@DEPTHS
def test_an_exception_arrives_in_order_with_its_traceback(depth):
    def faulty_source():
        yield from range(5)
        raise KeyError("in the source")

    for options, expected in (({}, [0, 1, 2, 3, 4]), ({"batch_size": 3, "collate_fn": list}, [[0, 1, 2], [3, 4]])):
        seen = []
        with pytest.raises(KeyError, match="in the source") as caught:
            seen.extend(prefetch(faulty_source(), depth=depth, **options))
        assert seen == expected and not our_threads()
        assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "faulty_source"


@pytest.mark.parametrize("depth", [0, 2])
def test_which_thread_does_what(depth):
    calls = []

    class Source:
        def __iter__(self):
            calls.append(threading.get_ident())
            return self.rows()

        def rows(self):
            database = sqlite3.connect(":memory:")  # It refuses any thread but the one that opened it.
            try:
                while True:
                    yield database.execute("select 1").fetchone(), threading.get_ident()
            finally:
                database.close()
                calls.append("closed")

    loop = iter(prefetch(Source(), depth=depth))
    assert not calls and not our_threads()
    assert (next(loop)[1] == threading.get_ident()) == (depth == 0)
    del loop
    assert calls == [threading.get_ident(), "closed"] and not our_threads()


def test_reads_no_further_ahead_than_depth():
    pulled = []
    loop = iter(prefetch((pulled.append(i) for i in itertools.count()), depth=3))
    next(loop)
    wait_for(lambda: len(pulled) >= 4)
    loop.close()
    assert len(pulled) == 4


def test_items_made_ahead_are_freed_when_the_loop_is_left():
    class Item:
        pass

    alive = weakref.WeakSet()

    class Source:
        def __iter__(self):
            while True:
                alive.add(item := Item())
                yield item

    batches = prefetch(Source(), depth=4)
    gc.disable()
    try:
        loop = iter(batches)
        next(loop)
        wait_for(lambda: len(alive) >= 4)
        del loop
        assert not alive
    finally:
        gc.enable()


@DEPTHS
def test_state_is_that_of_the_last_item_handed_over(depth):
    for steps in range(11):
        batches = prefetch(Counting(), depth=depth)
        seen = list(itertools.islice(batches, steps))
        state = batches.state_dict()
        assert state == {"next": steps}
        for resumed in (prefetch(Counting(), depth=depth), batches):
            resumed.load_state_dict(state)
            assert seen + list(resumed) == list(range(10))
            assert resumed.state_dict() == {"next": 0}


def test_around_our_own_loader(records):
    batches = prefetch(Loader(records, 100, shuffle=True, device="cpu"))
    batches.set_epoch(3)
    first = ids_of(itertools.islice(batches, 4))
    loader = Loader(records, 7, shuffle=True)
    loader.load_state_dict(batches.state_dict())
    assert loader.epoch == 3 and sorted(first + ids_of(loader)) == list(range(1003))


@pytest.mark.parametrize("persistent", [False, True])
def test_around_a_dataloader_with_workers(persistent):
    batches = prefetch(DataLoader(range(40), 4, num_workers=2, persistent_workers=persistent))
    for _ in range(3):
        assert next(iter(batches)).tolist() == [0, 1, 2, 3]
        assert torch.cat(list(batches)).tolist() == list(range(40))


def test_the_source_sees_the_callers_gradient_mode_and_context():
    variable = contextvars.ContextVar("variable")
    variable.set("set")

    def source():
        yield torch.is_grad_enabled(), torch.is_inference_mode_enabled(), variable.get()

    assert list(prefetch(source())) == [(True, False, "set")]
    with torch.no_grad():
        assert list(prefetch(source())) == [(False, False, "set")]
    with torch.inference_mode():
        assert list(prefetch(source())) == [(False, True, "set")]


def test_a_torch_that_was_built_for_no_accelerator(monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda check_available=False: None)
    assert list(prefetch(range(3))) == [0, 1, 2]


def test_stats_name_the_bottleneck():
    batches = prefetch(time.sleep(0.02) for _ in range(5))
    list(batches)
    stats = batches.stats()
    assert (stats["batches"], stats["bottleneck"]) == (5, "source") and stats["source_seconds"] >= 0.1
    assert {"stage_seconds", "copy_seconds", "wait_seconds"} < set(stats)


def test_bad_arguments():
    cycle = []
    cycle.append(cycle)
    for call, message in [
        (lambda: prefetch(5), "something to loop over"),
        (lambda: prefetch([], "cuda:99"), "not there"),
        (lambda: prefetch([], depth=-1), "depth must be"),
        (lambda: list(prefetch([{"a": {"b": 1}}], keep_on_host=["b"])), r"names 'b'.*paths are: a\.b"),
        (lambda: list(prefetch([cycle])), "contain itself"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
