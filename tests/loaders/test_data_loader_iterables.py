"""A `DataLoader` resumes an `IterableDataset` through its state."""

import itertools

import pytest
import torch
from torch.utils import data

from pyloader import DataLoader, StateError

from own_code import StatefulStream, Stream, plain
from support import through_a_file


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
