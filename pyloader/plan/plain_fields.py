"""Plans a field that the engine does not decode: its native `Cast`, `Pad` and table steps, or else its functions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pyloader._core import Form
from pyloader.errors import SchemaError, UsageError
from pyloader.media.decoders import PythonDecoder
from pyloader.plan.field_plan import FieldPlan, must_come_last
from pyloader.plan.parsing import FieldSteps
from pyloader.plan.python_steps import PythonPlanner
from pyloader.plan.row_functions import RowFunctions
from pyloader.plan.table_steps import cleans, fit_cleaning
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.fields import Field
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Array, Type
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import Views
from pyloader.transforms.step import ImageStep
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import Cast, Pad, can_cast


def plan_plain_field(
    native: Field, kind: Type, parsed: FieldSteps, decoder: PythonDecoder | None, time_type: str | None
) -> FieldPlan:
    """`time_type` is numpy's dtype for the field, if it holds dates or times."""
    name, node = parsed.name, lay_out(kind, "batches")
    native.form = _form_of(node)
    first = list(itertools.takewhile(_is_built_in, parsed.steps))
    if parsed.independent and first and not node.elements.is_media:
        raise UsageError(f"Independent is for an image's random steps, and cannot apply to {first[0]!r} of {name!r}")
    plan = PythonPlanner(name, parsed.new_numbering()).plan(native, parsed.steps[len(first) :])
    plan.begin_natively(first)
    if cleans(kind, first) and not plan.python and not plan.device:
        _plan_table_steps(plan, name, kind, first, time_type)
    elif decoder:
        _plan_python_decoder(plan, name, decoder, first)
    elif any(isinstance(step, Decode | ImageStep | Views) for step in first) and not node.elements.is_media:
        raise UsageError(f"{first[0]!r} cannot apply: {name!r} is not an image. AsImage makes one of an array")
    elif not plan.python:
        _plan_numbers(plan, node, first)
        is_one_tensor = native.form in (Form.dense, Form.padded)
        if plan.device and not (is_one_tensor and (native.cast or _items(node).dtype) is DTYPES["uint8"]):
            raise UsageError(f"Normalize needs an image or an array of uint8, which {native.name!r} is not")
    elif first:
        raise must_come_last(first[0], native.name)
    else:
        native.form = Form.objects
        if isinstance(kind, Array) and not kind.tensor:  # A function gets the value as it was written.
            plan.python = replace(plan.python, steps=[torch.Tensor.numpy, *plan.python.steps])
    return plan


def _form_of(node: Node) -> Form:
    elements = node.elements
    if node.optional or elements.optional or elements.dtype is None or (node.kind, elements.kind) == ("list", "array"):
        return Form.objects
    if elements.dtype.torch is None:
        raise SchemaError(f"this data holds {elements.dtype.name}, which this release of torch lacks. Upgrade torch")
    return Form.dense if elements is node else Form.ragged


def _items(node: Node) -> Node:
    return (node.children[1] if node.kind == "shaped" else node).elements


def _is_built_in(step: Any) -> bool:
    """A subclass that can be called counts as the user's function."""
    return isinstance(step, Cast | Pad | FillNull | Lookup | Decode | ImageStep | Views) and not callable(step)


def _plan_python_decoder(plan: FieldPlan, name: str, decoder: PythonDecoder, steps: Sequence[Any]) -> None:
    pad = steps[-1] if steps and isinstance(steps[-1], Pad) else None
    if pad and plan.python:
        raise must_come_last(pad, name)
    if len(steps) > bool(pad):
        raise UsageError(decoder.why_not_native)
    as_list = not (decoder.has_fixed_size or pad)
    functions = plan.python or RowFunctions(name, (), as_list=as_list, pad=pad and decoder.fit_pad(pad))
    plan.run_in_python(replace(functions, steps=functions.steps or [decoder.to_tensor]))


def _plan_table_steps(plan: FieldPlan, name: str, kind: Type, steps: Sequence[Any], time_type: str | None) -> None:
    own = [step for step in steps if isinstance(step, FillNull | Lookup | Cast)]
    plan.native.cleaning, made = fit_cleaning(name, kind, own, time_type)
    node = lay_out(made, "batches")
    plan.native.form = _form_of(node)
    _plan_numbers(plan, node, [step for step in steps if step not in own])
    null_key = next((step.mask_key for step in own if isinstance(step, FillNull)), None)
    if null_key is not None:
        if plan.native.form != Form.dense:
            raise UsageError(
                f"FillNull's mask_key needs a number or a fixed array a row, and no Pad. {name!r} is {kind}"
            )
        plan.mask_key = null_key


def _plan_numbers(plan: FieldPlan, node: Node, steps: Sequence[Any]) -> None:
    """Plans a `Cast` and a `Pad`. The cast is done first, so that the padding need not fit the stored dtype."""
    if not steps:
        return
    target = plan.native
    if node.elements.is_media:
        raise UsageError(
            f"{steps[0]} needs one image in every row, and {target.name!r} has nulls or lists. Use a function"
        )
    casts = [step for step in steps if isinstance(step, Cast)]
    pads = [step for step in steps if isinstance(step, Pad)]
    if len(casts[:1]) + len(pads[:1]) < len(steps):
        raise UsageError(f"{target.name!r} is not an image, and takes one Cast and one Pad at most, not {list(steps)}")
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
        return
    shape = node.shape if node.elements is node else (-1, *node.elements.shape)
    if not shape and not shaped:
        raise UsageError(f"Pad needs lists or arrays, and {target.name!r} is one number a row")
    varying = tuple(number for number, size in enumerate(shape) if size < 0)
    if not set(varying) <= {number for number, _ in pads[0].dimensions(len(shape) or None)}:
        raise UsageError(
            f"{target.name!r} has the shape {tuple(None if size < 0 else size for size in shape)}, "
            f"so Pad needs dim={varying if varying[1:] else varying[0]}"
        )
    plan.pad_natively(pads[0], dtype, len(shape) or None)
