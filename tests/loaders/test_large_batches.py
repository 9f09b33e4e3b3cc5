"""The bound on what is made ahead, and the sharing of a batch among threads."""

import itertools
import time

import numpy as np
import PIL.Image
import pytest
import torch

from pyloader import CorruptDataError, Dataset, Image, Loader, UsageError, prefetch
from pyloader.media import pillow_decoder
from pyloader.transforms import Cast, Pad, RandomResizedCrop, Resize

from pictures import PHOTOS, encoded
from support import assert_same, chunk_files, run_python, write


def settled(count):
    """Its value once it has stopped rising."""
    while True:
        before = count()
        time.sleep(0.1)
        if count() == before:
            return before


@pytest.mark.parametrize(("ahead_bytes", "ahead"), [(1, 2), ("5.5kB", 5), ("1GB", 20)])
def test_prefetch_pulls_what_the_bytes_allow(ahead_bytes, ahead):
    pulled = []
    source = (pulled.append(i) or {"a": torch.zeros(100), "b": np.zeros(75)} for i in range(100))
    loop = iter(prefetch(source, "cpu", depth=20, ahead_bytes=ahead_bytes))
    next(loop)
    while len(pulled) < 1 + ahead:
        time.sleep(0.01)
    assert settled(lambda: len(pulled)) == 1 + ahead and len(list(loop)) == 99


def test_a_larger_item_lowers_the_depth_from_there_on():
    pulled = []
    source = (pulled.append(i) or torch.zeros(1 if i < 5 else 250) for i in range(100))
    loop = iter(prefetch(source, "cpu", depth=20, ahead_bytes=3000))
    next(loop)
    assert settled(lambda: len(pulled)) <= 6
    assert len(list(itertools.islice(loop, 9))) == 9 and settled(lambda: len(pulled)) <= 10 + 3


@pytest.mark.slow
@pytest.mark.parametrize("row", ["np.zeros(2**20, np.uint8)", "bytes(2**20)", "PIL.Image.new('L', (1024, 1024 + i))"])
def test_many_threads_stay_within_ahead_bytes_on_the_host(tmp_path, row):
    script = f"""
        import time, numpy as np, PIL.Image, pyloader, support
        dataset = support.write(sys.argv[1], ({row} for i in range(8)))
        many = pyloader.mix([dataset], length=800)
        loader = pyloader.Loader(many, 8, num_threads=32, ahead_bytes="40MB", device="cpu")
        list(pyloader.Loader(dataset, 1, depth=0, device="cpu"))
        before = support.process_counts()[3]
        for step, batch in zip(range(40), loader):
            time.sleep(0.5 * (step == 0))
            assert support.process_counts()[3] - before < 170e6, step  # The depth alone allows 285 MB, without scratch.
    """
    run_python(script, tmp_path)


@pytest.fixture
def pillow_calls(monkeypatch):
    """Counts how many headers the engine has had Pillow read, and how many images decode."""
    calls, decode = {"headers": [], "images": []}, pillow_decoder.decode_with_pillow

    def counting(mode, options, data, size_only, exif):
        calls["headers" if size_only else "images"].append(None)
        time.sleep(0 if size_only else 0.01)  # So that other threads begin their batches meanwhile.
        return decode(mode, options, data, size_only, exif)

    monkeypatch.setattr(pillow_decoder, "decode_with_pillow", counting)
    return calls


def bitmaps(path, sizes):
    files = ({"image": encoded(PIL.Image.new("L", size), "BMP")} for size in sizes)
    return write(path, files, schema={"image": Image(mode="L")})


@pytest.mark.parametrize(
    ("size", "steps"), [((200, 200), []), ((200, 200), [Pad(0)]), ((2, 200), [Resize(20)]), ((200, 200), [np.array])]
)
def test_images_of_varying_size_wait_for_room_before_they_are_decoded(tmp_path, pillow_calls, size, steps):
    """Four small images leave room for all the others, which then come to 40 kB each."""
    dataset, decoded = bitmaps(tmp_path, [(4, 4)] * 4 + [size] * 20), pillow_calls["images"]
    loop = iter(
        Loader(dataset, 1, transforms={"image": steps}, num_threads=12, depth=16, ahead_bytes="140kB", device="cpu")
    )
    assert len(list(itertools.islice(loop, 4))) == 4
    while len(decoded) < 4 + 3:
        time.sleep(0.01)
    assert settled(lambda: len(decoded)) == 4 + 3
    assert len(list(loop)) == 20 and len(decoded) == 24


