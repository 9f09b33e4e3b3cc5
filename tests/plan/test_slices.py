"""RandomPatch and Truncate, against numpy's slicing."""

import collections
import io
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyloader
from pyloader import Array, Budget, CorruptDataError, Dataset, Loader, Ragged, TransformError, UsageError
from pyloader.transforms import AsList, Cast, FillNull, Independent, Lookup, Pad, RandomPatch, Truncate

from pictures import first_batch, places
from support import write

DTYPES = ["bool", "uint8", "int16", "float16", "float32", "int64", "complex128"]
STORES = ["fixed", "varying", "encoded", "files", "declared files", "fortran files", "own"]


def numbered(shape):
    return np.arange(np.prod(shape)).reshape(shape)


def dataset_of(store, samples, folder):
    if store == "own":
        return samples
    kinds = {name: Array(value.dtype, [None] * value.ndim) for name, value in samples[0].items()}
    if "files" not in store:
        return write(folder, samples, schema={"varying": kinds, "encoded": dict.fromkeys(kinds, np.ndarray)}.get(store))
    for number, sample in enumerate(samples):
        for name, value in sample.items():
            np.save(folder / f"{number}.{name}.npy", np.asfortranarray(value) if "fortran" in store else value)
    files = {name: f"{{key}}.{name}.npy" for name in kinds}
    return Dataset(folder, files=files, types=kinds if "declared" in store else None)


@settings(max_examples=150)
@given(st.data(), st.sampled_from(DTYPES), st.sampled_from(STORES), st.integers(0, 2))
def test_patches_equal_slices_and_share_their_place(tmp_path_factory, draws, dtype, store, channels):
    size = draws.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    room = st.tuples(*(st.integers(side, side + 6) for side in size))
    shapes = [draws.draw(room)] * 3 if store == "fixed" else [draws.draw(room) for _ in range(3)]
    noise = np.random.default_rng(0)
    samples = [
        {
            "x": noise.integers(0, 2 if dtype == "bool" else 99, (*[2] * channels, *shape)).astype(dtype),
            "at": numbered(shape),
        }
        for shape in shapes
    ]
    data, steps = dataset_of(store, samples, tmp_path_factory.mktemp("arrays")), RandomPatch(size)
    batch = first_batch(data, {"x": steps, "at": steps}, seed=5)
    assert places(data, {"x": steps, "at": steps})[-2:] == ["python" if store == "own" else "native"] * 2
    for sample, x, at in zip(samples, batch["x"], batch["at"], strict=True):
        corner = np.unravel_index(int(at.flatten()[0]), sample["at"].shape)
        box = tuple(slice(start, start + side) for start, side in zip(corner, size, strict=True))
        assert np.array_equal(at, sample["at"][box]) and list(at.shape) == size
        assert np.array_equal(x, sample["x"][(..., *box)]) and x.numpy().dtype == dtype
    assert torch.equal(batch["at"], first_batch(samples, {"x": steps, "at": steps}, seed=5)["at"])


def test_places_are_uniform_and_pinned(tmp_path):
    data = pyloader.repeat(write(tmp_path, [{"x": numbered((4, 5)), "y": numbered((4, 5))}]), 6000)
    batch = first_batch(data, {"x": RandomPatch((3, 3)), "y": Independent([RandomPatch((3, 3))])})
    counts = collections.Counter(zip(batch["x"][:, 0, 0].tolist(), batch["y"][:, 0, 0].tolist(), strict=True))
    assert {x for x, _ in counts} == {0, 1, 2, 5, 6, 7} and len(counts) == 36
    assert min(counts.values()) > 120 and max(counts.values()) < 215
    assert batch["x"][:8, 0, 0].tolist() == [2, 2, 0, 5, 6, 7, 0, 7]  # A resumed job relies on these.


