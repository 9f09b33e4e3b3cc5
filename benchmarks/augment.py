"""Whole vision recipes beside DataLoader and DALI, and single steps beside OpenCV."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import pyloader
from benchmarks.harness import CORES, DATA, in_turns, isolated, print_machine, print_table, record, warm
from benchmarks.own_code import FOLDER, store_images
from pyloader import _core
from pyloader import transforms as ours
from pyloader.transforms.colours import Tone
from pyloader.transforms.step import PixelFormat, among

STORED = DATA / "augment"
BATCH_SIZES = {"augment": 64, "views": 64, "cifar": 128}


def recipe(workload: str, t: Any) -> list[list[Any]]:
    """The steps of each view."""
    flip, jitter = t.RandomHorizontalFlip(), t.ColorJitter(0.4, 0.4, 0.4, 0.1)
    if workload == "augment":
        return [[t.RandomResizedCrop(224), flip, jitter, t.RandAugment(2, 9)]]
    if workload == "cifar":
        return [[t.RandomCrop(32, padding=4), flip]]
    rest = [flip, t.RandomApply([jitter], 0.8), t.RandomGrayscale(0.2), t.RandomApply([t.GaussianBlur(9)], 0.5)]
    return [[t.RandomResizedCrop(224, (0.4, 1)), *rest]] * 2 + [[t.RandomResizedCrop(96, (0.05, 0.4)), *rest]] * 8


def cifar() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (12_800, 32, 32, 3), np.uint8)


def store() -> None:
    store_images()
    with pyloader.Writer(
        STORED / "photos", schema={"image": pyloader.Image(), "label": int}, mode="overwrite"
    ) as writer:
        for path, label in datasets.ImageFolder(FOLDER).samples:
            writer.write({"image": path, "label": label})
    with pyloader.Writer(STORED / "cifar", mode="overwrite") as writer:
        for label, image in enumerate(cifar()):
            writer.write({"image": image, "label": label})


def with_pyloader(workload: str) -> Any:
    views = [v2.Compose([*steps, v2.PILToTensor()] if workload != "cifar" else steps) for steps in recipe(workload, v2)]
    steps = {"augment": views, "views": ours.Views(views), "cifar": [ours.AsImage("HWC"), *views]}[workload]
    source = STORED / ("cifar" if workload == "cifar" else "photos")
    loader = pyloader.Loader(source, BATCH_SIZES[workload], shuffle=True, transforms={"image": steps}, device="cpu")
    assert "python" not in loader.describe()
    return loader


class Augmented(torch.utils.data.Dataset):
    def __init__(self, workload: str, library: str, on_tensors: bool) -> None:
        t = {"v1": v1, "v2": v2}[library]
        self.views = [t.Compose(steps + [t.PILToTensor()] * (not on_tensors)) for steps in recipe(workload, t)]
        self.on_tensors, self.rows = on_tensors, datasets.ImageFolder(FOLDER).samples
        if workload == "cifar":
            images = torch.from_numpy(cifar()).permute(0, 3, 1, 2).contiguous() if on_tensors else cifar()
            self.rows = [(image, label) for label, image in enumerate(images)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        image, label = self.rows[index]
        if isinstance(image, str):
            image = decode_image(image, ImageReadMode.RGB) if self.on_tensors else PIL.Image.open(image).convert("RGB")
        elif not self.on_tensors:
            image = PIL.Image.fromarray(image)
        return {"image": [view(image) for view in self.views], "label": label}


def with_torch(workload: str, library: str, on_tensors: bool, workers: int) -> Any:
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    return torch.utils.data.DataLoader(Augmented(workload, library, on_tensors), BATCH_SIZES[workload], **options)


class WithDali:
    """Its `color_twist` is one linear map, and so less work than ColorJitter's four steps."""

    def __init__(self, workload: str, threads: int) -> None:
        from nvidia.dali import fn, pipeline_def, types
        from nvidia.dali.auto_aug.rand_augment import rand_augment

        @pipeline_def(batch_size=BATCH_SIZES[workload], num_threads=threads, device_id=None, enable_conditionals=True)
        def pipeline() -> Any:
            files, labels = fn.readers.file(file_root=str(FOLDER), random_shuffle=True, name="files")
            images = fn.resize(fn.decoders.image_random_crop(files, device="cpu"), size=[224, 224])
            images = fn.flip(images, horizontal=fn.random.coin_flip())
            factors = {name: fn.random.uniform(range=[0.6, 1.4]) for name in ("brightness", "contrast", "saturation")}
            images = fn.color_twist(images, hue=fn.random.uniform(range=[-36, 36]), **factors)
            return rand_augment(images, 2, 9, shape=[224, 224], fill_value=0, interp_type=types.INTERP_NN), labels

        self.pipeline, self.size = pipeline(), BATCH_SIZES[workload]
        self.pipeline.build()

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self.pipeline.epoch_size("files") // self.size):
            images, labels = (torch.from_numpy(one.as_array()) for one in self.pipeline.run())
            yield {"image": images.permute(0, 3, 1, 2), "label": labels}


CONTENDERS: dict[str, Callable[..., Any]] = {"pyloader": with_pyloader, "DataLoader": with_torch, "DALI": WithDali}


