"""The data, the recipes and the model with which the GPU check trains."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import PIL.Image
import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import pyloader
from benchmarks.workloads import WORKLOADS
from pyloader.transforms import Normalize, RandomResizedCrop
from scripts.simulated_cuda import SIMULATED, stall

_DIFFERENT_FILES = 256
_CLASSES = 1000
_AUGMENT = [
    v2.RandomResizedCrop(224),
    v2.RandomHorizontalFlip(),
    v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    v2.RandAugment(2, 9),
]
# For pyloader, and for DataLoader. Both send bytes, and the training step normalizes them.
RECIPES = {
    "jpeg": ([RandomResizedCrop(224)], [v2.RandomResizedCrop(224)]),
    "augment": ([*_AUGMENT, v2.PILToTensor()], _AUGMENT),
}


class Photographs:
    """The files of the `jpeg` workload, repeated. A sample's `y` is its own number."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder, self._size = folder, size
        self._files = [sample["image"] for sample in WORKLOADS["jpeg"].samples(min(size, _DIFFERENT_FILES))]
        self._recipe: Callable[[Any], Any] = v2.Identity()
        with pyloader.Writer(folder, schema={"image": pyloader.Image(), "y": int}, durable=False) as writer:
            for number in range(size):
                writer.write({"image": self._files[number % len(self._files)], "y": number})

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {"image": self._recipe(PIL.Image.open(io.BytesIO(self._files[number % len(self._files)]))), "y": number}

    def ours(self, workload: str, batch_size: int) -> pyloader.Loader:
        return pyloader.Loader(self._folder, batch_size, shuffle=True, transforms={"image": RECIPES[workload][0]})

    def torchs(self, workload: str, batch_size: int, workers: int) -> DataLoader[Any]:
        self._recipe = v2.Compose([*RECIPES[workload][1], v2.PILToTensor()])
        return DataLoader(self, batch_size, shuffle=True, num_workers=workers, pin_memory=True)


def ready_batch(size: int, device: str = "cuda") -> dict[str, torch.Tensor]:
    pixels = torch.randint(256, (size, 3, 224, 224), dtype=torch.uint8)
    return {"image": pixels.to(device), "y": torch.arange(size).to(device)}


def training_step(device: str = "cuda") -> Callable[[dict[str, torch.Tensor]], None]:
    """It never waits for the device."""
    if SIMULATED:
        return lambda _: stall(0.01, torch.cuda.current_stream())
    model = torchvision.models.resnet50(num_classes=_CLASSES).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    normalize = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225], dtype=torch.bfloat16)

    def step(batch: dict[str, torch.Tensor]) -> None:
        images = normalize(batch["image"]).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), batch["y"] % _CLASSES)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step
