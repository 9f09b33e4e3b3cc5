"""Sorts a list of steps into those for the engine, those for Python, and those for the device."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from pyloader.errors import UsageError
from pyloader.plan.image_rows import OnRow, array_as_image, as_tensor, each_view
from pyloader.plan.image_tail import Tail
from pyloader.plan.python_steps import DEVICE, NATIVE, PYTHON, PlacedStep, too_late
from pyloader.plan.row_functions import RowFunctions
from pyloader.schema.dtypes import DTYPES
from pyloader.transforms import from_torchvision
from pyloader.transforms.colours import RandomErasing
from pyloader.transforms.from_torchvision import Held, flattened, native_step
from pyloader.transforms.images import MAX_PIXELS, Normalize
from pyloader.transforms.policies import Choice
from pyloader.transforms.roles import AsImage, AsPIL, Views, to_pillow
from pyloader.transforms.step import Material, Numbered, Numbering, Spec, specs
from pyloader.transforms.tensors import AsList, Cast, Pad


class Chain:
    """The engine takes steps for as long as it understands them, and the device those from the first float on.

    From the first step that neither can take, all run on single rows: first those that were meant for the device.
    """

    def __init__(
        self,
        name: str,
        held: Held | None,
        *,
        channels_last: bool = False,
        followed: bool = False,
        independent: bool = False,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        """`held` is None if no engine decodes it. `followed` says that a mask or boxes go by its geometry."""
        self.name, self.independent, self._followed, self._max_pixels = name, independent, followed, max_pixels
        self.begin_view(None)
        self._held, self._mode = held, held.mode if held else ""
        self._native: list[Numbered] = []
        self._marks: list[Spec] = []
        self.geometry: list[Numbered] = []  # Wherever it runs.
        self.tail = Tail(channels_last)
        self.pad: Pad | None = None
        self.as_list = False
        self.places: list[PlacedStep] = []
        self.borrows = False  # Whether any of torchvision's objects has become native.
        self.first_resize: Any = None  # The engine's, as the user gave it.
        self._before_tail = held
        self._tail_on_rows: list[Any] = []
        self._rest: list[Any] = []

    def begin_view(self, view: int | None) -> None:
        """The steps from here on get this view's draws."""
        self.numbering = Numbering(view, self.name if self.independent else None)

    @property
    def in_engine(self) -> bool:
        return self._held is not None

    def specs(self) -> list[Spec]:
        return specs(self._native, Material(self._mode)) + self._marks

    def extend(self, steps: Iterable[Any]) -> Chain:
        for step in flattened(steps):
            if self._held and (where := self._take(step, self._held)):
                self.places.append(PlacedStep(step, where))
                self.borrows |= bool(from_torchvision.class_name(step))
                self._before_tail = self._before_tail if self._tail_on_rows else self._held
            else:
                self._leave_engine(step)
                self._on_rows(step, self._rest)
                self.places.append(PlacedStep(step, PYTHON))
        return self

    def functions(self) -> tuple[RowFunctions | None, Normalize | None]:
        """What is left for single rows; and a Normalize that comes last, which runs on the device all the same."""
        steps, last = self._rest, None
        if steps and isinstance(steps[-1], Normalize):
            steps, last = steps[:-1], steps[-1]
            self.places[-1] = PlacedStep(last, DEVICE)
        parsed = RowFunctions.parse(self.name, _callable(steps)) if steps else None
        return parsed and replace(parsed, channels_last=self.tail.channels_last), last

    def _take(self, step: Any, held: Held) -> str | None:
        """Says where it will run."""
        tail, is_bytes = self.tail, held.dtype == torch.uint8
        if type(step) in (Pad, AsList) and not self.pad and not self.as_list:
            return self._join(step, held)
        if isinstance(step, AsPIL) and is_bytes and not self._tail_on_rows and not self.pad:
            self._held = replace(held, type="PIL")
            return NATIVE
        if (made := native_step(step, held)) is None:
            return self._convert(step, held)
        if isinstance(made, RandomErasing) and not is_bytes and tail.padding is None:
            made.check_channels(held.channels)
            numbered = self.numbering(made)
            tail.erasings.append(made)
            self._marks.append({**made.marking(), "label": numbered.label})
            self._tail_on_rows.append(OnRow([numbered]))
            return DEVICE
        if self.pad or self.as_list:
            return None
        if not is_bytes and (not made.commutes or tail.erasings or not held.dtype.is_floating_point):
            if not callable(step) or step is made:
                raise UsageError(f"{step!r} works on bytes, so it must come before {self.name!r} becomes {held.dtype}")
            return None
        self._native.append(numbered := self.numbering(made))
        self.geometry += [numbered] * made.moves
        if made.resizes and self.first_resize is None:
            self.first_resize = step
        held = held if from_torchvision.class_name(step) else replace(held, type="tensor")
        self._held = replace(held, mode="L") if from_torchvision.makes_grey(made) else held
        return NATIVE

    def _join(self, step: Pad | AsList, held: Held) -> str | None:
        if isinstance(step, AsList):
            self.as_list = not (held.type == "PIL" and self.places)
            return NATIVE if self.as_list else None
        self.pad, self.tail.from_end = step, step.side == "left"
        if held.dtype != torch.uint8:  # Bytes are padded with zeros, and the device mends that.
            step.element(DTYPES[str(held.dtype).removeprefix("torch.")])
            if step.value or (self.tail.normalize and self.tail.normalize.mean.any()):
                self.tail.padding = step.value
                self._marks.append({"kind": "mark extent"})
            self.pad = step.with_value(0)
        return NATIVE

    def _convert(self, step: Any, held: Held) -> str | None:
        tail, scaling = self.tail, None
        if isinstance(step, Normalize) and held.dtype == torch.uint8:
            step.check_channels(held.channels)
            tail.normalize, tail.dtype, self._held = step, step.dtype, Held("tensor", held.mode, step.dtype)
            self._before_tail = replace(held, type="tensor")
            self._tail_on_rows.append(step)
            return DEVICE
        if isinstance(step, Normalize):
            raise UsageError(
                f"{step!r} takes bytes, and divides them by 255 itself. Leave out the step that makes {self.name!r} "
                f"{held.dtype}, or use torchvision's Normalize"
            )
        if type(step) is Cast and step.unit is None and (dtype := DTYPES[step.dtype].torch):
            self._before_tail = self._before_tail if self._tail_on_rows else replace(held, type="tensor")
            if held.dtype != torch.uint8 and not (dtype.is_floating_point and held.dtype.is_floating_point):
                return None
            if not tail.fits_in(dtype):  # The device does not check values, so Python casts each row.
                return None
            after, on_row = Held("tensor", held.mode, dtype), operator.methodcaller("to", dtype)
        elif found := from_torchvision.conversion(step, held):
            (after, scaling), on_row = found, step
        else:
            return None
        changes = bool(scaling) or after.dtype != held.dtype
        if changes and (self._marks or type(tail.normalize) not in (Normalize, type(None))):
            return None
        if scaling or (changes and tail.normalize):
            mean, std = (tail.normalize.mean, tail.normalize.std) if tail.normalize else (0, 1 / 255)
            scaling = scaling or (0, 1)
            tail.normalize = Normalize(mean + scaling[0] * std, std * scaling[1], dtype=after.dtype)
        if changes or self._tail_on_rows:
            self._tail_on_rows.append(on_row)
        tail.dtype, self._held = after.dtype, after
        return DEVICE if changes else NATIVE

    def _leave_engine(self, step: Any) -> None:
        if self._held is None:
            return
        if self.pad or self.as_list:
            raise too_late(self.pad or AsList(), self.name)
        held = self._before_tail or self._held
        self._rest = [operator.methodcaller("movedim", -1, -3)] * self.tail.channels_last
        if held.type != "tensor":
            self._rest.append(
                functools.partial(to_pillow, held.mode) if held.type == "PIL" else from_torchvision.as_tv_tensor
            )
        self._rest += self._tail_on_rows
        self.places = [PlacedStep(one, PYTHON if where == DEVICE else where) for one, where, _ in self.places]
        self._held, self._marks, self.tail = None, [], Tail(self.tail.channels_last)

    def _on_rows(self, step: Any, functions: list[Any], *, in_choice: bool = False) -> None:
        if made := native_step(step, None):
            numbered, last = self.numbering(made), functions[-1] if functions else None
            self.geometry += [numbered] * made.moves
            if isinstance(last, OnRow) and not isinstance(last.steps[0].step, RandomErasing):
                last.steps.append(numbered)
            else:
                functions.append(OnRow([numbered], in_choice, self._mode == "P", self._max_pixels))
        elif isinstance(step, AsImage):
            functions.append(functools.partial(array_as_image, step.layout))
        elif isinstance(step, Views):
            raise UsageError(f"{self.name!r} takes one Views at most, and not inside another step")
        elif isinstance(step, Choice) and type(step).__call__ is Choice.__call__:
            if self._followed and step.moves:
                raise self._cannot_follow(step)
            branches: list[list[Any]] = [[] for _ in step.branches]
            for given, branch in zip(step.branches, branches, strict=True):
                for member in flattened(given):
                    self._on_rows(member, branch, in_choice=True)
            functions.append(step.with_branches([_callable(branch) for branch in branches]))
        elif self._followed and callable(step) and from_torchvision.may_move_pixels(step):
            raise self._cannot_follow(step)
        else:
            functions.append(step)

    def _cannot_follow(self, step: Any) -> UsageError:
        return UsageError(
            f"a Mask or Boxes cannot follow {self.name!r} through {step!r}, which would run in Python. Wrap a function "
            "that moves no pixel in Photometric(...). To move pixels, use pyloader's steps, or torchvision's before "
            "any function and on bytes; or transform the whole sample with dataset.map"
        )

    def branch_on_rows(self, views: Sequence[Sequence[Any]]) -> list[Chain]:
        """For views of what a function has made. Gives a chain for each."""
        chains = []
        for number, steps in enumerate(views):
            chain = Chain(
                self.name, None, followed=self._followed, independent=self.independent, max_pixels=self._max_pixels
            )
            chain.begin_view(number)
            chain.geometry = list(self.geometry)
            chains.append(chain)
            if strays := [step for step in chain.extend(steps)._rest if not callable(step)]:
                raise UsageError(f"{strays[0]!r} cannot stand in or after Views that run in Python")
            self.places += [PlacedStep(step, where, number) for step, where, _ in chain.places]
        self._rest.append(functools.partial(each_view, [_callable(chain._rest) for chain in chains]))
        return chains


def _callable(steps: Sequence[Any]) -> list[Any]:
    return [one for step in steps for one in ([as_tensor, step] if isinstance(step, Normalize) else [step])]


def around_views(steps: Iterable[Any]) -> tuple[list[Any], list[list[Any]] | None]:
    """The steps that all views share, and each view's own."""
    steps = list(flattened(steps))
    at = next((number for number, step in enumerate(steps) if isinstance(step, Views)), None)
    return (steps, None) if at is None else (steps[:at], [[view, *steps[at + 1 :]] for view in steps[at].views])


def on_rows(name: str, steps: Iterable[Any], *, independent: bool = False) -> Chain:
    """For a value that the engine does not decode."""
    shared, views = around_views(steps)
    chain = Chain(name, None, independent=independent).extend(shared)
    if views:
        chain.branch_on_rows(views)
    return chain