def rate(name: str, workload: str, setting: tuple[Any, ...], epochs: int, steps: int | None = None) -> float:
    loader, rates, end = CONTENDERS[name](workload, *setting), [], time.perf_counter() + 2
    while len(rates) <= epochs or time.perf_counter() < end:
        start = time.perf_counter()
        count = sum(len(batch["label"]) for batch in itertools.islice(loader, steps))
        rates.append(count / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def best_setting(name: str, workload: str) -> tuple[Any, ...]:
    if name == "pyloader":
        return ()
    kinds = [("v1", False), ("v2", False), ("v2", True)]
    counts = [0, CORES] if workload == "cifar" else [CORES]
    settings = [(CORES,), (2 * CORES,)] if name == "DALI" else [(*kind, count) for kind in kinds for count in counts]
    steps = 2 * CORES if workload == "views" else None  # No more than the workers begin at once.
    return max(settings, key=lambda setting: isolated(rate, name, workload, setting, 1, steps))


def label(setting: tuple[Any, ...]) -> str:
    if len(setting) < 3:
        return "".join(f"threads={threads}" for threads in setting)
    return f"{setting[0]} on {'tensors' if setting[1] else 'PIL images'}, workers={setting[2]}"


def single_steps() -> list[list[str]]:
    """Both make a new image. OpenCV does each as Albumentations has it do it."""
    import cv2

    cv2.setNumThreads(1)
    image = np.array(PIL.Image.open(datasets.ImageFolder(FOLDER).samples[0][0]).resize((224, 224)))
    planes, values = np.ascontiguousarray(image.transpose(2, 0, 1)), np.arange(256, dtype=np.float32)
    turn, slant = cv2.getRotationMatrix2D((111.5, 111.5), 9, 1), np.float32([[1, 0.09, 0], [0, 1, 0]])
    smoothing = np.float32([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13

    def table(entries: Any) -> Any:
        return cv2.LUT(image, entries.clip(0, 255).astype(np.uint8))

    def grey() -> Any:
        return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)

    def hue() -> Any:
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
        hsv[..., 0] = cv2.LUT(hsv[..., 0], ((values + 18) % 180).astype(np.uint8))
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)

    def stretched(plane: Any) -> Any:
        return cv2.normalize(plane, None, 0, 255, cv2.NORM_MINMAX)

    def warped(matrix: Any, flags: int) -> Callable[[], Any]:
        return lambda: cv2.warpAffine(image, matrix, (224, 224), flags=flags)

    def tone(name: str, amount: float = 0) -> Tone:
        return Tone(name, among([amount]))

    cases = {
        "flip": (ours.RandomHorizontalFlip(1), lambda: cv2.flip(image, 1)),
        "brightness": (tone("brightness", 1.3), lambda: table(values * 1.3)),
        "contrast": (
            tone("contrast", 1.3),
            lambda: table(values * 1.3 - 0.3 * cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]),
        ),
        "saturation": (tone("saturation", 1.3), lambda: cv2.addWeighted(image, 1.3, grey(), -0.3, 0)),
        "hue": (tone("hue", 0.1), hue),
        "grey": (tone("grey"), grey),
        "solarize": (tone("solarize", 178), lambda: table(np.where(values < 178, values, 255 - values))),
        "posterize": (tone("posterize", 7), lambda: image & 254),
        "autocontrast": (tone("autocontrast"), lambda: cv2.merge(list(map(stretched, cv2.split(image))))),
        "equalize": (tone("equalize"), lambda: cv2.merge(list(map(cv2.equalizeHist, cv2.split(image))))),
        "sharpness": (
            tone("sharpen", 1.3),
            lambda: cv2.addWeighted(image, 1.3, cv2.filter2D(image, -1, smoothing), -0.3, 0),
        ),
        "blur of 9": (ours.GaussianBlur(9, 2), lambda: cv2.GaussianBlur(image, (9, 9), 2)),
        "shear": (ours.RandomAffine(0, shear=(5, 5)), warped(slant, cv2.INTER_NEAREST)),
        "rotation": (ours.RandomRotation((9, 9)), warped(turn, cv2.INTER_NEAREST)),
        "rotation, bilinear": (ours.RandomRotation((9, 9), "bilinear"), warped(turn, cv2.INTER_LINEAR)),
    }
    rows = []
    for name, (step, theirs) in cases.items():
        compiled = _core.ImageSteps([step.spec(PixelFormat("RGB"))], 1 << 30)
        calls = (lambda compiled=compiled: compiled.apply(planes, False, 0), theirs)
        rows.append([name, *(f"{min(timeit.repeat(call, number=100, repeat=9)) * 1e4:.0f}" for call in calls)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*BATCH_SIZES, "steps"])
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    options = parser.parse_args()
    print_machine("torchvision", "opencv-python-headless")
    if not (STORED / "cifar").exists():
        store()
    warm(STORED), warm(FOLDER)
    for workload in [part for part in options.parts if part in BATCH_SIZES]:
        settings = {
            name: best_setting(name, workload) for name in list(CONTENDERS)[: 3 if workload == "augment" else 2]
        }
        rates = in_turns(rate, {name: (name, workload, one, 3) for name, one in settings.items()}, options.rounds)
        record(workload, rates)
        rows = [
            [name, f"{own:,.0f}", f"{rates['pyloader'] / own:.2f}x", label(settings[name])]
            for name, own in rates.items()
        ]
        print_table([workload, "samples/s", "pyloader is", "best setting"], rows)
    if "steps" in options.parts:
        print_table(["224 x 224, µs", "pyloader", "OpenCV"], isolated(single_steps))


if __name__ == "__main__":
    main()
