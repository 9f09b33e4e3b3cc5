"""Decides, from the schema and the transforms alone, what each field becomes in a batch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pyloader import _core
from pyloader._core import Form
from pyloader._util.arguments import join_path
from pyloader._util.ragged import Ragged
from pyloader._util.tree import lies_in
from pyloader.errors import UsageError
from pyloader.plan.decoded_fields import Pictures
from pyloader.plan.field_steps import fit_steps, form_of
from pyloader.plan.image_fields import Leaf
from pyloader.plan.python_steps import PlacedStep, Remaining
from pyloader.plan.row_functions import RowFunctions
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.fields import Field
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.types import Type
from pyloader.transforms.roles import unwrapped

Assemble = Callable[[list[Any]], Any]  # From the engine's outputs to a part of the batch.


@dataclass(frozen=True)
class Request:
    """What the user wants in a batch."""

    columns: Sequence[str] | None
    keep_on_host: Sequence[str]
    index_key: str | None
    mask_key: str | None
    transforms: Mapping[str, Sequence[Any]]
    max_skipped: int | None  # None if a bad row is an error.
    time_types: Mapping[str, str | None] | None = None  # numpy's dtype for the dates and times that have steps.


class BatchPlan:
    def __init__(self, kind: Type, request: Request) -> None:
        self._kind, self._request = kind, request
        self._root = lay_out(kind, "batches")
        self.compiled = _core.Plan(self._root, request.max_skipped)
        self.has_images, self.transforms = False, request.transforms
        self._stored: list[str] = []
        self._delivered: list[str] = []
        self.functions: dict[int, RowFunctions] = {}  # By the number of the output that each takes and replaces.
        self._grouped: dict[int, list[str]] = {}  # For an output that becomes a batch, its mask and sizes: which stay.
        self.places: dict[str, list[PlacedStep]] = {}  # For each field that can have steps.
        self._steps, self._independent = unwrapped(request.transforms)
        self._pictures = Pictures(Leaf(kind, self._root, []), self._steps, self._independent)
        if (request.index_key, request.mask_key) != (None, None) and (
            self._root.kind != "struct" or self._root.optional
        ):
            raise UsageError(f"index_key and mask_key add a key to a dict, and these samples are {kind}")
        assemble = self._visit(kind, self._root, "", [], request.columns is None, None)
        _check_known("columns", request.columns or (), self._stored)
        _check_known("keep_on_host", request.keep_on_host, self._delivered)
        _check_known("transforms", request.transforms, list(self.places))
        if assemble is None:
            raise UsageError("columns selects no field")
        self._pictures.check()
        self.assemble = assemble
        for form in (Form.indices, Form.keys) if self.functions else ():  # A filler's are not those that were dealt.
            self.compiled.add(Field("", form, None, False))

    @property
    def on_host(self) -> list[str]:
        """The paths that stay there, among the outputs that the user's functions have been applied to."""
        whole = [str(number) for number in self.compiled.on_host if number not in self._grouped]
        return whole + [path for paths in self._grouped.values() for path in paths]

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchPlan, (self._kind, self._request)

    def _visit(
        self, kind: Type, node: Node, name: str, path: list[int], selected: bool, beside: _Group | None
    ) -> Assemble | None:
        if path:
            self._stored.append(name)
            selected |= name in (self._request.columns or ())
        if node.kind not in ("struct", "tuple") or node.optional:
            return self._leaf(kind, node, name, path, beside) if selected else None

        group = _Group(name, is_dict=node.kind == "struct")
        for number, (key, member, child) in enumerate(zip(node.keys, kind.children(), node.children, strict=True)):
            if part := self._visit(member, child, join_path(name, key), [*path, number], selected, group):
                group.add(key, part)
        for added, form in ((self._request.index_key, Form.indices), (self._request.mask_key, Form.mask)):
            if added is not None and not path:
                group.add(added, operator.itemgetter(self._add(Field(added, form, None, self._on_host(added)))))
        if not group.parts and not selected:
            return None
        self._delivered.append(name)
        return group.assembler()

    def _on_host(self, name: str) -> bool:
        return lies_in(name, self._request.keep_on_host)

    def _add(self, field: Field) -> int:
        """Returns the number of its first output."""
        self._delivered.append(field.name)
        self.has_images |= field.decoder is not None
        return self.compiled.add(field)

    def _leaf(self, kind: Type, node: Node, name: str, path: list[int], beside: _Group | None) -> Assemble:
        field = Field(name, form_of(node), path, self._on_host(name))
        label = name if path else BARE_COLUMN
        steps, time_type = self._steps.get(label, ()), (self._request.time_types or {}).get(label)
        remaining = self._pictures.fit(field, label) or fit_steps(
            field, label, kind, node, steps, time_type, independent=label in self._independent
        )
        self.places[label] = remaining.places
        if remaining.views:
            return self._views(field, remaining.views)
        functions = remaining.of_rows
        stays: dict[Any, bool] = {}
        for key in (key for key in (remaining.mask_key, remaining.size_key) if key is not None):
            if beside is None or not beside.is_dict:
                raise UsageError(f"a mask_key or size_key adds a key beside {label!r}, which is not in a dict")
            self._delivered.append(added := join_path(beside.name, key))
            stays[key] = self._on_host(added)
        if not functions:
            field.mask_on_host = stays.get(remaining.mask_key)
            if field.padding:
                field.padding.sizes_on_host = stays.get(remaining.size_key)
        first = self._add(field)
        outputs_of: list[Assemble] = [operator.itemgetter(first + n) for n in range(1 + len(stays))]
        if functions:
            self.functions[first] = functions
        if functions and stays:
            self._grouped[first] = [f"{first}.{n}" for n, one in enumerate((field.on_host, *stays.values())) if one]
            outputs_of = [functools.partial(_of_group, first, n) for n in range(1 + len(stays))]
        output = outputs_of[0]
        for key, part in zip(stays, outputs_of[1:], strict=True):
            assert beside
            beside.add(key, part)
        if field.form == Form.ragged:
            return lambda outputs: Ragged(outputs[first], outputs[first + 1], outputs[first + 2])
        return _finishing(remaining, output, first + 1 + len(stays))

    def _views(self, field: Field, views: list[Remaining]) -> Assemble:
        first, parts = self._add(field), []
        for number, view in enumerate(views, first):
            if view.of_rows:
                self.functions[number] = view.of_rows
            parts.append(_finishing(view, operator.itemgetter(number), first + len(views)))
        return lambda outputs: [part(outputs) for part in parts]


def _finishing(remaining: Remaining, output: Assemble, marks_at: int) -> Assemble:
    tail, functions, as_list = remaining.tail, remaining.of_tensors, remaining.as_list

    def finish(outputs: list[Any]) -> Any:
        value = tail(output(outputs), outputs[marks_at] if tail.marks else None) if tail else output(outputs)
        value = functools.reduce(to_each, functions, value)
        return list(value) if as_list else value

    return finish if tail or functions or as_list else output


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
            return lambda outputs: {key: part(outputs) for key, part in items}
        return lambda outputs: tuple([part(outputs) for _, part in items])


def _of_group(number: int, member: int, outputs: list[Any]) -> Any:
    return outputs[number][member]


def to_each(images: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return list(map(function, images)) if isinstance(images, list) else function(images)


def _check_known(option: str, names: Iterable[str], known: list[str]) -> None:
    if unknown := set(names).difference(known):
        choices = ", ".join(name for name in known[:50] if name) or "none"
        raise UsageError(f"{option} names {min(unknown)!r}, which is not a field. The fields are: {choices}")
