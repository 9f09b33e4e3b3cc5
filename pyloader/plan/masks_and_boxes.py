"""Sets up the engine's decoders for masks and boxes. Each draws its image's geometry again, from the same key."""

from __future__ import annotations

import copy
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyloader import _core
from pyloader._core import Form
from pyloader.errors import UsageError
from pyloader.plan.chains import on_rows
from pyloader.plan.image_fields import ImageColumn, Leaf
from pyloader.plan.image_plans import ImagePlan
from pyloader.plan.python_steps import NATIVE, PlacedStep, Remaining, left_to, padded, stack, too_late
from pyloader.schema.dtypes import DTYPES, DType
from pyloader.schema.fields import Field
from pyloader.schema.layout import Node
from pyloader.transforms.from_torchvision import moves_at_random
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import BOX_FORMATS, Boxes, Mask
from pyloader.transforms.step import ImageStep
from pyloader.transforms.tensors import AsList, Cast, Pad, as_element, can_cast

_DEEP_MODES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "int32"}


class _Own:
    """A follower's own steps: a Cast and a Pad or AsList, which are native, or else functions."""

    def __init__(self, name: str, first: Any, steps: Sequence[Any], dtype: DType) -> None:
        for step in steps:
            if (isinstance(step, ImageStep) and not callable(step)) or moves_at_random(step):
                raise UsageError(f"{name!r} takes its geometry from its image, so {step!r} cannot apply")
        self.pad: Pad | None = None
        self.dtype, self.as_list, count = dtype, False, 0
        for step in steps:
            if type(step) is Cast and step.unit is None:
                self.dtype = DTYPES[step.dtype]
            elif type(step) in (Pad, AsList) and not self.pad and not self.as_list:
                self.pad, self.as_list = (step, False) if type(step) is Pad else (None, True)
            else:
                break
            count += 1
        self._chain = on_rows(name, steps[count:])
        self._places = [PlacedStep(step, NATIVE) for step in (first, *steps[:count])]
        self.functions = self._chain.functions()
        if steps[count:] and (self.pad or self.as_list):
            raise too_late(self.pad or AsList(), name)

    def finish(self, remaining: Remaining) -> Remaining:
        remaining = remaining if self.pad or remaining.views else left_to(*self.functions)
        return replace(remaining, as_list=self.as_list, places=self._places + self._chain.places)


def fit_mask(target: Field, name: str, leaf: Leaf, steps: Sequence[Any], image: ImagePlan) -> Remaining:
    decode, mask, *rest = steps if isinstance(steps[0], Decode) else (Decode(), *steps)
    assert isinstance(mask, Mask)
    if decode.exif is None and not image.column.exif_by_source:
        decode = copy.copy(decode)
        decode.exif = image.column.decode.exif
    column = ImageColumn(name, leaf, decode, labels=True)
    stored = column.elements or DTYPES[_DEEP_MODES.get(getattr(leaf.kind, "mode", None) or "", "uint8")]
    own = _Own(name, mask, rest, stored)
    as_element(mask.fill, own.dtype if column.channels == 1 else DTYPES["uint8"], "the Mask's fill")
    fill = tuple(struct.pack("<i", mask.fill)) if column.channels == 1 else (mask.fill,)
    target.form, target.path = Form.decoded, []
    target.decoder = _core.image_decoder(
        column.source(), image.geometry(fill), own.dtype, leader=image.column.source(), wide_fill=any(fill[1:])
    )
    if image.has_views:
        if own.pad or own.as_list:
            raise UsageError(f"{own.pad or AsList()} cannot apply to the Views of {name!r}")
        return own.finish(Remaining(views=[left_to(*own.functions) for _ in image.chains]))
    if own.pad:
        return own.finish(
            padded(target, own.pad.for_images(column.channels == 1), own.dtype, 2 + (column.channels > 1))
        )
    if image.stacks and not own.as_list and not own.functions[0]:
        stack(target, own.dtype)
    return own.finish(Remaining())


def fit_boxes(
    target: Field, name: str, leaf: Leaf, steps: Sequence[Any], image: ImagePlan, boxes: tuple[str, Leaf, Boxes]
) -> Remaining:
    """For the boxes themselves, or for one of their labels. `steps` are those after `Boxes`."""
    boxes_name, boxes_leaf, step = boxes
    if image.has_views:
        raise UsageError(f"Boxes cannot follow the Views of {image.name!r}")
    dtype, entry = _entries(boxes_leaf.node, nested=True)
    if dtype is None or dtype.kind not in "iuf" or entry not in ((), (4,)):
        raise UsageError(f"Boxes needs rows of 4 numbers with no nulls, and {boxes_name!r} is {boxes_leaf.kind}")
    labels, made = None, dtype if dtype.kind == "f" else DTYPES["float32"]
    if name != boxes_name:
        found, entry = _entries(leaf.node, nested=False)
        if found is None:
            raise UsageError(
                f"the labels of Boxes are lists or arrays of numbers with no nulls, and {name!r} is {leaf.kind}"
            )
        labels, made = (leaf.path, found, entry), found
    own = _Own(name, step, steps, made)
    if step.normalized and not labels and own.dtype.kind in "biu":
        raise UsageError(f"{step!r} gives fractions, which {own.dtype.name} cannot hold. Cast {name!r} to a float")
    target.form, target.path = Form.decoded if own.as_list or own.functions[0] else Form.ragged, []
    target.decoder = _core.box_decoder(
        image.column.source(),
        image.geometry()[0],
        (boxes_leaf.path, dtype, (4,)),
        BOX_FORMATS.index(step.format),
        labels,
        own.dtype,
        step.normalized,
    )
    return own.finish(padded(target, own.pad, own.dtype, 1 + len(entry) if labels else 2) if own.pad else Remaining())


def _entries(node: Node, *, nested: bool) -> tuple[DType | None, tuple[int, ...]]:
    """The dtype, if the engine can read it, and the shape of what one box has."""
    items = node.elements
    numbers = items.elements if nested and items is not node else items
    if node.optional or items.optional or numbers.optional or numbers.dtype is None or not can_cast(numbers.dtype):
        return None, ()
    if numbers is not items:
        return None if numbers.shape else numbers.dtype, (4,)
    return numbers.dtype, items.shape[1:] if items is node else items.shape
