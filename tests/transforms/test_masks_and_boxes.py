"""Masks and boxes, beside torchvision's v2."""

import importlib
import inspect
import random

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pytest
import torch

import pyloader
from pyloader import CorruptDataError, Loader, TransformError, UsageError
from pyloader import transforms as ours

from pictures import PHOTOS, encoded, first_batch, gap, pixels, places
from support import write

FILES = {"image": pyloader.Image(), "mask": pyloader.Image()}
MASK, BOXES = ours.Mask(of="image", fill=255), ours.Boxes(of="image", labels=["labels"])


def scene(number, width=61, height=47):
    generator = np.random.default_rng(number)
    corners = np.sort(generator.uniform(0, 1, (number % 7, 2, 2)), 1) * [width, height]
    return {
        "image": PHOTOS[0].resize((width, height)),
        "mask": PIL.Image.fromarray(generator.integers(0, 200, (height, width), np.uint8)),
        "boxes": corners.reshape(-1, 4).astype(np.float32),
        "labels": np.arange(number % 7),
    }


def fixed_step(t, draw, size):
    """One whose parameters leave nothing to chance, so that both libraries do the same."""
    angle, scale, shear, side = (
        draw.uniform(-180, 180),
        draw.uniform(0.6, 1.5),
        draw.uniform(-20, 20),
        draw.randint(9, 70),
    )
    fill = {"others": 3, importlib.import_module("torchvision.tv_tensors").Mask: 255}
    exact = "interpolation" in inspect.signature(t.functional.resize_mask).parameters  # Older releases ignore it.
    return draw.choice(
        [
            lambda: t.Resize((side, draw.randint(9, 70))),
            lambda: t.Resize(side, t.InterpolationMode.NEAREST_EXACT if exact else t.InterpolationMode.NEAREST),
            lambda: t.RandomResize(side, side + 1),
            lambda: t.RandomShortestSize(side, 80),
            lambda: t.ScaleJitter((side, 50), (1.37, 1.37)),
            lambda: t.CenterCrop([draw.randint(max(1, one // 2), one) for one in size]),
            lambda: t.RandomResizedCrop((side, 33), (9, 9), (1, 1)),
            lambda: t.RandomCrop((size[0] + 6, size[1] + 4), (1, 2, 3, 4), fill=fill),
            lambda: t.Pad((5, 0, 1, 7), fill),
            lambda: t.RandomHorizontalFlip(1),
            lambda: t.RandomVerticalFlip(1),
            lambda: t.RandomRotation((angle, angle), fill=fill),
            lambda: t.RandomAffine((angle, angle), None, (scale, scale), (shear, shear), fill=fill, center=(9, 20)),
            lambda: t.RandomApply([t.RandomHorizontalFlip(1), t.ColorJitter(0.5)], 1),
        ]
    )()


@pytest.mark.parametrize("format", ["xyxy", "xywh", "cxcywh"])
def test_random_chains_match_torchvision(theirs, tmp_path, format):
    from torchvision import ops, tv_tensors

    samples = [scene(n) for n in range(4, 8)]
    for sample in samples:
        sample["boxes"] = ops.box_convert(torch.from_numpy(sample["boxes"]), "xyxy", format).numpy()
    dataset, draw = write(tmp_path, samples), random.Random(format)
    for _ in range(60):
        held = [
            [
                tv_tensors.Image(one["image"]),
                tv_tensors.Mask(one["mask"]),
                tv_tensors.BoundingBoxes(one["boxes"], format=format, canvas_size=(47, 61)),
            ]
            for one in samples
        ]
        steps, kept = [], [torch.ones(len(one["boxes"]), dtype=torch.bool) for one in samples]
        for _ in range(draw.randint(1, 5)):
            steps.append(fixed_step(theirs, draw, held[0][0].shape[1:]))
            held = [steps[-1](one) for one in held]
            for alive, (_, _, boxes) in zip(kept, held, strict=True):
                alive &= (ops.box_convert(boxes, format, "xywh")[:, 2:] > 1e-3).all(1)
        transforms = {"image": [theirs.ToImage(), *steps], "mask": MASK, "boxes": ours.Boxes("image", format, "labels")}
        batch = first_batch(dataset, transforms)
        for row, ((image, mask, boxes), alive) in enumerate(zip(held, kept, strict=True)):
            assert batch["image"][row].shape == image.shape and torch.equal(batch["mask"][row], mask[0]), steps
            assert batch["labels"][row].tolist() == alive.nonzero()[:, 0].tolist(), steps
            torch.testing.assert_close(batch["boxes"][row], boxes.as_subclass(torch.Tensor)[alive], atol=2e-3, rtol=0)


RANDOM = [
    ours.RandomResizedCrop(90, interpolation="nearest"),
    ours.RandomHorizontalFlip(),
    ours.RandomChoice(
        [ours.RandomRotation(40, expand=True), ours.RandomAffine(10, (0.2, 0.2)), ours.RandomVerticalFlip()]
    ),
    ours.RandomCrop(80, 9, fill=0),
]


@pytest.mark.parametrize("kind, orientation", [("PNG", 1), ("JPEG", 1), ("JPEG", 6), ("WEBP", 8)])
@pytest.mark.parametrize("function", [[], [ours.AsPIL()]])
def test_followers_get_their_images_draws(tmp_path, kind, orientation, function):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    shown = np.zeros((96, 128), np.uint8)
    shown[32:64, 48:96] = 255
    stored = PIL.Image.fromarray(np.rot90(shown, {1: 0, 6: 1, 8: -1}[orientation]))
    sample = {
        "image": encoded(stored, kind, exif=exif, quality=100),
        "mask": PIL.Image.fromarray(shown),
        "boxes": [[48, 32, 96, 64]],
    }
    dataset = write(tmp_path, [sample] * 40, schema={**FILES, "boxes": pyloader.List(pyloader.List(int))})
    steps = [ours.Decode("L", exif=True), RANDOM[0], *function, ours.RandomGrayscale(), *RANDOM[1:]]
    batch = first_batch(dataset, {"image": steps, "mask": ours.Mask("image"), "boxes": ours.Boxes("image")})
    assert (
        torch.equal(batch["image"][:, 0] > 127, batch["mask"] > 0) and len(batch["mask"].flatten(1).unique(dim=0)) > 30
    )
    for mask, boxes in zip(batch["mask"], batch["boxes"], strict=True):
        ys, xs = mask.nonzero().T
        for left, top, right, bottom in boxes if len(xs) else ():
            assert left - 3 <= xs.min() and top - 3 <= ys.min() and xs.max() <= right + 3 and ys.max() <= bottom + 3
        assert len(boxes) or len(xs) < 200


def palette(values):
    image = PIL.Image.fromarray(values.astype(np.uint8)).convert("P")
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


STORED = {
    "palette": (200, lambda values: encoded(palette(values), "PNG")),
    "palette of 4 bits": (16, lambda values: encoded(palette(values), "PNG", bits=4, transparency=0)),
    "grey": (256, lambda values: encoded(PIL.Image.fromarray(values.astype(np.uint8)), "PNG")),
    "one bit": (2, lambda values: encoded(PIL.Image.fromarray(values.astype(bool)), "PNG")),
    "grey as RGB": (256, lambda values: encoded(PIL.Image.fromarray(values.astype(np.uint8)).convert("RGBA"), "PNG")),
    "16 bits": (65536, lambda values: encoded(PIL.Image.fromarray(values.astype(np.uint16)), "PNG")),
    "16 bits in TIFF": (65536, lambda values: encoded(PIL.Image.fromarray(values.astype(">u2")), "TIFF")),
    "32 bits": (2**31, lambda values: encoded(PIL.Image.fromarray(values.astype(np.int32)), "TIFF")),
    "array": (2**31, lambda values: values),
    "array of booleans": (2, lambda values: values.astype(bool)),
}


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("fill", [0, -100])
def test_a_mask_keeps_its_stored_values(tmp_path, kind, fill):
    values = np.random.default_rng(1).integers(0, STORED[kind][0], (13, 21))
    mask = STORED[kind][1](values)
    schema = {**FILES, "mask": pyloader.Array(mask.dtype, (None, None))} if "array" in kind else FILES
    dataset = write(tmp_path, [{"image": PHOTOS[0].resize((21, 13)), "mask": mask}] * 3, schema=schema)
    steps = [ours.Resize((26, 63), "bicubic"), ours.ColorJitter(1, 1), ours.GaussianBlur(3), ours.CenterCrop((28, 63))]
    result = first_batch(dataset, {"image": steps, "mask": [ours.Mask("image", fill), ours.Cast(torch.int64)]})["mask"]
    expected = np.pad(values.repeat(2, 0).repeat(3, 1), ((1, 1), (0, 0)), constant_values=fill)
    assert gap(result[2], torch.from_numpy(expected)) == 0


def test_a_masks_dtype(tmp_path):
    deep, image = PIL.Image.fromarray(np.full((4, 4), 300, np.uint16)), PHOTOS[0].resize((4, 4))
    declared = write(tmp_path / "a", [{"image": image, "mask": deep}])
    assert first_batch(declared, {"mask": MASK})["mask"].dtype == torch.uint16
    mixed = write(tmp_path / "b", [{"image": image, "mask": mask} for mask in (deep, image)], schema=FILES)
    with pytest.raises(TransformError, match=r"sample 0, field mask.*300.*Cast"):
        first_batch(mixed, {"mask": MASK}, 1)
    with pytest.raises(CorruptDataError, match=r"sample 1, field mask.*colours"):
        first_batch(mixed, {"mask": [MASK, ours.Cast(torch.int32)]})
    assert gap(first_batch(mixed, {"mask": [ours.Decode("RGB"), MASK]})["mask"][1], pixels(image)) == 0


def test_a_segmentation_recipe_runs_no_python(theirs, tmp_path):
    from torchvision import tv_tensors

    dataset = write(tmp_path, [scene(n, 50 + n) for n in range(6)])
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    crop = theirs.RandomCrop(48, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
    recipe = [theirs.RandomResize(26, 50), theirs.RandomHorizontalFlip(), crop, theirs.ToImage()]
    recipe += [theirs.ToDtype(dtypes, scale=True), theirs.Normalize([0.5] * 3, [0.2] * 3), theirs.ToPureTensor()]
    transforms = {"image": theirs.Compose(recipe), "mask": [MASK, ours.Cast(torch.int64)]}
    batch = first_batch(dataset, transforms)
    assert "python" not in places(dataset, transforms) and (batch["mask"] == 255).any()
    assert torch.nn.functional.cross_entropy(batch["image"].repeat(1, 67, 1, 1), batch["mask"], ignore_index=255) > 0


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_detection_batch_is_one_tensor(tmp_path, side):
    samples = [scene(n, 40 + 3 * n, 50 - 4 * n) for n in range(5)]
    dataset, pad = write(tmp_path, samples), ours.Pad(-7, multiple_of=32, size_key="sizes", side=side)
    transforms = {
        "image": [ours.Normalize(0.5, 0.5), pad],
        "mask": [MASK, ours.Pad(255, multiple_of=32, side=side)],
        "boxes": [BOXES, ours.Pad(0, mask_key="real")],
        "labels": [ours.Cast(torch.int16), ours.Pad(-1)],
    }
    batch = first_batch(dataset, transforms)
    assert "python" not in places(dataset, transforms) and batch["image"].shape == (5, 3, 64, 64)
    for row, (sample, (height, width)) in enumerate(zip(samples, batch["sizes"].tolist(), strict=True)):
        margins = (0, 64 - width, 0, 64 - height) if side == "right" else (64 - width, 0, 64 - height, 0)
        expected = torch.nn.functional.pad(pixels(sample["image"]) / 127.5 - 1, margins, value=-7)
        assert gap(batch["image"][row], expected) < 1e-6
        assert gap(batch["mask"][row], torch.nn.functional.pad(pixels(sample["mask"])[0], margins, value=255)) == 0
        assert batch["boxes"][row][batch["real"][row]].tolist() == sample["boxes"].tolist()
        assert batch["labels"][row].tolist() == [*range(row), *[-1] * (4 - row)]


def test_boxes_in_a_table_with_nested_lists(tmp_path):
    objects = {
        "bbox": [[0, 0, 5, 5], [18, 18, 9, 9], [20, 20, 0, 3], [15, 15, 2, 2]],
        "crowd": [False, True, False, False],
        "id": [7, 8, 9, 10],
    }
    image = np.zeros((40, 40), np.uint8).tolist()
    table = pa.table({"objects": [{"bbox": [], "crowd": [], "id": []}, objects, {**objects, "bbox": [[1, 2]] * 8}]})
    samples = [{"image": np.array(image, np.uint8), **row} for row in table.to_pylist()]
    lists = {"bbox": pyloader.List(pyloader.List(int)), "crowd": pyloader.List(bool), "id": pyloader.List(int)}
    dataset = write(tmp_path, samples, schema={"image": pyloader.Array("uint8", (40, 40)), "objects": lists})
    transforms = {
        "image": [ours.AsImage("HW"), ours.CenterCrop(10)],
        "objects.bbox": ours.Boxes("image", "xywh", ["objects.crowd", "objects.id"]),
    }
    found = {name: one.tolist() for name, one in first_batch(dataset, transforms, 2)["objects"].items()}
    assert found == {"bbox": [[], [[3, 3, 7, 7], [0, 0, 2, 2]]], "crowd": [[], [True, False]], "id": [[], [8, 10]]}
    with pytest.raises(TransformError, match=r"sample 2, field objects.bbox.*4 numbers"):
        first_batch(dataset, transforms)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"mask": scene(0, 30)["mask"]}, "field mask: the mask has 30 x 47 pixels, and its image 61 x 47"),
        ({"labels": np.arange(9)}, "field labels: it does not have one entry for each of the 3 boxes"),
        ({"boxes": np.float32([[9, 9, 2, 2]] * 3)}, "field boxes: box 0 ends before it begins"),
        ({"boxes": np.full((3, 4), np.nan, np.float32)}, "field boxes: box 0 .* not finite"),
    ],
)
def test_a_sample_that_cannot_follow_is_named(tmp_path, change, message):
    dataset = write(tmp_path, [scene(2), {**scene(3), **change}, scene(4)])
    with pytest.raises(TransformError, match=f"sample 1, {message}"):
        first_batch(dataset, {"mask": MASK, "boxes": BOXES})


def test_a_filler_stays_lined_up_through_a_function(tmp_path):
    samples = [{"image": (mask := encoded(scene(n)["mask"], "PNG")), "mask": mask} for n in range(4)]
    samples[1]["image"] = samples[1]["image"][:-40]
    steps = {"image": [ours.Decode("L"), ours.AsPIL(), ours.Photometric(pixels), ours.RandomCrop(9)], "mask": MASK}
    batch = first_batch(write(tmp_path, samples, schema=FILES), steps, on_error="skip")
    assert torch.equal(batch["image"][:, 0], batch["mask"])


def test_a_mask_follows_each_view(tmp_path):
    dataset = write(tmp_path, [{"image": scene(n)["mask"], "mask": scene(n)["mask"]} for n in range(4)])
    batch = first_batch(dataset, {"image": ours.Views([RANDOM, RANDOM[:2]]), "mask": ours.Mask("image")})
    assert [gap(image[:, 0], mask) for image, mask in zip(batch["image"], batch["mask"], strict=True)] == [0, 0]


def test_what_cannot_be_followed(theirs, tmp_path):
    dataset = write(tmp_path, [{**scene(3), "names": ["a", "b", "c"]}])
    for transforms, message in [
        ({"mask": ours.Mask("picture")}, "not a field"),
        ({"mask": ours.Mask("labels")}, "needs an image"),
        ({"mask": [ours.Resize(4), MASK]}, "comes first"),
        ({"mask": [MASK, ours.Resize(4)]}, "geometry from its image"),
        ({"mask": ours.Mask("image", -1)}, "Cast"),
        ({"mask": MASK, "image": theirs.RandomPerspective()}, "cannot follow"),
        ({"mask": MASK, "image": [abs, theirs.RandomHorizontalFlip()]}, "cannot follow"),
        ({"mask": MASK, "image": ours.RandomApply([abs, ours.RandomVerticalFlip()])}, "cannot follow"),
        ({"boxes": BOXES, "image": ours.Views([[]])}, "Views"),
        ({"boxes": ours.Boxes("image", labels="names")}, "numbers"),
        ({"names": ours.Boxes("image")}, "4 numbers"),
    ]:
        with pytest.raises(UsageError, match=message):
            Loader(dataset, 1, transforms=transforms)
    with pytest.raises(UsageError, match="stored columns"):
        Loader([scene(1)], 1, transforms={"mask": MASK})
    with pytest.raises(TransformError, match="changed the image's size"):
        first_batch(dataset, {"mask": MASK, "image": ours.Photometric(lambda image: image.reduce(2))})


@pytest.mark.parametrize("follower", [{"mask": MASK}, {"boxes": BOXES}])
def test_a_function_that_may_flip_the_image_is_refused(theirs, tmp_path, follower):
    dataset, mirror = write(tmp_path, [scene(3)]), PIL.ImageOps.mirror
    hidden = [theirs.Lambda(mirror), theirs.RandomApply([mirror]), theirs.RandomOrder([theirs.Compose([mirror])])]
    for step in (mirror, ours.RandomChoice([mirror]), *hidden):
        with pytest.raises(UsageError, match=r"cannot follow 'image'.*Photometric"):
            Loader(dataset, 1, transforms={"image": step, **follower})
    invert, flip = ours.Photometric(PIL.ImageOps.invert), ours.RandomHorizontalFlip(1)
    for step in (invert, ours.RandomApply([invert], 1), theirs.RandomApply([invert, theirs.RGB()], 1)):
        batch = first_batch(dataset, {"image": [step, flip], "mask": MASK})
        assert gap(batch["image"][0], 255 - pixels(mirror(scene(3)["image"]))) == 0
        assert gap(batch["mask"], pixels(mirror(scene(3)["mask"]))) == 0


def test_a_mask_draws_no_geometry_of_its_own(theirs, tmp_path):
    dataset = write(tmp_path, [scene(3)])
    with pytest.raises(UsageError, match="geometry from its image"):
        Loader(dataset, 1, transforms={"mask": [MASK, theirs.Compose([theirs.RandomHorizontalFlip()])]})
    assert first_batch(dataset, {"mask": [MASK, theirs.CenterCrop(5)]})["mask"].shape == (1, 5, 5)


@pytest.mark.parametrize("format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_that_are_fractions(theirs, tmp_path, format):
    from torchvision.ops import box_convert

    def stored(name, unit):
        samples = [scene(n) for n in range(14)]
        for sample in samples:
            sample["boxes"] = box_convert(torch.from_numpy(sample["boxes"]), "xyxy", format) / torch.tensor(unit)
        return write(tmp_path / name, samples)

    def batch(dataset, *more, **options):
        steps = [ours.RandomResizedCrop((30, 50), (0.2, 1)), ours.RandomHorizontalFlip(), ours.RandomRotation(20)]
        boxes = ours.Boxes("image", format, "labels", **options)
        return first_batch(dataset, {"image": steps, "boxes": [boxes, *more]})

    in_pixels, in_fractions = stored("pixels", [1] * 4), stored("fractions", [61, 47] * 2)
    with pytest.raises(TransformError, match=r"sample 1, field boxes.*normalized=True"):
        batch(in_fractions)
    with pytest.raises(TransformError, match=r"sample 1, field boxes.*normalized=True"):
        batch(stored("past the edge", [40, 30] * 2))
    found, expected = batch(in_fractions, normalized=True), batch(in_pixels)
    assert found["labels"].tolist() == expected["labels"].tolist() and 20 < len(found["labels"].values) < 42
    torch.testing.assert_close(
        found["boxes"].values * torch.tensor([50, 30] * 2), expected["boxes"].values, atol=1e-3, rtol=0
    )
    with pytest.raises(TransformError, match=r"sample 1, field boxes.*Leave out normalized"):
        batch(in_pixels, normalized=True)
    with pytest.raises(UsageError, match="gives fractions"):
        batch(in_fractions, ours.Cast(torch.int32), normalized=True)


def test_a_placeholder_box_is_not_taken_for_fractions(tmp_path):
    dataset = write(tmp_path, [{**scene(2), "boxes": np.float32([[0, 0, 1, 1], [0, 0, 0, 0]])}])
    assert first_batch(dataset, {"boxes": BOXES})["boxes"].tolist() == [[[0, 0, 1, 1]]]


def test_fields_that_will_not_line_up_are_refused(tmp_path):
    dataset, crop, flip = write(tmp_path, [scene(1)]), ours.RandomResizedCrop(16), ours.RandomHorizontalFlip()
    for source in (dataset, [scene(1)]):
        for mask in ([crop], [flip, crop], [ours.Resize(50), crop, flip], [ours.RandomResizedCrop(16, (0.5, 1)), flip]):
            with pytest.raises(UsageError, match=r"will not line up.*Mask\(of='image'\).*Independent"):
                Loader(source, 1, transforms={"image": [crop, flip], "mask": mask})
            Loader(source, 1, transforms={"image": [crop, flip], "mask": ours.Independent(mask)})
    for mask in ([ours.RandomResizedCrop(8, interpolation="nearest"), flip], [ours.Resize(9)], MASK):
        Loader(dataset, 1, transforms={"image": [crop, ours.ColorJitter(1), flip], "mask": mask})


def test_fields_that_torchvision_would_move_apart_are_refused(tmp_path):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    samples = [dict.fromkeys(["left", "right"], scene(1)["image"])]
    dataset = write(tmp_path, samples)
    for source, steps in (
        (dataset, [v2.RandomPerspective(p=1)]),
        (dataset, [id, v2.RandomCrop(8)]),
        (samples, [v2.RandomCrop(8)]),
    ):
        with pytest.raises(UsageError, match=r"'left' and 'right' will not line up.*Independent"):
            Loader(source, 1, transforms={"left": steps, "right": steps})
        Loader(source, 1, transforms={"left": steps, "right": ours.Independent(steps)})


def test_an_independent_field_has_draws_of_its_own(tmp_path):
    samples = [{**dict.fromkeys(["a", "b", "c", "image", "mask"], scene(n)["mask"]), "n": n} for n in range(4)]
    dataset, crop = write(tmp_path, samples), ours.RandomCrop(9)
    steps = {"a": crop, "b": crop, "c": ours.Independent([crop]), "image": ours.Independent(crop)}
    batch = first_batch(dataset, {**steps, "mask": MASK})
    assert gap(batch["a"], batch["b"]) == gap(batch["image"][:, 0], batch["mask"]) == 0
    assert gap(batch["a"], batch["c"]) and gap(batch["a"], batch["image"]) and gap(batch["c"], batch["image"])
    in_python = first_batch(samples, steps, columns=list(steps))
    assert all(gap(batch[name], in_python[name]) == 0 for name in steps)
    for wrong in (
        {"a": [crop, ours.Independent(crop)]},
        {"a": [[ours.Independent(crop)]]},
        {"mask": ours.Independent(MASK)},
        {"n": ours.Independent(ours.Cast("int8"))},
    ):
        with pytest.raises(UsageError, match="Independent"):
            Loader(dataset, 1, transforms=wrong)
