import itertools

import numpy as np
import PIL.Image
import pytest
import torch

from pyloader import CorruptDataError, Dataset, Loader, UsageError
from pyloader.transforms import Boxes, Cast, ColorJitter, Decode, Mask, Pad, RandomResizedCrop, Views

from cuda_support import (
    DEVICE,
    consumer_stream,
    counter,
    empty_pinned_cache,
    only_real,
    only_simulated,
    reserved_pinned_bytes,
    slow_read,
    unchanged,
    unchanged_if_simulated,
)
from support import assert_same, check_records, chunk_files, write


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    samples = ({"image": np.full(8192, i, np.int32), "label": i} for i in range(1000))
    return write(tmp_path_factory.mktemp("images"), samples)


def test_every_kind_of_field_arrives(records):
    seen = []
    with unchanged_if_simulated("pageable_copies", "default_stream_copies"):
        for batch in Loader(records, 50, shuffle=True, device=DEVICE, keep_on_host=["meta"], index_key="index"):
            on_device = [batch["id"], batch["x"], batch["index"], batch["ids"].values, batch["ids"].offsets]
            assert {tensor.device for tensor in on_device} == {DEVICE}
            assert len({tensor.untyped_storage().data_ptr() for tensor in on_device}) == 5
            assert batch["meta"]["even"].is_cpu and batch["ids"].host_offsets.tolist() == batch["ids"].offsets.tolist()
            seen += check_records(batch)
    assert sorted(seen) == list(range(1003))


def test_arrays_of_any_shape_arrive_as_tensors(tmp_path):
    samples = [torch.rand(i % 3, i % 4).to(torch.bfloat16) for i in range(12)]
    (batch,) = Loader(write(tmp_path, samples), 12, device=DEVICE)
    assert {tensor.device for tensor in batch} == {DEVICE}
    assert_same(batch[1:], samples[1:])


@pytest.mark.parametrize("default_stream", [True, False])
@pytest.mark.parametrize(("threads", "depth"), [(1, 1), (4, None), (None, 0)])
def test_a_slow_consumer_reads_what_was_sent(images, default_stream, threads, depth):
    with consumer_stream(default_stream):
        loader = Loader(images, 2, device=DEVICE, num_threads=threads, depth=depth)
        reads = [(slow_read(batch["image"]), slow_read(batch["label"])) for batch in loader]
    for step, (image, label) in enumerate(reads):
        assert label.tolist() == [2 * step, 2 * step + 1]
        assert torch.equal(image.cpu(), label.cpu().int()[:, None].expand(2, 8192))


@only_simulated
def test_the_consumer_never_waits_for_the_device(images):
    loop = iter(Loader(images, 2, device=DEVICE))
    with unchanged("main_thread_waits"):
        reads = [slow_read(batch["label"]) for batch in itertools.islice(loop, 400)]
    assert reads[-1].tolist() == [798, 799]


@only_simulated
def test_short_epochs_reuse_one_stream_and_leak_nothing(images):
    def epochs(count):
        for _ in range(count):
            for batch in itertools.islice(Loader(images, 8, device=DEVICE, num_threads=2), 5):
                slow_read(batch["image"])
            del batch
            torch.cuda.synchronize(DEVICE)
        return torch.cuda.memory_reserved(DEVICE), counter("copy_streams")

    assert epochs(3) == epochs(37)
    assert counter("copy_streams") == 1


def test_pinned_memory_is_bounded_and_given_back(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 2**20, 200)
    dataset = write(tmp_path, (np.zeros(size, np.uint8) for size in sizes))
    empty_pinned_cache()
    before = reserved_pinned_bytes()
    for _ in range(3):
        for batch in Loader(dataset, 1, device=DEVICE, num_threads=2):
            slow_read(batch.values)
            assert reserved_pinned_bytes() - before <= (2 + 2) * 2 * 2**20
    empty_pinned_cache()
    assert reserved_pinned_bytes() == before


