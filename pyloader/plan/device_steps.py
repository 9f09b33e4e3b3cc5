"""What is done to a batch of images after the transfer, so that only bytes cross the bus."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pyloader.transforms.colours import RandomErasing
from pyloader.transforms.images import Normalize

# Noise is a window on one table, at a place that the sample's draws give. These are its strides, by channel and row.
_NOISE_PLACES, _NOISE_STRIDES = 1 << 20, (1361, 5447)


@dataclass
class DeviceSteps:
    """Turns bytes into floats, erases rectangles, and fills the padding, in that order.

    The engine draws the rectangles, and hands them over with the batch: see csrc/image/image_decoder.h.
    """

    channels_last: bool = False
    normalize: Normalize | None = None
    dtype: torch.dtype = torch.uint8
    erasings: list[RandomErasing] = field(default_factory=list)
    padding: float | None = None  # Its value at the end, if zeros do not become that. The last rectangle is the image.
    pads_left: bool = False

    @property
    def rectangle_count(self) -> int:
        return len(self.erasings) + (self.padding is not None)

    def __bool__(self) -> bool:
        """Whether there is anything to do."""
        return self.dtype != torch.uint8 or self.channels_last

    def fits_in(self, dtype: torch.dtype) -> bool:
        """Whether this dtype's range holds what any byte has become so far."""
        if not (self.normalize and dtype.is_floating_point):
            return dtype != torch.int8
        ends = (torch.tensor([0, 1], device="cpu") - self.normalize.mean) / self.normalize.std
        return bool(ends.abs().max() <= torch.finfo(dtype).max)

    def __call__(self, pixels: Any, rectangles: torch.Tensor | None = None) -> Any:
        """Takes a batch, or a list of its images or clips."""
        if isinstance(pixels, list):
            rows = [None] * len(pixels) if rectangles is None else rectangles[:, None]
            return [self(image, own) for image, own in zip(pixels, rows, strict=True)]
        pixels = pixels.movedim(-1, -3) if self.channels_last else pixels
        pixels = self.normalize(pixels) if self.normalize else pixels.to(self.dtype)
        if rectangles is None:
            return pixels
        batch = pixels if pixels.ndim == 4 else pixels.view(-1, *pixels.shape[-3:])
        if len(batch) != len(rectangles):  # A clip's frames share theirs.
            rectangles = rectangles.repeat_interleave(len(batch) // len(rectangles), 0)
        for number, erasing in enumerate(self.erasings):
            erase(batch, rectangles[:, number], erasing.value, from_end=self.pads_left)
        if self.padding is not None:
            batch.masked_fill_(~_within(batch, rectangles[:, -1], self.pads_left), self.padding)
        return pixels


def _within(pixels: torch.Tensor, rectangles: torch.Tensor, from_end: bool) -> torch.Tensor:
    sides = []
    for axis, size in enumerate(pixels.shape[-2:]):
        places = torch.arange(size, device=pixels.device)
        places = (places.flip(0) if from_end else places) - rectangles[:, axis, None]
        sides.append((places >= 0) & (places < rectangles[:, axis + 2, None]))
    return sides[0][:, None, :, None] & sides[1][:, None, None, :]


def erase(pixels: torch.Tensor, rectangles: torch.Tensor, value: list[float] | None, *, from_end: bool = False) -> None:
    """In place, with a rectangle for each image. `from_end` measures them from the bottom right corner."""
    erased = _within(pixels, rectangles, from_end)
    if value is None:
        channels, height, width = pixels.shape[1:]
        needed = _NOISE_PLACES + channels * _NOISE_STRIDES[0] + height * _NOISE_STRIDES[1] + width
        table = _noise(1 << needed.bit_length(), pixels.dtype, pixels.device)
        windows = table.as_strided((_NOISE_PLACES, channels, height, width), (1, *_NOISE_STRIDES, 1))
        torch.where(erased, windows[rectangles[:, 4] % _NOISE_PLACES], pixels, out=pixels)
    elif len(value) == 1:
        pixels.masked_fill_(erased, value[0])
    else:
        for channel, own in enumerate(value):
            pixels[:, channel].masked_fill_(erased[:, 0], own)


@functools.lru_cache(maxsize=4)
def _noise(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A fixed table of normal noise. A longer one starts with a shorter one, so the size changes no pixel."""
    return torch.from_numpy(np.random.RandomState(0).standard_normal(size)).to(dtype).to(device)