def test_random_offsets_into_one_token_file(tmp_path):
    np.arange(50_000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    data = pyloader.repeat(pyloader.token_files(tmp_path / "train.bin", dtype="uint16"), 64)
    rows = first_batch(data, {"tokens": [RandomPatch(9), Cast(torch.int64)]}, shuffle=True)["tokens"]
    assert torch.equal(rows, rows[:, :1] + torch.arange(9)) and len(set(rows[:, 0].tolist())) > 60


LISTS = [[], [1], [1, 2, 3], [5, 6, 7, 8, 9]]


@pytest.mark.parametrize(("keep", "part"), [("first", slice(3)), ("last", slice(-3, None))])
def test_truncate(tmp_path, keep, part):
    def sample(items):
        grid = np.repeat(np.array(items, np.int16), 2).reshape(-1, 2)
        return {
            "ids": items,
            "words": list(map(str, items)),
            "grid": grid,
            "maybe": items or None,
            "fixed": numbered((4, 2)),
        }

    samples, cut = list(map(sample, LISTS)), Truncate(3, keep)
    data, expected = write(tmp_path, samples), [items[part] for items in LISTS]
    steps = dict.fromkeys(samples[0], cut)
    batch = first_batch(data, steps)
    assert set(places(data, steps)) == {"native"}
    assert isinstance(batch["ids"], Ragged) and batch["ids"].tolist() == expected
    assert batch["words"] == [list(map(str, items)) for items in expected] and batch["maybe"] == [None, *expected[1:]]
    assert batch["grid"].tolist() == [[[item] * 2 for item in items] for items in expected]
    assert batch["fixed"].tolist() == [numbered((4, 2))[part].tolist()] * 4

    padded = [items + [0] * (3 - len(items)) for items in expected]
    digits = Lookup(list("0123456789"))
    steps = {
        "ids": [Cast(torch.int8), cut, Pad(0)],
        "words": [digits, cut, Pad(0)],
        "maybe": [cut, FillNull(0), Pad(0)],
    }
    batch = first_batch(data, steps)
    assert [batch[name].tolist() for name in steps] == [padded] * 3
    for other in (data.map(dict), [{"ids": items} for items in LISTS]):
        assert first_batch(other, {"ids": [cut, Pad(0)]}, columns=["ids"])["ids"].tolist() == padded
    assert first_batch(data, {"ids": [list, cut, Pad(0)]})["ids"].tolist() == padded


@pytest.mark.parametrize("store", ["varying", "declared files"])
def test_a_budget_counts_what_is_left(tmp_path, store):
    data = dataset_of(store, [{"x": numbered(length)} for length in (100, 90, 80, 70, 2, 2)], tmp_path)
    loader = Loader(data, Budget("x", 16), transforms={"x": [Truncate(8), Pad(0)]})
    assert [tuple(batch["x"].shape) for batch in loader] == [(2, 8), (2, 8), (2, 2)]


@pytest.mark.parametrize("store", [store for store in STORES if store != "fixed"])
@pytest.mark.parametrize("shapes", [[(5, 5), (5, 2), (5, 5)], [(5,), (2,), (5,)]])
def test_a_row_that_is_too_small_is_named(tmp_path, store, shapes):
    data = dataset_of(store, [{"x": numbered(shape)} for shape in shapes], tmp_path)
    steps = {"x": RandomPatch([3] * len(shapes[0]))}
    with pytest.raises(TransformError, match=r"sample 1, field x: .*its shape is \((5, )?2\), which is too small"):
        first_batch(data, steps)
    if store != "own":
        assert first_batch(data, steps, on_error="skip", mask_key="real")["real"].tolist() == [True, False, True]


def test_files_that_differ(tmp_path):
    samples = [{"x": numbered((2, 6)).astype("int16")}, {"x": numbered((3, 6)).astype("float32")}]
    data = dataset_of("files", samples, tmp_path)
    with pytest.raises(CorruptDataError, match=r"sample 1, field x: its dtype <f4 .*Add a Cast.*1\.x\.npy"):
        first_batch(data, {"x": RandomPatch(6)})
    found = first_batch(data, {"x": [RandomPatch(6), Cast(torch.float64), AsList()]})["x"]
    assert [row.tolist() for row in found] == [sample["x"].tolist() for sample in samples]


@pytest.mark.parametrize("bad", [0, 1])
def test_a_cut_file_is_bad_wherever_the_patch_lies(tmp_path, bad):
    data, path = dataset_of("files", [{"x": numbered((40, 40))}] * 2, tmp_path), tmp_path / f"{bad}.x.npy"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CorruptDataError, match=rf"sample {bad}, field x: it is cut short \(in .*{bad}\.x\.npy"):
        first_batch(data, {"x": RandomPatch((2, 2))})


def test_a_file_with_the_high_byte_first(tmp_path):
    data = dataset_of("files", [{"x": numbered((4, 4)).astype(">i4")}], tmp_path)
    assert first_batch(data, {"x": RandomPatch((4, 4))})["x"].tolist() == [numbered((4, 4)).tolist()]


