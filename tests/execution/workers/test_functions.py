"""`map`, functions in `transforms` and what joins their results, and `batch_transforms`."""

import itertools
import os
import pickle
import threading

import numpy as np
import pytest
import torch

import pyloader
from pyloader import Loader, TransformError, UsageError
from pyloader.transforms import AsList, Cast, Normalize, Pad, RandomCrop

from own_code import Calls
from support import ids_of, record, write


@pytest.fixture(params=[0, 2], ids=["threads", "workers"])
def workers(request):
    return {"num_workers": request.param, "device": "cpu"}


def words(sample):
    return {"id": sample["id"], "text": {"ids": list(range(1, sample["id"] % 5 + 1))}}


@pytest.mark.parametrize("order", ["full", "striped"])
def test_map_keeps_the_order_and_the_state(records, workers, order):
    for source in (records, pyloader.mix([records, records], [1, 3], length=600)):
        options = {"shuffle": True, "order": order, "rank": 1, "world_size": 2, **workers}
        whole = Loader(source, 50, **options)
        list(whole), list(itertools.islice(loop := iter(whole), 2))
        mapped = source.map(words).map(lambda sample: {"id": -sample["id"]})
        (loader := Loader(mapped, 50, **options)).load_state_dict(whole.state_dict())
        assert ids_of(loader) == [-i for i in ids_of(loop)]


def test_a_mapped_dataset_by_itself(records):
    mapped = pickle.loads(pickle.dumps(records.map(words)))
    assert (len(mapped), mapped[-1], mapped[2:4]) == (1003, words(record(1002)), [words(record(2)), words(record(3))])
    assert list(mapped)[7] == words(record(7)) and next(iter(pyloader.DataLoader(mapped, collate_fn=list))) == [
        mapped[0]
    ]
    for attempt in (lambda: pyloader.mix([mapped]), lambda: pyloader.pack(mapped, "ids", 4), lambda: records.map(3)):
        with pytest.raises(UsageError, match="map"):
            attempt()


