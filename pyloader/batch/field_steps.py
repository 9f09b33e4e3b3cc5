"""Fits a field's transforms to its type: native steps, then the user's functions, then a Normalize."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pyloader._core import Form
from pyloader.batch.functions import RowFunctions
from pyloader.batch.image_fields import ImageField, pixels_of
from pyloader.batch.table_steps import cleans, fit_cleaning
from pyloader.errors import SchemaError, UsageError
from pyloader.schema.dtypes import DTYPES, DType
from pyloader.schema.fields import Field, Padding
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Array, Image, Type
from pyloader.transforms.images import Decode, Geometric, Normalize
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import Cast, Pad, can_cast


@dataclass
class Remaining:
    """What the engine leaves to Python."""

    of_rows: RowFunctions | None = None  # Before the transfer.
    of_tensors: list[Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=list)  # After it.
    mask_key: str | None = None
    size_key: str | None = None


def form_of(node: Node) -> Form:
    elements = node.elements
    if node.optional or elements.optional or elements.dtype is None or (node.kind, elements.kind) == ("list", "array"):
        return Form.objects
    if elements.dtype.torch is None:
        raise SchemaError(f"this data holds {elements.dtype.name}, which this release of torch lacks. Upgrade torch")
    return Form.dense if elements is node else Form.ragged


def fit_steps(
    target: Field, label: str, kind: Type, node: Node, steps: Sequence[Any], time_type: str | None
) -> Remaining:
    """Sets in `target` what the engine does."""
    name, native = target.name, list(itertools.takewhile(_is_native, steps))
    functions, normalize = python_steps(label, steps[len(native) :])
    if cleans(kind, native) and not functions and not normalize:
        remaining = _cleaned(target, label, kind, native, time_type)
    elif isinstance(kind, Image):
        remaining = _image(target, label, kind, native, functions, normalize)
    elif not functions:
        remaining = _numbers(target, node, native)
        is_one_tensor = target.form in (Form.dense, Form.padded)
        if normalize and not (is_one_tensor and (target.cast or _items(node).dtype) is DTYPES["uint8"]):
            raise UsageError(f"Normalize needs an image or an array of uint8, which {name!r} is not")
    elif native:
        raise _too_late(native[0], name)
    else:
        target.form = Form.objects
        as_stored = [torch.Tensor.numpy] if isinstance(kind, Array) and not kind.tensor else []
        remaining = Remaining(replace(functions, steps=[*as_stored, *functions.steps]))
    if normalize:
        remaining.of_tensors.append(normalize)
    if pad := remaining.of_rows and remaining.of_rows.pad:
        remaining.mask_key, remaining.size_key = pad.mask_key, pad.size_key
    return remaining


def _too_late(step: Any, name: str) -> UsageError:
    return UsageError(f"{step} works on a whole batch, so no function of a row of {name!r} can follow it")


def _items(node: Node) -> Node:
    return (node.children[1] if node.kind == "shaped" else node).elements


def python_steps(name: str, steps: Sequence[Any]) -> tuple[RowFunctions | None, Normalize | None]:
    normalize = steps[-1] if steps and isinstance(steps[-1], Normalize) else None
    steps = steps[: -1 if normalize else None]
    if early := [step for step in steps if isinstance(step, Normalize)]:
        raise UsageError(f"{early[0]!r} cannot stand there: it comes last among the steps of {name!r}")
    return RowFunctions.parse(name, steps) if steps else None, normalize


def _is_native(step: Any) -> bool:
    """A subclass that can be called is the user's function."""
    return isinstance(step, Cast | Pad | FillNull | Lookup | Decode | Geometric) and not callable(step)


def _image(
    target: Field,
    label: str,
    kind: Image,
    native: list[Any],
    functions: RowFunctions | None,
    normalize: Normalize | None,
) -> Remaining:
    pad = native.pop() if native and isinstance(native[-1], Pad) else None
    if pad and functions:
        raise _too_late(pad, target.name)
    image = ImageField(target.name, kind, native)
    if image.is_deep:
        functions = functions or RowFunctions(label, (), as_list=not (kind.size or pad), pad=pad and pad.for_images())
        return Remaining(replace(functions, steps=functions.steps or [pixels_of]))
    target.form, target.decoder = Form.decoded, image.decoder()
    reorder: list[Any] = [_channels_first] if image.decode.channels_last else []
    if functions:
        untouched = functions.steps and (not native or isinstance(native[-1], Decode))
        steps = [*reorder, image.to_pillow, *functions.steps] if untouched else [*reorder, *functions.steps]
        return Remaining(replace(functions, steps=steps, channels_last=image.decode.channels_last))
    if normalize:
        normalize.check_channels(image.channels)
    remaining = _pad(target, pad.for_images(image.decode.channels_last), DTYPES["uint8"], 3) if pad else Remaining()
    return replace(remaining, of_tensors=reorder)


def _pad(target: Field, pad: Pad, dtype: DType, rank: int | None) -> Remaining:
    target.form = Form.padded
    target.padding = Padding(pad.element(dtype), pad.dimensions(rank), pad.multiple_of, pad.side == "left")
    return Remaining(mask_key=pad.mask_key, size_key=pad.size_key)


def _channels_first(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.movedim(-1, -3)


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
    return _pad(target, pads[0], dtype, len(shape) or None)
