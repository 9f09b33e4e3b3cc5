"""A `DataLoader` that is given a state goes on as the one that saved it does, whatever its sampler."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from interrupts import at_point
from torch.utils import data

from pyloader import DataLoader, ElasticSampler

from own_code import Buckets, Calls, Lazy, Logged, draws, plain, seed_all
from support import through_a_file

SIZE = 14


class Endless:
    def __iter__(self):
        while True:
            yield from np.random.permutation(SIZE).tolist()


class Adaptive:
    """What it gives follows from the training, which a resume cannot run again."""

    def __init__(self):
        self.done = self.offset = 0

    def __iter__(self):
        while self.done < SIZE:
            self.done += 1
            yield (self.done + self.offset) % SIZE
        self.done = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


SAMPLERS = {
    "stored": lambda: {"batch_size": 4},
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 7, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "replacement": lambda: {"batch_size": 30, "sampler": data.RandomSampler(range(SIZE), True, 200, torch.Generator())},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(SIZE), 2, 1)},
    "elastic": lambda: {"batch_sampler": ElasticSampler(SIZE, 3)},
    "lazy": lambda: {"batch_size": 2, "sampler": Lazy(SIZE)},
    "endless": lambda: {"batch_size": 4, "sampler": Endless()},
    "keyed": lambda: {"batch_size": 4, "shuffle": True, "keyed": True},
}


def global_states():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_global_states(states):
    random.setstate(states[0]), np.random.set_state(states[1]), torch.set_rng_state(states[2])


def steps(loader, epochs):
    for epoch in epochs:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in itertools.islice(loader, 9 if isinstance(loader.sampler, Endless) else None):
            yield epoch, plain(batch), torch.rand(()).item(), np.random.rand()


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param({"num_workers": 2, "persistent_workers": on}, marks=pytest.mark.slow) for on in (False, True))],
    ids=str,
)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_at_every_step_of_two_epochs(sampler, options):
    """With the augmentations, and the next epoch."""

    def make():
        return DataLoader(Calls(SIZE, draws), **SAMPLERS[sampler](), **options)

    seed_all(0)
    loader, epochs, whole, saved = make(), 1 if sampler == "endless" else 3, [], []
    for step in steps(loader, range(epochs)):
        whole.append(step)
        saved.append((json.dumps(loader.state_dict()), global_states()))
    for taken, (state, states) in enumerate(saved[: 2 * len(saved) // 3], 1):
        seed_all(99)
        (loader := make()).load_state_dict(json.loads(state))
        set_global_states(states)
        ended = json.loads(state)["phase"] == "last batch"
        rest = itertools.islice(steps(loader, range(whole[taken - 1][0] + ended, epochs)), len(whole) - taken)
        assert list(rest) == whole[taken:], taken


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: {"batch_size": 2, "shuffle": True},
        lambda: {"batch_sampler": Buckets(SIZE)},
        lambda: {"batch_sampler": Buckets(SIZE, random.SystemRandom().shuffle)},
        lambda: {"batch_sampler": torch.randperm(SIZE).split(2)},
    ],
    ids=["shuffle", "in place", "unseeded", "tensors"],
)
def test_twice_in_a_later_epoch_and_no_skipped_sample_is_loaded(tmp_path, sampler, workers):
    first, second, third = (DataLoader(Logged(SIZE, tmp_path / n), num_workers=workers, **sampler()) for n in "abc")
    list(first)
    seen = ids(itertools.islice(loop := iter(first), 2))
    second.load_state_dict(through_a_file(first.state_dict()))
    seen += ids(itertools.islice(second, 1))
    third.load_state_dict(through_a_file(second.state_dict()))
    rest = ids(third)
    assert [seen[2], *rest] == ids(loop) and sorted(itertools.chain(*seen, *rest)) == list(range(SIZE))
    assert len((tmp_path / "c").read_text().split()) == sum(map(len, rest))
    assert sorted(itertools.chain(*ids(third))) == list(range(SIZE))


def test_a_resume_leaves_the_global_generators_alone():
    next(iter(loader := DataLoader(range(SIZE), 2, shuffle=True, num_workers=1)))
    loader.load_state_dict(loader.state_dict())
    before = torch.get_rng_state()
    assert len(list(loader)) == 6 and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_adapts(workers):
    def go(loader, loop, count=None):
        for batch in itertools.islice(loop, count):
            loader.sampler.offset += 3
            yield batch.tolist()

    first, second = (DataLoader(range(SIZE), 2, sampler=Adaptive(), num_workers=workers) for _ in range(2))
    list(go(first, loop := iter(first), 3))
    second.load_state_dict(first.state_dict())
    assert list(go(second, second)) == list(go(first, loop))


def test_out_of_order_each_batch_comes_once():
    passed = torch.multiprocessing.Event()
    dataset = Calls(SIZE, lambda i: (i or passed.wait(20)) and i)
    loader = DataLoader(dataset, None, num_workers=2, in_order=False)
    seen = list(itertools.islice(loop := iter(loader), 5))
    state = loader.state_dict()
    passed.set(), loop.close()
    loader.load_state_dict(state)
    assert 0 not in seen and sorted([*seen, *loader]) == list(range(SIZE))


def test_a_batch_that_failed_is_not_lost():
    loader = DataLoader(Calls(6, lambda i: 6 // (i - 3)), 2, num_workers=1)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    (mended := DataLoader(range(6), 2)).load_state_dict(loader.state_dict())
    assert torch.cat(list(mended)).tolist() == [2, 3, 4, 5]


def test_a_sampler_that_failed_has_not_ended():
    class Flaky(list):
        broken = False

        def __iter__(self):
            for index in range(len(self)):
                if self.broken and index == 3:
                    raise OSError
                yield index

    loader = DataLoader(range(6), 2, sampler=Flaky(range(6)))
    loader.sampler.broken = True
    with pytest.raises(OSError):
        list(loader)
    (mended := DataLoader(range(6), 2, sampler=Flaky(range(6)))).load_state_dict(loader.state_dict())
    assert torch.cat(list(mended)).tolist() == [2, 3, 4, 5]


class Wrapped(data.RandomSampler):
    """torch's, as a sampler that is not known."""


