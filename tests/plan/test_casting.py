"""`Cast` refuses a value that its dtype cannot hold, wherever it runs."""

import math

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch

from pyloader import Loader, TransformError
from pyloader.transforms import Boxes, Cast, FillNull, Normalize, Pad

from pictures import first_batch, gap, pixels, places
from support import write

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
EDGES = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)]


def edges_of(dtype):
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return torch.tensor([n for n in (*EDGES, 65519, 65520) if limits.min <= n <= limits.max], dtype=dtype)
    more = [-0.9, 127.9, -128.9, 255.5, 65519, 65520, 3.4e38, -1e300, math.inf, -math.inf, math.nan]
    return torch.tensor([*map(float, EDGES), *more], dtype=torch.float64).to(dtype)


def fits(value, dtype):
    number = value.item()
    if dtype in INTEGERS:
        return math.isfinite(number) and torch.iinfo(dtype).min <= int(number) <= torch.iinfo(dtype).max
    return not math.isfinite(number) or math.isfinite(value.to(dtype).item())


@pytest.mark.parametrize("source", INTEGERS + FLOATS, ids=str)
def test_every_cast_refuses_just_what_does_not_fit(tmp_path, source):
    values = edges_of(source)
    dataset = write(tmp_path, [{"x": value.repeat(37)} for value in values])
    for target in INTEGERS + FLOATS:
        loader = Loader(
            dataset, len(values), transforms={"x": Cast(target)}, on_error="skip", mask_key="kept", device="cpu"
        )
        (batch,) = loader
        assert batch["kept"].tolist() == [fits(value, target) for value in values], target
        for value, row, kept in zip(values, batch["x"], batch["kept"], strict=True):
            if kept:
                assert repr(row[-1].item()) == repr(value.to(target).item()) == repr(Cast(target).convert(value).item())
            else:
                with pytest.raises(OverflowError):
                    Cast(target).convert(value)


def test_the_error_names_the_sample_and_the_field(tmp_path):
    rows = [{"id": n, "ids": [1] * n + [50256 if n == 2 else 5]} for n in range(4)]
    for row in rows:
        row["one"], row["maybe"] = row["ids"][-1], row["ids"][-1] if row["id"] else None
    dataset, cast = write(tmp_path, rows), Cast(torch.int16)
    for source, field, steps in [
        (dataset, "one", [cast]),
        (dataset, "ids", [cast]),
        (dataset, "ids", [cast, Pad(0)]),
        (dataset, "ids", [FillNull(0), cast]),
        (dataset, "maybe", [FillNull(0), cast]),
        (dataset, "ids", [list, cast, Pad(0)]),
        (dataset.map(dict), "one", [cast]),
        (rows, "one", [abs, cast]),
    ]:
        with pytest.raises(
            TransformError, match=f"sample 2, field {field}: it has the value 50256, which int16 cannot"
        ):
            first_batch(source, {field: steps}, columns=[field])


def test_what_lies_under_a_null_need_not_fit():
    column = pa.array(np.array([1, 50256, 3]), mask=np.array([False, True, False]))
    assert first_batch(pa.table({"x": column}), {"x": [FillNull(-1), Cast(torch.int16)]})["x"].tolist() == [1, -1, 3]


def test_a_time_that_does_not_fit():
    table = pa.table({"at": pa.array([0, 1_700_000_000_000_000], pa.timestamp("us"))})
    with pytest.raises(TransformError, match=r"sample 1, field at.*int32 cannot hold"):
        first_batch(table, {"at": Cast(torch.int32)})
    assert first_batch(table, {"at": Cast(torch.int32, unit="s")})["at"].tolist() == [0, 1_700_000_000]


def test_pixels_and_the_labels_of_boxes(tmp_path):
    images = [PIL.Image.new("RGB", (5, 4), (0, 9, level)) for level in (100, 200)]
    boxes = np.float32([[0, 0, 3, 3]])
    dataset = write(tmp_path, [{"image": one, "boxes": boxes, "kinds": [100 + 99 * n]} for n, one in enumerate(images)])
    for field, transforms in [
        ("image", {"image": Cast(torch.int8)}),
        ("image", {"image": [Normalize(0, 1 / 255), Cast(torch.int8)]}),
        ("image", {"image": [Normalize(0, 1e-5), Cast(torch.float16)]}),
        ("kinds", {"boxes": Boxes("image", labels="kinds"), "kinds": Cast(torch.int8)}),
    ]:
        with pytest.raises(TransformError, match=f"sample 1, field {field}.*cannot hold"):
            first_batch(dataset, transforms)
    assert gap(first_batch(dataset, {"image": Cast(torch.int8)}, 1)["image"][0], pixels(images[0]).to(torch.int8)) == 0
    assert places(dataset, {"image": [Normalize(0.5, 0.2), Cast(torch.float16)]}) == ["native", "device", "device"]