def test_images_of_a_fixed_size_are_not_measured(tmp_path, pillow_calls):
    dataset = bitmaps(tmp_path, [(side, side) for side in range(10, 20)])
    list(Loader(dataset, 2, transforms={"image": [RandomResizedCrop(8), Pad(0)]}, num_threads=2, device="cpu"))
    assert (len(pillow_calls["headers"]), len(pillow_calls["images"])) == (0, 10)


@pytest.mark.parametrize("ahead_bytes", [0, -1, "lots", None, 1.5])
def test_a_bad_bound_is_refused(records, ahead_bytes):
    with pytest.raises(UsageError, match="ahead_bytes must be"):
        Loader(records, 1, ahead_bytes=ahead_bytes)
    with pytest.raises(UsageError, match="ahead_bytes must be"):
        prefetch([], ahead_bytes=ahead_bytes)


@pytest.mark.parametrize("access", ["mmap", "pread"])
def test_shared_copies_put_every_row_in_its_place(tmp_path, access):
    random = np.random.default_rng(0)
    samples = [
        {
            "dense": random.integers(0, 256, 300_001, np.uint8),
            "bits": random.random(200_003) < 0.5,
            "cast": random.integers(0, 999, 70_000, np.int16),
            "ragged": random.random(random.integers(0, 90_000)),
            "padded": random.integers(0, 99, random.integers(0, 200_000), np.int8),
            "shaped": random.random((random.integers(1, 300), random.integers(1, 300))),
            "id": number,
        }
        for number in range(30)
    ]
    write(tmp_path, samples)
    steps = {"cast": Cast("int64"), "padded": [Cast("int32"), Pad(-1, side="left")]}
    options = {"shuffle": True, "transforms": steps, "num_threads": 5, "ahead_bytes": 1, "device": "cpu"}
    seen = []
    for batch in Loader(Dataset(tmp_path, access=access), 11, **options):
        for row, number in enumerate(batch["id"].tolist()):
            sample, padded = samples[number], batch["padded"][row].numpy()
            assert all(np.array_equal(batch[key][row], sample[key]) for key in sample if key != "padded")
            assert np.array_equal(
                padded, np.pad(sample["padded"], (len(padded) - len(sample["padded"]), 0), constant_values=-1)
            )
            seen.append(number)
    assert sorted(seen) == list(range(30))


def test_shared_decoding_gives_what_one_thread_does(tmp_path):
    files = (encoded(PHOTOS[i % 2].resize((200 + 37 * i % 300, 150)), ("JPEG", "PNG", "BMP")[i % 3]) for i in range(60))
    schema = dict.fromkeys(("crop", "whole", "again"), Image())
    dataset = write(tmp_path, (dict.fromkeys(schema, data) for data in files), schema=schema)
    options = {"shuffle": True, "transforms": {"crop": RandomResizedCrop(64)}, "device": "cpu"}
    alone = list(Loader(dataset, 7, depth=0, **options))
    assert_same(list(Loader(dataset, 7, num_threads=6, depth=1, **options)), alone)
    whole = [image for batch in Loader(dataset, 7, num_threads=6, device="cpu") for image in batch["whole"]]
    assert all(
        np.array_equal(image.permute(1, 2, 0), sample["whole"]) for image, sample in zip(whole, dataset, strict=True)
    )


def test_the_error_of_a_shared_batch_is_its_first(tmp_path):
    good = encoded(PIL.Image.effect_noise((300, 300), 50))
    files = ({"image": good[: len(good) - 99] if i == 5 else good[:700] if i > 5 else good} for i in range(16))
    pictures = write(tmp_path / "pictures", files, schema={"image": Image()})
    write(tmp_path / "arrays", ({"id": i, "x": np.zeros(2**20, np.uint8)} for i in range(16)))
    (chunk,) = chunk_files(tmp_path / "arrays")
    with chunk.open("r+b") as file:
        for row in range(7, 16):
            file.seek(row * 2**20 + 2**19)
            file.write(b"!")
    for _ in range(20):
        with pytest.raises(CorruptDataError, match="sample 5, field image"):
            list(Loader(pictures, 16, num_threads=8, device="cpu"))
        with pytest.raises(CorruptDataError, match="sample 7, field x"):
            list(Loader(tmp_path / "arrays", 16, num_threads=8, device="cpu"))
    skipping = Loader(pictures, 16, num_threads=8, on_error="skip", mask_key="real", device="cpu")
    assert next(iter(skipping))["real"].tolist() == [True] * 5 + [False] * 11 and skipping.skipped == list(range(5, 16))
