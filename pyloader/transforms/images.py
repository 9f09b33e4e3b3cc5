"""Decoding, `Normalize`, and crops, resizes and flips, which have torchvision's arguments and distributions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import PIL.ImageMode
import torch

from pyloader._util.arguments import integer, one_of
from pyloader.errors import UsageError
from pyloader.transforms.arguments import colour, filter_named, integers, interval, number
from pyloader.transforms.step import Amount, ImageStep, PixelFormat, Spec, Step

MAX_PIXELS = 89_478_485  # Where Pillow starts to warn.
_LONGEST_SIDE = 2**20

_FILTERS = ("nearest", "nearest-exact", "bilinear", "bicubic")
_EDGES = ("constant", "edge", "reflect", "symmetric")


class Decode(Step):
    """Says how an image is decoded. If it is given, it comes first among the field's transforms.

    The pixels are the same as Pillow's. JPEG and PNG are decoded natively, and Pillow, which is slower, decodes the
    rest. Unlike Pillow, pyloader refuses a JPEG whose compressed data is visibly damaged. If the schema's mode has more
    than 8 bits, the pixels keep their dtype.

    A field counts as palette images if those outnumber the images in full colour among 16 rows from all over the
    dataset. So an occasional GIF among photographs is decoded to its colours.

    Args:
        mode: One of Pillow's, with 8 bits a channel. By default the schema's, else "RGB". So an all-grey dataset keeps
            its one channel, and a palette dataset gives its indices, which are resized without blending. If the schema
            has no mode and the images have palettes, you must say "P" or "RGB", or use a `Mask`.
        exif: Whether to turn the image as its EXIF orientation says. By default only Hugging Face's images are, and
            those of a folder with a metadata file. If you give it, masks and boxes are taken to be drawn on the image
            as it is decoded.
        dct_scaling: Whether a JPEG that is about to shrink by half or more may be decoded at 1/2, 1/4 or 1/8 of its
            size, which is faster and gives slightly different pixels. By default it may only if its first resize is
            pyloader's `RandomResizedCrop`.
        channels_last: Whether the batch has that memory format, also after your functions. Its shape is N x C x H x W
            all the same.
        max_pixels: A larger image, or result of a transform, is refused before anything is allocated for it.
        scale: Whether 16-bit pixels are scaled to bytes. Otherwise a `mode` clips them.
    """

    def __init__(
        self,
        mode: str | None = None,
        exif: bool | None = None,
        dct_scaling: bool | None = None,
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
        self.dct_scaling = None if dct_scaling is None else bool(dct_scaling)
        self.channels_last, self.scale = bool(channels_last), bool(scale)
        self.max_pixels = integer("max_pixels", max_pixels, 1, 2**31 - 1)


def fits_in_bytes(mode: str) -> bool:
    try:
        return PIL.ImageMode.getmode(mode).typestr.endswith("1")
    except (KeyError, TypeError):
        return False


class Geometric(ImageStep):
    """A crop, resize, flip or border. Each sets the arguments that it has, and leaves the others as they are here."""

    moves, _kind = True, ""
    size: tuple[int, ...] = (0, 0)  # Height and width.
    interpolation, antialias = "bilinear", True
    scale = ratio = (1.0, 1.0)
    p = 0.0
    padding, pad_if_needed, padding_mode = (0, 0, 0, 0), False, "constant"
    fill: tuple[int, ...] = (0,)

    @property
    def commutes(self) -> bool:  # type: ignore[override]
        fills = self.padding_mode == "constant" and (any(self.padding) or self.pad_if_needed)
        return not fills and self._kind != "center crop" and self.interpolation != "bicubic"

    def spec(self, pixels: PixelFormat) -> Spec:
        """Pixels that do not blend are resized by picking the nearest: a mask's as torchvision does it."""
        picking = "nearest-exact" if pixels.label_fill is None else "nearest"
        return {
            **{name: getattr(self, name) for name in ("size", "antialias", "pad_if_needed", "scale", "ratio")},
            "kind": self._kind,
            "filter": self.interpolation if pixels.blends or "nearest" in self.interpolation else picking,
            "chance": self.p,
            "padding": self.padding,
            "edge": self.padding_mode,
            "fill": pixels.fill(self.fill),
        }

    def _set_filter(self, interpolation: Any, antialias: bool | None) -> None:
        self.interpolation, self.antialias = filter_named(interpolation, _FILTERS), bool(antialias)

    def _set_border(self, padding: Any, fill: Any, padding_mode: str) -> None:
        one_of("padding_mode", padding_mode, _EDGES)
        left, top, right, bottom = (integers("padding", padding or 0, (1, 2, 4), 0, _LONGEST_SIDE) * 4)[:4]
        self.padding, self.fill, self.padding_mode = (left, top, right, bottom), colour("fill", fill), padding_mode


def _size(size: int | Sequence[int]) -> tuple[int, int]:
    sides = integers("size", size, (1, 2), 1, _LONGEST_SIDE)
    return sides[0], sides[-1]


