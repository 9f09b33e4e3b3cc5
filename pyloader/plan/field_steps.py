"""Fits the steps of a field that the engine does not decode to its type: native ones, then the user's functions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pyloader._core import Form
from pyloader.errors import SchemaError, UsageError
from pyloader.plan.chains import on_rows
from pyloader.plan.image_fields import pixels_of
from pyloader.plan.python_steps import NATIVE, PlacedStep, Remaining, left_to, padded, too_late
from pyloader.plan.row_functions import RowFunctions
from pyloader.plan.table_steps import cleans, fit_cleaning
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.fields import Field
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Array, Image, Type
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import Views
from pyloader.transforms.step import ImageStep
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import Cast, Pad, can_cast


def form_of(node: Node) -> Form:
    elements = node.elements
    if node.optional or elements.optional or elements.dtype is None or (node.kind, elements.kind) == ("list", "array"):
        return Form.objects
    if elements.dtype.torch is None:
        raise SchemaError(f"this data holds {elements.dtype.name}, which this release of torch lacks. Upgrade torch")
    return Form.dense if elements is node else Form.ragged


def fit_steps(
    target: Field, label: str, kind: Type, node: Node, steps: Sequence[Any], time_type: str | None, *, independent: bool
) -> Remaining:
    """Sets in `target` what the engine does."""
    name, native = target.name, list(itertools.takewhile(_is_native, steps))
    if independent and native and not node.elements.image:
        raise UsageError(f"Independent is for an image's random steps, and cannot apply to {native[0]!r} of {label!r}")
    chain = on_rows(label, steps[len(native) :], independent=independent)
    functions, normalize = chain.functions()
    if cleans(kind, native) and not functions and not normalize:
        remaining = _cleaned(target, label, kind, native, time_type)
    elif isinstance(kind, Image):
        remaining = left_to(_deep_image(label, kind, native, functions), None)
    elif any(isinstance(step, Decode | ImageStep | Views) for step in native) and not node.elements.image:
        raise UsageError(f"{native[0]!r} cannot apply: {label!r} is not an image. AsImage makes one of an array")
    elif not functions:
        remaining = _numbers(target, node, native)
        is_one_tensor = target.form in (Form.dense, Form.padded)
        if normalize and not (is_one_tensor and (target.cast or _items(node).dtype) is DTYPES["uint8"]):
            raise UsageError(f"Normalize needs an image or an array of uint8, which {name!r} is not")
    elif native:
        raise too_late(native[0], name)
    else:
        target.form = Form.objects
        as_stored = [torch.Tensor.numpy] if isinstance(kind, Array) and not kind.tensor else []
        remaining = left_to(replace(functions, steps=[*as_stored, *functions.steps]), None)
    if normalize:
        remaining.of_tensors.append(normalize)
    return replace(remaining, places=[*(PlacedStep(step, NATIVE) for step in native), *chain.places])


def _items(node: Node) -> Node:
    return (node.children[1] if node.kind == "shaped" else node).elements


def _is_native(step: Any) -> bool:
    """A subclass that can be called is the user's function."""
    return isinstance(step, Cast | Pad | FillNull | Lookup | Decode | ImageStep | Views) and not callable(step)


def _deep_image(name: str, kind: Image, native: list[Any], functions: RowFunctions | None) -> RowFunctions:
    """Bytes would clip its pixels, as of a depth map."""
    pad = native[-1] if native and isinstance(native[-1], Pad) else None
    if pad and functions:
        raise too_late(pad, name)
    if len(native) > bool(pad):
        raise UsageError(
            f"the image {name!r} has the mode {kind.mode!r}. Start with Decode(mode='L', scale=True) to scale it to "
            "bytes, or Decode(mode='L') to clip it; or use a Mask or a function"
        )
    functions = functions or RowFunctions(name, (), as_list=not (kind.size or pad), pad=pad and pad.for_images())
    return replace(functions, steps=functions.steps or [pixels_of])


def _cleaned(target: Field, label: str, kind: Type, steps: Sequence[Any], time_type: str | None) -> Remaining:
    own = [step for step in steps if isinstance(step, FillNull | Lookup | Cast)]
    target.cleaning, made = fit_cleaning(label, kind, own, time_type)
    target.form = form_of(node := lay_out(made, "batches"))
    remaining = _numbers(target, node, [step for step in steps if step not in own])
    null_key = next((step.mask_key for step in own if isinstance(step, FillNull)), None)
    if null_key is not None and target.form != Form.dense:
        raise UsageError(f"FillNull's mask_key needs a number or a fixed array a row, and no Pad. {label!r} is {kind}")
    return remaining if null_key is None else Remaining(mask_key=null_key)


def _numbers(target: Field, node: Node, steps: Sequence[Any]) -> Remaining:
    """The cast is done first, so that the padding need not fit the stored dtype."""
    if steps and node.elements.image:
        raise UsageError(
            f"{steps[0]} needs one image in every row, and {target.name!r} has nulls or lists. Use a function"
        )
    casts = [step for step in steps if isinstance(step, Cast)]
    pads = [step for step in steps if isinstance(step, Pad)]
    if len(casts[:1]) + len(pads[:1]) < len(steps):
        raise UsageError(f"{target.name!r} is not an image, and takes one Cast and one Pad at most, not {list(steps)}")
    if not steps:
        return Remaining()
    dtype, shaped = _items(node).dtype, node.kind == "shaped"
    if dtype and (node.optional or node.elements.optional):
        raise UsageError(f"{steps[0]} needs a number in every place, and {target.name!r} has nulls. Add a FillNull")
    if shaped and not pads:
        raise UsageError(f"{steps[0]} needs a Pad beside it, since {target.name!r} varies past its first dimension")
    listed = (node.kind, node.elements.kind) == ("list", "array") and bool(pads)
    if (target.form == Form.objects and not shaped and not listed) or dtype is None or (casts and not can_cast(dtype)):
        raise UsageError(f"{steps[0]} needs real numbers, or arrays or lists of them, which {target.name!r} is not")
    if casts and casts[0].dtype != dtype.name:
        dtype = target.cast = DTYPES[casts[0].dtype]
    if not pads:
        return Remaining()
    shape = node.shape if node.elements is node else (-1, *node.elements.shape)
    if not shape and not shaped:
        raise UsageError(f"Pad needs lists or arrays, and {target.name!r} is one number a row")
    varying = tuple(number for number, size in enumerate(shape) if size < 0)
    if not set(varying) <= {number for number, _ in pads[0].dimensions(len(shape) or None)}:
        raise UsageError(
            f"{target.name!r} has the shape {tuple(None if size < 0 else size for size in shape)}, "
            f"so Pad needs dim={varying if varying[1:] else varying[0]}"
        )
    return padded(target, pads[0], dtype, len(shape) or None)
