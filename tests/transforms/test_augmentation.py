"""Each step beside torchvision's v2 on tensors, with the same parameters; and the draws beside its draws."""

import collections

import numpy as np
import pytest
import torch
from scipy import stats

from pyloader import Loader, UsageError
from pyloader import transforms as ours

from pictures import PHOTOS, arrays, first_batch, gap, load, pixels, places, psnr

CHW = ours.AsImage("CHW")
NOISE = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 131, 257), np.uint8))
IMAGES = [pixels(PHOTOS[0].resize((224, 224))), pixels(PHOTOS[1].resize((301, 150))), NOISE, NOISE[:, :5, :7] // 3]


@pytest.fixture(scope="module", params=[3, 1])
def images(request, tmp_path_factory):
    chosen = [image[: request.param].contiguous() for image in IMAGES]
    return arrays(tmp_path_factory.mktemp("images"), chosen), chosen


def beside(theirs, images, make):
    dataset, plain = images
    steps = [CHW, make(theirs), ours.AsList()]
    assert set(places(dataset, {"image": steps})) == {"native"}
    return zip(load(dataset, *steps), map(make(theirs), plain), strict=True)


COLOURS = [
    *(
        lambda t, n=n, f=f: t.ColorJitter(**{n: (f, f)})
        for n in ("brightness", "contrast", "saturation")
        for f in (0, 0.63, 1.9)
    ),
    *(lambda t, f=f: t.ColorJitter(hue=(f, f)) for f in (-0.5, -0.31, -0.001, 0.07, 1 / 3, 0.5)),
    *(lambda t, at=at: t.RandomSolarize(at, 1) for at in (0, 0.5, 128, 200.3, 255)),
    *(lambda t, bits=bits: t.RandomPosterize(bits, 1) for bits in (0, 3, 8)),
    *(lambda t, f=f: t.RandomAdjustSharpness(f, 1) for f in (0, 0.4, 1.99)),
    lambda t: t.RandomGrayscale(1),
    lambda t: t.Grayscale(),
    lambda t: t.RandomInvert(1),
    lambda t: t.RandomAutocontrast(1),
    lambda t: t.RandomEqualize(1),
]


@pytest.mark.parametrize("make", COLOURS)
def test_colours_are_within_one_level(theirs, images, make):
    assert max(gap(*pair) for pair in beside(theirs, images, make)) <= 1


@pytest.mark.parametrize("size, sigma", [(1, 1), (3, 0.1), (9, 0.5), (9, 2), ((5, 9), 1.3), ((13, 3), 30)])
def test_blur(theirs, images, size, sigma):
    assert max(gap(*pair) for pair in beside(theirs, images, lambda t: t.GaussianBlur(size, sigma))) <= 1


def test_a_wide_blur(theirs, tmp_path):
    (result,) = load(arrays(tmp_path, IMAGES[:1]), CHW, ours.GaussianBlur(101, 25))
    assert gap(result, theirs.GaussianBlur(101, 25)(IMAGES[0])) <= 1


WARPS = [
    *(lambda t, d=d, **k: t.RandomRotation((d, d), **k) for d in (0, 9, -45, 90, 180, 301.5)),
    *(lambda t, d=d, **k: t.RandomRotation((d, d), expand=True, **k) for d in (17, -60, 90, 180, 270)),
    lambda t, **k: t.RandomRotation((30, 30), center=(10, 20), **k),
    *(lambda t, s=s, **k: t.RandomAffine(0, scale=(s, s), **k) for s in (0.5, 1.3, 2)),
    lambda t, **k: t.RandomAffine((20, 20), scale=(0.8, 0.8), shear=(10, 10, -25, -25), center=(0, 3), **k),
]


@pytest.mark.parametrize("make", WARPS)
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("fill", [None, 0, 200])
def test_warps(theirs, images, make, interpolation, fill):
    options = {"interpolation": theirs.InterpolationMode(interpolation), "fill": fill}
    assert min(psnr(*pair) for pair in beside(theirs, images, lambda t: make(t, **options))) >= 45


def outcomes(step, image):
    """All that one of a policy's operations can make of the image, by torchvision, and the chance of each."""
    for name, (space, signed) in step._AUGMENTATION_SPACE.items():
        values = space(step.num_magnitude_bins, *image.shape[1:])
        values = [0.0] if values is None else [values[step.magnitude]] if hasattr(step, "magnitude") else values
        values = [float(value) * sign for value in values for sign in (1, -1)[: 1 + signed]]
        for value in values:
            made = step._apply_image_or_video_transform(image, name, value, step.interpolation, step._fill)
            yield made, 1 / 14 / len(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t.RandAugment(1, 9),
        lambda t: t.RandAugment(1, 20, fill=(1, 2, 3)),
        lambda t: t.TrivialAugmentWide(4, "bilinear" if t is ours else t.InterpolationMode.BILINEAR),
        lambda t: t.TrivialAugmentWide(6),
    ],
)
def test_policies_give_torchvisions_results_as_often(theirs, tmp_path, make):
    image = pixels(PHOTOS[0].resize((44, 36))) // 2 + 20
    chances = collections.Counter()
    for made, chance in outcomes(make(theirs), image):
        chances[made.numpy().tobytes()] += chance
    known = torch.stack([torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in chances]).float()
    results = first_batch(arrays(tmp_path, [image] * 3000), {"image": [CHW, make(ours)]})["image"].flatten(1).float()
    nearest = torch.cdist(results, known).argmin(1)
    assert (results - known[nearest]).abs().max() <= 1
    expected = np.array(list(chances.values())) * 3000
    assert stats.chisquare(nearest.bincount(minlength=len(known)), expected).pvalue > 1e-3


