"""After a `break`, `prefetch` gives what a plain loop over a twin of its source does."""

import itertools
import operator
import threading
import time

import pytest
import torch
from interrupts import take_all

import pyloader
from pyloader import ElasticSampler, Loader, UsageError, prefetch

SIZE = 10
COUNTS = [(3, 3, 20, 20), (1, 1, 1, 2, 20), (2, 1, 5, 1, 20, 4), (9, 20, 8, 20), (10, 20, 20), (20, 4, 1, 20)]


class Keeps(torch.utils.data.IterableDataset):
    """It goes on where it was, and its epoch ends when it is asked for one item too many."""

    def __init__(self):
        self.state = {"epoch": 0, "next": 0, "weights": torch.ones(2)}

    def __iter__(self):
        while self.state["next"] < SIZE:
            self.state["next"] += 1
            yield 100 * self.state["epoch"] + self.state["next"] - 1
        self.set_epoch(self.state["epoch"] + 1)

    def set_epoch(self, epoch):
        self.state |= {"epoch": epoch, "next": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class CountsAfterwards(Keeps):
    def __iter__(self):
        while self.state["next"] < SIZE:
            yield 100 * self.state["epoch"] + self.state["next"]
            self.state["next"] += 1
        self.set_epoch(self.state["epoch"] + 1)


class Restarts(Keeps):
    """As torchdata's loaders: each loop is a new epoch, unless a state has just been loaded."""

    loaded = False

    def __iter__(self):
        if not self.loaded:
            self.set_epoch(self.state["epoch"] + 1)
        self.loaded = False
        return super().__iter__()

    def load_state_dict(self, state):
        self.state, self.loaded = state, True


class RestartsAtItsFirstItem(Restarts):
    def __iter__(self):
        yield from super().__iter__()


class StaysLoaded:
    start = next = 0

    def __iter__(self):
        for self.next in range(self.start + 1, SIZE + 1):  # noqa: B020
            yield self.next - 1

    def state_dict(self):
        return self.next

    def load_state_dict(self, state):
        self.start = self.next = state


class Wraps:
    def __init__(self, inner):
        self.inner, self.state_dict, self.load_state_dict = inner, inner.state_dict, inner.load_state_dict

    def __iter__(self):
        yield from self.inner


class Rows:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return self

    def __next__(self):
        self.source.position += 1
        if self.source.position > SIZE:
            raise StopIteration
        return self.source.position - 1


class HoldsItsIterator:
    def __init__(self, rewinds=False):
        self.position, self.rewinds, self.rows = 0, rewinds, Rows(self)

    def __iter__(self):
        self.position *= not self.rewinds
        return self.rows


class HoldsItsIteratorAndHasAState(HoldsItsIterator):
    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = state


def our_loader(**options):
    return Loader(list(range(2 * SIZE)), 2, device="cpu", **options)


def hugging_face():
    return pytest.importorskip("datasets").Dataset.from_dict({"id": range(SIZE)}).to_iterable_dataset(num_shards=2)


SOURCES = {
    "keeps its place": Keeps,
    "counts afterwards": CountsAfterwards,
    "restarts": Restarts,
    "restarts at its first item": RestartsAtItsFirstItem,
    "stays loaded": StaysLoaded,
    "holds its iterator": HoldsItsIteratorAndHasAState,
    "Hugging Face": hugging_face,
    "around Hugging Face": lambda: Wraps(hugging_face()),
    "Loader": our_loader,
    "shuffled Loader": lambda: our_loader(shuffle=True),
    "continuing Loader": lambda: our_loader(after_break="continue"),
    "around a Loader": lambda: Wraps(our_loader()),
    "ElasticSampler": lambda: ElasticSampler(2 * SIZE, 2),
    "DataLoader": lambda: pyloader.DataLoader(range(2 * SIZE), 2),
    "DataLoader of a stream": lambda: pyloader.DataLoader(Keeps(), 2),
    "DataLoader of a stream that restarts": lambda: pyloader.DataLoader(Restarts(), 2),
    "DataLoader with our sampler": lambda: pyloader.DataLoader(range(SIZE), batch_sampler=ElasticSampler(SIZE, 1)),
    "torch's with our sampler": lambda: torch.utils.data.DataLoader(range(SIZE), batch_sampler=ElasticSampler(SIZE, 1)),
    "torch's with our sampler and a worker": lambda: torch.utils.data.DataLoader(
        range(SIZE), batch_sampler=ElasticSampler(SIZE, 1), num_workers=1
    ),
    "another prefetch": lambda: prefetch(Keeps(), "cpu"),
}


def take(source, count):
    """A loop that is left once the thread has read as far ahead as it will."""
    loop = iter(source)
    items = [item.tolist() if isinstance(item, torch.Tensor) else item for item in itertools.islice(loop, count)]
    if len(items) == count and isinstance(source, pyloader.Prefetcher):
        feed, depth = source._latest.executor, source._options.depth
        while feed._final < feed.queue.taken and source._latest.work._number < feed.queue.taken + depth - 1:
            time.sleep(0.001)
    return items


@pytest.mark.parametrize("name", SOURCES)
def test_the_next_loop_is_that_of_a_plain_loop(name):
    for counts in COUNTS[2:4] if "worker" in name else COUNTS:
        batches, plain = prefetch(SOURCES[name](), "cpu", depth=3), SOURCES[name]()
        assert [take(batches, count) for count in counts] == [take(plain, count) for count in counts], counts


def test_the_source_itself_is_rolled_back_at_once():
    batches = prefetch(source := Keeps(), "cpu", batch_size=2)
    generator = torch.get_rng_state()
    assert take(batches, 3) == [[0, 1], [2, 3], [4, 5]]
    assert source.state["next"] == 6 and torch.equal(torch.get_rng_state(), generator)
    held = iter(batches)
    assert next(held).tolist() == [6, 7]
    batches.close()
    assert list(source) == [8, 9]


def test_an_epoch_that_was_set_before_the_loop_was_left_stays():
    batches = prefetch(Keeps(), "cpu", depth=2 * SIZE)
    for _ in batches:
        while batches.source.state["epoch"] == 0 or batches._latest.executor._final < 0:
            time.sleep(0.001)
        batches.set_epoch(7)
        break
    assert list(batches) == list(range(700, 710))


def test_a_source_that_was_busy_at_the_break_is_rolled_back_later(monkeypatch):
    monkeypatch.setattr("pyloader.execution.python_threads._PATIENCE_SECONDS", 0.01)
    entered, release = threading.Event(), threading.Event()

    class Slow(Keeps):
        def __iter__(self):
            for item in super().__iter__():
                if item == 4:
                    entered.set()
                    release.wait()
                yield item

    batches = prefetch(Slow(), "cpu")
    for item in batches:
        if item == 2:
            entered.wait()
            break
    release.set()
    assert list(batches) == list(range(3, SIZE))


def test_ctrl_c_at_any_point_loses_nothing():
    class Once(Keeps):
        def __init__(self):
            self.state = {"epoch": 0, "next": 0}  # An interrupt in the copy of a tensor leaves gradients off.

        def set_epoch(self, epoch):
            pass

    take_all(prefetch(Once(), "cpu"), [], -1)
    for point in itertools.count(0, 3):
        place = take_all(prefetch(Once(), "cpu"), seen := [], point)
        assert seen == list(range(SIZE)), place
        if place is None:
            break
    assert point > 50


@pytest.mark.parametrize("rewinds", [False, True])
def test_an_iterator_that_may_or_may_not_start_over_is_refused_until_that_is_said(rewinds):
    batches = prefetch(HoldsItsIterator(rewinds), "cpu")
    assert take(batches, 3) == [0, 1, 2]
    with pytest.raises(UsageError, match=r"same iterator again.*rewinds=True"):
        list(batches)
    batches, plain = prefetch(HoldsItsIterator(rewinds), "cpu", rewinds=rewinds), HoldsItsIterator(rewinds)
    assert [take(batches, count) for count in (3, 2, 20)] == [take(plain, count) for count in (3, 2, 20)]


def test_no_item_is_lost_after_the_source_has_refused_a_state():
    class Counts:
        def __init__(self):
            self.numbers = iter(range(SIZE))

        def __iter__(self):
            return self.numbers

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("next")

    batches = prefetch(Counts(), "cpu", rewinds=False)
    assert list(itertools.islice(batches, 2)) == [0, 1]
    with pytest.raises(KeyError):
        batches.load_state_dict({})
    loop = iter(batches)
    assert [next(loop) for _ in range(3)] == [2, 3, 4]
    while operator.length_hint(batches.numbers) == SIZE - 5:  # Until it has read ahead.
        time.sleep(0.001)
    loop.close()
    assert list(batches) == list(range(5, SIZE))
