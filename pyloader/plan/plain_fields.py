"""Plans a field that the engine does not decode: its native `Cast`, `Pad` and table steps, or else its functions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from pyloader._core import Form
from pyloader.errors import SchemaError, UsageError
from pyloader.plan.field_plan import FieldPlan, must_come_last
from pyloader.plan.parsing import FieldSteps
from pyloader.plan.python_steps import PythonPlanner
from pyloader.schema import datetimes
from pyloader.schema.dtypes import DTYPES, DType, find_dtype
from pyloader.schema.fields import Cleaning, Field
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Array, Bytes, List, Nothing, Number, Text, Type, required
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import Views
from pyloader.transforms.step import ImageStep
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import Cast, Pad, as_element, can_cast

_Step = TypeVar("_Step")


def plan_plain_field(
    native: Field, kind: Type, parsed: FieldSteps, time_type: str | None, *, is_even: bool, draws: bool
) -> FieldPlan:
    """`time_type` is numpy's dtype for the field, if it holds dates or times.

    `is_even` says that all its lists have one length, and `draws` that a step before these may draw at random.
    """
    name, node = parsed.name, lay_out(kind, "batches")
    native.form = _form_of(node)
    first = list(itertools.takewhile(_is_built_in, parsed.steps))
    if parsed.independent and first and not draws and not node.elements.is_media:
        raise UsageError(
            f"Independent is for an image's random transforms, and cannot apply to {first[0]!r} of {name!r}"
        )
    plan = PythonPlanner(name, parsed.new_numbering()).plan(native, parsed.steps[len(first) :])
    plan.begin_natively(first)
    if cleans(kind, first) and not plan.python and not plan.device:
        _plan_table_steps(plan, name, kind, first, time_type, is_even)
    elif any(isinstance(step, Decode | ImageStep | Views) for step in first) and not node.elements.is_media:
        advice = {
            "bytes": f"If it holds image files, open the dataset with types={{{name!r}: Image()}}",
            "text": f"If it holds paths, open the dataset with files={{{name!r}: '{{{name}}}'}}",
        }.get(node.elements.kind, "AsImage makes one of an array")
        raise UsageError(f"{first[0]!r} cannot apply: {name!r} is not an image. {advice}")
    elif not plan.python:
        _plan_numbers(plan, node, first)
        if is_even and native.form == Form.ragged:
            plan.stack_natively(native.cast or _items(node).dtype or DTYPES["uint8"])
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


def _plan_table_steps(
    plan: FieldPlan, name: str, kind: Type, steps: Sequence[Any], time_type: str | None, is_even: bool
) -> None:
    own = [step for step in steps if isinstance(step, FillNull | Lookup | Cast)]
    plan.native.cleaning, made = _fit_cleaning(name, kind, own, time_type)
    node = lay_out(made, "batches")
    plan.native.form = _form_of(node)
    _plan_numbers(plan, node, [step for step in steps if step not in own])
    if is_even and plan.native.form == Form.ragged:
        plan.native.form = Form.dense
    null_key = next((step.mask_key for step in own if isinstance(step, FillNull)), None)
    if null_key is None:
        return
    if plan.native.form != Form.dense:
        raise UsageError(f"FillNull's mask_key needs a number or a fixed array a row, and no Pad. {name!r} is {kind}")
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


def cleans(kind: Type, steps: Sequence[Any]) -> bool:
    """Whether it has a `FillNull`, a `Lookup` or a `Cast` of times, which the engine runs as one `Cleaning`."""
    timed = datetimes.time_codec(kind) is not None
    casts_time = any(isinstance(step, Cast) and (timed or step.unit) for step in steps)
    return casts_time or any(isinstance(step, FillNull | Lookup) for step in steps)


def _fit_cleaning(name: str, kind: Type, steps: Sequence[Any], time_type: str | None) -> tuple[Cleaning, Type]:
    """The engine's form of the steps, and the type that they make of the field."""
    fill, lookup, cast = _one(FillNull, steps), _one(Lookup, steps), _one(Cast, steps)
    has_repeats = len(steps) > 3 - [fill, lookup, cast].count(None)
    if has_repeats or (cast and lookup and steps.index(cast) < steps.index(lookup)):
        raise UsageError(f"{name!r} takes one FillNull, and one Lookup and then one Cast at most, not {list(steps)}")
    item, shape = _item_and_shape(required(kind))
    cleaning, unit = Cleaning(DTYPES["int64"]), cast.unit if cast else None
    if lookup:
        cleaning.positions, cleaning.unknown = _positions(name, kind, item, lookup), lookup.unknown
    elif time_type and cast:
        cleaning.unit_nanos = datetimes.nanoseconds_in(unit or datetimes.unit_of(time_type))
        cleaning.rounds = bool(unit)
    elif isinstance(item, Number | Array):
        cleaning.dtype = DTYPES[item.dtype]
    elif isinstance(item, Nothing) and fill:  # It holds nothing but nulls.
        cleaning.dtype = find_dtype(np.array(fill.value).dtype) or DTYPES["int64"]
    elif not isinstance(item, Nothing):
        advice = ". Add a Cast" if time_type else ". Add a Lookup" if isinstance(item, Text | Bytes) else ""
        advice = ". Parse it as dates first, as pyarrow.csv.read_csv does" if unit and item == Text() else advice
        raise UsageError(f"{steps[0]} cannot make a tensor of {name!r}, which is {kind}{advice}")
    if unit and not cleaning.unit_nanos and not isinstance(item, Nothing):
        raise UsageError(f"the unit of {cast} belongs to dates, times and durations, and {name!r} is {kind}")
    if cast and cast.dtype != cleaning.dtype.name:
        if not can_cast(cleaning.dtype):
            raise UsageError(f"{cast} needs real numbers, and {name!r} is {kind}")
        cleaning.cast_from, cleaning.dtype = cleaning.dtype, DTYPES[cast.dtype]
    cleaning.fill = _fill(steps, fill, lookup, cleaning.dtype)
    return cleaning, Array(cleaning.dtype.name, shape)


