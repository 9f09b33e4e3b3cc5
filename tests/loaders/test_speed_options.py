"""Options for speed choose only who makes the batches."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate, random_split

from pyloader import Loader, StateError, UsageError

from every_source import NATIVE, SCATTERED, SOURCES, hugging_face, loader_of, record, stored
from support import ids_of, write


def speed_options(name):
    """A seeded draw for each executor."""
    generator = random.Random(name)

    def drawn(**options):
        depths = [None, 1, 2, 7] if "num_threads" in options else [None, 0, 1, 2, 7]
        return {"depth": generator.choice(depths), "ahead_bytes": generator.choice([1, 500, "1GB"]), **options}

    threads = [drawn(num_threads=generator.randint(1, 4))] if name in NATIVE else [drawn()]
    workers = drawn(num_workers=generator.randint(1, 3), persistent_workers=generator.random() < 0.5)
    return [*threads, {**drawn(), "depth": 0}, workers]


@pytest.mark.parametrize("name", SOURCES)
def test_they_change_no_batch_and_no_state(name, tmp_path):
    expected = record(loader_of(name, tmp_path))
    for options in speed_options(name):
        loader = loader_of(name, tmp_path, **options)
        assert record(loader) == expected, options
        loader.close()


@pytest.mark.parametrize("name", SOURCES)
def test_they_do_not_change_which_path_a_source_takes(name, tmp_path):
    described = {loader_of(name, tmp_path, **options).describe() for options in [{}, *speed_options(name)]}
    assert len(described) == 1 and ("(samples)" in described.pop()) == (name not in NATIVE)


def test_with_workers_a_hugging_face_dataset_keeps_its_rows_and_refuses_a_state_of_other_data():
    loader = Loader(hugging_face(), 2, device="cpu", num_workers=2)
    batch = next(iter(loader))
    assert batch["pair"].tolist() == [[0, 1], [1, 2]] and batch["x"].dtype == torch.float32
    other = Loader(hugging_face().shuffle(seed=1), 2, device="cpu", num_workers=2)
    with pytest.raises(StateError, match="other data"):
        other.load_state_dict(loader.state_dict())


def test_a_state_that_knows_only_the_size_of_a_subset_resumes_on_its_view():
    """Earlier releases read a Subset by index, as they read this list."""
    subset = Subset(stored("zstd"), SCATTERED)
    by_index = Loader([{"id": i} for i in SCATTERED], 4, shuffle=True, seed=5, device="cpu")
    loop = iter(by_index)
    next(loop), next(loop)
    loop.close()
    for options in ({"columns": ["id"]}, {"columns": ["id"], "collate_fn": default_collate}):
        loader = Loader(subset, 4, shuffle=True, device="cpu", **options)
        loader.load_state_dict(state := by_index.state_dict())
        assert ids_of(loader) == ids_of(by_index)
        by_index.load_state_dict(state)


def test_a_concat_dataset_of_unlike_types_is_read_by_index(tmp_path):
    parts = [write(tmp_path / "int", [{"x": 1}]), write(tmp_path / "text", [{"x": "one"}])]
    assert list(Loader(ConcatDataset(parts), 1, device="cpu")) == [{"x": torch.tensor([1])}, {"x": ["one"]}]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_subset_whose_indices_change_is_refused(kind):
    inner = Subset(stored(), kind([5, 6, 7, 8]))
    loader = Loader(random_split(inner, [4, 0])[0], 4, device="cpu")
    assert sorted(ids_of(loader)) == [5, 6, 7, 8]
    inner.indices[0] = 9
    with pytest.raises(UsageError, match="Make a new Loader"):
        ids_of(loader)