class Resize(Geometric):
    """Resizes to (height, width). Given one number, the shorter side gets it, and the longer at most `max_size`.

    Args:
        size: It may be left out if one of the limits is given.
        interpolation: nearest, nearest-exact, bilinear or bicubic.
        max_pixels: A result of more pixels is shrunk to fit, and keeps its aspect ratio.
        multiple_of: Rounds both sides to a multiple of this, such as a model's patch size.
    """

    _kind, resizes = "resize", True

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
        *,
        max_pixels: int | None = None,
        multiple_of: int = 1,
    ) -> None:
        self._set_filter(interpolation, antialias)
        unit = self.multiple_of = integer("multiple_of", multiple_of, 1, _LONGEST_SIDE)
        self.max_pixels = None if max_pixels is None else integer("max_pixels", max_pixels, unit * unit, 2**40)
        limits = {"max_size": max_size, "max_pixels": max_pixels, "multiple_of": unit if unit > 1 else None}
        given = [name for name, limit in limits.items() if limit is not None]
        self.size = (0,) if size is None and given else integers("size", size, (1, 2), 1, _LONGEST_SIDE)
        if len(self.size) == 2 and given:
            raise UsageError(f"{given[0]} cannot apply when size gives both sides")
        self.max_size = None if max_size is None else integer("max_size", max_size, self.size[0] + 1, _LONGEST_SIDE)

    def spec(self, pixels: PixelFormat) -> Spec:
        by_shorter_side = {"size": (0, 0), "sides": (self.size[0], self.max_size or 0)}
        limits = {"most_pixels": self.max_pixels or 0, "multiple_of": self.multiple_of}
        return super().spec(pixels) | (by_shorter_side | limits if len(self.size) == 1 else {})


class FitBucket(Geometric):
    """Scales an image until it covers its bucket, and crops it to that size. The `Loader` needs `Buckets` with `sizes`.

    Put a flip before it if the crop of `box_key` is to be measured in the flipped image.

    Args:
        center: Whether the crop is in the middle. By default it is at random.
        box_key: Adds an int64 field beside this one, with four numbers for each image: the top and left of the crop in
            the scaled image, and the image's original height and width.
        interpolation: As for `Resize`.
    """

    _kind, resizes = "fit bucket", True
    sizes: Sequence[Sequence[int]] = ()  # The planner sets those of the `Buckets`.

    def __init__(
        self,
        *,
        center: bool = False,
        box_key: str | None = None,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.center, self.box_key = bool(center), box_key
        self._set_filter(interpolation, antialias)

    def spec(self, pixels: PixelFormat) -> Spec:
        if not self.sizes:
            raise UsageError(
                "FitBucket needs Buckets(batch_size, image=..., sizes=...) in place of the batch size, and cannot "
                "stand inside RandomApply or RandomChoice"
            )
        return {**super().spec(pixels), "buckets": [size[::-1] for size in self.sizes], "centred": self.center}


class CenterCrop(Geometric):
    """Cuts out the middle. A smaller image is padded with zeros."""

    _kind = "center crop"

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _size(size)


class RandomCrop(Geometric):
    """Cuts out a part of this size at random, after any padding."""

    _kind = "random crop"
    pads_twice = False  # As torchvision's v1, which reflects the `padding` too if it needs more.

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: int | Sequence[int] = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size, self.pad_if_needed = _size(size), bool(pad_if_needed)
        self._set_border(padding, fill, padding_mode)

    def spec(self, pixels: PixelFormat) -> Spec:
        return {**super().spec(pixels), "pads_twice": self.pads_twice}


class RandomResizedCrop(Geometric):
    """Cuts out a part whose share of the area is within `scale` and whose shape is within `ratio`, and resizes it."""

    _kind, resizes = "random resized crop", True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size = _size(size)
        self.scale, self.ratio = interval("scale", scale, 0, math.inf), interval("ratio", ratio, 1e-9, math.inf)
        self._set_filter(interpolation, antialias)


class RandomHorizontalFlip(Geometric):
    """Swaps left and right, with the chance `p`."""

    _kind = "flip"

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("p", p, 0, 1)


class RandomVerticalFlip(Geometric):
    """Swaps top and bottom, with the chance `p`."""

    _kind = "vertical flip"

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("p", p, 0, 1)


class Border(Geometric):
    """torchvision's `Pad`."""

    _kind = "pad"

    def __init__(self, padding: Any, fill: Any, padding_mode: str) -> None:
        self._set_border(padding, fill, padding_mode)


class Rescale(Geometric):
    """One of torchvision's random resizes. csrc/image/steps.h says what the amount and the sides are to each."""

    resizes = True

    def __init__(self, kind: str, amount: Amount, sides: Any, interpolation: Any, antialias: bool | None) -> None:
        self._kind, self._amount = kind, ([number("size", one, 1e-6) for one in amount[0]], amount[1])
        self.sides = integer("size", sides[0], 0, _LONGEST_SIDE), integer("size", sides[1], 0, _LONGEST_SIDE)
        self._set_filter(interpolation, antialias)

    def spec(self, pixels: PixelFormat) -> Spec:
        return {**super().spec(pixels), "amounts": [self._amount], "sides": self.sides}


class Normalize:
    """Gives `(pixels / 255 - mean) / std`. It runs on the device, unless a function follows it."""

    def __init__(
        self,
        mean: float | Sequence[float] | torch.Tensor,
        std: float | Sequence[float] | torch.Tensor,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.mean = torch.as_tensor(mean, dtype=torch.float64, device="cpu").reshape(-1, 1, 1)
        self.std = torch.as_tensor(std, dtype=torch.float64, device="cpu").reshape(-1, 1, 1)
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
            offset, factor = -self.mean / self.std, 1 / (255 * self.std)
            self._factors[pixels.device] = offset.to(pixels.device, precise), factor.to(pixels.device, precise)
        offset, factor = self._factors[pixels.device]
        return torch.addcmul(offset, pixels, factor, out=torch.empty_like(pixels, dtype=self.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_factors": {}}

    def __repr__(self) -> str:
        return f"Normalize({self.mean.flatten().tolist()}, {self.std.flatten().tolist()}, dtype={self.dtype})"