def test_map_skips_bad_samples_the_same_for_any_workers(records, workers):
    mapped = records.map(
        lambda sample: {"id": sample["id"] + 0 // (sample["id"] % 300), "x": torch.full((9000,), sample["id"])}
    )
    loader = Loader(mapped, 100, on_error="skip", mask_key="real", **workers)
    batches = list(loader)
    assert loader.skipped == [0, 300, 600, 900] and "sample 300: ZeroDivisionError" in loader.skipped[1].reason
    assert ids_of(batches) == [i + (i % 300 == 0) for i in range(1003)]
    assert all(torch.equal(b["x"][:, 0], b["id"]) and b["real"][1:].all() for b in batches)


def test_functions_run_in_the_workers(records):
    loader = Loader(records, 50, columns=["id"], transforms={"id": lambda _: os.getpid()}, num_workers=2, device="cpu")
    assert os.getpid() not in ids_of(loader) and loader.stats()["gather_seconds"] > 0 and loader.stats()["slowest"]


@pytest.fixture(params=["stored", "mapped", "own"])
def first_batch(request, tmp_path, workers):
    """Of rows 0 to 3, whose field `in.n` goes through these steps."""
    samples = [{"in": {"n": i}} for i in range(4)]
    source = Calls(4, samples.__getitem__) if request.param == "own" else write(tmp_path, samples)
    source = source.map(dict) if request.param == "mapped" else source

    def first(*steps, **options):
        (batch,) = Loader(source, 4, transforms={"in.n": steps}, **workers, **options)
        assert samples[1] == {"in": {"n": 1}}
        return batch["in"]

    return first


def test_pad_after_a_function(first_batch):
    batch = first_batch(lambda n: [7] * n, Pad(-1, mask_key="real"), keep_on_host=["in.real"])
    assert batch["n"].tolist() == [[7] * n + [-1] * (3 - n) for n in range(4)] and batch["n"].dtype == torch.int64
    assert torch.equal(batch["real"], batch["n"] == 7)
    padded = first_batch(lambda n: np.full((n, 2), n, np.uint8), Cast("int16"), Pad(-1, side="left", multiple_of=4))[
        "n"
    ]
    assert padded.dtype == torch.int16 and padded[:, :, 1].tolist() == [[-1] * (4 - n) + [n] * n for n in range(4)]
    assert first_batch(lambda n: [[0.5], [1]][n % 2], Pad(0))["n"].tolist() == [[0.5], [1]] * 2
    assert first_batch(lambda n: [], Pad(0))["n"].shape == (4, 0)
    assert first_batch(lambda n: torch.ones(n, dtype=torch.bfloat16), Pad(0))["n"].sum() == 6


def test_as_list_cast_and_normalize_after_a_function(first_batch):
    assert [row.tolist() for row in first_batch(np.arange, AsList())["n"]] == [[], [0], [0, 1], [0, 1, 2]]
    assert first_batch(AsList())["n"] == [0, 1, 2, 3] and first_batch(lambda n: None, AsList())["n"] == [None] * 4
    assert first_batch(abs, Cast("float16"))["n"].dtype == torch.float16
    images = first_batch(lambda n: torch.full((1, 2, 2), 51 * n, dtype=torch.uint8), Normalize([0], [0.2]))["n"]
    assert torch.allclose(images[:, 0, 0, 0], torch.arange(4.0))


@pytest.mark.parametrize(
    ("steps", "kind", "message"),
    [
        ([np.arange], TransformError, r"cannot be stacked.*Pad or AsList|equal size"),
        ([lambda n: 1 // (n - 2)], TransformError, "sample 2, field in.n: a transform raised ZeroDivisionError"),
        ([lambda n: np.ones((1, 1 + n)), Pad(0)], TransformError, r"sample 1, field in.n.*\(1, 2\)"),
        ([str, Pad(0)], TransformError, "sample 0, field in.n: Pad.* needs numbers"),
        ([abs, Pad(0)], TransformError, "does not fit rows of 0 dimensions"),
        ([lambda n: np.ones(n, np.uint8), Pad(-1)], UsageError, "uint8 cannot hold"),
        ([abs, Pad(0), abs], UsageError, "cannot stand there"),
        ([abs, Pad(0), AsList()], UsageError, "cannot stand there"),
        ([abs, RandomCrop(2)], TransformError, "takes a PIL image"),
    ],
)
def test_steps_that_fail(first_batch, steps, kind, message):
    with pytest.raises((kind, RuntimeError) if steps == [np.arange] else kind, match=message):
        first_batch(*steps)


def test_pad_straight_after_map_and_a_bare_sample(records, workers):
    steps = {"text.ids": [Cast("int32"), Pad(0, mask_key="mask")]}
    batch = next(iter(Loader(records.map(words), 4, columns=["text"], transforms=steps, **workers)))
    assert list(batch) == ["text"] and batch["text"]["mask"].sum(1).tolist() == [0, 1, 2, 3]
    assert batch["text"]["ids"].dtype == torch.int32 and batch["text"]["ids"][2].tolist() == [1, 2, 0]
    assert next(iter(Loader([[1], [2, 3]], 2, transforms={"value": Pad(0)}, **workers))).tolist() == [[1, 0], [2, 3]]
    with pytest.raises(UsageError, match=r"names 'ids'.*id, text"):
        list(Loader(records.map(words), 4, transforms={"ids": Pad(0)}, **workers))


def test_batch_transforms_run_in_order_on_the_callers_thread(records, workers):
    def failing(batch):
        return 1 // (300 - batch[0]), batch[1]

    steps = [lambda batch: (batch["id"][0].item(), threading.get_ident()), failing]
    loader, seen = Loader(records, 100, batch_transforms=steps, **workers), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(loader)
    assert seen == [(0, threading.get_ident())] * 3 and loader.state_dict()["position"] == 300


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0]}, "shuffle=True.*pyloader.DataLoader"),
        ({"pin_memory": True}, "pass device"),
        ({"prefetch_factor": 2}, "pass depth"),
        ({"generator": None}, "pass seed"),
        ({"shufle": True}, "unexpected keyword argument 'shufle'"),
        ({"persistent_workers": True}, "without num_workers"),
        ({"worker_init_fn": print}, "without num_workers"),
        ({"batch_transforms": [3]}, "takes functions"),
        ({"collate_fn": list, "transforms": {"value": AsList()}}, "cannot apply"),
    ],
)
def test_loader_names_what_to_use(options, message):
    with pytest.raises(UsageError, match=message):
        Loader(range(4), 2, **options)