def _one(kind: type[_Step], steps: Sequence[Any]) -> _Step | None:
    return next((step for step in steps if isinstance(step, kind)), None)


def _item_and_shape(kind: Type) -> tuple[Type, tuple[int | None, ...]]:
    """The numbers or values that a row is made of, and its shape."""
    item, outer = (required(kind.item), (None,)) if isinstance(kind, List) else (kind, ())
    if not isinstance(item, Array):
        return item, outer
    if item.fixed or (item.ragged and not outer):
        return item, (*outer, *(item.shape or ()))
    return List(item), ()  # Which no step takes.


def _positions(name: str, kind: Type, item: Type, lookup: Lookup) -> list[tuple[bytes, int]]:
    node = lay_out(item).elements
    is_integer = node.dtype is not None and node.dtype.kind in "biu" and not node.shape and not isinstance(item, List)
    if not is_integer and not isinstance(item, Text | Bytes | Nothing):
        raise UsageError(f"Lookup takes strings or integers, or lists of them, and {name!r} is {kind}")
    wanted = int if is_integer else str if isinstance(item, Text) else bytes if isinstance(item, Bytes) else object
    values = {value: position for value, position in lookup.positions.items() if value is not None}
    if strays := [value for value in values if not isinstance(value, wanted)]:
        raise UsageError(f"the Lookup of {name!r} has the value {strays[0]!r}, and that field is {kind}")
    if wanted is object:  # It holds nothing but nulls.
        return []
    if not is_integer:
        return [(v.encode(errors="surrogatepass") if wanted is str else v, n) for v, n in values.items()]
    lowest = 0 if node.dtype is DTYPES["uint64"] else -(2**63)
    return [((v % 2**64).to_bytes(8, "little"), n) for v, n in values.items() if lowest <= v < lowest + 2**64]


def _fill(steps: Sequence[Any], fill: FillNull | None, lookup: Lookup | None, dtype: DType) -> bytes | None:
    value = fill.value if fill else None
    if lookup:
        for number in (max(lookup.positions.values(), default=0), lookup.unknown or 0):
            as_element(number, dtype, "the position")
        if fill is None or steps.index(fill) < steps.index(lookup):
            value = lookup.positions.get(value, lookup.unknown)
            if value is None and fill:
                raise UsageError(
                    f"{fill} stands before a Lookup that lacks its value. To fill in a number, put it after"
                )
    if isinstance(value, str | bytes):
        raise UsageError(f"{fill} makes no number: put it before a Lookup that has its value")
    return None if value is None else as_element(value, dtype, "the filling")
