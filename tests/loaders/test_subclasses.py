import pytest
import torch
from torch.utils.data import DataLoader

from pyloader import Dataset, Loader, UsageError, mix, pack
from pyloader.transforms import Cast

from support import ids_of, write


class OneByOne(Dataset):
    def __getitem__(self, index):
        return {"id": super().__getitem__(index)["id"] + 100}


class AllAtOnce(Dataset):
    def __getitems__(self, indices):
        return [{"id": sample["id"] + 100} for sample in super().__getitems__(indices)]


class Inherited(OneByOne):
    pass


class Shorter(Dataset):
    def __len__(self):
        return 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    samples = ({"id": i, "tokens": [i] * 2} for i in range(9))
    return write(tmp_path_factory.mktemp("data"), samples, compression="lz4", chunk_bytes=50)._provider.name


@pytest.mark.parametrize("kind", [OneByOne, AllAtOnce, Inherited, Shorter])
def test_its_own_methods_are_honoured(folder, kind):
    dataset, expected = kind(folder), list(range(3) if kind is Shorter else range(100, 109))
    assert [sample["id"] for sample in dataset] == ids_of(DataLoader(dataset, 4)) == expected
    for workers in (0, 1):
        assert sorted(ids_of(Loader(dataset, 4, shuffle=True, device="cpu", num_workers=workers))) == expected
    with pytest.raises(UsageError, match="subclass"):
        Loader(dataset, 4, transforms={"id": Cast(torch.int32)})
    for join in (lambda: mix([dataset]), lambda: pack(dataset, "tokens", 2)):
        with pytest.raises(UsageError, match=f"would ignore the __.*__ of {kind.__name__}"):
            join()


def test_it_keeps_the_order_and_state_of_its_rows(folder):
    plain, own = (Loader(kind(folder), 4, shuffle=True, device="cpu") for kind in (Dataset, OneByOne))
    next(loop := iter(plain))
    own.load_state_dict(plain.state_dict())
    assert ids_of(own) == [i + 100 for i in ids_of(loop)]


def test_one_that_changes_no_sample_stays_native(folder):
    class Named(Dataset):
        name = "mine"

    loader = Loader(mix([Named(folder)]), 4, transforms={"id": Cast(torch.int32)})
    assert next(iter(loader))["id"].dtype is torch.int32


def test_a_step_with_a_call_of_its_own_is_a_function(folder):
    class Negated(Cast):
        def __call__(self, value):
            return -value

    assert ids_of(Loader(folder, 9, transforms={"id": Negated(torch.int32)}, device="cpu")) == [-i for i in range(9)]


def test_a_program_may_set_its_own_metadata_and_classes(records):
    for dataset in (mix([records]), pack(records, "ids", 4)):
        dataset.metadata, dataset.classes = {"by": "us"}, ["a"]
        assert (dataset.metadata, dataset.classes) == ({"by": "us"}, ["a"])