@pytest.mark.parametrize(
    ("kind", "shares"), [(data.RandomSampler, False), (data.RandomSampler, True), (Wrapped, False)]
)
@pytest.mark.parametrize("stop", [None, 3], ids=["to the end", "to the length"])
def test_taking_a_state_changes_no_later_epoch(kind, shares, stop):
    """With `shares`, each step draws from the loader's generator, as a validation with the same one would."""

    def train(make, saves):
        generator, seen = torch.Generator().manual_seed(1), []
        loader = make(range(12), 4, sampler=kind(range(12), generator=generator), generator=generator)
        for _ in range(3):
            for batch in itertools.islice(loader, stop):
                if saves:
                    loader.state_dict()
                seen.append((batch.tolist(), shares and torch.rand((), generator=generator).item()))
        return seen

    assert train(DataLoader, True) == train(data.DataLoader, False)


@pytest.mark.parametrize("kind", [data.RandomSampler, Wrapped])
@pytest.mark.parametrize("taken", [1, 3])
def test_later_epochs_follow_a_resume_with_a_generator(kind, taken):
    def make():
        return DataLoader(range(12), 4, sampler=kind(range(12), generator=torch.Generator().manual_seed(1)))

    unbroken, first, resumed = make(), make(), make()
    whole = [batch.tolist() for _ in range(3) for batch in unbroken]
    list(itertools.islice(first, taken))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [batch.tolist() for _ in range(3 - taken // 3) for batch in resumed] == whole[taken:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [
        SAMPLERS["shuffle"],
        SAMPLERS["generator"],
        lambda: {"batch_size": 7, "sampler": Wrapped(range(SIZE))},
        lambda: {"batch_sampler": ElasticSampler(SIZE, 7)},
    ],
    ids=["shuffle", "generator", "unknown", "elastic"],
)
def test_a_state_after_ctrl_c_at_any_point_resumes(sampler):
    for point in itertools.count():
        loader, seen = DataLoader(range(SIZE), **sampler()), []
        loop = iter(loader)
        try:
            with at_point(point) as fired:
                seen.extend(itertools.islice(loop, 1))
        except KeyboardInterrupt:
            (resumed := DataLoader(range(SIZE), **sampler())).load_state_dict(loader.state_dict())
            assert sorted(torch.cat([*seen, *resumed]).tolist()) == list(range(SIZE)), fired
        if not fired:
            break
    assert point > 50
