"""Sources that give a new loop the iterator of the last one."""

import io
import itertools
import threading
import warnings

import pytest
import torch

from pyloader import UsageError, prefetch

from own_code import OnlyIter, our_threads

DEPTHS = pytest.mark.parametrize("depth", [0, 1, 4])


@DEPTHS
@pytest.mark.parametrize("batch_size", [None, 3])
def test_items_read_ahead_from_an_iterator_wait_for_the_next_loop(depth, batch_size):
    class Plain:
        position = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.position += 1
            if self.position > 50:
                raise StopIteration
            return self.position - 1

    for source, rewinds in (((i for i in range(50)), None), (iter(range(50)), None), (Plain(), False)):
        batches, seen = prefetch(source, depth=depth, batch_size=batch_size, rewinds=rewinds), []
        for count in (1, 2, 1, 3, 1):
            seen += itertools.islice(batches, count)
            assert not our_threads()
        held = iter(batches)
        seen += [next(held), *batches]
        assert torch.hstack([torch.as_tensor(batch) for batch in seen]).tolist() == list(range(50))
        assert list(batches) == []


def test_an_item_that_was_on_its_way_at_a_break_is_not_lost():
    entered, release = threading.Event(), threading.Event()

    def source():
        yield 0
        entered.set()
        release.wait()
        yield from (1, 2)

    batches = prefetch(source())
    for _ in batches:
        entered.wait()
        break
    release.set()
    assert list(batches) == [1, 2]


@DEPTHS
def test_an_iterator_that_restarts_in_iter(depth):
    class Restarting:
        def __iter__(self):
            self.numbers = iter(range(9))
            return self

        def __next__(self):
            return next(self.numbers)

    batches = prefetch(Restarting(), depth=depth, rewinds=True)
    assert next(iter(batches)) == 0
    assert list(batches) == list(batches) == list(range(9))


class Lines:
    """Its `__iter__` changes none of its attributes."""

    def __init__(self, rewinds):
        self.file, self.rewinds, self.threads = io.StringIO("0\n1\n2\n3\n4\n"), rewinds, set()

    def __iter__(self):
        if self.rewinds:
            self.file.seek(0)
        return self

    def __next__(self):
        self.threads.add(threading.current_thread())
        return int(next(self.file))


@DEPTHS
@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("rewinds", [False, True])
@pytest.mark.parametrize("counts", [(5, 5, 5, 5), (1, 3, 9, 2), (4, 1, 1, 9)])
def test_a_source_that_is_its_own_iterator_gives_what_the_plain_loop_does(depth, declared, rewinds, counts):
    source, plain = Lines(rewinds), Lines(rewinds)
    batches = prefetch(source, depth=depth, rewinds=rewinds if declared else None)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for count in counts:
            assert list(itertools.islice(batches, count)) == list(itertools.islice(plain, count))
    assert (threading.current_thread() not in source.threads) == bool(depth and declared)
    expected = [(__file__, True)] * bool(depth and not declared)
    assert [(one.filename, "rewinds=True" in str(one.message)) for one in heard] == expected


@pytest.mark.parametrize("source, rewinds", [([1], True), (OnlyIter(), False), (iter([1]), True), (Lines(True), "yes")])
def test_rewinds_is_refused_where_it_cannot_apply(source, rewinds):
    with pytest.raises(UsageError, match="rewinds"):
        prefetch(source, rewinds=rewinds)


def test_an_iterator_that_the_source_keeps_is_not_closed():
    class Holder:
        def __init__(self):
            self.rows = (i for i in itertools.count())

        def __iter__(self):
            return self.rows

    batches = prefetch(Holder())
    assert [next(iter(batches)) for _ in range(3)] == [0, 1, 2]
