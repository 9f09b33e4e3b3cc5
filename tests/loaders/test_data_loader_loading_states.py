"""Which states a `DataLoader` takes, and which of its loops they apply to."""

import itertools
import random

import pytest
import torch
from torch.utils import data

from pyloader import DataLoader, FormatVersionError, Loader, StateError

from own_code import Calls, StatefulStream, draws, plain
from support import through_a_file

SIZE = 14


class Unrepeatable:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(SIZE), SIZE))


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
