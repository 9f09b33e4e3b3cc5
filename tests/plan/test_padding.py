"""Pad in any dimensions, against numpy's."""

import tempfile

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyloader import Array, Image, List, Loader, TransformError, UsageError
from pyloader.transforms import Cast, Decode, Normalize, Pad, Resize

from support import assert_same, write


def padded(rows, dims, value, side="right", multiple=1, length=None):
    """The batch, the mask and the sizes."""
    sizes = np.array([[row.shape[d] for d in dims] for row in rows])
    widths = length or -(-sizes.max(0) // multiple) * multiple

    def pad(row, own, value):
        gaps = [(0, 0)] * row.ndim
        for d, width in zip(own, widths, strict=True):
            gaps[d] = (0, width - row.shape[d])[:: 1 if side == "right" else -1]
        return np.pad(row, gaps, constant_values=value)

    masks = [pad(np.ones(size, bool), range(len(dims)), False) for size in sizes]
    found = np.stack([pad(row, dims, value) for row in rows]), np.stack(masks), sizes if dims[1:] else sizes[:, 0]
    return dict(zip(("x", "mask", "sizes"), map(torch.from_numpy, found), strict=True))


@settings(max_examples=80)
@given(st.data(), st.integers(1, 3), st.sampled_from(["right", "left"]), st.sampled_from(["int16", "bool", "float32"]))
def test_arrays(data, rank, side, dtype):
    dims = sorted(data.draw(st.sets(st.integers(0, rank - 1), min_size=1)))
    shapes = st.tuples(*(st.integers(0, 4) if d in dims else st.just(2) for d in range(rank)))
    random = np.random.default_rng(0)
    rows = [random.integers(0, 3, shape).astype(dtype) for shape in data.draw(st.lists(shapes, min_size=1, max_size=4))]
    multiple, length = data.draw(st.sampled_from([(1, None), (3, None), (1, (5, 6, 4)[: len(dims)])]))
    given_dims = tuple(d - rank * data.draw(st.booleans()) for d in dims)
    step = Pad(1, dim=given_dims, side=side, multiple_of=multiple, length=length, mask_key="mask", size_key="sizes")
    expected = padded(rows, dims, 1, side, multiple, length)
    declared = data.draw(st.sampled_from([None, tuple(None if d in dims else 2 for d in range(rank))]))
    with tempfile.TemporaryDirectory() as folder:
        stored = write(folder, ({"x": row} for row in rows), schema={"x": Array(dtype, declared)})
        for source, steps in ((stored, [step]), (stored, [np.copy, step]), (stored.map(dict), [step])):
            (batch,) = Loader(source, 4, transforms={"x": steps}, device="cpu")
            assert_same(batch, expected)
        (batch,) = Loader(stored, 4, transforms={"x": [Cast(torch.float64), step]}, device="cpu")
        assert_same(batch["x"], expected["x"].double())


def test_empty_booleans_keep_their_dtype():
    (batch,) = Loader([{"x": np.zeros(0, bool)}], 1, transforms={"x": Pad(1)}, device="cpu")
    assert batch["x"].dtype == torch.bool


def test_lists_of_arrays(tmp_path):
    rows = [np.ones((n, 4), "f4") * n for n in (2, 0, 3)]
    stored = write(tmp_path, ({"x": list(row)} for row in rows), schema={"x": List(Array("float32", (4,)))})
    (batch,) = Loader(stored, 3, transforms={"x": Pad(-1, mask_key="mask", size_key="sizes")}, device="cpu")
    assert_same(batch, padded(rows, [0], -1))


@pytest.mark.parametrize("channels_last", [False, True])
def test_images(tmp_path, channels_last):
    pixels = [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in [(5, 9), (11, 4), (7, 7)]]
    stored = write(tmp_path, ({"x": PIL.Image.fromarray(one)} for one in pixels))
    rows, decode = [one.transpose(2, 0, 1) for one in pixels], Decode(channels_last=channels_last)
    for options, expected in [({"multiple_of": 4}, {"multiple": 4}), ({"length": (12, 10)}, {"length": (12, 10)})]:
        steps = [decode, Pad(114, mask_key="mask", size_key="sizes", **options)]
        (batch,) = Loader(stored, 3, transforms={"x": steps}, device="cpu")
        assert batch["x"].is_contiguous(memory_format=torch.channels_last) == channels_last
        assert_same(batch, padded(rows, [1, 2], 114, **expected))
    (plain,) = Loader(stored, 3, transforms={"x": [Resize(6)]}, device="cpu")
    (batch,) = Loader(stored, 3, transforms={"x": [decode, Resize(6), Pad(0), Normalize(0.0, 1.0)]}, device="cpu")
    torch.testing.assert_close(batch["x"], padded([one.numpy() for one in plain["x"]], [1, 2], 0)["x"] / 255)


def test_depth_maps(tmp_path):
    maps = [np.full(size, 40_000, np.uint16) for size in [(2, 3), (4, 1)]]
    stored = write(tmp_path, ({"x": PIL.Image.fromarray(one)} for one in maps), schema={"x": Image(mode="I;16")})
    (batch,) = Loader(stored, 2, transforms={"x": Pad(0, mask_key="mask", size_key="sizes")}, device="cpu")
    assert_same(batch, padded([one[None] for one in maps], [1, 2], 0))


@pytest.mark.parametrize("before", [[], [np.copy]], ids=["native", "function"])
@pytest.mark.parametrize(
    ("shape", "step", "message"),
    [
        ((9, 2), Pad(0, length=8), r"its shape is \(9, 2\), and Pad's length is 8"),
        ((3, 5), Pad(0), r"its shape is \(3, 5\), beside \(3, 2\). Add 1 to Pad's dim"),
        ((3, 2, 1), Pad(0), "as many dimensions"),
    ],
)
def test_a_row_that_does_not_fit_is_named(tmp_path, before, shape, step, message):
    rows = [{"x": np.ones(one, "u1")} for one in [(3, 2), (1, 2), shape, (2, 2)]]
    with pytest.raises(TransformError, match=f"sample 2, field x: .*{message}"):
        list(Loader(write(tmp_path, rows, schema={"x": Array("uint8", None)}), 4, transforms={"x": [*before, step]}))


def test_options_that_cannot_apply(tmp_path):
    schema = {"mel": Array("float32", (8, None)), "image": Image()}
    stored = write(tmp_path, [{"mel": np.ones((8, 3), "f4"), "image": PIL.Image.new("RGB", (2, 2))}], schema=schema)
    for message, transforms in [
        (r"shape \(8, None\), so Pad needs dim=1", lambda: {"mel": Pad(0)}),
        ("does not fit rows of 2 dimensions", lambda: {"mel": Pad(0, dim=2)}),
        ("does not fit rows of 2 dimensions", lambda: {"mel": Pad(0, dim=(1, -1))}),
        ("2 lengths for 1 dimensions", lambda: {"mel": Pad(0, dim=1, length=(4, 4))}),
        ("not a multiple", lambda: {"mel": Pad(0, dim=1, length=10, multiple_of=4)}),
        ("needs a Pad beside it", lambda: {"mel": Cast("float16")}),
        ("height and width", lambda: {"image": Pad(0, dim=2)}),
        ("uint8 cannot hold", lambda: {"image": Pad(-1)}),
        ("function of a row", lambda: {"image": [Pad(0), np.copy]}),
        ("whole batch", lambda: {"image": [Pad(0), Resize(4)]}),
    ]:
        with pytest.raises(UsageError, match=message):
            Loader(stored, 1, transforms=transforms())