def test_an_error_drains_the_copies_in_flight(tmp_path):
    write(tmp_path, (np.full(8192, i) for i in range(40)), chunk_bytes="1MB")
    chunk_files(tmp_path)[1].unlink()
    reads = []
    with pytest.raises(CorruptDataError):
        reads.extend(map(slow_read, Loader(Dataset(tmp_path), 2, device=DEVICE)))
    # torch hands the loader's pinned blocks out again.
    spoilers = [torch.full((2**17,), 255, dtype=torch.uint8).pin_memory() for _ in range(8)]
    assert [int(read.cpu()[1, -1]) for read in reads] == list(range(1, 16, 2)) and spoilers


def test_the_default_device_is_the_current_one_and_must_not_change(records):
    loader = Loader(records, 4)
    with torch.cuda.device(DEVICE):
        assert next(iter(loader))["id"].device == DEVICE
    if DEVICE.index > 0 and torch.cuda.current_device() == 0:
        with pytest.raises(UsageError, match="the device was"):
            len(loader)


@only_real
def test_ragged_pads_without_waiting_for_the_device(records):
    batch = next(iter(Loader(records, 5, device=DEVICE)))["ids"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        padded = batch[1:].to_padded(-1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert padded.tolist() == [[i] * i + [-1] * (4 - i) for i in range(1, 5)]


def rows(field):
    return field.cpu() if isinstance(field, torch.Tensor) else field


def test_views_masks_and_boxes_arrive_as_on_the_host(tmp_path):
    pictures = [PIL.Image.effect_noise((30 + i, 20), 50) for i in range(9)]
    dataset = write(
        tmp_path,
        (
            {"a": one, "b": one, "mask": one, "boxes": np.float32([[2, 2, 9, 9]] * i).reshape(-1, 4)}
            for i, one in enumerate(pictures)
        ),
    )
    steps = [RandomResizedCrop(8), ColorJitter(0.5)]
    transforms = {"a": Views([steps] * 2), "b": steps, "mask": Mask("b"), "boxes": Boxes("b")}
    with unchanged_if_simulated("pageable_copies", "default_stream_copies"):
        found, expected = (list(Loader(dataset, 4, device=d, transforms=transforms)) for d in (DEVICE, "cpu"))
    for batch, on_host in zip(found, expected, strict=True):
        tensors, hosts = (
            [*one["a"], one["mask"], one["boxes"].values, one["boxes"].offsets] for one in (batch, on_host)
        )
        assert all(
            one.device == DEVICE and torch.equal(one.cpu(), host) for one, host in zip(tensors, hosts, strict=True)
        )


def test_images_and_padding_arrive_as_on_the_host(tmp_path):
    pictures = (PIL.Image.effect_noise((30 + i, 20), 50) for i in range(9))
    dataset = write(tmp_path, ({"crop": one, "whole": one, "ids": [1] * one.width, "more": [2]} for one in pictures))
    transforms = {
        "crop": [Decode("RGB", channels_last=True), RandomResizedCrop(8)],
        "ids": [Cast("int8"), Pad(0, mask_key="mask")],
    }
    for options in (
        {},
        {"transforms": {**transforms, "whole": lambda image: image.width}},
        {"transforms": None, "num_workers": 1},
    ):
        with unchanged_if_simulated("pageable_copies", "default_stream_copies"):
            found, expected = (
                list(Loader(dataset, 4, device=d, keep_on_host=["more"], **{"transforms": transforms, **options}))
                for d in (DEVICE, "cpu")
            )
        for batch, on_host in zip(found, expected, strict=True):
            assert batch["crop"][0].device == batch["whole"][0].device == batch["ids"].device == DEVICE
            assert batch["more"].values.is_cpu and batch.keys() == on_host.keys()
            for key in batch:
                assert [row.tolist() for row in rows(batch[key])] == [row.tolist() for row in on_host[key]]
