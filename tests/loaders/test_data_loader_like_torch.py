"""`pyloader.DataLoader` beside torch's own."""

import collections
import itertools
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import pyloader

import own_code
from own_code import Batched, Box, Buckets, Calls, Lazy, Stream, everything, large, plain, seed_all, worker

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SAMPLERS = {
    "none": lambda size: {},
    "shuffle": lambda size: {"shuffle": True},
    "replacement": lambda size: {"sampler": data.RandomSampler(range(size), True, 2 * size)},
    "weighted": lambda size: {"sampler": data.WeightedRandomSampler(range(1, size + 1), size)},
    "subset": lambda size: {"sampler": data.SubsetRandomSampler(range(0, size, 2))},
    "distributed": lambda size: {"sampler": data.DistributedSampler(range(size), 3, 1)},
    "list": lambda size: {"sampler": list(range(size))[::-1]},
    "lazy": lambda size: {"sampler": Lazy(size)},
    "buckets": lambda size: {"batch_sampler": Buckets(size)},
    "tensors": lambda size: {"batch_sampler": torch.randperm(size).split(3)},
}
DATASETS = {
    "map": lambda size: Calls(size, everything),
    "__getitems__": lambda size: Batched(size, everything),
    "Subset": lambda size: data.Subset(Calls(2 * size, large), range(size, 2 * size)),
    "tensors": lambda size: data.TensorDataset(torch.rand(size, 5000), torch.arange(size)),
    "iterable": lambda size: Stream(size, everything),
    "pipe": lambda size: data.datapipes.iter.IterableWrapper(range(size)).shuffle().sharding_filter(),
}


@st.composite
def setups(draw):
    options = {"num_workers": draw(st.integers(0, 3)), "batch_size": draw(st.sampled_from([None, 1, 2, 5]))}
    options["drop_last"] = options["batch_size"] is not None and draw(st.booleans())
    options["collate_fn"] = draw(st.sampled_from([None, None, Box]))
    if options["num_workers"]:
        options |= {"persistent_workers": draw(st.booleans()), "prefetch_factor": draw(st.sampled_from([None, 1, 3]))}
        options["worker_init_fn"] = draw(st.sampled_from([None, np.random.seed]))
    kind = draw(st.sampled_from(["map", *DATASETS]))
    sampler = "none" if kind in ("iterable", "pipe") else draw(st.sampled_from(list(SAMPLERS)))
    if sampler in ("buckets", "tensors"):
        options |= {"batch_size": 1, "drop_last": False}
        kind = "tensors" if sampler == "tensors" else kind
    return kind, sampler, draw(st.integers(1, 17)), draw(st.booleans()), options


def train(kind, setup, stops):
    """The training draws from the global generator too, so each of the loader's draws must come when torch's does."""
    dataset, sampler, size, has_generator, options = setup
    seed_all(5)
    generator = torch.Generator().manual_seed(3) if has_generator else None
    loader = kind(DATASETS[dataset](size), generator=generator, **SAMPLERS[sampler](size), **options)
    return [[(plain(batch), torch.rand(()).item()) for batch in itertools.islice(loader, stop)] for stop in stops]


@pytest.mark.slow
@settings(max_examples=50)
@given(setups(), st.sampled_from([(None, None), (1, None)]))
def test_the_same_batches(setup, stops):
    assert train(pyloader.DataLoader, setup, stops) == train(data.DataLoader, setup, stops)


class Marked(torch.Tensor):
    pass


class Cached(collections.UserDict):
    pass


