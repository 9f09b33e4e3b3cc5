"""Plans a field of pictures.

The engine takes steps for as long as it understands them, and the device those from the first float on. From the first
step that neither can take, all run in Python: first those that were meant for the device.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pyloader import _core
from pyloader.errors import UsageError
from pyloader.media.decoders import PixelDecoder, cannot_apply_to_each
from pyloader.plan.device_steps import DeviceSteps
from pyloader.plan.field_plan import DEVICE, NATIVE, PYTHON, FieldPlan, PlacedStep, must_come_last
from pyloader.plan.parsing import FieldSteps
from pyloader.plan.python_steps import ImageStepsFunction, PythonPlanner, as_tensor
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.fields import Field
from pyloader.transforms import from_torchvision
from pyloader.transforms.colours import RandomErasing
from pyloader.transforms.from_torchvision import ImageValue
from pyloader.transforms.images import FitBucket, Normalize, RandomResizedCrop
from pyloader.transforms.roles import AsPIL, Views, to_pillow
from pyloader.transforms.step import NumberedStep, PixelFormat, Spec, specs
from pyloader.transforms.tensors import AsList, Cast, Pad

_BYTE = DTYPES["uint8"]


def plan_pixels(native: Field, parsed: FieldSteps, decoder: PixelDecoder, *, is_followed: bool) -> FieldPlan:
    shared = _OutputPlanner(parsed, decoder)
    left = shared.take(decoder.other_steps)
    if decoder.entries and (left or shared.pad):
        raise cannot_apply_to_each(shared.pad or left[0], parsed.name)
    native.entries = decoder.entries
    if left and isinstance(left[0], Views):  # The engine has an output for each view.
        outputs = [_OutputPlanner(parsed, decoder) for _ in left[0].views]
        plan = FieldPlan(native, geometry=shared.numbering.geometry)
        for number, (output, steps) in enumerate(zip(outputs, left[0].views, strict=True)):
            output.take(decoder.other_steps)
            output.numbering = output.numbering.for_view(number)
            view = output.finish(native, output.take(steps), is_followed)
            if output.pad:
                raise UsageError(f"{output.pad} cannot apply to Views: give each view of {parsed.name!r} a size")
            plan.steps = plan.steps or view.steps[: len(shared.placed)]
            plan.steps += [placed._replace(view=number) for placed in view.steps[len(shared.placed) :]]
            plan.views.append(view)
        plan.view_geometries = [view.geometry for view in plan.views]
    else:
        outputs, plan = [shared], shared.finish(native, left, is_followed)
        # The results of torchvision's objects would be stacked, and a bucket's images have one size.
        fits_bucket = any(isinstance(step, FitBucket) for step, _ in shared.numbering.geometry)
        stacks = (shared.has_torchvision or fits_bucket) and not left and not shared.as_list
        if decoder.entries:  # A window's images are stacked, and a list's only if they must have one size.
            stacks = decoder.entries.count is not None and not shared.as_list
        if shared.pad:
            pad = shared.pad.for_images(decoder.options.channels_last)
            plan.pad_natively(pad.replacing(dim=(2, 3)) if decoder.is_clip else pad, _BYTE, 3 + decoder.is_clip)
        elif stacks and _core.ImageSteps(shared.specs(), 1).size_after(decoder.source["size"]) is None:
            plan.stack_natively(_BYTE)
    dct_scaling = decoder.options.dct_scaling
    if dct_scaling is None:  # It changes pixels a little: harmless in augmentation, but not in evaluation.
        dct_scaling = all(isinstance(output.first_resize, RandomResizedCrop) for output in outputs)
    native.decoder = decoder.compile([output.specs() for output in outputs], dct_scaling)
    plan.begin_natively(decoder.own_steps)
    plan.box = _box(outputs, decoder, bool(plan.views))
    return plan


def _box(
    outputs: Sequence[_OutputPlanner], decoder: PixelDecoder, has_views: bool
) -> tuple[str, _core.RowDecoder] | None:
    geometry = outputs[-1].numbering.geometry
    steps = [step for output in outputs for step, _ in output.numbering.geometry]
    keyed = [step for step in steps if isinstance(step, FitBucket) and step.box_key is not None]
    if not keyed:
        return None
    if has_views or len(keyed) > 1 or decoder.entries or decoder.is_clip:
        raise UsageError(f"{keyed[0]!r} adds one box for each row, so it cannot apply to Views or to several images")
    end = next(number for number, (step, _) in enumerate(geometry, 1) if step is keyed[0])
    return str(keyed[0].box_key), _core.header_decoder(decoder.source, specs(geometry[:end], PixelFormat("L", (0,))))


class _OutputPlanner:
    """Places the steps of one of the decoder's outputs: the picture, or one view of it."""

    def __init__(self, parsed: FieldSteps, decoder: PixelDecoder) -> None:
        self._name, self._decoder, self.numbering = parsed.name, decoder, parsed.new_numbering()
        self.placed: list[PlacedStep] = []
        self.pad: Pad | None = None
        self.as_list = False
        self.has_torchvision = False  # Whether any of torchvision's objects has been taken.
        self.first_resize: Any = None  # As the user gave it.
        self._native: list[NumberedStep] = []
        self._rectangles: list[Spec] = []  # The engine's steps that only report a rectangle to the device.
        self._device = DeviceSteps(decoder.options.channels_last)
        self._device_as_functions: list[Any] = []  # The same, in case a function follows them.
        self._value = ImageValue("PIL" if decoder.is_pil else "tensor", decoder.mode)  # After the steps so far.
        self._value_before_device = self._value

    def specs(self) -> list[Spec]:
        return specs(self._native, PixelFormat(self._decoder.mode)) + self._rectangles

    def take(self, steps: Sequence[Any]) -> Sequence[Any]:
        """Takes the first steps, for the engine or the device. Gives those that are left."""
        for number, step in enumerate(steps):
            where = self._take(step, self._value)
            if where is None:
                return steps[number:]
            self.placed.append(PlacedStep(step, where))
            self.has_torchvision |= bool(from_torchvision.class_name(step))
            if not self._device_as_functions:
                self._value_before_device = self._value
        return ()

    def finish(self, native: Field, left: Sequence[Any], is_followed: bool) -> FieldPlan:
        """Gives the steps that are `left` to Python."""
        if not left:
            geometry = self.numbering.geometry
            return FieldPlan(native, device=self._device, as_list=self.as_list, steps=self.placed, geometry=geometry)
        if self.pad or self.as_list:
            raise must_come_last(self.pad or AsList(), self._name)
        value, options = self._value_before_device, self._decoder.options
        before: list[Any] = [operator.methodcaller("movedim", -1, -3)] if options.channels_last else []
        if value.type == "PIL":
            before.append(functools.partial(to_pillow, value.mode))
        elif value.type == "tv_tensor":
            before.append(from_torchvision.as_tv_tensor)
        is_palette = self._decoder.mode == "P"
        python = PythonPlanner(
            self._name, self.numbering, is_followed, is_palette, options.max_pixels, options.channels_last
        )
        plan = python.plan(native, left, before + self._device_as_functions)
        plan.steps[:0] = [PlacedStep(step, PYTHON if where == DEVICE else where) for step, where, _ in self.placed]
        self._rectangles = []
        return plan

    def _take(self, step: Any, value: ImageValue) -> str | None:
        """Says where the step will run, or None if only Python can run it."""
        device, is_bytes = self._device, value.dtype == torch.uint8
        if type(step) in (Pad, AsList) and not self.pad and not self.as_list:
            return self._take_join(step, value)
        if isinstance(step, AsPIL) and self._decoder.is_clip:
            raise UsageError(f"AsPIL takes one image, and {self._name!r} is a clip")
        if isinstance(step, AsPIL) and is_bytes and not self._device_as_functions and not self.pad:
            self._value = replace(value, type="PIL")
            return NATIVE
        own = from_torchvision.native_step(step, value)
        if own is None:
            return self._take_conversion(step, value)
        if isinstance(own, RandomErasing) and not is_bytes and device.padding is None:
            own.check_channels(value.channels)
            numbered = self.numbering(own)
            device.erasings.append(own)
            self._rectangles.append({**own.rectangle_spec(), "label": numbered.label})
            self._device_as_functions.append(ImageStepsFunction([numbered]))
            return DEVICE
        if self.pad or self.as_list:
            return None
        if not is_bytes and (not own.commutes or device.erasings or not value.dtype.is_floating_point):
            if not callable(step) or step is own:
                raise UsageError(
                    f"{step!r} works on bytes, so it must come before {self._name!r} becomes {value.dtype}"
                )
            return None
        self._native.append(self.numbering(own))
        if own.resizes and self.first_resize is None:
            self.first_resize = step
        value = value if from_torchvision.class_name(step) else replace(value, type="tensor")
        self._value = replace(value, mode="L") if own is from_torchvision.TO_ONE_CHANNEL else value
        return NATIVE

    def _take_join(self, step: Pad | AsList, value: ImageValue) -> str | None:
        if isinstance(step, AsList):
            self.as_list = not (value.type == "PIL" and self.placed)
            return NATIVE if self.as_list else None
        device = self._device
        self.pad, device.pads_left = step, step.side == "left"
        if value.dtype != torch.uint8:  # Bytes are padded with zeros, and the device mends that.
            step.element(DTYPES[str(value.dtype).removeprefix("torch.")])
            if step.value or (device.normalize and device.normalize.mean.any()):
                device.padding = step.value
                self._rectangles.append({"kind": "report extent"})
            self.pad = step.replacing(value=0)
        return NATIVE

    def _take_conversion(self, step: Any, value: ImageValue) -> str | None:
        """For a step that changes only the type or the scale of the values. The device does all such at once."""
        device, scaling = self._device, None
        if isinstance(step, Normalize) and value.dtype != torch.uint8:
            raise UsageError(
                f"{step!r} takes bytes, and divides them by 255 itself. Leave out the transform that makes "
                f"{self._name!r} {value.dtype}, or use torchvision's Normalize"
            )
        if isinstance(step, Normalize):
            step.check_channels(value.channels)
            device.normalize, device.dtype, self._value = step, step.dtype, ImageValue("tensor", value.mode, step.dtype)
            self._value_before_device = replace(value, type="tensor")
            self._device_as_functions += [as_tensor, step]
            return DEVICE
        if type(step) is Cast and step.unit is None and (dtype := DTYPES[step.dtype].torch):
            if not self._device_as_functions:
                self._value_before_device = replace(value, type="tensor")
            if value.dtype != torch.uint8 and not (dtype.is_floating_point and value.dtype.is_floating_point):
                return None
            if not device.fits_in(dtype):  # The device does not check values, so Python casts each row.
                return None
            after, function = ImageValue("tensor", value.mode, dtype), operator.methodcaller("to", dtype)
        elif found := from_torchvision.conversion(step, value):
            (after, scaling), function = found, step
        else:
            return None
        changes = bool(scaling) or after.dtype != value.dtype
        if changes and (self._rectangles or type(device.normalize) not in (Normalize, type(None))):
            return None
        if scaling or (changes and device.normalize):
            mean, std = (device.normalize.mean, device.normalize.std) if device.normalize else (0, 1 / 255)
            scaling = scaling or (0, 1)
            device.normalize = Normalize(mean + scaling[0] * std, std * scaling[1], dtype=after.dtype)
        if changes or self._device_as_functions:
            self._device_as_functions.append(function)
        device.dtype, self._value = after.dtype, after
        return DEVICE if changes else NATIVE
