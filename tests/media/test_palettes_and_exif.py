"""What an image's file leaves open: whether a palette's indices are labels, and whether it is turned."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from shards import shards

import pyloader
from pyloader import Dataset, TransformError, concat, mix, save
from pyloader.transforms import Boxes, Decode, Mask, Resize

from pictures import PHOTOS, encoded, first_batch, gap, load, opened, pixels, store
from support import write

PHOTO = PHOTOS[0].crop((300, 200, 312, 208))
LABELS = PIL.Image.new("P", PHOTO.size, 15)
LABELS.putpalette([0] * 45 + [192, 128, 128])
REFUSAL = r"field .*palettes.*Mask\(of=.*Decode\('P'\).*Decode\('RGB'\)"


def hugging_face(**columns):
    datasets = pytest.importorskip("datasets")
    features = {name: datasets.Image() for name, values in columns.items() if isinstance(values[0], bytes)}
    rows = datasets.Dataset.from_dict(columns)
    for name, feature in features.items():
        rows = rows.cast_column(name, feature)
    return Dataset(rows)


def oriented(image, orientation, kind="JPEG"):
    (exif := PIL.Image.Exif())[0x112] = orientation
    return encoded(image, kind, exif=exif)


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("place", ["tar", "Hugging Face"])
def test_palettes_are_refused_until_a_step_says_what_they_are(tmp_path, place, form):
    members = {"jpg": encoded(PHOTO), "png": encoded(LABELS, form)}
    if place == "tar":
        dataset = Dataset(shards(tmp_path, 2, 3, members=lambda _: members.items()))
    else:
        dataset = hugging_face(**{name: [data] * 6 for name, data in members.items()})
    for steps in ([], [Resize(4)], [Decode(exif=False)], [np.array]):
        with pytest.raises(TransformError, match=REFUSAL):
            first_batch(dataset, {"png": steps}, 1, on_error="skip")
    for step, expected in [(Mask("jpg"), [15]), (Decode("P"), [15]), (Decode("RGB"), [128, 192])]:
        assert first_batch(dataset, {"png": step})["png"][0].unique().tolist() == expected


def test_a_palette_among_photographs_is_colours(tmp_path):
    palette, photo, grey = encoded(LABELS, "PNG"), encoded(PHOTO), encoded(PIL.Image.new("L", PHOTO.size), "PNG")
    dataset = store(tmp_path / "photos", [palette, palette, photo, b"\xff\xd8\xff", photo, photo])
    assert gap(first_batch(dataset, {}, 1)["image"][0], pixels(LABELS.convert("RGB"))) == 0
    with pytest.raises(TransformError, match=REFUSAL):
        load(store(tmp_path / "masks", [grey, grey, grey, palette]))


@pytest.mark.parametrize("orientation, kind", [(3, "JPEG"), (6, "JPEG"), (2, "PNG"), (8, "WEBP")])
def test_boxes_of_a_turned_image_need_to_be_told_their_frame(orientation, kind):
    turned, box = oriented(PHOTO, orientation, kind), [[1, 2, 5, 7]]
    dataset = hugging_face(image=[oriented(PHOTO, 1, kind), turned, turned], boxes=[box, [], box])
    assert first_batch(dataset, {"boxes": Boxes("image")}, 2)["boxes"].tolist() == [box, []]
    with pytest.raises(TransformError, match=r"sample 2, field boxes.*Decode\(exif=True\).*Decode\(exif=False\)"):
        first_batch(dataset, {"boxes": Boxes("image")})
    for exif, shown in [(False, opened(turned)), (True, PIL.ImageOps.exif_transpose(opened(turned)))]:
        batch = first_batch(dataset, {"image": Decode(exif=exif), "boxes": Boxes("image")})
        assert gap(batch["image"][2], pixels(shown)) == 0 and batch["boxes"][2].tolist() == box


def test_a_mask_is_turned_with_its_image_or_refused():
    def lines_up(image, mask, *steps):
        batch = first_batch(hugging_face(image=[image], mask=[mask]), {"image": steps, "mask": Mask("image")})
        return torch.equal(batch["image"][0][0], batch["mask"][0])

    grey = PHOTO.convert("L")
    plain, half, quarter = (oriented(grey, orientation, "PNG") for orientation in (1, 3, 6))
    for image, mask in [(half, plain), (quarter, plain), (plain, half)]:
        with pytest.raises(TransformError, match=r"sample 0, field mask.*Decode\(exif=False\)"):
            lines_up(image, mask)
        assert lines_up(image, mask, Decode(exif=False))
    assert lines_up(half, half) and lines_up(half, half, Decode(exif=False)) and lines_up(half, half, Decode(exif=True))
    assert lines_up(half, encoded(grey.rotate(180), "PNG"), Decode(exif=True))
    assert lines_up(quarter, encoded(grey.rotate(-90, expand=True), "PNG"))


def test_each_joined_source_keeps_its_own_rule(tmp_path):
    def shown(images):
        return [(one if isinstance(one, torch.Tensor) else pixels(one)).tolist() for one in images]

    def own(name, dtype):
        samples = [{"image": file, "n": 0} for file in files]
        return write(tmp_path / name, samples, schema={"image": pyloader.Image(), "n": dtype})

    files = [oriented(PHOTO, 6), oriented(PHOTO, 3, "PNG"), encoded(PHOTO)]
    stored, upright = shown(map(opened, files)), shown(PIL.ImageOps.exif_transpose(opened(file)) for file in files)
    theirs, ours = hugging_face(image=files, n=[0] * 3), own("ours", int)
    small = hugging_face(image=files, n=np.zeros(3, np.int8))
    for number, (joined, expected) in enumerate(
        [
            (concat([theirs, ours]), upright + stored),
            (concat([ours, theirs]), stored + upright),
            (concat([concat([small, own("small", np.int8)]), ours]), upright + stored + stored),
            (concat([theirs, small]), upright + upright),
            (mix([ours, theirs], [0, 1], length=3), upright),
        ]
    ):
        assert shown(load(joined)) == shown(sample["image"] for sample in joined) == expected
        assert shown(joined.column("image")) == shown(load(save(joined, tmp_path / str(number)))) == expected
        assert shown(load(joined, Decode(exif=False))) == stored * (len(joined) // 3)
        assert shown(load(joined, Decode(exif=True))) == upright * (len(joined) // 3)


def test_images_stay_turned_when_appended_to_others(tmp_path):
    stored = opened(file := oriented(PHOTO, 6))
    store(tmp_path, [file])
    first, appended = load(save(hugging_face(image=[file]), tmp_path, mode="append"))
    assert gap(first, pixels(stored)) == gap(appended, pixels(PIL.ImageOps.exif_transpose(stored))) == 0


@pytest.mark.parametrize("palette", [None, ([9] * 12, "RGB"), ([9] * 16, "RGBA"), ([9] * 768, "RGB")])
@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 7, 20, 255], [3, 4], [0, 2]])
def test_indices_beyond_the_palette_are_stored(tmp_path, palette, labels):
    mask = PIL.Image.frombytes("P", (len(labels), 1), bytes(labels))
    if palette:
        mask.putpalette(*palette)
    colours, dataset = mask.getpalette(), write(tmp_path, [{"mask": mask}])
    assert list(dataset[0]["mask"].tobytes()) == labels and mask.getpalette() == colours
    assert first_batch(dataset, {"mask": Decode("P")})["mask"].flatten().tolist() == labels
