"""A `DataLoader` resumes a shuffled Hugging Face stream exactly, which the stream's own state cannot."""

import itertools
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from pyloader import DataLoader, StateError

from support import ids_of, through_a_file

datasets = pytest.importorskip("datasets")


def table(size=40):
    return datasets.Dataset.from_dict({"id": range(size)}).to_iterable_dataset(4)


@pytest.fixture(params=["table", "files", "mapped and joined"])
def shuffled(request, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    if request.param == "files":
        for shard in range(4):
            pq.write_table(pa.table({"id": range(10 * shard, 10 * shard + 10)}), tmp_path / f"{shard}.parquet")
        stream = datasets.IterableDataset.from_parquet(str(tmp_path / "*.parquet"))
    else:
        stream = table()

    def make():
        mixed = stream.shuffle(seed=1, buffer_size=8)
        return datasets.interleave_datasets([mixed.map(dict)]) if "joined" in request.param else mixed

    return make


@pytest.mark.parametrize("workers", [0, 2])
def test_two_resumes_give_the_rest_of_the_epoch_and_then_a_whole_one(shuffled, workers):
    def epoch_1(kind):
        (stream := shuffled()).set_epoch(1)
        return kind(stream, 3, num_workers=workers, persistent_workers=bool(workers))

    whole, loader, seen = ids_of(epoch_1(torch.utils.data.DataLoader)), epoch_1(DataLoader), []
    for count in (3, 4):
        seen += ids_of(itertools.islice(loader, count))
        state = through_a_file(loader.state_dict())
        (loader := epoch_1(DataLoader)).load_state_dict(state)
    assert seen + ids_of(loader) == whole == ids_of(loader) and sorted(whole) == list(range(40))


def state_after_two_batches(stream):
    list(itertools.islice(loader := DataLoader(stream, 8), 2))
    return loader.state_dict()


def test_another_epoch_starts_from_its_beginning():
    state = state_after_two_batches(stream := table().shuffle(seed=1, buffer_size=8))
    (loader := DataLoader(stream, 8)).load_state_dict(state)
    stream.set_epoch(1)
    assert ids_of(loader) == [row["id"] for row in stream]


@pytest.mark.parametrize(
    ("seed", "size", "message"), [(None, 40, r"shuffle\(seed=\.\.\.\)"), (1, 12, "16 samples into .* ends after 12")]
)
def test_a_stream_that_cannot_give_those_samples_again_is_refused(seed, size, message):
    loader = DataLoader(table(size).shuffle(seed, buffer_size=8), 8)
    loader.load_state_dict(state_after_two_batches(table().shuffle(seed, buffer_size=8)))
    with pytest.raises(StateError, match=message):
        list(loader)


def test_a_state_that_holds_the_streams_own_is_given_to_the_stream():
    stream = table().shuffle(seed=1, buffer_size=8)
    state, loader = state_after_two_batches(stream), DataLoader(pickle.loads(pickle.dumps(stream)), 8)
    loader.load_state_dict({**state, "streams": ([own := stream.state_dict()],)})
    stream.load_state_dict(own)
    assert ids_of(loader) == [row["id"] for row in stream] != []
