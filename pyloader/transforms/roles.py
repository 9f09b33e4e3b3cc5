"""Steps that say what a field is: an image, several views of one, or something that follows one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyloader._util.arguments import integer, one_of, paths
from pyloader.errors import UsageError
from pyloader.transforms.step import MODES, MOST_VIEWS, Step

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")  # As in csrc/image/box_decoder.h.


class AsImage(Step):
    """Takes an array of bytes as an image of 1 to 4 channels. `layout` is "HWC", "CHW" or "HW"."""

    def __init__(self, layout: str = "HWC", *, channels_last: bool = False) -> None:
        one_of("layout", layout, ("HWC", "CHW", "HW"))
        self.layout, self.channels_last = layout, bool(channels_last)


class AsPIL(Step):
    """Gives the function after it a PIL image, instead of a tensor."""

    def __call__(self, image: Any) -> PIL.Image.Image:
        return image if isinstance(image, PIL.Image.Image) else to_pillow(None, image)


def checked_pixels(who: Any, pixels: Any) -> torch.Tensor:
    if isinstance(pixels, torch.Tensor) and pixels.dtype == torch.uint8 and pixels.ndim == 3 and len(pixels) in MODES:
        return pixels
    found = f"{pixels.dtype} {tuple(pixels.shape)}" if isinstance(pixels, torch.Tensor | np.ndarray) else ""
    raise UsageError(
        f"{who} takes a PIL image, or a uint8 tensor of 1 to 4 channels before its rows, and got the "
        f"{type(pixels).__name__} {found}. AsImage makes one of an array"
    )


def to_pillow(mode: str | None, pixels: Any) -> PIL.Image.Image:
    channels, height, width = checked_pixels("AsPIL", pixels).shape
    mode = "L" if mode == "1" else mode or MODES[channels]
    return PIL.Image.frombytes(mode, (width, height), pixels.permute(1, 2, 0).numpy().tobytes())


class Views(Step):
    """Gives a list of tensors, one for each list of transforms. The image is decoded once, and each view has its own
    draws.

    Transforms before it are shared, draws and all. Transforms after it are added to each view.
    """

    def __init__(self, views: Sequence[Any]) -> None:
        if not isinstance(views, list | tuple) or not 0 < len(views) <= MOST_VIEWS:
            raise UsageError(f"Views takes a list of 1 to {MOST_VIEWS} lists of transforms, not {views!r}")
        self.views = list(views)


class Mask(Step):
    """Moves labels as the image `of` is moved, and keeps their stored values. Where it is padded, they are `fill`.

    A mask is an image or a 2-D array of its image's size. It comes as N x H x W, in the dtype of the schema's mode, or
    else `uint8`; for larger labels, add a `Cast`. If the labels are colours, start with `Decode("RGB")`.

    If the image is turned by its EXIF, its mask or boxes may have been drawn before or after the turn. Where that is
    unclear, start the image's transforms with `Decode(exif=True)` or `Decode(exif=False)`.
    """

    def __init__(self, of: str | int, fill: int = 0) -> None:
        self.of, self.fill = str(of), integer("fill", fill, -(2**31), 2**31 - 1)


class Boxes(Step):
    """Moves boxes as their image is moved, and clips them to it. A box is a row of four numbers.

    They come as a `Ragged` of floats, unless `Pad` or `AsList` follows. They are measured from the image's own corner,
    whatever `Pad` adds around it.

    Args:
        of: The image's field.
        format: "xyxy", "xywh" or "cxcywh". They come back in the same.
        labels: Fields that are lists or arrays of numbers, with an entry for each box. A box that is left empty is
            dropped with its entries.
        normalized: Whether the numbers are fractions of the image's width and height, as YOLO's are, and not pixels.
            They come back as fractions of the moved image. Boxes that are plainly in the other unit are an error.
    """

    def __init__(
        self,
        of: str | int,
        format: Any = "xyxy",
        labels: Iterable[str | int] | str | int = (),
        *,
        normalized: bool = False,
    ) -> None:
        self.normalized = bool(normalized)
        self.of, self.format, self.labels = str(of), str(getattr(format, "value", format)).lower(), paths(labels)
        one_of("format", self.format, BOX_FORMATS)


class Photometric:
    """Marks a function as one that moves no pixel, such as a change of colour, noise or a blur.

    An image that a `Mask` or `Boxes` follows takes no other functions, since they could not follow a flip or a crop.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise UsageError(f"Photometric takes a function, not {function!r}")
        self.function = function

    def __call__(self, image: Any) -> Any:
        before, result = _possible_sizes(image), self.function(image)
        if not before & _possible_sizes(result):
            raise UsageError(f"{self!r} has changed the image's size, which a Mask or Boxes cannot follow")
        return result

    def __repr__(self) -> str:
        return f"Photometric({getattr(self.function, '__qualname__', None) or repr(self.function)})"


def _possible_sizes(image: Any) -> set[tuple[int, ...]]:
    """Heights and widths. An array may have its channels first or last."""
    if isinstance(image, PIL.Image.Image):
        return {(image.height, image.width)}
    shape = tuple(getattr(image, "shape", ()))
    return {shape[-2:]} if isinstance(image, torch.Tensor) else {shape[-2:], shape[:2]}


class Independent(Step):
    """Gives a field random draws of its own. Without it, fields that have the same transforms get the same draws.

    It wraps all of the field's transforms: `{"query": transforms, "key": Independent(transforms)}`.
    """

    def __init__(self, steps: Any) -> None:
        self.steps = list(steps) if isinstance(steps, list | tuple) else [steps]
