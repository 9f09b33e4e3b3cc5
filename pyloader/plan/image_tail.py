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
class Tail:
    """The engine draws where to erase, and hands that over as *marks*: csrc/image/image_decoder.h describes them."""

    channels_last: bool = False
    normalize: Normalize | None = None
    dtype: torch.dtype = torch.uint8
    erasings: list[RandomErasing] = field(default_factory=list)
    padding: float | None = None  # What padding must be after all that, if it is not already. It has the last mark.
    from_end: bool = False  # Whether the padding comes first.
    first_mark: int = 0

    @property
    def marks(self) -> int:
        return len(self.erasings) + (self.padding is not None)

    def fits_in(self, dtype: torch.dtype) -> bool:
        """Whether this dtype's range holds what any byte has become so far."""
        if not (self.normalize and dtype.is_floating_point):
            return dtype != torch.int8
        ends = (torch.tensor([0, 1], device="cpu") - self.normalize.mean) / self.normalize.std
        return bool(ends.abs().max() <= torch.finfo(dtype).max)

    def __call__(self, pixels: Any, marks: torch.Tensor | None) -> Any:
        if self.dtype == torch.uint8 and not self.channels_last:
            return pixels
        if isinstance(pixels, list):
            rows = [None] * len(pixels) if marks is None else marks.split(1)
            return [self._of_batch(image[None], own)[0] for image, own in zip(pixels, rows, strict=True)]
        return self._of_batch(pixels, marks)

    def _of_batch(self, pixels: torch.Tensor, marks: torch.Tensor | None) -> torch.Tensor:
        pixels = pixels.movedim(-1, -3) if self.channels_last else pixels
        pixels = self.normalize(pixels) if self.normalize else pixels.to(self.dtype)
        if marks is None:
            return pixels
        for number, erasing in enumerate(self.erasings, self.first_mark):
            erase(pixels, marks[:, number], erasing.value, from_end=self.from_end)
        if self.padding is not None:
            extent = marks[:, self.first_mark + len(self.erasings)]
            pixels.masked_fill_(~_within(pixels, extent, self.from_end), self.padding)
        return pixels


def _within(pixels: torch.Tensor, marks: torch.Tensor, from_end: bool) -> torch.Tensor:
    sides = []
    for axis, size in enumerate(pixels.shape[-2:]):
        places = torch.arange(size, device=pixels.device)
        places = (places.flip(0) if from_end else places) - marks[:, axis, None]
        sides.append((places >= 0) & (places < marks[:, axis + 2, None]))
    return sides[0][:, None, :, None] & sides[1][:, None, None, :]


def erase(pixels: torch.Tensor, marks: torch.Tensor, value: list[float] | None, *, from_end: bool = False) -> None:
    """In place, with a mark for each image."""
    erased = _within(pixels, marks, from_end)
    if value is None:
        channels, height, width = pixels.shape[1:]
        needed = _NOISE_PLACES + channels * _NOISE_STRIDES[0] + height * _NOISE_STRIDES[1] + width
        table = _noise(1 << needed.bit_length(), pixels.dtype, pixels.device)
        windows = table.as_strided((_NOISE_PLACES, channels, height, width), (1, *_NOISE_STRIDES, 1))
        torch.where(erased, windows[marks[:, 4] % _NOISE_PLACES], pixels, out=pixels)
    elif len(value) == 1:
        pixels.masked_fill_(erased, value[0])
    else:
        for channel, own in enumerate(value):
            pixels[:, channel].masked_fill_(erased[:, 0], own)


@functools.lru_cache(maxsize=4)
def _noise(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A longer table starts with a shorter one."""
    return torch.from_numpy(np.random.RandomState(0).standard_normal(size)).to(dtype).to(device)
