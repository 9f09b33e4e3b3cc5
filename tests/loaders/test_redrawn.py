"""`weighted` and `mix` draw other rows in each epoch, which no loader that reads by index would see."""

import pyarrow as pa
import pytest
from torch.utils import data

import pyloader
from pyloader import Dataset, Loader, UsageError, mix, weighted

from own_code import Calls
from support import ids_of

ROWS = Dataset(pa.table({"id": list(range(20))}))
REDRAWN = {"weighted": weighted(ROWS, range(1, 21), length=10), "mix": mix([ROWS, ROWS.select([0])], length=10)}
WRAPPERS = {
    "none": lambda one: one,
    "map": lambda one: one.map(dict),
    "Subset": lambda one: data.Subset(one.map(dict), range(4)),
    "ConcatDataset": lambda one: data.ConcatDataset([one, ROWS]),
    "StackDataset": lambda one: data.StackDataset(inner=data.Subset(one, range(4))),
}
ADVICE = r"draws other rows in each epoch.*Give it directly to a Loader"


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("maker", REDRAWN)
def test_our_data_loader_refuses_at_once(maker, wrapper):
    with pytest.raises(UsageError, match=f"{maker} {ADVICE}"):
        pyloader.DataLoader(WRAPPERS[wrapper](REDRAWN[maker]), 2)
    assert len(list(pyloader.DataLoader(WRAPPERS[wrapper](ROWS), 2))) > 1


@pytest.mark.parametrize("maker", REDRAWN)
def test_any_loader_that_indexes_it_is_refused(maker):
    dataset = REDRAWN[maker]
    own = Calls(len(dataset), dataset.__getitem__)
    for batches in (
        *(data.DataLoader(wrap(dataset), 2) for wrap in WRAPPERS.values()),
        data.DataLoader(dataset, None),
        data.DataLoader(own, 2, num_workers=1),
        pyloader.DataLoader(own, 2),
        Loader(own, 2, device="cpu", num_workers=1),
        pyloader.prefetch(dataset, "cpu", batch_size=2),
    ):
        with pytest.raises(UsageError, match=ADVICE):
            next(iter(batches))
    with pytest.raises(UsageError, match=ADVICE):
        Loader(data.Subset(dataset, range(4)), 2)


@pytest.mark.parametrize("maker", REDRAWN)
def test_what_works(maker, tmp_path):
    dataset = REDRAWN[maker]
    first = [dataset[i]["id"] for i in range(10)]
    assert [row["id"] for row in dataset] == first
    for source, options in [(dataset, {}), (dataset.map(dict), {}), (dataset, {"collate_fn": data.default_collate})]:
        loader = Loader(source, 5, device="cpu", **options)
        assert ids_of(loader) == first != ids_of(loader)
    pyloader.save(dataset, tmp_path / "drawn")
    assert ids_of(pyloader.DataLoader(Dataset(tmp_path / "drawn"), 2)) == first
