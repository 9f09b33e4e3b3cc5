"""Plans the steps that the engine leaves. They run on each row in Python, except for a `Normalize` that comes last."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyloader import _core
from pyloader._util.native import ffmpeg
from pyloader._util.randomness import sample_key
from pyloader.errors import UsageError
from pyloader.media.pillow_decoder import pixels_of
from pyloader.plan.device_steps import DeviceSteps, erase
from pyloader.plan.field_plan import DEVICE, PYTHON, FieldPlan, PlacedStep
from pyloader.plan.row_functions import RowFunctions
from pyloader.schema.fields import Field
from pyloader.transforms import from_torchvision
from pyloader.transforms.colours import RandomErasing
from pyloader.transforms.images import MAX_PIXELS, FitBucket, Normalize, fits_in_bytes
from pyloader.transforms.policies import is_plain_choice
from pyloader.transforms.recordings import FileStep
from pyloader.transforms.roles import AsImage, Views, checked_pixels, to_pillow
from pyloader.transforms.slices import Slice, stackable
from pyloader.transforms.step import MODES, DrawNumbering, NumberedStep, PixelFormat, specs


@dataclass(frozen=True)
class PythonPlanner:
    name: str
    numbering: DrawNumbering  # It goes on from the engine's steps.
    is_followed: bool = False  # Whether a mask or boxes go by this field's geometry.
    is_palette: bool = False
    max_pixels: int = MAX_PIXELS
    channels_last: bool = False
    collates: bool = True  # False if a `collate_fn` gets the rows.

    def plan(self, native: Field, steps: Sequence[Any], before: Sequence[Any] = ()) -> FieldPlan:
        """`before` has the functions that turn the engine's output into what the first step expects."""
        plan, functions = FieldPlan(native, geometry=self.numbering.geometry), list(before)
        for number, step in enumerate(steps, 1):
            if number == len(steps) and isinstance(step, Views):
                functions.append(self._views(plan, step.views))
            elif number == len(steps) and isinstance(step, Normalize):
                plan.device = DeviceSteps(normalize=step, dtype=step.dtype)
                plan.steps.append(PlacedStep(step, DEVICE))
            else:
                self._add(step, functions)
                plan.steps.append(PlacedStep(step, PYTHON))
        if self.collates and steps and isinstance(steps[-1], Slice):
            functions.append(stackable)
        if functions:
            plan.python = RowFunctions.of_steps(self.name, functions, self.channels_last)
        if plan.python and plan.python.pad:
            plan.mask_key, plan.size_key = plan.python.pad.mask_key, plan.python.pad.size_key
        return plan

    def _views(self, plan: FieldPlan, views: Sequence[Sequence[Any]]) -> Any:
        planners = [replace(self, numbering=self.numbering.for_view(number)) for number in range(len(views))]
        branches = [planner._functions(steps) for planner, steps in zip(planners, views, strict=True)]
        if strays := [function for branch in branches for function in branch if not callable(function)]:
            raise UsageError(f"{strays[0]!r} cannot stand in or after Views that run in Python")
        plan.steps += [PlacedStep(step, PYTHON, number) for number, steps in enumerate(views) for step in steps]
        plan.view_geometries = [planner.numbering.geometry for planner in planners]
        return functools.partial(_each_view, branches)

    def _functions(self, steps: Sequence[Any], *, in_choice: bool = False) -> list[Any]:
        functions: list[Any] = []
        for step in steps:
            self._add(step, functions, in_choice=in_choice)
        return functions

    def _add(self, step: Any, functions: list[Any], *, in_choice: bool = False) -> None:
        """Adds the step as a function of one row. Our own image steps that stand together become one function."""
        if isinstance(step, FitBucket) and step.box_key is not None:
            raise UsageError(
                f"{step!r} can add its box_key only natively: for our own datasets, and before any function"
            )
        if own := from_torchvision.native_step(step, None):
            numbered, last = self.numbering(own), functions[-1] if functions else None
            if isinstance(last, ImageStepsFunction) and not isinstance(last.steps[0].step, RandomErasing):
                last.steps.append(numbered)
            else:
                functions.append(ImageStepsFunction([numbered], in_choice, self.is_palette, self.max_pixels))
        elif isinstance(step, Slice) and not callable(step):
            if self.is_followed:
                raise UsageError(f"a Mask or Boxes cannot follow {self.name!r} through {step!r}. Use RandomCrop")
            functions.append(step.of_row)
        elif isinstance(step, FileStep) and not callable(step):
            ffmpeg()  # It says now what is missing.
            functions.append(step.of_row)
        elif isinstance(step, AsImage):
            functions.append(functools.partial(_array_as_image, step.layout))
        elif isinstance(step, Normalize):
            functions += [as_tensor, step]
        elif isinstance(step, Views):
            raise UsageError(f"{self.name!r} takes one Views at most, and not inside another transform")
        elif self.is_followed and _may_move_pixels(step):
            raise UsageError(
                f"a Mask or Boxes cannot follow {self.name!r} through {step!r}, which would run in Python. Wrap a "
                "function that moves no pixel in Photometric(...). To move pixels, use pyloader's transforms, or "
                "torchvision's before any function and on bytes; or transform the whole sample with dataset.map"
            )
        elif is_plain_choice(step):
            branches = [list(from_torchvision.flattened(branch)) for branch in step.branches]
            functions.append(step.with_branches([self._functions(branch, in_choice=True) for branch in branches]))
        else:
            functions.append(step)


