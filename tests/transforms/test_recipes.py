"""torchvision's objects as users write them; steps among functions; views; arrays; and mixing batches."""

import itertools
import pickle
import random

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from scipy import stats

import pyloader
from pyloader import Loader, TransformError, UsageError
from pyloader import transforms as ours

from pictures import PHOTOS, arrays, encoded, first_batch, gap, load, opened, pixels, places, psnr, store
from support import run_python, write

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FILES = [encoded(PHOTOS[n % 2].resize((320 + 9 * n, 240)), quality=90) for n in range(6)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    samples = ({"image": data, "label": n} for n, data in enumerate(FILES))
    return write(tmp_path_factory.mktemp("photos"), samples, schema={"image": pyloader.Image(), "label": int})


@pytest.fixture(params=["v1", "v2"])
def either(request, theirs):
    import torchvision.transforms

    return theirs if request.param == "v2" else torchvision.transforms


def classification(t, policy):
    """As in torchvision's references/classification/presets.py."""
    to_float = t.ToDtype(torch.float, scale=True) if hasattr(t, "ToDtype") else t.ConvertImageDtype(torch.float)
    augment = [getattr(t, policy)(interpolation=t.InterpolationMode.BILINEAR)] if policy else []
    steps = [t.RandomResizedCrop(176, antialias=True), t.RandomHorizontalFlip(), *augment, t.PILToTensor(), to_float]
    return t.Compose(
        [
            *steps,
            t.Normalize(MEAN, STD),
            t.RandomErasing(0.1),
            *[t.ToPureTensor() for _ in [0] if hasattr(t, "ToDtype")],
        ]
    )


@pytest.mark.parametrize("policy", [None, "TrivialAugmentWide", "RandAugment", "AutoAugment"])
def test_the_reference_recipes_run_no_python(photos, either, policy, monkeypatch):
    steps = {"image": classification(either, policy)}
    mixing = [ours.RandomChoice([ours.MixUp(0.2, 10), ours.CutMix(1.0, 10)])]
    monkeypatch.setattr(torch.nn.Module, "__call__", None)
    assert set(places(photos, steps, batch_transforms=mixing)) == {"native", "device"}
    batch = first_batch(photos, steps, batch_transforms=mixing)
    assert (batch["image"].shape, batch["image"].dtype, batch["label"].shape) == (
        (6, 3, 176, 176),
        torch.float32,
        (6, 10),
    )


def test_dino(photos, either):
    def view(size, scale, blur, solarize):
        jitter = either.RandomApply([either.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        crop = either.RandomResizedCrop(size, scale, interpolation=either.InterpolationMode.BICUBIC)
        last = [either.RandomApply([either.GaussianBlur(9)], blur), either.RandomSolarize(128, solarize)]
        return either.Compose([crop, either.RandomHorizontalFlip(), jitter, either.RandomGrayscale(0.2), *last])

    views = [view(64, (0.4, 1), 1, 0), view(64, (0.4, 1), 0.1, 0.2), *[view(32, (0.05, 0.4), 0.5, 0)] * 3]
    steps = {"image": [ours.Views(views), either.ToTensor(), either.Normalize(MEAN, STD)]}
    assert set(places(photos, steps)) == {"native", "device"}
    result = first_batch(photos, steps)["image"]
    assert [tuple(one.shape) for one in result] == [(6, 3, 64, 64)] * 2 + [(6, 3, 32, 32)] * 3
    assert all(not torch.equal(*pair) for pair in zip(result[2], result[3], strict=True))


FIXED = [
    lambda t: [t.Resize(64), t.CenterCrop(56), t.ToTensor(), t.Normalize(MEAN, STD)],
    lambda t: [t.Resize((50, 60), antialias=False), t.Pad((1, 2, 3, 4), 7), t.PILToTensor()],
    lambda t: [
        t.CenterCrop(237),
        t.Resize((79, 79), t.InterpolationMode.NEAREST),
        t.PILToTensor(),
        t.ConvertImageDtype(torch.half),
    ],
    lambda t: [t.ToTensor(), t.Normalize([0.5], [0.5]), t.Resize((40, 40), antialias=True), t.RandomVerticalFlip(1)],
    lambda t: [
        t.CenterCrop(9),
        t.RandomCrop((15, 13), (1, 2, 3, 4), fill=9),
        t.Grayscale(),
        t.ToTensor(),
        t.Normalize([0.5], [2]),
    ],
]


@pytest.mark.parametrize("make", FIXED)
def test_they_give_what_they_gave_as_functions(photos, either, make):
    steps = {"image": either.Compose(make(either))}
    assert "python" not in places(photos, steps)
    found, expected = first_batch(photos, steps)["image"], torch.stack([steps["image"](opened(data)) for data in FILES])
    assert gap(found, expected) <= (2 if found.dtype == torch.uint8 else 2.01 / 255 / min(STD))


def test_results_of_one_size_are_stacked_as_before(tmp_path, photos, either):
    steps = {"image": [either.Resize(30), either.ToTensor()]}
    assert first_batch(store(tmp_path, FILES[:1] * 3), steps)["image"].shape == (3, 3, 30, 40)
    with pytest.raises(TransformError, match=r"sample 1, field image.*Pad or AsList"):
        first_batch(photos, steps)
    listed = first_batch(photos, {"image": [*steps["image"], ours.AsList()]})["image"]
    assert [image.shape[2] for image in listed] == [40, 41, 42, 43, 44, 45] and listed[0].dtype == torch.float32


def test_a_later_function_gets_the_type_that_it_got_before(photos, theirs):
    def given(*steps):
        seen = []
        first_batch(photos, {"image": [*steps, lambda image: seen.append(image) or 0]}, 1, depth=0)
        return type(seen[0]).__module__.split(".")[0], getattr(seen[0], "dtype", getattr(seen[0], "mode", None))

    crop, pil, tensor = theirs.RandomCrop(8), ("PIL", "RGB"), ("torch", torch.uint8)
    assert given(crop) == given(ours.RandomCrop(8), ours.AsPIL()) == given(ours.Resize(4), theirs.ToPILImage()) == pil
    assert (
        given(crop, theirs.PILToTensor())
        == given(ours.RandomCrop(8), crop)
        == given(crop, ours.RandomGrayscale())
        == tensor
    )
    assert given(crop, theirs.Grayscale()) == ("PIL", "L")
    assert given(theirs.ToImage(), crop) == ("torchvision", torch.uint8)
    assert given(crop, theirs.ToImage(), theirs.ToDtype(torch.half, True)) == ("torchvision", torch.half)
    assert given(crop, ours.Normalize(0, 1)) == ("torch", torch.float32)


def test_what_is_not_understood_stays_a_function(photos, theirs):
    class Subclass(theirs.RandomCrop):
        pass

    (hooked := theirs.CenterCrop(8)).register_forward_hook(lambda *_: None)
    (patched := theirs.CenterCrop(8)).forward = lambda image: image
    for step in (
        Subclass(8),
        hooked,
        patched,
        theirs.Resize(8, theirs.InterpolationMode.LANCZOS),
        theirs.RandomRotation(9, theirs.InterpolationMode.BICUBIC),
        theirs.RandomRotation(9, expand=True, center=(1, 1)),
        theirs.RandomCrop(8, padding=-1),
        theirs.RandomApply([theirs.Grayscale()]),
        theirs.RandomApply([theirs.RandomPerspective()]),
        theirs.AugMix(),
    ):
        steps = {"image": [theirs.Resize((20, 20)), step, theirs.CenterCrop(4), theirs.PILToTensor(), ours.AsList()]}
        assert places(photos, steps)[:4] == ["native", "native", "python", "python"], step
        assert first_batch(photos, steps)["image"][0].shape[1:] == (4, 4)


def test_only_our_random_resized_crop_scales_a_jpeg_unasked(photos, theirs):
    def made(*steps):
        images = first_batch(photos, {"image": steps})["image"]
        return torch.cat(list(images))

    crop, resize = ours.RandomResizedCrop(30), ours.Resize((30, 30))
    exact = [
        [resize],
        [ours.Resize(40), ours.CenterCrop(30)],
        [ours.RandomApply([crop]), resize],
        [ours.Views([[crop], [resize]])],
    ]
    exact += [[theirs.Resize((30, 30))], [theirs.RandomResizedCrop(30)]]
    for steps in (*exact, [crop], [ours.Views([[crop]] * 2)]):
        full, scaled = (made(ours.Decode(dct_scaling=asked), *steps) for asked in (False, True))
        default = full if steps in exact else scaled
        assert gap(full, scaled) > 0 == gap(default, made(*steps)) == gap(default, made(ours.Decode("RGB"), *steps)), (
            steps
        )
    assert gap(made(resize), made(theirs.Resize((30, 30)))) == 0


def test_an_object_that_is_changed_between_epochs(photos, theirs):
    loader = Loader(photos, 6, transforms={"image": [crop := theirs.RandomResizedCrop(8), theirs.PILToTensor()]})
    crop.size = (12, 12)
    assert (
        next(iter(pickle.loads(pickle.dumps(loader))))["image"].shape
        == next(iter(loader))["image"].shape
        == (6, 3, 12, 12)
    )


@pytest.mark.slow
def test_torchvision_is_not_imported():
    run_python(
        "import sys, pyloader.transforms; pyloader.Loader([1], 1).describe(); assert 'torchvision' not in sys.modules"
    )


STEPS = [
    ours.RandomResizedCrop(48),
    ours.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ours.RandomHorizontalFlip(),
    ours.RandomErasing(),
    ours.RandAugment(),
    ours.RandomApply([ours.GaussianBlur(5)]),
    ours.RandomCrop(40, 3, padding_mode="reflect"),
]


@pytest.mark.parametrize("at", range(len(STEPS) + 1))
def test_a_function_anywhere_changes_no_draw(photos, at):
    decode, normalize = ours.Decode(dct_scaling=False, channels_last=at % 2), ours.Normalize(MEAN, STD)
    expected = first_batch(photos, {"image": [decode, *STEPS, normalize]})["image"]
    mixed = {"image": [decode, *STEPS[:at], ours.AsPIL(), PIL.Image.Image.copy, *STEPS[at:], normalize]}
    mixed["image"][-1:-1] = [pixels] * (at == len(STEPS))
    assert gap(first_batch(photos, mixed, num_workers=at // 7)["image"], expected) == 0


def test_steps_on_a_dataset_of_ones_own(photos):
    expected = first_batch(photos, {"image": [ours.Decode(dct_scaling=False), ours.Views([STEPS] * 2)]})["image"]
    own = [{"image": opened(data), "array": np.asarray(opened(data))} for data in FILES]
    batch = first_batch(own, {"image": ours.Views([STEPS] * 2), "array": [ours.AsImage(), ours.Views([STEPS] * 2)]})
    assert (
        gap(torch.stack(batch["image"]), torch.stack(expected))
        == gap(torch.stack(batch["array"]), torch.stack(expected))
        == 0
    )
    with pytest.raises(TransformError, match=r"sample 0, field array.*AsImage"):
        first_batch(own, {"array": STEPS}, columns=["array"])


def test_a_choice_among_functions_and_steps(tmp_path):
    dataset = arrays(tmp_path, [torch.full((1, 4, 4), 10, dtype=torch.uint8)] * 300)
    choice = ours.RandomChoice([[lambda image: image + 1, ours.RandomSolarize(0, 1)], torch.clone], [1, 2])
    one, other = (torch.stack(load(dataset, ours.AsImage("CHW"), choice, **more)) for more in ({}, {"num_workers": 2}))
    assert torch.equal(one, other) and one.unique().tolist() == [10, 244] and 70 < (one[:, 0, 0, 0] == 244).sum() < 130


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_views_have_the_pixels_of_a_whole_decode(tmp_path, orientation):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    file = encoded(PHOTOS[0], exif=exif)
    upright = encoded(PIL.ImageOps.exif_transpose(opened(file)), "PNG")
    views = [
        [ours.RandomCrop(30)],
        [ours.RandomCrop((9, 70)), ours.RandomGrayscale(1)],
        [ours.RandomResizedCrop(40, interpolation="nearest")],
    ]
    steps = {"image": [ours.Decode(exif=True), ours.CenterCrop(300), ours.Views(views), ours.RandomVerticalFlip()]}
    found, expected = (
        first_batch(store(tmp_path / str(n), [one] * 8), steps)["image"] for n, one in enumerate([file, upright])
    )
    assert [gap(*pair) for pair in zip(found, expected, strict=True)] == [0, 0, 0]


def test_views_share_the_steps_before_them_and_each_has_its_own_after(photos):
    views = [
        [],
        [torch.clone],
        [ours.Normalize(0, 1), ours.RandomErasing(1)],
        [ours.Normalize(0, 1), ours.RandomErasing(1)],
    ]
    plain, cloned, *erased = first_batch(photos, {"image": [ours.RandomCrop(20), ours.Views(views)]})["image"]
    assert gap(plain, cloned) == gap(plain, first_batch(photos, {"image": ours.RandomCrop(20)})["image"]) == 0
    assert all(psnr(255 * one[one != 0], plain[one != 0]) > 100 for one in erased) and gap(*erased) > 0


@pytest.mark.parametrize("layout", ["HWC", "CHW", "HW"])
@pytest.mark.parametrize("varies", ["", "H", "HW"])
def test_arrays_give_what_their_files_give(tmp_path, layout, varies):
    sizes = [(40 + n * ("W" in varies), 32 + n * ("H" in varies)) for n in range(5)]
    images = [PHOTOS[0].resize(size).convert("L" if layout == "HW" else "RGB") for size in sizes]
    samples = (
        {"file": im, "array": pixels(im).contiguous().numpy() if layout == "CHW" else np.asarray(im)} for im in images
    )
    steps = [ours.RandomCrop(32, padding=4), ours.RandomHorizontalFlip(), ours.Resize(20)]
    batch = first_batch(write(tmp_path, samples), {"file": steps, "array": [ours.AsImage(layout), *steps]})
    assert gap(batch["array"], batch["file"]) == 0


def test_cifars_usual_recipe_needs_no_declaration(tmp_path, either):
    dataset = write(tmp_path, [{"image": np.asarray(PHOTOS[0].resize((32, 32)))}] * 4)
    steps = {"image": either.Compose([either.ToPILImage(), either.RandomCrop(32), either.ToTensor()])}
    assert "python" not in places(dataset, steps)
    assert gap(first_batch(dataset, steps)["image"][0], steps["image"](dataset[0]["image"])) < 1e-6
    with pytest.raises(UsageError, match="AsImage"):
        first_batch(dataset, {"image": ours.RandomCrop(4)})
    with pytest.raises(UsageError, match="1 to 4 channels"):
        first_batch(dataset, {"image": ours.AsImage("CHW")})


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing(theirs, name):
    images, labels = torch.arange(3.0).reshape(3, 1, 1, 1).expand(3, 3, 20, 30), torch.tensor([2, 0, 1])
    torch.manual_seed(0), np.random.seed(0)
    found = [getattr(ours, name)(0.7, 4, image=0, label=1)((images, labels)) for _ in range(1000)]
    expected = [getattr(theirs, name)(alpha=0.7, num_classes=4)(images, labels) for _ in range(1000)]
    assert stats.ks_2samp(*([float(mixed[0, 2]) for _, mixed in one] for one in (found, expected))).pvalue > 1e-3
    for pictures, shares in found:
        torch.testing.assert_close(pictures.mean((1, 2, 3)), shares @ torch.tensor([1.0, 2, 0, 0]))
    with pytest.raises(UsageError, match="num_classes"):
        getattr(ours, name)()({"image": images, "label": labels})


def test_mixing_resumes(photos):
    options = {"transforms": {"image": ours.CenterCrop(9)}, "batch_transforms": ours.MixUp(1.0, 6), "device": "cpu"}
    loader, resumed = Loader(photos, 2, **options), Loader(photos, 2, **options)
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    for one, other in zip(batches, resumed, strict=True):
        assert gap(one["image"], other["image"]) == gap(one["label"], other["label"]) == 0 < one["label"].max() < 1


def test_any_mixture_gives_what_it_gave_as_functions(tmp_path, theirs):
    t, draw = theirs, random.Random(0)
    pool = [t.Resize((30, 26)), t.Resize(20), t.CenterCrop(24), t.Pad(2, 9), t.RandomHorizontalFlip(1), t.RGB()]
    pool += [
        t.Grayscale(),
        t.Grayscale(3),
        t.RandomInvert(1),
        t.GaussianBlur(3, 1),
        t.RandomErasing(0),
        t.ToPureTensor(),
    ]
    pool += [t.ToImage(), t.PILToTensor(), t.ToPILImage(), t.ToImage(), t.Normalize([0.5], [2]), t.Lambda(lambda x: x)]
    pool += [
        t.ToDtype(dtype, scale)
        for dtype in (torch.uint8, torch.float32, torch.float64, torch.int16)
        for scale in (0, 1)
    ]
    image = PHOTOS[1].resize((40, 32))
    dataset, compared = store(tmp_path, [encoded(image, "PNG")] * 2), 0
    for _ in range(500):
        steps = [*draw.choices(pool, k=draw.randint(1, 6)), t.ToImage()]
        try:
            results = list(itertools.accumulate(steps, lambda value, step: step(value), initial=image))
        except (TypeError, ValueError, RuntimeError):
            continue
        first = [ours.Decode(channels_last=draw.random() < 0.3)]
        found, expected = first_batch(dataset, {"image": first + steps}, depth=0)["image"][1], results[-1]
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), steps
        if len({getattr(one, "dtype", torch.uint8) for one in results}) < 3 and expected.dtype != torch.int16:
            assert (found.double() - expected).abs().median() <= 0.03 * expected.double().abs().max(), steps
            compared += 1
    assert compared > 250