BIG = torch.arange(200_000.0)
ODD_VALUES = {
    "view": lambda i: BIG[i : i + 20_000 : 2],
    "expanded": lambda i: torch.tensor(i).expand(20_000),
    "channels last": lambda i: (BIG[:48_000] + i).reshape(2, 3, 80, 100).contiguous(memory_format=torch.channels_last),
    "empty": lambda i: torch.empty(0, 3),
    "bfloat16": lambda i: (BIG[:40_000] + i).bfloat16(),
    "bool": lambda i: BIG[:70_000] % 3 == i,
    "conjugate": lambda i: torch.complex(BIG[:9000], BIG[:9000] + i).conj(),
    "subclass": lambda i: BIG[i : i + 20_000].as_subclass(Marked),
    "parameter": lambda i: torch.nn.Parameter(BIG[:20_000] + i),
    "sparse": lambda i: (BIG[:20_000] + i).to_sparse(),
    "object": lambda i: Box(BIG[:20_000] + i),
    "mapping": lambda i: Cached(x=BIG[:20_000] + i),
    "fortran": lambda i: np.asfortranarray(BIG[:20_000].numpy().reshape(100, 200) + i),
    "texts": lambda i: np.array([str(i)] * 30_000),
    "bytes": lambda i: bytes([i]) * 100_000,
    "none": lambda i: None,
    "dtypes differ": lambda i: BIG[:20_000].to([torch.float32, torch.float16][i % 2]),
    "arrays and tensors": lambda i: [BIG[:20_000].numpy(), BIG[:20_000] + 1][i % 2],
    "shapes differ": lambda i: BIG[: 20_000 + i],
    "keys in another order": lambda i: dict([("a", BIG[:20_000] + i), ("b", -BIG[:20_000])][:: 1 - 2 * (i % 2)]),
    "text, then a tensor": lambda i: (i, BIG[:20_000] if i % 4 else "missing"),
    "many": lambda i: [BIG[:5000] + i + n for n in range(40)],
}


def outcome(make):
    try:
        return plain(make())
    except Exception as error:
        return type(error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD_VALUES)
def test_any_sample(name):
    def slowly(index):  # So that both workers have rows of a batch.
        time.sleep(0.003)
        return ODD_VALUES[name](index)

    samples = [ODD_VALUES[name](index) for index in range(8)]
    for options in ({}, {"keyed": True}, {"collate_fn": list}):
        collate = options.get("collate_fn", data.default_collate)
        found = outcome(lambda: list(pyloader.DataLoader(Calls(8, slowly), 4, num_workers=2, **options)))  # noqa: B023
        expected = outcome(lambda: [collate(samples[:4]), collate(samples[4:])])  # noqa: B023
        if name == "parameter" and "collate_fn" not in options:  # In torch's workers too.
            expected = RuntimeError
        assert found == expected, options


def test_strides_and_rules_of_ones_own_are_kept(monkeypatch):
    (batch,) = pyloader.DataLoader(Calls(1, ODD_VALUES["channels last"]), None, num_workers=1)
    assert batch.is_contiguous(memory_format=torch.channels_last)
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, torch.Tensor, lambda rows, **_: len(rows))
    assert [batch[0] for batch in pyloader.DataLoader(Calls(6, large), 4, num_workers=2, keyed=True)] == [4, 2]


def test_a_read_only_array_arrives_writable():
    def arrays(_):
        large = np.frombuffer(bytes(range(256)) * 400, np.uint8)
        return [large, large[:9], large.reshape(400, 256).T, np.broadcast_to(large[:3], (2, 3))]

    options = {"batch_size": None, "num_workers": 1, "collate_fn": list}
    (ours,), (theirs,) = (kind(Calls(1, arrays), **options) for kind in (pyloader.DataLoader, data.DataLoader))
    assert plain(ours) == plain(theirs) and all(array.flags.writeable for array in (*ours, *theirs))
    assert [array.strides for array in ours[:3]] == [array.strides for array in theirs[:3]]