DRAWS = [
    lambda t: t.ColorJitter(0.4, 0.4, 0.4, 0.1),
    lambda t: t.ColorJitter((1.5, 3), (0.1, 0.3)),  # Their order matters, since values are clipped.
    lambda t: t.RandomApply([t.RandomGrayscale(0.3), t.RandomVerticalFlip(0.8)], 0.7),
    lambda t: t.RandomChoice([t.GaussianBlur(5), t.RandomSolarize(100, 0.6), t.RandomHorizontalFlip()], [3, 2, 1]),
    lambda t: t.RandomRotation((-10, 50)),
    lambda t: t.RandomAffine(15, (0.1, 0.3), (0.7, 1.2), (-5, 20, 0, 10)),
    lambda t: t.RandomErasing(0.7, (0.05, 0.6), (0.2, 2), (9, 200, 9)),
    lambda t: t.RandAugment(),
    lambda t: getattr(t, "AutoAugment", t.RandAugment)(),
]


@pytest.mark.slow
@pytest.mark.parametrize("make", DRAWS)
def test_draws_follow_torchvisions_distributions(theirs, tmp_path, make):
    image, count = pixels(PHOTOS[1].resize((40, 30))), 1500
    torch.manual_seed(0)
    reference, dataset = make(theirs), arrays(tmp_path, [image] * count)
    found = first_batch(dataset, {"image": [CHW, reference]})["image"]
    assert places(dataset, {"image": [CHW, reference]}) == ["native"] * 2
    if type(make(ours)).__name__ == type(reference).__name__:
        assert torch.equal(found, first_batch(dataset, {"image": [CHW, make(ours)]})["image"])

    def features(batch):  # Coarse, so that a level more or less does not split a spike of equal results.
        parts = batch.float().unflatten(2, (2, 15)).unflatten(4, (2, 20))
        jitter = 6 * torch.rand(count, 24)
        return (torch.cat([parts.mean((3, 5)).flatten(1), parts.std((3, 5)).flatten(1)], 1) + jitter).T.numpy()

    expected = torch.stack([reference(image) for _ in range(count)])
    assert min(stats.ks_2samp(*pair).pvalue for pair in zip(features(found), features(expected), strict=True)) > 1e-4


