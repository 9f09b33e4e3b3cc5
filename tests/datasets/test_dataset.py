import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from pyloader import Dataset

from support import assert_same, record, write


def test_indexing(records):
    for index in (0, 500, -1, np.int64(7), torch.tensor(9)):
        assert_same(records[index], record(int(index) % 1003))
    assert_same(records[10:20:4], [record(10), record(14), record(18)])
    for index in (1003, -1004, 2**70):
        with pytest.raises(IndexError, match="1003 samples"):
            records[index]


def test_samples_are_the_users_own(records):
    records[3]["x"][:] = -1
    assert_same(records[3], record(3))


def test_pickles_after_use(records):
    records[0]
    assert_same(pickle.loads(pickle.dumps(records))[5], record(5))


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_in_a_plain_dataloader(tmp_path, start_method):
    dataset = write(tmp_path, ((np.full(3, i), i) for i in range(50)), chunk_bytes=300)
    batches = list(DataLoader(dataset, 8, num_workers=2, multiprocessing_context=start_method))
    assert torch.cat([x[:, 0] for x, _ in batches]).tolist() == list(range(50))


def test_odd_folder_names_and_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("déjà vu \udcff", [1, 2])
    dataset = Dataset("déjà vu \udcff")
    monkeypatch.chdir("/")
    assert list(dataset) == [1, 2]
