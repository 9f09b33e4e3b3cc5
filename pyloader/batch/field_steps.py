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
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.fields import Field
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
        remaining = Remaining(mask_key=_cleaned(target, label, kind, native, time_type))
    elif isinstance(kind, Image):
        remaining = _image(target, label, kind, native, functions, normalize)
    elif not functions:
        remaining = Remaining(mask_key=_numbers(target, node, native))
        if normalize and (target.form != Form.dense or (target.cast or node.dtype) is not DTYPES["uint8"]):
            raise UsageError(f"Normalize needs an image or an array of uint8, which {name!r} is not")
    elif native:
        raise UsageError(f"{native[0]} works on a whole batch, so no function of a row of {name!r} can follow it")
    else:
        target.form = Form.objects
        as_stored = [torch.Tensor.numpy] if isinstance(kind, Array) and not kind.tensor else []
        remaining = Remaining(replace(functions, steps=[*as_stored, *functions.steps]))
    if normalize:
        remaining.of_tensors.append(normalize)
    return remaining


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
    image = ImageField(target.name, kind, native)
    if image.is_deep:
        functions = functions or RowFunctions(label, (), as_list=not kind.size)
        return Remaining(replace(functions, steps=functions.steps or [pixels_of]))
    target.form, target.decoder = Form.decoded, image.decoder()
    reorder: list[Any] = [_channels_first] if image.decode.channels_last else []
    if functions:
        untouched = functions.steps and (not native or isinstance(native[-1], Decode))
        steps = [*reorder, image.to_pillow, *functions.steps] if untouched else [*reorder, *functions.steps]
        return Remaining(replace(functions, steps=steps, channels_last=image.decode.channels_last))
    if normalize:
        normalize.check_channels(image.channels)
    return Remaining(of_tensors=reorder)


def _channels_first(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.movedim(-1, -3)


def _cleaned(target: Field, label: str, kind: Type, steps: Sequence[Any], time_type: str | None) -> str | None:
    """Returns the mask's key."""
    own = [step for step in steps if isinstance(step, FillNull | Lookup | Cast)]
    target.cleaning, made = fit_cleaning(label, kind, own, time_type)
    target.form = form_of(node := lay_out(made, "batches"))
    padding_key = _numbers(target, node, [step for step in steps if step not in own])
    null_key = next((step.mask_key for step in own if isinstance(step, FillNull)), None)
    if null_key is not None and target.form != Form.dense:
        raise UsageError(f"FillNull's mask_key needs a number or a fixed array a row, and no Pad. {label!r} is {kind}")
    return padding_key if null_key is None else null_key


def _numbers(target: Field, node: Node, steps: Sequence[Any]) -> str | None:
    """Returns the mask's key. The cast is done first, so that the padding need not fit the stored dtype."""
    if steps and node.elements.image:
        raise UsageError(
            f"{steps[0]} needs one image in every row, and {target.name!r} has nulls or lists. Use a function"
        )
    casts = [step for step in steps if isinstance(step, Cast)]
    pads = [step for step in steps if isinstance(step, Pad)]
    if len(casts[:1]) + len(pads[:1]) < len(steps):
        raise UsageError(f"{target.name!r} is not an image, and takes one Cast and one Pad at most, not {list(steps)}")
    if not steps:
        return None
    dtype = node.elements.dtype
    if dtype and (node.optional or node.elements.optional):
        raise UsageError(f"{steps[0]} needs a number in every place, and {target.name!r} has nulls. Add a FillNull")
    if node.kind == "shaped":
        shape = tuple(None if size < 0 else size for size in node.shape) or None
        raise UsageError(
            f"{steps[0]} takes arrays that vary in their first dimension alone, and {target.name!r} has the shape "
            f"{shape}. Store them with the varying dimension first"
        )
    if target.form == Form.objects or dtype is None or (casts and not can_cast(dtype)):
        raise UsageError(f"{steps[0]} needs real numbers, or arrays or lists of them, which {target.name!r} is not")
    if casts and casts[0].dtype != dtype.name:
        dtype = target.cast = DTYPES[casts[0].dtype]
    if not pads:
        return None
    if target.form == Form.dense and not node.shape:
        raise UsageError(f"Pad needs lists or arrays, and {target.name!r} is one number a row")
    target.form, target.padding = Form.padded, pads[0].element(dtype)
    target.multiple_of, target.pad_left = pads[0].multiple_of, pads[0].side == "left"
    return pads[0].mask_key
