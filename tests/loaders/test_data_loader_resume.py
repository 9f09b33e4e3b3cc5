"""A `DataLoader` that is given a state goes on as the one that saved it does."""

import io
import itertools
import json
import random

import numpy as np
import pytest
import torch
from interrupts import at_point
from torch.utils import data

from pyloader import DataLoader, ElasticSampler, FormatVersionError, Loader, StateError

from own_code import Buckets, Calls, Lazy, Logged, StatefulStream, Stream, draws, plain, seed_all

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


class Unrepeatable:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(SIZE), SIZE))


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


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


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


def distributed(rank, ranks=2, size=SIZE, batch_size=2):
    return DataLoader(range(size), batch_size, sampler=data.DistributedSampler(range(size), ranks, rank))


@pytest.mark.filterwarnings("error")
def test_rank_0s_state_serves_a_rank_whose_sampler_shards():
    loaders = [distributed(rank) for rank in range(2)]
    for loader in loaders:
        loader.sampler.set_epoch(4)
    loops = [iter(loader) for loader in loaders]
    next(zip(*loops, strict=True))
    (resumed := distributed(1)).load_state_dict(loaders[0].state_dict())
    assert plain(list(resumed)) == plain(list(loops[1]))


@pytest.mark.parametrize(("taken", "epoch", "left"), [(1, 2, 3), (1, 3, 4), (4, 2, 0), (4, 3, 4), (4, None, 4)])
def test_set_epoch_after_a_load(taken, epoch, left):
    (loader := distributed(0)).sampler.set_epoch(2)
    list(itertools.islice(loader, taken))
    (resumed := distributed(0)).load_state_dict(loader.state_dict())
    if epoch:
        resumed.sampler.set_epoch(epoch)
    assert len(list(resumed)) == left


def test_a_state_that_does_not_fit_is_refused():
    next(iter(loader := distributed(0)))
    state = loader.state_dict()
    for other, message in [
        (distributed(0, ranks=3), "world_size 2, and that is now 3"),
        (distributed(0, size=20), "size 14, and that is now 20"),
        (distributed(0, batch_size=3), "does not give the 1 batches"),
    ]:
        with pytest.raises(StateError, match=message):
            other.load_state_dict(state), next(iter(other))
    with pytest.raises(FormatVersionError):
        loader.load_state_dict({**state, "version": 2})
    damaged = [{**state, key: None} for key in ("phase", "pass")] + [
        {**state, "generators": "x"},
        {**state, "pass": [("a", 1)]},
    ]
    for other in (None, {}, Loader(range(SIZE), 2).state_dict(), *damaged):
        with pytest.raises(StateError):
            loader.load_state_dict(other)
    next(iter(loader := DataLoader(range(SIZE), 4, sampler=Unrepeatable())))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="a sampler with no length"):
        iter(loader)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "persistent"), [(0, False), (2, True), pytest.param(3, False, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_an_iterable_at_every_step(workers, persistent, batch_size):
    def make():
        return DataLoader(StatefulStream(8), batch_size, num_workers=workers, persistent_workers=persistent)

    whole, states = zip(*((plain(batch), loader.state_dict()) for loader in [make()] for batch in loader), strict=True)
    for taken, state in enumerate(states, 1):
        (loader := make()).load_state_dict(through_a_file(state))
        assert [*map(plain, loader)] == [*(whole if state["phase"] == "last batch" else whole[taken:])]
        assert [*map(plain, loader)] == [*whole]
    with pytest.raises(StateError, match="workers"):
        DataLoader(StatefulStream(8), batch_size, num_workers=1).load_state_dict(states[0])


def test_an_iterable_with_no_state_says_so():
    class Failing(StatefulStream):
        def state_dict(self):
            raise OSError("no disk")

    loader = DataLoader(Stream(4))
    for attempt in (loader.state_dict, lambda: loader.load_state_dict({})):
        with pytest.raises(StateError, match=r"state_dict.*this Stream lacks"):
            attempt()
    loader = DataLoader(Failing(4), num_workers=1)
    assert next(iter(loader)) == 0
    with pytest.raises(StateError, match="no disk"):
        loader.state_dict()


def test_an_iterable_whose_workers_give_more_batches_than_its_length():
    class Halves(StatefulStream):
        def __len__(self):
            return self.size

        def share(self):
            return range(self.size)[data.get_worker_info().id :: 2]

    def make():
        loader = DataLoader(Halves(10), 4, num_workers=2)
        assert len(loader) == 3
        return loader

    seen, state = [], None
    for count in (1, 2):
        loader = make()
        if state:
            loader.load_state_dict(state)
        seen += itertools.islice(loader, count)
        state = loader.state_dict()
    (resumed := make()).load_state_dict(state)
    assert sorted(torch.cat([*seen, *resumed]).tolist()) == list(range(10))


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


class Rounds:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class NeverReopened(DataLoader):
    """Its epochs are parts of one endless loop, so that its workers stay."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        object.__setattr__(self, "batch_sampler", Rounds(self.batch_sampler))
        self.iterator = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.iterator, len(self.batch_sampler.sampler))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("distributes", [False, True])
def test_a_subclass_that_opens_one_endless_loop(workers, distributes):
    def make():
        order = {"sampler": data.DistributedSampler(range(SIZE), 2, 0)} if distributes else {"shuffle": True}
        dataset = Calls(SIZE, draws if workers else lambda i: {"id": i})
        return NeverReopened(dataset, 2, num_workers=workers, generator=torch.Generator().manual_seed(1), **order)

    def take(loader, start, stop):
        for step in range(start, stop):
            if distributes:
                loader.sampler.set_epoch(step // 4)
            yield plain(next(iter(loader)))

    list(take(first := make(), 0, 10))
    for start in (10, 15):
        (resumed := make()).load_state_dict(through_a_file(first.state_dict()))
        assert list(take(resumed, start, start + 5)) == list(take(first, start, start + 5))
        first = resumed


def test_a_state_applies_to_the_loop_that_is_open():
    loader = DataLoader(range(6), 2)
    states = [loader.state_dict() for _ in loader]
    next(loop := iter(loader)), next(loop)
    loader.load_state_dict(states[0])
    assert next(loop).tolist() == [2, 3] and loader.state_dict()["batches"] == 2
    loader.load_state_dict(states[2])
    assert not list(loop) and len(list(loader)) == 3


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("iterable", [False, True])
def test_through_a_distributed_checkpoint(tmp_path, iterable):
    import torch.distributed.checkpoint as checkpoint

    def make():
        if iterable:
            return DataLoader(StatefulStream(SIZE), 2, num_workers=2)
        return DataLoader(Calls(SIZE, draws), 2, shuffle=True, num_workers=2)

    list(itertools.islice(loop := iter(loader := make()), 3))
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": (resumed := make())}, checkpoint_id=tmp_path)
    assert plain(list(resumed)) == plain(list(loop))