@pytest.mark.parametrize("store", ["files", "declared files"])
def test_only_the_patch_is_read(tmp_path, store):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    data = dataset_of(store, [{"x": np.zeros((128, 128, 128), np.float32)}] * 2, tmp_path)
    loader = Loader(pyloader.repeat(data.select([1, 0]), 4), 4, transforms={"x": RandomPatch((16, 16, 16))})
    list(loader)
    before = bytes_read()
    list(loader)
    assert bytes_read() - before < 4 * 16 * 16 * 128 * 4 * 1.2


def test_tensors_that_numpy_lacks(tmp_path):
    x = torch.arange(12).reshape(3, 4).to(torch.bfloat16)
    assert torch.equal(first_batch(write(tmp_path, [{"x": x}]), {"x": Truncate(2, "last")})["x"][0], x[1:])


def test_what_cannot_be_sliced(tmp_path):
    PIL.Image.new("L", (4, 4)).save(file := io.BytesIO(), "PNG")
    data = write(tmp_path, [{"image": PIL.Image.open(file), "n": 1, "text": "abc", "x": numbered(4)}])
    for name, step, message in [
        ("image", RandomPatch(2), "RandomCrop"),
        ("n", Truncate(2), "an array or a list"),
        ("text", Truncate(2), "an array or a list"),
        ("x", RandomPatch((2, 2)), "more dimensions"),
        ("x", [Pad(0), Truncate(2)], "whole batch"),
    ]:
        with pytest.raises(UsageError, match=message):
            Loader(data, 1, transforms={name: step})
    nested = pa.table({"x": [numbered((3, 3)).tolist()]})
    assert np.shape(first_batch(Dataset(nested), {"x": [RandomPatch((2, 2)), AsList()]})["x"]) == (1, 2, 2)


@pytest.mark.parametrize("native", [True, False])
def test_a_second_cut_keeps_rows_and_places(native):
    rows = [{"a": list(range(100 * n, 100 * n + 20)), "b": list(range(100 * n, 100 * n + 20))} for n in range(4)]
    steps = {"a": [Truncate(50), RandomPatch(3)], "b": RandomPatch(3)}
    batch = first_batch(pa.Table.from_pylist(rows) if native else rows, steps)
    assert batch["a"].shape == (4, 3) and torch.equal(batch["a"], batch["b"])


@pytest.mark.parametrize("store", ["lists", "files", "own"])
def test_patches_that_cannot_line_up_are_refused(tmp_path, store):
    data = rows = [{"scan": np.arange(20), "labels": np.arange(20 + (n == 2))} for n in range(4)]
    if store == "lists":
        data = pa.Table.from_pylist(rows)
    elif store == "files":
        for n, row in enumerate(rows):
            np.save(tmp_path / f"{n}_scan.npy", row["scan"]), np.save(tmp_path / f"{n}_labels.npy", row["labels"])
        data = Dataset(tmp_path, files={"scan": "{key}_scan.npy", "labels": "{key}_labels.npy"})
    with pytest.raises(TransformError, match=r"sample 2.*cut from .20,?. and .21,?."):
        first_batch(data, {"scan": RandomPatch(5), "labels": RandomPatch(5)})
    for steps in (RandomPatch(5), [np.copy, RandomPatch(5)]):  # After a function, Python cuts the patch.
        with pytest.raises(TransformError, match=r"sample 2.*cut from .20,?. and .21,?."):
            first_batch(data, {"scan": steps, "labels": [np.copy, RandomPatch(5)]})
    apart = {"scan": RandomPatch(5), "labels": Independent(RandomPatch(5))}
    assert first_batch(data, apart)["labels"].shape == (4, 5)
    with pytest.raises(UsageError, match="channels first"):
        Loader(data, 4, transforms={"scan": RandomPatch((4, 5, 2)), "labels": RandomPatch((4, 5))})


@pytest.mark.parametrize("orders", ["<>", "><"])
def test_files_of_either_byte_order(tmp_path, orders):
    for n, order in enumerate(orders):
        np.save(tmp_path / f"{n}.npy", np.arange(300, 324).reshape(4, 6).astype(f"{order}i2"))
    data = Dataset(tmp_path, files={"x": "{key}.npy"})
    assert first_batch(data, {"x": Truncate(1)})["x"].tolist() == [[list(range(300, 306))]] * 2
