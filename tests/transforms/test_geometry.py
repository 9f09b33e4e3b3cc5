"""torchvision is the oracle."""

import pickle
import threading

import numpy as np
import PIL.Image
import pytest
import torch
from scipy import stats

from pyloader import Loader, TransformError, UsageError, mix
from pyloader import transforms as ours

from order_specification import derive, draw_keys, mixed_with_passes
from pictures import PHOTOS, encoded, load, opened, pixels, psnr, store
from support import assert_same, write


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    images = [*PHOTOS, PHOTOS[0].transpose(PIL.Image.Transpose.ROTATE_90).crop((0, 0, 333, 501))]
    files = [encoded(image, quality=90) for image in images] + [encoded(PHOTOS[1], "PNG")]
    return store(tmp_path_factory.mktemp("photos"), files), [pixels(opened(data)) for data in files]


def both(theirs, photos, make, *first):
    dataset, plain = photos
    return zip(
        load(dataset, *first, *make(ours, str)),
        map(theirs.Compose(make(theirs, theirs.InterpolationMode)), plain),
        strict=True,
    )


EXACT = [
    lambda t, _: [t.CenterCrop((101, 50))],
    lambda t, _: [t.CenterCrop((500, 401)), t.RandomHorizontalFlip(1)],
    lambda t, _: [t.RandomHorizontalFlip(1), t.CenterCrop(222), t.CenterCrop(33), t.RandomHorizontalFlip(0)],
    *(
        lambda t, _, m=m: [t.CenterCrop(20), t.RandomCrop((26, 24), (1, 2, 3, 4), padding_mode=m)]
        for m in ("edge", "reflect", "symmetric")
    ),
    lambda t, _: [t.CenterCrop(20), t.RandomCrop((24, 22), (1, 2), fill=(9, 8, 7))],
    *(lambda t, mode, m=m: [t.CenterCrop(256), t.Resize((64, 512), mode(m))] for m in ("nearest", "nearest-exact")),
]
RESIZED = [
    lambda t, _: [t.Resize(256), t.CenterCrop(224)],
    lambda t, _: [t.RandomHorizontalFlip(1), t.Resize(100, max_size=120)],
    lambda t, _: [t.Resize(None, max_size=50)],
    lambda t, _: [t.CenterCrop((90, 300)), t.Resize((224, 224))],
    lambda t, _: [t.Resize((150, 160)), t.Resize((300, 31))],
    lambda t, _: [t.Resize(96, antialias=False)],
    lambda t, _: [t.RandomResizedCrop(64, scale=(9, 9), ratio=(1, 1))],
    *(lambda t, mode, size=size: [t.Resize(size, mode("bicubic"))] for size in (128, 700)),
]


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "constant"])
def test_a_random_crop_that_needs_more_than_its_padding(theirs, tmp_path, mode):
    import torchvision.transforms as v1

    image = PHOTOS[0].crop((300, 200, 312, 210))
    dataset, arguments = store(tmp_path, [encoded(image, "PNG")] * 16), ((15, 18), (1, 2, 3, 1), True, 7, mode)
    for library, oracle in ((theirs, theirs), (v1, v1), (ours, theirs)):
        torch.manual_seed(0)
        possible = {oracle.RandomCrop(*arguments)(pixels(image)).numpy().tobytes() for _ in range(150)}
        assert {one.numpy().tobytes() for one in load(dataset, library.RandomCrop(*arguments))} <= possible


@pytest.mark.parametrize("make", EXACT)
def test_crops_flips_and_padding_are_exact(theirs, photos, make):
    for found, expected in both(theirs, photos, make):
        assert_same(found, expected)


@pytest.mark.parametrize("make", RESIZED)
@pytest.mark.parametrize(("dct_scaling", "least"), [(False, 52), (True, 35)])
def test_resizing_is_within_the_stated_psnr(theirs, photos, make, dct_scaling, least):
    assert least <= min(psnr(*pair) for pair in both(theirs, photos, make, ours.Decode(dct_scaling=dct_scaling)))


def test_a_cropped_jpeg_has_the_pixels_of_a_whole_one(tmp_path):
    files = [
        encoded(PHOTOS[0].crop((0, 0, 203, 151)), subsampling=i % 3, progressive=i % 4 == 0) for i in range(12)
    ] * 20
    decoded = store(tmp_path / "png", [encoded(opened(data), "PNG", compress_level=0) for data in files])
    for step in (ours.RandomCrop((30, 37)), ours.RandomResizedCrop(120)):
        assert_same(load(store(tmp_path / type(step).__name__, files), step), load(decoded, step))


@pytest.fixture(scope="module")
def rulers(tmp_path_factory):
    """Images whose pixels give their own coordinates."""
    y, x = np.mgrid[:60, :90].astype(np.uint8)
    return store(tmp_path_factory.mktemp("rulers"), [encoded(PIL.Image.fromarray(np.dstack([x, y, x])), "PNG")] * 3000)


@pytest.mark.slow
def test_draws_follow_torchvisions_distributions(theirs, rulers):
    def boxes(images):
        return torch.stack(
            [torch.cat([im[:2, 0, 0], im[:2, -1, -1], im[:2, -1, -1] - im[:2, 0, 0]]) for im in images]
        ).T

    torch.manual_seed(0)
    ruler = pixels(rulers[0]["image"]).contiguous()
    for make in (
        lambda t, mode: [t.RandomResizedCrop(90, interpolation=mode("nearest"))],
        lambda t, _: [t.RandomCrop((50, 95), pad_if_needed=True), t.RandomHorizontalFlip(0.3)],
    ):
        reference = theirs.Compose(make(theirs, theirs.InterpolationMode))
        for pair in zip(
            boxes(load(rulers, *make(ours, str))), boxes([reference(ruler) for _ in range(3000)]), strict=True
        ):
            assert stats.ks_2samp(*(part.numpy() for part in pair)).pvalue > 1e-3


