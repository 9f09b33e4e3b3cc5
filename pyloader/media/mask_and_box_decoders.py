"""Sets up the engine's decoders for masks and boxes. Each draws its image's geometry again, from the same key."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from pyloader import _core
from pyloader.errors import UsageError
from pyloader.media.decoders import PixelDecoder, TensorDecoder
from pyloader.media.image import Image
from pyloader.media.image_decoder import array_decoder, file_decoder
from pyloader.schema.dtypes import DTYPES, DType
from pyloader.schema.layout import lay_out
from pyloader.schema.media import StoredField
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import BOX_FORMATS, Boxes
from pyloader.transforms.step import NumberedStep, PixelFormat, specs
from pyloader.transforms.tensors import as_element, can_cast

Geometry = Sequence[NumberedStep]  # An image's steps that move pixels.

_LABEL_DTYPES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "int32"}  # By mode.


def mask_decoder(
    field: StoredField, steps: Sequence[Any], image: PixelDecoder, views: Sequence[Geometry]
) -> TensorDecoder:
    """`steps` start with a `Mask`, or with a `Decode` and then a `Mask`."""
    steps = steps if isinstance(steps[0], Decode) else [Decode(), *steps]
    decode, mask, *others = steps
    if decode.exif is None and not image.source.get("exif_by_source", True):  # It is turned as its image is told to be.
        decode = decode.replacing(exif=image.options.exif)
    if isinstance(field.type, Image):
        source = file_decoder(field, decode, (), labels=True).source
        stored = DTYPES[_LABEL_DTYPES.get(field.type.mode or "", "uint8")]
    else:
        source = array_decoder(field, decode, ()).source
        stored = source["elements"]
    has_colours = source["channels"] > 1

    def compile(dtype: DType) -> _core.RowDecoder:
        as_element(mask.fill, DTYPES["uint8"] if has_colours else dtype, "the Mask's fill")
        fill = (mask.fill,) if has_colours else tuple(struct.pack("<i", mask.fill))
        moves = [specs(geometry, PixelFormat("L", fill)) for geometry in views]
        return _core.image_decoder(source, moves, dtype, leader=image.source, wide_fill=any(fill[1:]))

    rank = 3 if has_colours else 2
    return TensorDecoder([mask], others, compile, stored, rank, fit_pad=lambda pad: pad.for_images(not has_colours))


def box_decoder(
    field: StoredField, steps: Sequence[Any], image: PixelDecoder, geometry: Geometry, boxes: StoredField, step: Boxes
) -> TensorDecoder:
    """`field` is the boxes themselves, or one of their labels. `steps` are those after `Boxes`."""
    stored, entry = _entries(boxes, nested=True)
    if stored is None or stored.kind not in "iuf" or entry not in ((), (4,)):
        raise UsageError(f"Boxes needs rows of 4 numbers with no nulls, and {boxes.name!r} is {boxes.type}")
    labels, made, rank = None, stored if stored.kind == "f" else DTYPES["float32"], 2
    if field.name != boxes.name:
        found, entry = _entries(field, nested=False)
        if found is None:
            raise UsageError(
                f"the labels of Boxes are lists or arrays of numbers with no nulls, and {field.name!r} is {field.type}"
            )
        labels, made, rank = (field.path, found, entry), found, 1 + len(entry)

    def compile(dtype: DType) -> _core.RowDecoder:
        if step.normalized and not labels and dtype.kind in "biu":
            raise UsageError(
                f"{step!r} gives fractions, which {dtype.name} cannot hold. Cast {field.name!r} to a float"
            )
        moves, form = specs(geometry, PixelFormat("L", (0,))), BOX_FORMATS.index(step.format)
        return _core.box_decoder(image.source, moves, (boxes.path, stored, (4,)), form, labels, dtype, step.normalized)

    return TensorDecoder([step], steps, compile, made, rank, joins_as="ragged")


def _entries(field: StoredField, *, nested: bool) -> tuple[DType | None, tuple[int, ...]]:
    """The dtype, if the engine can read it, and the shape of what one box has. With `nested`, that may be a list."""
    node = lay_out(field.type, "batches")
    items = node.elements
    numbers = items.elements if nested and items is not node else items
    if node.optional or items.optional or numbers.optional or numbers.dtype is None or not can_cast(numbers.dtype):
        return None, ()
    if numbers is not items:
        return None if numbers.shape else numbers.dtype, (4,)
    return numbers.dtype, items.shape[1:] if items is node else items.shape
