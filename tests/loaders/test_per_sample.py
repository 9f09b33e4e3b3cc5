import itertools

import pyarrow as pa
import pytest
import torch

from pyloader import Loader, UsageError
from pyloader.transforms import Cast

from support import check_records, ids_of, write


class Squares:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == 10**6:
            raise KeyError("a bad sample")
        return {"id": index, "more": {"square": index**2, "noise": torch.rand(())}}


@pytest.mark.parametrize("order", ["full", "striped", "windowed"])
def test_the_same_batches_as_the_native_path(records, order):
    options = {"shuffle": True, "order": order, "rank": 1, "world_size": 2}
    expected = [batch["id"].tolist() for batch in Loader(records, 50, **options)]
    assert [check_records(batch) for batch in Loader(records, 50, num_workers=2, **options)] == expected
    assert list(Loader(records, 50, collate_fn=lambda samples: [s["id"] for s in samples], **options)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
def test_one_state_over_three_clusters(records, native):
    seen, state = [], None
    for world_size, workers, steps in ((8, 4, 5), (3, 0, 9), (5, 2, None)):
        for rank in range(world_size):
            options = {"shuffle": True, "rank": rank, "world_size": world_size, "num_workers": workers}
            loader = Loader(records if native else Squares(1003), 7, **options)
            if state:
                loader.load_state_dict(state)
            seen += ids_of(itertools.islice(loader, steps))
        state = loader.state_dict()
    assert sorted(seen) == list(range(1003))


@pytest.mark.parametrize("depth", [0, 1, 4])
def test_the_state_counts_only_batches_handed_over(depth):
    loader = Loader(Squares(23), 5, shuffle=True, depth=depth, num_workers=2)
    assert [loader.state_dict()["position"] for _ in loader] == [5, 10, 15, 20, 23]
    assert loader.epoch == 1 and loader.stats()["batches"] == 5


@pytest.mark.parametrize("pad_last", [False, True])
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(("size", "world_size"), [(21, 2), (2, 4)])
def test_fillers_are_marked(tmp_path, size, world_size, native, pad_last):
    dataset = write(tmp_path, ({"id": i} for i in range(size))) if native else Squares(size)
    options = {"shuffle": True, "pad_last": pad_last, "mask_key": "real", "index_key": "index", "device": "cpu"}
    ranks = [list(Loader(dataset, 5, rank=rank, world_size=world_size, **options)) for rank in range(world_size)]
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert all(torch.equal(batch["id"], batch["index"]) for batch in batches)
    assert sorted(i for batch in batches for i in batch["id"][batch["real"]].tolist()) == list(range(size))
    assert not pad_last or {len(batch["id"]) for batch in batches} == {5}


def test_columns_of_tuples(tmp_path):
    dataset = write(tmp_path, [("text", [1], 0.5)] * 2)
    for workers in (0, 1):
        ((lists, floats),) = Loader(dataset, 2, columns=[1, 2], num_workers=workers)
        assert (lists.tolist(), floats.tolist()) == ([[1], [1]], [0.5, 0.5])


def test_columns():
    batch = next(iter(Loader(Squares(9), 3, columns=["more.square"])))
    assert (
        list(batch) == ["more"] and list(batch["more"]) == ["square"] and batch["more"]["square"].tolist() == [0, 1, 4]
    )


def test_workers_draw_their_own_repeatable_numbers():
    def noise(rank):
        loader = Loader(Squares(40), 5, num_workers=2, rank=rank, world_size=2)
        return [number for _ in range(2) for batch in loader for number in batch["more"]["noise"].tolist()]

    before = torch.get_rng_state()
    assert noise(0) == noise(0) and len({*noise(0), *noise(1)}) == 80 and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_in_the_dataset(workers):
    loader = Loader(Squares(10**7), 2, num_workers=workers)
    loader.load_state_dict({**loader.state_dict(), "position": 10**6 - 4})
    with pytest.raises(KeyError, match="a bad sample"):
        list(loader)
    assert loader.state_dict()["position"] == 10**6


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (pa.array([1]), {}, "go by sample"),
        (iter([]), {}, "use pyloader.prefetch"),
        (Squares(3), {"num_threads": 2}, "cannot apply"),
        (Squares(3), {"transforms": {"id": Cast("int8")}}, "cannot apply"),
        (Squares(3), {"shuffle": True, "order": "windowed"}, "has none"),
        (Squares(3), {"shuffle": True, "lanes": 4}, "striped order .* has none"),
        (Squares(3), {"columns": ["more.cube"]}, "more.cube"),
        (range(3), {"mask_key": "real"}, "add a new key to a dict"),
    ],
)
def test_options_that_cannot_apply(source, options, message):
    with pytest.raises(UsageError, match=message):
        list(Loader(source, 2, **options))