def test_draws_depend_on_seed_epoch_and_sample_alone(rulers):
    def corners(epoch, batch_size=50, **options):
        loader = Loader(rulers, batch_size, transforms={"image": ours.RandomCrop(4)}, index_key="index", **options)
        loader.set_epoch(epoch)
        return {
            i: corner
            for b in loader
            for i, corner in zip(b["index"].tolist(), b["image"][:, :2, 0, 0].tolist(), strict=True)
        }

    first = corners(0)
    assert corners(0, 7, shuffle=True, rank=1, world_size=3, num_threads=3).items() < first.items()
    assert corners(1) != first != corners(0, seed=1) != corners(1)


@pytest.mark.parametrize("functions", [[], [torch.clone]])
@pytest.mark.parametrize("sizes, quotas", [((1, 1), (25, 25)), ((7, 3, 40), (10, 16, 9))])
def test_repeats_within_an_epoch_get_draws_of_their_own(rulers, tmp_path, sizes, quotas, functions):
    def corner(key):
        top, left = ((derive(derive(key, 0), draw) >> 11) / 2**53 for draw in range(2))
        return [int(left * 87), int(top * 57)]

    file = encoded(rulers[0]["image"], "PNG")
    sources = [store(tmp_path / str(number), [file] * size) for number, size in enumerate(sizes)]
    steps = {"image": [ours.RandomCrop(4), *functions]}
    loader = Loader(mix(sources, quotas, length=sum(quotas)), 8, shuffle=True, seed=5, transforms=steps)
    for epoch in range(3):
        corners = [pair for batch in loader for pair in batch["image"][:, :2, 0, 0].tolist()]
        rows = mixed_with_passes([[size] for size in sizes], quotas, 0, 5, epoch)
        assert corners == list(map(corner, draw_keys(rows, 5, epoch)))
        assert len(set(map(tuple, corners))) >= len(corners) - 1


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_normalize_and_channels_last(photos, channels_last, dtype):
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.4])
    steps = [
        ours.Decode(channels_last=channels_last),
        ours.Resize((33, 45)),
        ours.Normalize(mean.tolist(), std.tolist(), dtype=dtype),
    ]
    (batch,) = pickle.loads(pickle.dumps(Loader(photos[0], 4, transforms={"image": steps}, device="cpu")))
    plain = torch.stack(load(photos[0], steps[1]))
    torch.testing.assert_close(batch["image"], ((plain / 255 - mean[:, None, None]) / std[:, None, None]).to(dtype))
    assert batch["image"].is_contiguous(memory_format=torch.channels_last) == channels_last


def test_a_palettes_indices_never_blend(tmp_path):
    mask = PIL.Image.fromarray(np.random.default_rng(0).choice(np.array([0, 7, 200], np.uint8), (40, 40))).convert("P")
    assert load(write(tmp_path, [{"image": mask}]), ours.RandomResizedCrop(25))[0].unique().tolist() == [0, 7, 200]


@pytest.mark.parametrize("depth", [0, None])
def test_users_functions(tmp_path, depth):
    images, threads = [PHOTOS[0].resize((20 + i, 20)) for i in range(9)], set()
    dataset = write(
        tmp_path,
        ({"a": im, "b": im, "x": np.arange(i + 1), "name": str(i), "ids": [i] * i} for i, im in enumerate(images)),
    )
    transforms = {
        "a": [lambda image: image.resize((4, 4)), pixels, ours.Normalize(0, 1)],
        "b": [ours.CenterCrop(6), lambda tensor: tensor.flip(0)],
        "x": lambda array: threads.add(threading.current_thread()) or array.mean(),
        "name": [int, str, "<{}>".format],
    }
    first, *rest = Loader(dataset, 2, transforms=transforms, device="cpu", depth=depth)
    torch.testing.assert_close(first["a"][1], pixels(images[1].resize((4, 4))) / 255)
    assert_same(first["b"][0], pixels(images[0].crop((7, 7, 13, 13))).flip(0))
    assert (first["x"].tolist(), first["ids"].tolist(), [b["name"][0] for b in rest]) == (
        [0, 0.5],
        [[], [1]],
        ["<2>", "<4>", "<6>", "<8>"],
    )
    assert (threading.current_thread() in threads) == (depth == 0)
    next(iter(Loader(dataset, 1, transforms=transforms, device="cpu", depth=depth)))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pyloader-")]


def test_a_function_that_fails_names_the_sample(records):
    loader = Loader(records, 10, transforms={"id": lambda i: 1 / (i - 25)})
    with pytest.raises(TransformError, match=r"sample 25, field id.*ZeroDivisionError"):
        list(loader)
    assert loader.state_dict()["position"] == 20


@pytest.mark.parametrize(
    "make",
    [
        lambda: [ours.Resize(4), ours.Decode()],
        lambda: [ours.Normalize(0, 1), ours.ColorJitter(0.1)],
        lambda: [ours.Normalize([0, 0], 1)],
        lambda: [ours.Pad(0), abs],
        lambda: [ours.Pad(0), ours.Resize(4)],
        lambda: [ours.Resize(4, "lanczos")],
        lambda: [ours.Resize((4, 4), max_size=9)],
        lambda: [ours.RandomResizedCrop(4, scale=(1, 0.5))],
        lambda: [ours.Decode("F")],
        lambda: [ours.CenterCrop(0)],
    ],
)
def test_steps_that_cannot_apply(photos, make):
    with pytest.raises(UsageError):
        Loader(photos[0], 1, transforms={"image": make()})