def test_a_step_of_colour_changes_no_crop_and_any_rank_draws_the_same(tmp_path):
    dataset = arrays(tmp_path, [NOISE[:, :40, :50]] * 60)
    crop, flip = ours.RandomResizedCrop(16), ours.RandomHorizontalFlip()
    assert (
        gap(*(torch.stack(load(dataset, CHW, *more, crop, *more, flip)) for more in ([], [ours.RandomGrayscale(0)])))
        == 0
    )

    steps = [CHW, crop, ours.ColorJitter(0.4, 0.4), ours.RandAugment(), ours.Normalize(0.5, 0.2)]
    options = {
        "transforms": {"image": [*steps, ours.RandomErasing(value="random")]},
        "index_key": "index",
        "shuffle": True,
    }

    def seen(loader):
        return {int(i): image for batch in loader for i, image in zip(batch["index"], batch["image"], strict=True)}

    whole, first = seen(Loader(dataset, 60, **options)), Loader(dataset, 7, **options)
    next(iter(first))
    for rank in range(3):
        (resumed := Loader(dataset, 4, rank=rank, world_size=3, **options)).load_state_dict(first.state_dict())
        assert all(torch.equal(image, whole[index]) for index, image in seen(resumed).items())
    assert len({image.cpu().numpy().tobytes() for image in whole.values()}) == 60


@pytest.mark.parametrize("value", [0, 2.5, (1, 2, 3), "random"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_erasing_after_normalize(tmp_path, value, channels_last):
    dataset = arrays(tmp_path, [torch.full((3, 40, 50), 255, dtype=torch.uint8)] * 40)
    first, normalize = ours.AsImage("CHW", channels_last=channels_last), ours.Normalize(0, 0.1)
    steps = [first, normalize, ours.RandomErasing(value=value)]
    assert places(dataset, {"image": steps}) == ["native", "device", "device"]
    result = first_batch(dataset, {"image": steps})["image"]
    erased = first_batch(dataset, {"image": [CHW, ours.RandomErasing()]})["image"] == 0
    assert 10 < erased.flatten(1).any(1).sum() < 30 and torch.equal((result - 10).abs() > 1e-4, erased)
    assert result.is_contiguous(memory_format=torch.channels_last) == channels_last
    if value == "random":
        assert stats.kstest(result[erased].numpy(), "norm").pvalue > 1e-3
    else:
        assert torch.equal(result[erased], torch.tensor(value).float().reshape(-1, 1, 1).expand_as(result)[erased])
    assert torch.equal(first_batch(dataset, {"image": [*steps, torch.clone]})["image"], result)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.ColorJitter(-1),
        lambda: ours.ColorJitter(hue=0.6),
        lambda: ours.ColorJitter((2, 1)),
        lambda: ours.GaussianBlur(4),
        lambda: ours.GaussianBlur(3, 0),
        lambda: ours.RandomSolarize(256),
        lambda: ours.RandomRotation(-3),
        lambda: ours.RandomRotation(float("nan")),
        lambda: ours.RandomRotation(3, "bicubic"),
        lambda: ours.RandomRotation(3, fill=(1, 2)),
        lambda: ours.RandomAffine(0, translate=(2, 0)),
        lambda: ours.RandAugment(2, 31),
        lambda: ours.RandomErasing(value=0.5),
        lambda: ours.RandomErasing(value="noise"),
        lambda: ours.RandomApply([]),
        lambda: ours.RandomChoice([ours.RandomGrayscale()], [1, 2]),
        lambda: ours.Views([]),
    ],
)
def test_arguments_that_cannot_apply(tmp_path, make):
    with pytest.raises(UsageError):
        Loader(arrays(tmp_path, [NOISE]), 1, transforms={"image": [CHW, make()]})