def _may_move_pixels(step: Any) -> bool:
    """A choice's functions are looked at one by one."""
    return step.moves if is_plain_choice(step) else callable(step) and from_torchvision.may_move_pixels(step)


@dataclass
class ImageStepsFunction:
    """Applies a run of our steps, with their native draws, to a PIL image, a tensor or each frame of a clip."""

    steps: list[NumberedStep]
    keeps_type: bool = False  # Whether a PIL image stays one. Otherwise the result is a tensor.
    palette: bool = False  # Whether a tensor of one channel holds a palette's indices.
    max_pixels: int = MAX_PIXELS
    _compiled: dict[str, _core.ImageSteps] = field(default_factory=dict)

    def __call__(self, image: Any) -> Any:
        if isinstance(image, torch.Tensor) and image.ndim == 4 and len(image):
            return torch.stack(list(map(self, image)))
        step, label = self.steps[0]
        if isinstance(step, RandomErasing) and isinstance(image, torch.Tensor) and image.dtype != torch.uint8:
            step.check_channels(len(image))
            drawn = _core.ImageSteps([{**step.rectangle_spec(), "label": label}], self.max_pixels)
            rectangles = drawn.rectangles((image.shape[2], image.shape[1]), sample_key())
            result = image.clone()
            erase(result[None], torch.from_numpy(rectangles), step.value)
            return result
        is_pil = isinstance(image, PIL.Image.Image)
        if is_pil:
            mode = image.mode
            if not fits_in_bytes(mode):
                raise UsageError(f"{step} works on bytes, and this image has the mode {mode!r}")
            array = np.atleast_3d(np.asarray(image.convert("L") if mode == "1" else image))
        else:
            array = checked_pixels(step, image).numpy()
            mode = "P" if self.palette and len(array) == 1 else MODES[len(array)]
        if mode not in self._compiled:
            self._compiled[mode] = _core.ImageSteps(specs(self.steps, PixelFormat(mode)), self.max_pixels)
        result = torch.from_numpy(self._compiled[mode].apply(array, is_pil, sample_key()))
        return to_pillow(mode, result) if is_pil and self.keeps_type else result

    def __repr__(self) -> str:
        return repr(self.steps[0].step)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}


def as_tensor(image: Any) -> torch.Tensor:
    if isinstance(image, PIL.Image.Image):
        return pixels_of(image)
    return image if isinstance(image, torch.Tensor) else torch.from_numpy(np.array(image))


def _array_as_image(layout: str, array: Any) -> torch.Tensor:
    if isinstance(array, PIL.Image.Image):
        return as_tensor(array)
    pixels = as_tensor(array)
    if pixels.ndim != len(layout):
        raise UsageError(f"AsImage({layout!r}) cannot take an array of the shape {tuple(pixels.shape)}")
    if layout == "HWC":
        pixels = pixels.permute(2, 0, 1)
    return checked_pixels("AsImage", pixels[None] if layout == "HW" else pixels)


def _each_view(views: Sequence[Sequence[Callable[[Any], Any]]], image: Any) -> list[Any]:
    results = []
    for functions in views:
        value = image.clone() if isinstance(image, torch.Tensor) else image.copy()  # A function may work in place.
        for function in functions:
            value = function(value)
        results.append(value)
    return results
