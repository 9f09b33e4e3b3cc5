"""Our image steps as Python functions, for where they follow the user's code. They draw as they would natively."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyloader import _core
from pyloader._util.randomness import sample_key
from pyloader.errors import UsageError
from pyloader.media.pillow_decoder import pixels_of
from pyloader.plan.device_steps import erase
from pyloader.transforms.colours import RandomErasing
from pyloader.transforms.images import MAX_PIXELS, fits_in_bytes
from pyloader.transforms.roles import checked_pixels, to_pillow
from pyloader.transforms.step import MODES, NumberedStep, PixelFormat, specs

Function = Callable[[Any], Any]


@dataclass
class ImageStepsFunction:
    """Applies a run of steps to a PIL image or a tensor. It gives a tensor, unless `keeps_type` is set."""

    steps: list[NumberedStep]
    keeps_type: bool = False
    palette: bool = False  # Whether a tensor of one channel holds a palette's indices.
    max_pixels: int = MAX_PIXELS
    _compiled: dict[str, _core.ImageSteps] = field(default_factory=dict)

    def __call__(self, image: Any) -> Any:
        step, label = self.steps[0]
        if isinstance(step, RandomErasing) and isinstance(image, torch.Tensor) and image.dtype != torch.uint8:
            step.check_channels(len(image))
            drawn = _core.ImageSteps([{**step.rectangle_spec(), "label": label}], self.max_pixels)
            rectangles = drawn.rectangles((image.shape[2], image.shape[1]), sample_key())
            result = image.clone()
            erase(result[None], torch.from_numpy(rectangles), step.value)
            return result
        is_pil = isinstance(image, PIL.Image.Image)
        if is_pil:
            mode = image.mode
            if not fits_in_bytes(mode):
                raise UsageError(f"{step} works on bytes, and this image has the mode {mode!r}")
            array = np.atleast_3d(np.asarray(image.convert("L") if mode == "1" else image))
        else:
            array = checked_pixels(step, image).numpy()
            mode = "P" if self.palette and len(array) == 1 else MODES[len(array)]
        if mode not in self._compiled:
            self._compiled[mode] = _core.ImageSteps(specs(self.steps, PixelFormat(mode)), self.max_pixels)
        result = torch.from_numpy(self._compiled[mode].apply(array, is_pil, sample_key()))
        return to_pillow(mode, result) if is_pil and self.keeps_type else result

    def __repr__(self) -> str:
        return repr(self.steps[0].step)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}


def as_tensor(image: Any) -> torch.Tensor:
    if isinstance(image, PIL.Image.Image):
        return pixels_of(image)
    return image if isinstance(image, torch.Tensor) else torch.from_numpy(np.array(image))


def array_as_image(layout: str, array: Any) -> torch.Tensor:
    if isinstance(array, PIL.Image.Image):
        return as_tensor(array)
    pixels = as_tensor(array)
    if pixels.ndim != len(layout):
        raise UsageError(f"AsImage({layout!r}) cannot take an array of the shape {tuple(pixels.shape)}")
    return checked_pixels(
        "AsImage", pixels.permute(2, 0, 1) if layout == "HWC" else pixels[None] if layout == "HW" else pixels
    )


def each_view(views: Sequence[Sequence[Function]], image: Any) -> list[Any]:
    results = []
    for functions in views:
        value = image.clone() if isinstance(image, torch.Tensor) else image.copy()  # A function may work in place.
        for function in functions:
            value = function(value)
        results.append(value)
    return results
