"""A field that has a list of images in each row."""

import math

import numpy as np
import PIL.Image
import pytest
import torch

from pyloader import CorruptDataError, Image, List, Loader, UsageError, pack
from pyloader import transforms as T

from pictures import encoded, first_batch, pixels
from support import unavailable, write

ROWS = [[PIL.Image.new("RGB", (8 + n, 6), (row, n, 0)) for n in range(count)] for row, count in enumerate([2, 0, 3])]


@pytest.fixture(scope="module")
def albums(tmp_path_factory):
    return write(tmp_path_factory.mktemp("albums"), ({"images": row, "cover": ROWS[0][0]} for row in ROWS))


def as_lists(rows, convert=pixels):
    return [[convert(image).tolist() for image in row] for row in rows]


def test_a_batch_has_each_rows_list(albums):
    assert as_lists(first_batch(albums, {})["images"]) == as_lists(ROWS)
    each = [lambda images: [pixels(image) for image in images], T.AsList()]
    assert as_lists(first_batch(albums, {"images": each})["images"], torch.clone) == as_lists(ROWS)


@pytest.mark.parametrize("size", [1, 3])
def test_steps_apply_to_each_image(albums, size):
    def rows(*steps):
        loader = Loader(albums, size, transforms={"images": list(steps)})
        assert "python" not in loader.describe()
        return [row for batch in loader for row in batch["images"]]

    assert as_lists(rows(T.Decode()), torch.clone) == as_lists(ROWS)
    assert as_lists(rows(T.Truncate(1, "last"), T.Decode()), torch.clone) == as_lists([row[-1:] for row in ROWS])
    expected = as_lists(ROWS, lambda image: pixels(image.resize((5, 4))).float())
    for last in ([], [T.AsList()]):
        fixed = rows(T.Resize((4, 5)), T.Cast(torch.float32), *last)
        assert [row.tolist() for row in fixed] == expected and fixed[1].shape == (0, 3, 4, 5)
    erased = rows(T.Normalize(-1, 1), T.RandomErasing(p=1, scale=(0.2, 0.3)))
    assert [[bool((image == 0).any()) for image in row] for row in erased] == [[True] * len(row) for row in ROWS]


def test_each_image_has_its_own_draws(tmp_path):
    image = PIL.Image.linear_gradient("L")
    (crops,) = first_batch(write(tmp_path, [{"images": [image] * 6}]), {"images": T.RandomCrop(1)})["images"]
    assert len(set(crops.flatten().tolist())) > 4


def test_a_bad_image_names_its_row(tmp_path):
    good = encoded(ROWS[0][0])
    rows = [[good, good, good], [], [good, good[:300]], [good]]
    data = write(tmp_path, ({"images": row} for row in rows), schema={"images": List(Image())})
    for step in (T.Resize((4, 4)), T.Resize(4)):
        with pytest.raises(CorruptDataError, match="sample 2, field images"):
            first_batch(data, {"images": step})
        batch = first_batch(data, {"images": step}, on_error="skip", mask_key="real")
        assert batch["real"].tolist() == [True, True, False, True] and list(map(len, batch["images"])) == [3, 0, 1, 1]


@pytest.mark.parametrize("steps", [[T.Views([[]])], [T.AsPIL(), abs], [T.Resize(4), abs], [T.Resize(4), T.Pad(0)]])
def test_steps_that_the_engine_cannot_apply_to_each_are_refused(albums, steps):
    with pytest.raises(UsageError, match=r"'images' has several images in each row.*AsList"):
        Loader(albums, 1, transforms={"images": steps})


@pytest.mark.parametrize(
    "steps", [{"images": T.Pad(0)}, {"images": T.AsImage()}, {"images": T.Mask("cover")}, {"cover": T.Mask("images")}]
)
def test_other_steps_are_refused(albums, steps):
    with pytest.raises(UsageError, match="'images'"):
        Loader(albums, 1, transforms=steps)


def test_torchvisions_steps_normalize_every_image(albums):
    try:
        from torchvision.transforms import v2
    except ImportError:
        unavailable("this test needs torchvision")
    recipe = v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])])
    for found, row in zip(first_batch(albums, {"images": recipe})["images"], ROWS, strict=True):
        torch.testing.assert_close(found, list(map(recipe, row)))


def smart_size(height, width, unit, most):
    """As Qwen2-VL's processor has it."""
    rounded = [max(unit, round(side / unit) * unit) for side in (height, width)]
    shrink = math.sqrt(height * width / most)
    return rounded if math.prod(rounded) <= most else [int(side / shrink / unit) * unit for side in (height, width)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"lanes": 2}])
def test_a_chat_is_packed_with_its_images(tmp_path, options):
    noise = np.random.default_rng(0)

    def chat(i):
        sides = noise.integers(20, 120, (i % 5, 2)).tolist()
        images = [PIL.Image.new("RGB", size, (i, n, 0)) for n, size in enumerate(sides)]
        return {"input_ids": [i] * (3 + i % 11), "images": images, "id": i, "cover": images[0] if images else None}

    chats = list(map(chat, range(40)))
    rows = pack(write(tmp_path, chats, chunk_bytes=3000), "input_ids", 32, split=False, keep=["images", "id", "cover"])
    steps = {"images": T.Resize(max_pixels=3000, multiple_of=14), "cover": T.Resize((2, 2))}
    loader, seen = Loader(rows, 3, shuffle=True, transforms=steps, index_key="row", **options), []
    assert "python" not in loader.describe()
    for batch in loader:
        for place, ids in enumerate(batch["id"].tolist()):
            assert ids == rows.examples(batch["row"][place])
            tokens, images = ([item for i in ids for item in chats[i][name]] for name in ("input_ids", "images"))
            assert batch["input_ids"][place, : len(tokens)].tolist() == tokens
            expected = [pixels(one.resize(smart_size(one.height, one.width, 14, 3000)[::-1])) for one in images]
            assert [one.tolist() for one in batch["images"][place]] == [one.tolist() for one in expected]
            assert batch["cover"][place][:, 0, 0, 0].tolist() == [i for i in ids if i % 5]
            seen += ids
    assert sorted(seen) == list(range(40))


def test_what_a_pack_cannot_keep(tmp_path):
    data = write(tmp_path, [{"input_ids": [1] * 9, "images": ROWS[0]}, {"input_ids": [1], "images": []}])
    for options, message in [
        ({"keep": "images"}, "split=False"),
        ({"keep": "input_ids", "split": False, "too_long": "drop"}, "has already"),
        ({"keep": "other", "split": False, "too_long": "drop"}, "not a field"),
        ({"keep": "images", "split": False, "too_long": "truncate"}, "sample 0 would be truncated"),
    ]:
        with pytest.raises(UsageError, match=message):
            pack(data, "input_ids", 4, **options)


@pytest.mark.parametrize("size", [(3, 3), (4000, 5), (5, 4000)])
def test_any_image_stays_within_max_pixels(tmp_path, size):
    data = write(tmp_path, [{"image": PIL.Image.new("L", size)}])
    shape = first_batch(data, {"image": T.Resize(max_pixels=1000, multiple_of=14)})["image"].shape[2:]
    assert math.prod(shape) <= 1000 and all(side and side % 14 == 0 for side in shape)