def test_a_subclass_keeps_a_device_of_its_own():
    class Before(pyloader.DataLoader):
        def __init__(self, dataset):
            self.device = "its own"
            super().__init__(dataset)

    class After(pyloader.DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.device = "its own"

    class OfTheClass(pyloader.DataLoader):
        device = "its own"

    class Property(pyloader.DataLoader):
        device = property(lambda _: "its own")

    for kind in (Before, After, OfTheClass, Property):
        loader = kind(range(2))
        assert loader.device == "its own" and [batch.item() for batch in loader] == [0, 1]
        loader._deliver_to("cpu")
        assert loader.device == "its own" and [batch.item() for batch in loader] == [0, 1]
    assert pyloader.DataLoader(range(2), device="cpu").device == "cpu"


@pytest.mark.parametrize("iterable", [False, True])
def test_out_of_order_passes_a_slow_batch_by(iterable):
    passed = torch.multiprocessing.Event()

    def wait_at_first(index):
        assert index or passed.wait(20)
        return index

    dataset, seen = Stream(12, wait_at_first) if iterable else Calls(18, wait_at_first), []
    for index in pyloader.DataLoader(dataset, None, num_workers=2, in_order=False):
        if len(seen) == 5:
            passed.set()
        seen.append(index)
    assert seen.index(0) > 5 and sorted(seen) == ([*range(12), *range(100, 106)] if iterable else list(range(18)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_goes_on_after_an_error(workers):
    loop, found = iter(pyloader.DataLoader(Calls(6, lambda i: 1 // (i - 2)), 2, num_workers=workers)), []
    for _ in range(5):
        found.append(outcome(lambda: next(loop).tolist()))
    assert found == [plain([-1, -1]), ZeroDivisionError, plain([0, 0]), StopIteration, StopIteration] and len(loop) == 3


def test_keyed_draws_do_not_depend_on_workers_or_ranks():
    def draws(workers, ranks=1, **options):
        found = {}
        for rank in range(ranks):
            torch.manual_seed(1)
            sampler = data.DistributedSampler(range(12), ranks, rank)
            dataset = Calls(12, lambda i: (i, own_code.draws(i)["draws"], pyloader.rng().random()))
            loader = pyloader.DataLoader(dataset, 5, sampler=sampler, num_workers=workers, keyed=True, **options)
            for epoch in range(2):
                for batch in loader:
                    found |= {
                        (epoch, i): (*row, own) for i, row, own in zip(*(part.tolist() for part in batch), strict=True)
                    }
        return found

    expected = draws(1)
    assert draws(3) == draws(2, 3) == expected and len({n for row in expected.values() for n in row}) == 96
    assert draws(1, persistent_workers=True) == draws(2, persistent_workers=True)
    assert len({row[0] for row in draws(1, persistent_workers=True).values()}) == 24
    assert all(row[3] == expected[key][3] for key, row in draws(0).items() if key[0] == 0)
    (again,) = pyloader.DataLoader(Calls(1, own_code.draws), 4, sampler=[0] * 4, num_workers=1, keyed=True)
    assert len(again["draws"].unique()) == 12


def test_prefetch_starts_persistent_workers_over():
    batches = pyloader.prefetch(pyloader.DataLoader(range(9), 2, num_workers=1, persistent_workers=True), "cpu")
    assert next(iter(batches)).tolist() == [0, 1] and torch.cat(list(batches)).tolist() == list(range(9))


def test_batches_stay_as_they_are_without_a_device():
    options = {"collate_fn": lambda rows: np.array([*rows, worker()]), "num_workers": 1}
    assert type(next(iter(pyloader.DataLoader(range(4), 2, **options)))) is np.ndarray
    assert next(iter(pyloader.DataLoader(range(4), 2, device="cpu", **options))).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Stream(3), {"keyed": True}, "cannot apply"),
        (range(3), {"keep_on_host": ["x"]}, "without a device"),
        (range(3), {"keep_on_host": ["x"], "device": "cpu"}, "keep_on_host names 'x'"),
        (range(3), {"timeout": 1}, "without num_workers"),
        (range(3), {"ahead_bytes": "lots"}, "ahead_bytes"),
    ],
)
def test_options_that_cannot_apply(dataset, options, message):
    with pytest.raises(pyloader.UsageError, match=message):
        list(pyloader.DataLoader(dataset, **options))
