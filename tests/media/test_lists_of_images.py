"""A field that has a list of images in each row."""

import PIL.Image
import pytest
import torch

from pyloader import Loader, UsageError
from pyloader import transforms as T

from pictures import first_batch, pixels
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


@pytest.mark.parametrize(
    "step", [T.Decode(), T.Resize(4), T.RandomApply([T.Resize(4)]), T.Views([[]]), T.Normalize(0, 1), T.AsPIL()]
)
def test_a_step_of_one_image_is_refused(albums, step):
    with pytest.raises(UsageError, match=r"takes one image, and 'images' has a list.*AsList"):
        Loader(albums, 1, transforms={"images": step})


@pytest.mark.parametrize(
    "steps", [{"images": T.Pad(0)}, {"images": T.AsImage()}, {"images": T.Mask("cover")}, {"cover": T.Mask("images")}]
)
def test_other_steps_are_refused(albums, steps):
    with pytest.raises(UsageError, match="'images'"):
        Loader(albums, 1, transforms=steps)


def test_torchvisions_steps_are_refused_since_they_would_normalize_only_the_first(albums):
    try:
        from torchvision.transforms import v2
    except ImportError:
        unavailable("this test needs torchvision")
    recipe = v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])])
    with pytest.raises(UsageError, match="takes one image"):
        Loader(albums, 1, transforms={"images": recipe})
