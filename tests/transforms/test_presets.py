"""torchvision's `weights.transforms()`, with each preset itself as the oracle."""

import numpy as np
import PIL.Image
import pytest
import torch

from pyloader import Array, Image, Loader, TransformError, UsageError
from pyloader import transforms as ours

from pictures import PHOTOS, encoded, first_batch, gap, opened, pixels, places, psnr, store
from support import write

FILES = [encoded(PHOTOS[0].resize((333, 250)), quality=90), encoded(PHOTOS[1].crop((0, 0, 301, 427)), "PNG")]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return store(tmp_path_factory.mktemp("photos"), FILES)


@pytest.fixture(scope="module")
def presets(theirs):
    """One of each that differs, by its class's name. No weights are fetched."""
    from torchvision import models

    found = {}
    for name in models.list_models():
        for weights in models.get_model_weights(name):
            preset = weights.transforms()
            found.setdefault(type(preset).__name__, {})[repr(preset)] = preset
    return {name: list(distinct.values()) for name, distinct in found.items()}


def assert_agrees(found, expected, preset):
    """Bicubic resizing overshoots at edges, and Pillow clips that between its passes, which come in the other order."""
    assert found.dtype == expected.dtype
    levels = 255 * torch.tensor(getattr(preset, "std", [1])).reshape(-1, 1, 1)
    found, expected = found * levels, expected * levels
    assert psnr(found, expected) > 52, preset
    assert "BICUBIC" in repr(preset) or gap(found, expected) < 2.01, preset


@pytest.mark.parametrize("kind", ["ImageClassification", "SemanticSegmentation", "ObjectDetection"])
def test_the_presets_of_all_weights_run_natively(photos, presets, kind):
    for preset in presets[kind]:
        steps = {"image": [preset, ours.AsList()]}
        assert set(places(photos, steps)) == {"native", "device"}, preset
        for found, data in zip(first_batch(photos, steps)["image"], FILES, strict=True):
            assert_agrees(found, preset(opened(data)), preset)


def test_describe_shows_a_presets_steps_and_the_next_loop_sees_a_change(theirs, photos):
    from torchvision.models import ResNet50_Weights

    preset = ResNet50_Weights.IMAGENET1K_V2.transforms()
    loader = Loader(photos, 2, transforms={"image": preset}, device="cpu")
    assert [line.partition("(")[0].split()[1:] for line in loader.describe().splitlines()] == [
        *(["native", name] for name in ("Decode", "Resize", "CenterCrop", "PILToTensor")),
        *(["device", name] for name in ("ConvertImageDtype", "Normalize")),
    ]
    assert next(iter(loader))["image"].shape == (2, 3, 224, 224)
    preset.crop_size = [300]  # It is larger than the resized image, which is then padded.
    expected = torch.stack([preset(opened(data)) for data in FILES])
    assert_agrees(next(iter(loader))["image"], expected, preset)


def test_a_preset_takes_tensors_and_follows_functions(photos, presets):
    for kind in ("ImageClassification", "SemanticSegmentation", "ObjectDetection"):
        preset, flip = presets[kind][0], ours.RandomHorizontalFlip(1)
        assert "python" not in places(photos, {"image": [flip, preset]})
        found = first_batch(photos, {"image": [flip, preset]}, 1)["image"][0]
        assert_agrees(found, preset(pixels(opened(FILES[0])).flip(2)), preset)
        for source, steps in ((photos, [PIL.Image.Image.copy, preset]), ([{"image": opened(FILES[0])}], preset)):
            assert torch.equal(first_batch(source, {"image": steps}, 1)["image"][0], preset(opened(FILES[0])))


def test_a_mask_follows_a_preset_or_is_refused(tmp_path, theirs, presets):
    labels = np.random.default_rng(0).integers(0, 21, (250, 333), np.uint8)
    dataset = write(
        tmp_path, [{"image": FILES[0], "mask": labels}], schema={"image": Image(), "mask": Array("uint8", (250, 333))}
    )
    preset, mask = presets["SemanticSegmentation"][0], ours.Mask(of="image")
    resize = theirs.Resize(preset.resize_size, theirs.InterpolationMode.NEAREST)
    batch = first_batch(dataset, {"image": preset, "mask": mask})
    assert torch.equal(batch["mask"], resize(torch.from_numpy(labels)[None]))
    for in_python in (theirs.RandomApply([preset]), [ours.Photometric(torch.clone), preset]):
        with pytest.raises(UsageError, match="cannot follow 'image'"):
            Loader(dataset, 1, transforms={"image": in_python, "mask": mask})


def test_other_presets_run_in_python(tmp_path, photos, presets):
    clips = torch.randint(256, (2, 3, 3, 20, 30), dtype=torch.uint8)
    dataset, preset = write(tmp_path, ({"clip": clip} for clip in clips)), presets["VideoClassification"][0]
    assert places(dataset, {"clip": preset}) == ["python"]
    assert torch.equal(first_batch(dataset, {"clip": preset})["clip"], preset(clips))
    with pytest.raises(TransformError, match=r"sample 0, field image.*img2"):  # It takes two images.
        first_batch(photos, {"image": presets["OpticalFlow"][0]})
