"""Decides, from the schema and the transforms alone, what each field becomes in a batch."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pyloader import _core
from pyloader._arguments import join_path
from pyloader._core import Form
from pyloader.errors import SchemaError, UsageError
from pyloader.read.fields import Field
from pyloader.read.functions import RowFunctions
from pyloader.read.image_fields import ImageField, pixels_of
from pyloader.read.ragged import Ragged
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Array, Image, Type
from pyloader.transforms.images import Decode, Geometric, Normalize
from pyloader.transforms.tensors import Cast, Pad, can_cast
from pyloader.tree import lies_in

Assemble = Callable[[list[Any]], Any]  # From the engine's flat list of fields to a part of the batch.

_NATIVE_STEPS = (Cast, Pad, Decode, Geometric)


@dataclass(frozen=True)
class Request:
    """What the user wants in a batch."""

    columns: Sequence[str] | None
    keep_on_host: Sequence[str]
    index_key: str | None
    mask_key: str | None
    transforms: Mapping[str, Sequence[Any]]
    max_skipped: int | None  # None if a bad row is an error.


class BatchPlan:
    def __init__(self, kind: Type, request: Request) -> None:
        self._kind, self._request = kind, request
        self._root = lay_out(kind, "batches")
        self._fields: list[Field] = []
        self._stored: list[str] = []
        self._delivered: list[str] = []
        self.functions: list[RowFunctions] = []
        self.has_images = False
        if (request.index_key, request.mask_key) != (None, None) and (
            self._root.kind != "struct" or self._root.optional
        ):
            raise UsageError(f"index_key and mask_key add a key to a dict, and these samples are {kind}")
        assemble = self._visit(self._root, "", [], request.columns is None, None)
        _check_known("columns", request.columns or (), self._stored)
        _check_known("keep_on_host", request.keep_on_host, self._delivered)
        _check_known("transforms", request.transforms, [field.name for field in self._fields if field.path is not None])
        if assemble is None:
            raise UsageError("columns selects no field")
        self.assemble = assemble
        if self.functions:  # The engine then delivers to the host, and errors need the rows' indices.
            self._fields.append(Field("", Form.indices, None, True))

    def reading(self, source: _core.Source) -> _core.Reading:
        return _core.Reading(source, _core.CompiledSchema(self._root), self._fields, self._request.max_skipped)

    def apply_functions(self, fields: list[Any]) -> dict[str, list[Any]]:
        """The engine's fields, after the users' functions, sorted into those that stay on the host and the others."""
        indices = fields.pop().tolist()
        for functions in self.functions:
            fields[functions.field] = functions.apply(fields[functions.field], indices)
        sorted_fields: dict[str, list[Any]] = {"stay": [], "go": []}
        for field, value in zip(self._fields, fields, strict=False):
            for stays, part in _parts(field, value):
                sorted_fields["stay" if stays else "go"].append(part)
        return sorted_fields

    def assemble_sorted(self, sorted_fields: dict[str, list[Any]]) -> Any:
        stay, go = iter(sorted_fields["stay"]), iter(sorted_fields["go"])
        fields = []
        for field in self._fields[:-1]:
            parts = [next(stay if stays else go) for stays, _ in _parts(field, (None, None))]
            fields.append(parts[0] if len(parts) == 1 else parts)
        return self.assemble(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchPlan, (self._kind, self._request)

    def _visit(self, node: Node, name: str, path: list[int], selected: bool, beside: _Group | None) -> Assemble | None:
        if path:
            self._stored.append(name)
            selected |= name in (self._request.columns or ())
        if node.kind not in ("struct", "tuple") or node.optional:
            return self._leaf(node, name, path, beside) if selected else None

        group = _Group(name, is_dict=node.kind == "struct")
        for number, (key, child) in enumerate(zip(node.keys, node.children, strict=True)):
            if part := self._visit(child, join_path(name, key), [*path, number], selected, group):
                group.add(key, part)
        for added, form in (
            () if path else ((self._request.index_key, Form.indices), (self._request.mask_key, Form.mask))
        ):
            if added is not None:
                group.add(added, operator.itemgetter(self._add(Field(added, form, None, self._on_host(added)))))
        if not group.parts and not selected:
            return None
        self._delivered.append(name)
        return group.assembler()

    def _on_host(self, name: str) -> bool:
        return lies_in(name, self._request.keep_on_host)

    def _add(self, field: Field) -> int:
        self._fields.append(field)
        self._delivered.append(field.name)
        return len(self._fields) - 1

    def _leaf(self, node: Node, name: str, path: list[int], beside: _Group | None) -> Assemble:
        """A field's steps are native ones, then the user's functions, then a Normalize."""
        field = Field(name, form_of(node), path, self._on_host(name))
        number, steps, kind = self._add(field), list(self._request.transforms.get(name, ())), _type_at(self._kind, path)
        normalize = steps.pop() if steps and isinstance(steps[-1], Normalize) else None
        native = list(itertools.takewhile(lambda step: isinstance(step, _NATIVE_STEPS), steps))
        functions = steps[len(native) :]
        if strays := [step for step in functions if not callable(step) or isinstance(step, Normalize)]:
            raise UsageError(
                f"{strays[0]!r} cannot stand there: {name!r} takes our steps, then your functions, then a Normalize"
            )
        if isinstance(kind, Image):
            take = self._image(
                field,
                number,
                ImageField(name, kind, native),
                functions,
                normalize,
                first=not native or isinstance(native[-1], Decode),
                fixed=bool(kind.size),
            )
        elif functions:
            if native:
                raise UsageError(
                    f"{native[0]} works on a whole batch, so no function of a row of {name!r} can follow it"
                )
            field.form, as_written = Form.objects, isinstance(kind, Array) and not kind.tensor
            self.functions.append(RowFunctions(name, number, [torch.Tensor.numpy] * as_written + functions))
            take = operator.itemgetter(number)
        else:
            take = self._numbers(field, number, _apply(field, node, native), beside)
            if normalize and (field.form != Form.dense or (field.cast or node.dtype) is not DTYPES["uint8"]):
                raise UsageError(f"Normalize needs an image or an array of uint8, which {name!r} is not")
        return (lambda fields: _each(normalize, take(fields))) if normalize else take

    def _image(
        self,
        field: Field,
        number: int,
        image: ImageField,
        functions: list[Any],
        normalize: Normalize | None,
        *,
        first: bool,
        fixed: bool,
    ) -> Assemble:
        """A function that comes `first` gets a PIL image, and any other a tensor."""
        if image.is_deep:
            self.functions.append(RowFunctions(field.name, number, functions or [pixels_of], fixed or bool(functions)))
            return operator.itemgetter(number)
        field.form, field.decoder, self.has_images = Form.decoded, image.decoder(), True
        upright = [_channels_first] * image.decode.channels_last
        if functions:
            self.functions.append(RowFunctions(field.name, number, upright + [image.to_pillow] * first + functions))
        elif normalize:
            normalize.check_channels(image.channels)
        if functions or not upright:
            return operator.itemgetter(number)
        return lambda fields: _each(_channels_first, fields[number])

    def _numbers(self, field: Field, number: int, pad: Pad | None, beside: _Group | None) -> Assemble:
        name = field.name
        if field.form == Form.ragged:
            return lambda fields: Ragged(*fields[number])
        if pad is None or pad.mask_key is None:
            return operator.itemgetter(number)
        if beside is None or not beside.is_dict:
            raise UsageError(f"Pad's mask_key adds a key beside {name!r}, which is not in a dict")
        self._delivered.append(mask := join_path(beside.name, pad.mask_key))
        field.mask_on_host = self._on_host(mask)
        beside.add(pad.mask_key, lambda fields: fields[number][1])
        return lambda fields: fields[number][0]


class _Group:
    """A dict or tuple of the batch."""

    def __init__(self, name: str, *, is_dict: bool) -> None:
        self.name, self.is_dict = name, is_dict
        self.parts: dict[str, Assemble] = {}

    def add(self, key: str, part: Assemble) -> None:
        if key in self.parts:
            raise UsageError(f"an index_key or mask_key is {key!r}, which the batch has already. Choose another name")
        self.parts[key] = part

    def assembler(self) -> Assemble:
        items = tuple(self.parts.items())
        if self.is_dict:
            return lambda fields: {key: part(fields) for key, part in items}
        return lambda fields: tuple([part(fields) for _, part in items])


def _type_at(kind: Type, path: list[int]) -> Type:
    for number in path:
        kind = list(kind.children())[number]
    return kind


def _parts(field: Field, value: Any) -> list[tuple[bool, Any]]:
    """The tensors that the engine gives for a field, each with whether it stays on the host."""
    if field.form == Form.ragged:
        return [(field.on_host, value[0]), (field.on_host, value[1]), (True, value[1])]
    if field.mask_on_host is not None:
        return [(field.on_host, value[0]), (field.mask_on_host, value[1])]
    return [(field.on_host, value)]


def _each(function: Callable[[torch.Tensor], torch.Tensor], images: Any) -> Any:
    return list(map(function, images)) if isinstance(images, list) else function(images)


def _channels_first(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.movedim(-1, -3)


def _elements(node: Node) -> Node:
    return node.children[0] if node.kind in ("list", "rows") else node


def form_of(node: Node) -> Form:
    elements = _elements(node)
    if node.optional or elements.optional or elements.dtype is None or (node.kind, elements.kind) == ("list", "array"):
        return Form.objects
    if elements.dtype.torch is None:
        raise SchemaError(f"this data holds {elements.dtype.name}, which this release of torch lacks. Upgrade torch")
    return Form.dense if elements is node else Form.ragged


def _apply(field: Field, node: Node, transforms: Sequence[Any]) -> Pad | None:
    """Whichever comes first, the cast is done first, so that the padding need not fit the stored dtype."""
    casts = [step for step in transforms if isinstance(step, Cast)]
    pads = [step for step in transforms if isinstance(step, Pad)]
    if len(casts[:1]) + len(pads[:1]) < len(transforms):
        raise UsageError(
            f"the field {field.name!r} is not an image, and takes one Cast and one Pad at most, not {list(transforms)}"
        )
    dtype = _elements(node).dtype
    if transforms and (field.form == Form.objects or dtype is None or (casts and not can_cast(dtype))):
        raise UsageError(f"{transforms[0]} needs real numbers, or arrays or lists of them, which {field.name!r} is not")
    if casts and casts[0].dtype != getattr(dtype, "name", None):
        dtype = field.cast = DTYPES[casts[0].dtype]
    if not pads or dtype is None:
        return None
    if field.form == Form.dense and not node.shape:
        raise UsageError(f"Pad needs lists or arrays, and {field.name!r} is one number a row")
    field.form, field.padding = Form.padded, pads[0].element(dtype)
    field.multiple_of, field.pad_left = pads[0].multiple_of, pads[0].side == "left"
    return pads[0]


def _check_known(option: str, names: Iterable[str], known: list[str]) -> None:
    if unknown := set(names).difference(known):
        choices = ", ".join(name for name in known[:50] if name) or "none"
        raise UsageError(f"{option} names {min(unknown)!r}, which is not a field. The fields are: {choices}")
