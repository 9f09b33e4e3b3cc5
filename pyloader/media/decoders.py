"""The kinds of decoder that a media type can give the planner. They differ in the steps that can follow natively.

A native decoder also tells the engine how large each row will be: see csrc/gather/row_decoder.h.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pyloader._core import RowDecoder
from pyloader.errors import UsageError
from pyloader.schema.dtypes import DType
from pyloader.schema.fields import Entries
from pyloader.schema.media import Decoder
from pyloader.transforms.images import Decode
from pyloader.transforms.step import Spec
from pyloader.transforms.tensors import Pad


@dataclass
class PixelDecoder(Decoder):
    """Makes pictures natively, and applies crops, flips and the other image steps as it does so."""

    # The engine's decoder, for a list of steps for each output, and whether it may scale JPEGs as it decodes them.
    compile: Callable[[list[list[Spec]], bool], RowDecoder]
    mode: str  # Pillow's name for the channels.
    is_pil: bool  # Whether a function gets a PIL image, and not a tensor.
    options: Decode
    source: Spec  # How the column holds a picture, and its `size` if that is fixed. See csrc/image/image_source.h.
    entries: Entries | None = None  # Set if a row has several pictures.
    is_clip: bool = False  # Whether a row has frames before its channels.


@dataclass
class TensorDecoder(Decoder):
    """Makes a tensor of each row natively. A `Cast`, and a `Pad` or `AsList`, can follow natively."""

    compile: Callable[[DType], RowDecoder]  # The engine's decoder, for the dtype after any `Cast`.
    dtype: DType
    rank: int  # Of one row.
    joins_as: Literal["stacked", "ragged"] | None = None  # If no step says. By default, stacked only at a fixed size.
    fit_pad: Callable[[Pad], Pad] = lambda pad: pad  # Sets the dimensions, if the user need not name them.
    views: int = 0  # If it has an output for each of several.


def cannot_apply_to_each(step: Any, name: str) -> UsageError:
    """torchvision's v2 would take a list, and change only the first of its plain tensors."""
    return UsageError(
        f"{name!r} has several images in each row, and the engine cannot apply {step!r} to each. Give it a function of "
        "the list, and then AsList: [lambda images: [recipe(image) for image in images], AsList()]. The function gets "
        "PIL images, which torchvision's transforms take"
    )
