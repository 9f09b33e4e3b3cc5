"""Transforms of images. The geometric ones take torchvision's arguments, and draw from its distributions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import PIL.ImageMode
import torch

from pyloader import _core
from pyloader.base.arguments import integer, one_of
from pyloader.errors import UsageError

MAX_PIXELS = 89_478_485  # Where Pillow starts to warn.
_LONGEST_SIDE = 2**20

# In the order of the enumerations in csrc/image.
_KINDS = ("Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "RandomHorizontalFlip")
_FILTERS = ("nearest", "nearest-exact", "bilinear", "bicubic")
_EDGES = ("constant", "edge", "reflect", "symmetric")
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


class Decode:
    """Says how an image is decoded. If it is given, it comes first.

    Args:
        mode: One of Pillow's, with 8 bits a channel. By default the schema's, else "RGB".
        exif: Whether to turn the image as its EXIF orientation says. By default only Hugging Face's images are.
        dct_scaling: Whether a JPEG that is about to shrink by half or more may be decoded at a smaller scale.
        channels_last: Whether the batch has that memory format. Its shape is N x C x H x W all the same.
        max_pixels: A larger image is refused before anything is allocated for it.
        scale: Whether 16-bit pixels are scaled to bytes. Otherwise a `mode` clips them.
    """

    scale = False

    def __init__(
        self,
        mode: str | None = None,
        exif: bool | None = None,
        dct_scaling: bool = True,
        channels_last: bool = False,
        *,
        max_pixels: int = MAX_PIXELS,
        scale: bool = False,
    ) -> None:
        if mode is not None and not fits_in_bytes(mode):
            raise UsageError(
                f"Decode's mode must be one of Pillow's with 8 bits a channel, such as 'RGB' or 'L', not {mode!r}"
            )
        self.mode, self.exif = mode, None if exif is None else bool(exif)
        self.dct_scaling, self.channels_last, self.scale = bool(dct_scaling), bool(channels_last), bool(scale)
        self.max_pixels = integer("max_pixels", max_pixels, 1, 2**31 - 1)

    def __repr__(self) -> str:
        return f"Decode({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def fits_in_bytes(mode: str) -> bool:
    try:
        return PIL.ImageMode.getmode(mode).typestr.endswith("1")
    except (KeyError, TypeError):
        return False


class Geometric:
    size = (0, 0)  # Height and width.
    sides = (0, 0)  # The shorter side, and the longer at most.
    interpolation, antialias = "bilinear", True
    scale = ratio = (1.0, 1.0)
    p = 0.0
    padding, pad_if_needed, padding_mode = (0, 0, 0, 0), False, "constant"
    fill: tuple[int, ...] = (0,)

    def native(self, channels: int, *, blends: bool) -> _core.Step:
        """Pixels that do not blend, such as a palette's indices, are resized by picking the nearest."""
        if len(self.fill) not in (1, channels):
            raise UsageError(f"fill needs one number or {channels}, one for each channel, not {self.fill}")
        return _core.Step(
            kind=next(_KINDS.index(kind.__name__) for kind in type(self).__mro__ if kind.__module__ == __name__),
            size=self.size,
            sides=self.sides,
            filter=_FILTERS.index(self.interpolation if blends or "nearest" in self.interpolation else "nearest-exact"),
            antialias=self.antialias,
            pad_if_needed=self.pad_if_needed,
            scale=self.scale,
            ratio=self.ratio,
            chance=self.p,
            padding=self.padding,
            edge=_EDGES.index(self.padding_mode),
            fill=(self.fill * 4)[:4],
        )

    def _set_filter(self, interpolation: Any, antialias: bool | None) -> None:
        name = getattr(interpolation, "value", interpolation)  # torchvision's and Pillow's are enumerations.
        self.interpolation, self.antialias = _PILLOW_FILTERS.get(name, name), bool(antialias)
        one_of("interpolation", self.interpolation, _FILTERS)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _numbers(name: str, value: Any, counts: tuple[int, ...], lowest: int, highest: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in counts:
        raise UsageError(f"{name} must be {' or '.join(map(str, counts))} integers, not {value!r}")
    return tuple(integer(name, one, lowest, highest) for one in values)


def _size(size: int | Sequence[int]) -> tuple[int, int]:
    sides = _numbers("size", size, (1, 2), 1, _LONGEST_SIDE)
    return sides[0], sides[-1]


def _interval(name: str, value: Any, lowest: float) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2 or not lowest <= value[0] <= value[1] < math.inf:
        raise UsageError(f"{name} must be a positive (lowest, highest) pair, not {value!r}")
    return float(value[0]), float(value[1])


class Resize(Geometric):
    """To (height, width); or, given one number, so that the shorter side has it and the longer at most `max_size`."""

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self._set_filter(interpolation, antialias)
        sides = (0,) if size is None and max_size else _numbers("size", size, (1, 2), 1, _LONGEST_SIDE)
        if len(sides) == 1:
            self.sides = sides[0], 0 if max_size is None else integer("max_size", max_size, sides[0] + 1, _LONGEST_SIDE)
        elif max_size is None:
            self.size = sides[0], sides[1]
        else:
            raise UsageError("max_size cannot apply when size gives both sides")


class CenterCrop(Geometric):
    """A smaller image is padded with zeros."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _size(size)


class RandomCrop(Geometric):
    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: int | Sequence[int] = 0,
        padding_mode: str = "constant",
    ) -> None:
        one_of("padding_mode", padding_mode, _EDGES)
        left, top, right, bottom = (_numbers("padding", padding or 0, (1, 2, 4), 0, _LONGEST_SIDE) * 4)[:4]
        self.size, self.padding, self.pad_if_needed = _size(size), (left, top, right, bottom), bool(pad_if_needed)
        self.fill, self.padding_mode = _numbers("fill", fill, (1, 2, 3, 4), 0, 255), padding_mode


class RandomResizedCrop(Geometric):
    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size, self.scale, self.ratio = _size(size), _interval("scale", scale, 0), _interval("ratio", ratio, 1e-9)
        self._set_filter(interpolation, antialias)


class RandomHorizontalFlip(Geometric):
    def __init__(self, p: float = 0.5) -> None:
        if not isinstance(p, int | float) or not 0 <= p <= 1:
            raise UsageError(f"p must be from 0 to 1, not {p!r}")
        self.p = float(p)


class Normalize:
    """`(pixels / 255 - mean) / std`. It comes last, and runs after the transfer, so only bytes cross the bus."""

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], *, dtype: torch.dtype = torch.float32
    ) -> None:
        self.mean, self.std = (
            torch.as_tensor(part, dtype=torch.float64, device="cpu").reshape(-1, 1, 1) for part in (mean, std)
        )
        if not self.std.all() or not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise UsageError("Normalize needs a std that is not 0, and a floating dtype")
        self.dtype = dtype
        self._factors: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def check_channels(self, channels: int) -> None:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise UsageError(f"Normalize has {len(self.mean)} means and {len(self.std)} stds for {channels} channels")

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.dtype is not torch.uint8 or pixels.ndim < 3:
            raise UsageError(
                f"Normalize takes uint8 pixels, channels before rows, not {pixels.dtype} {tuple(pixels.shape)}"
            )
        self.check_channels(pixels.shape[-3])
        if pixels.device not in self._factors:
            precise = torch.promote_types(self.dtype, torch.float32)
            self._factors[pixels.device] = (
                (-self.mean / self.std).to(pixels.device, precise),
                (1 / (255 * self.std)).to(pixels.device, precise),
            )
        offset, factor = self._factors[pixels.device]
        return torch.addcmul(offset, pixels, factor, out=torch.empty_like(pixels, dtype=self.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_factors": {}}

    def __repr__(self) -> str:
        return f"Normalize({self.mean.flatten().tolist()}, {self.std.flatten().tolist()}, dtype={self.dtype})"
