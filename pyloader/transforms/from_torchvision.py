"""Translates torchvision's objects into our steps, if we know their class and arguments. It needs no torchvision."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from pyloader.errors import UsageError
from pyloader.transforms import colours, images, policies, warps
from pyloader.transforms.arguments import number
from pyloader.transforms.colours import Tone
from pyloader.transforms.roles import AsPIL, Photometric
from pyloader.transforms.step import MODES, ImageStep, PixelFormat, among, between

_PACKAGE = "torchvision.transforms"
_MOVERS = ("Crop", "Resize", "Size", "Flip", "Pad", "Rotation", "Affine", "Perspective", "Elastic", "Zoom", "Scale")
_IMAGE_PRESETS = ("ImageClassification", "SemanticSegmentation", "ObjectDetection")
TO_ONE_CHANNEL = Tone("one channel")  # The only step that changes the mode.


@dataclass(frozen=True)
class ImageValue:
    """What an image is at some point among its steps, as a function would get it there."""

    type: Literal["PIL", "tensor", "tv_tensor"]
    mode: str
    dtype: torch.dtype = torch.uint8

    @property
    def channels(self) -> int:
        return PixelFormat(self.mode).channels


def class_name(step: Any) -> str | None:
    """The name of its class, if that is exactly one of torchvision's, and nothing is hooked in or replaced."""
    kind, own = type(step), getattr(step, "__dict__", {})
    if not kind.__module__.startswith(_PACKAGE) or own.get("_forward_hooks") or own.get("_forward_pre_hooks"):
        return None
    return None if any(callable(getattr(kind, name, None)) for name in own) else kind.__name__


def _is_v2(step: Any) -> bool:
    return ".v2" in type(step).__module__


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """The steps, out of any lists, `Compose` and presets around them."""
    for step in steps:
        if class_name(step) == "Compose":
            yield from flattened(step.transforms)
        elif class_name(step) in _IMAGE_PRESETS:
            yield from _steps_of_preset(step)
        elif type(step) in (list, tuple) or (type(step) is torch.nn.Sequential and all(map(class_name, step))):
            yield from flattened(step)
        else:
            yield step


def _steps_of_preset(preset: Any) -> Iterator[Any]:
    """torchvision's objects that do what a `weights.transforms()` does. Like it, they take a PIL image or a tensor."""
    name, v1, v2 = class_name(preset), sys.modules[_PACKAGE], importlib.import_module(f"{_PACKAGE}.v2")
    if name == "ImageClassification" or (name == "SemanticSegmentation" and isinstance(preset.resize_size, list)):
        yield v1.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias)
    if name == "ImageClassification":
        yield v1.CenterCrop(preset.crop_size)
    yield v2.PILToTensor()
    yield v1.ConvertImageDtype(torch.float)
    if name != "ObjectDetection":
        yield v1.Normalize(preset.mean, preset.std)


def may_move_pixels(step: Any) -> bool:
    """Whether a function may crop, flip or turn. The user's own may, unless it is wrapped in `Photometric`."""
    if (name := class_name(step)) in (None, "Lambda"):
        return not isinstance(step, Photometric | images.Normalize) and type(step) is not AsPIL
    members = flattened(getattr(step, "transforms", ()))
    return _is_geometric(name) or name == "VideoClassification" or any(map(may_move_pixels, members))


def moves_at_random(step: Any) -> bool:
    """Whether it is one of torchvision's that draws its geometry."""
    name = class_name(step) or ""
    if name in ("Compose", "RandomApply", "RandomChoice", "RandomOrder"):
        return any(map(moves_at_random, step.transforms))
    return _is_geometric(name) and name not in ("Resize", "CenterCrop", "Pad", "FiveCrop", "TenCrop")


def _is_geometric(name: str | None) -> bool:
    return any(part in (name or "") for part in (*_MOVERS, "Augment", "AugMix"))


def as_tv_tensor(pixels: torch.Tensor) -> Any:
    return sys.modules["torchvision.tv_tensors"].Image(pixels)


def _class_of(value: ImageValue) -> Any:
    if value.type == "PIL":
        return sys.modules["PIL.Image"].Image
    return sys.modules["torchvision.tv_tensors"].Image if value.type == "tv_tensor" else torch.Tensor


def _for(value: ImageValue, given: Any) -> Any:
    """An argument that may be a dict by type."""
    if not isinstance(given, dict):
        return given
    return given[_class_of(value)] if _class_of(value) in given else given["others"]


def conversion(step: Any, value: ImageValue) -> tuple[ImageValue, tuple[Any, Any] | None] | None:
    """For a step such as `ToTensor` or `Normalize`: what it gives, and any mean and std that it applies."""
    name, is_pil, is_bytes = class_name(step), value.type == "PIL", value.dtype == torch.uint8
    if value.mode not in MODES.values() and value.mode != "P":
        return None
    if name == "ToTensor" and is_pil:
        return ImageValue("tensor", value.mode, torch.get_default_dtype()), (0, 255)
    if (name == "PILToTensor" and is_pil) or name == "ToImage":
        return replace(value, type="tensor" if name == "PILToTensor" else "tv_tensor"), None
    if name == "PILToTensor" and _is_v2(step):  # It passes a tensor on, which v1's refuses.
        return value, None
    if name == "ToPureTensor" or (name == "RGB" and value.mode == "RGB"):
        return replace(value, type="tensor") if value.type == "tv_tensor" and name != "RGB" else value, None
    if name == "ToPILImage" and is_bytes and step.mode is None and value.mode != "P":
        return replace(value, type="PIL"), None
    if name in ("ToDtype", "ConvertImageDtype") and not is_pil:
        if isinstance(step.dtype, dict) and not {_class_of(value), "others"} & set(step.dtype):
            return None
        dtype = _for(value, step.dtype) or value.dtype
        if dtype == value.dtype or (dtype.is_floating_point and (is_bytes or value.dtype.is_floating_point)):
            scales = is_bytes and dtype != value.dtype and getattr(step, "scale", True)
            return replace(value, dtype=dtype), (0, 255) if scales else None
    if name == "Normalize" and value.dtype.is_floating_point:
        mean, std = (torch.as_tensor(part, dtype=torch.float64, device="cpu") for part in (step.mean, step.std))
        if std.all() and all(part.ndim < 2 and part.numel() in (1, value.channels) for part in (mean, std)):
            return value, (mean.reshape(-1, 1, 1), std.reshape(-1, 1, 1))
    return None


def native_step(step: Any, value: ImageValue | None) -> ImageStep | None:
    """The step as one that the engine runs, if it can be. torchvision's objects need the `value` that they get."""
    if policies.is_plain_choice(step):
        return _choice(step, value)
    if isinstance(step, ImageStep):
        return None if callable(step) else step  # A subclass that can be called is the user's function.
    if value is None or (make := _MAKERS.get(class_name(step) or "")) is None:
        return None
    if value.mode not in ("L", "RGB") and (value.mode, value.type) != ("P", "PIL"):
        return None
    try:
        made = make(step, value)
        if made and not (isinstance(made, colours.RandomErasing) and value.dtype != torch.uint8):
            made.spec(PixelFormat(value.mode))
    except (UsageError, AttributeError, KeyError, TypeError, ValueError):  # An argument that we cannot honour.
        return None
    return made


def is_understood(step: Any, value: ImageValue) -> bool:
    """Whether it is a step of an image that needs no Python."""
    return bool(native_step(step, value) or conversion(step, value))


def _choice(choice: policies.Choice, value: ImageValue | None) -> ImageStep | None:
    given = [list(flattened(branch)) for branch in choice.branches]
    made = [[native_step(member, value) for member in branch] for branch in given]
    if any(member is None or member is TO_ONE_CHANNEL for branch in made for member in branch):
        return None
    return choice if made == choice.branches else choice.with_branches(made)


def _filter(step: Any, value: ImageValue) -> dict[str, Any]:
    """Pillow always antialiases, and its nearest pixel is torch's exact one."""
    name = getattr(step.interpolation, "value", step.interpolation)
    if value.type != "PIL":
        return {"interpolation": name, "antialias": step.antialias}
    return {"interpolation": "nearest-exact" if name in ("nearest", 0) else name, "antialias": True}


def _namesake(kind: type[ImageStep], step: Any, value: ImageValue) -> ImageStep:
    """Our step of the same name. torchvision's object keeps its arguments as attributes, but for the keyword-only."""
    names = [name for name, found in inspect.signature(kind).parameters.items() if found.kind != found.KEYWORD_ONLY]
    arguments = {name: _for(value, getattr(step, name)) for name in names}
    return kind(**(arguments | _filter(step, value) if "antialias" in arguments else arguments))


def _crop(step: Any, value: ImageValue) -> ImageStep:
    padding, is_v2 = step.padding, _is_v2(step)
    if padding and is_v2:
        padding = [padding[n] for n in (0, 2, 1, 3)]
    crop = images.RandomCrop(step.size, padding, step.pad_if_needed, _for(value, step.fill) or 0, step.padding_mode)
    crop.pads_twice = not is_v2
    return crop


def _erasing(step: Any, value: ImageValue) -> ImageStep | None:
    fill = "random" if step.value is None else step.value
    if value.dtype == torch.uint8 and (fill == "random" or value.type == "PIL"):
        return None
    return colours.RandomErasing(step.p, step.scale, step.ratio, fill)


def _grey(step: Any, value: ImageValue) -> ImageStep | None:
    if step.num_output_channels == 1:
        return TO_ONE_CHANNEL
    return Tone("grey") if step.num_output_channels == value.channels else None


_NAMESAKES = (
    *(images.Resize, images.CenterCrop, images.RandomResizedCrop, images.RandomHorizontalFlip),
    *(images.RandomVerticalFlip, warps.RandomRotation, warps.RandomAffine),
    *(colours.ColorJitter, colours.RandomGrayscale, colours.GaussianBlur, colours.RandomSolarize),
    *(policies.RandAugment, policies.TrivialAugmentWide),
)
_MAKERS: dict[str, Callable[[Any, ImageValue], ImageStep | None]] = {
    **{kind.__name__: functools.partial(_namesake, kind) for kind in _NAMESAKES},
    "RandomCrop": _crop,
    "Pad": lambda s, value: images.Border(s.padding, _for(value, s.fill) or 0, s.padding_mode),
    "RandomResize": lambda s, value: images.Rescale(
        "random resize", between((s.min_size, s.max_size)), (0, 0), **_filter(s, value)
    ),
    "RandomShortestSize": lambda s, value: images.Rescale(
        "shortest size", among(s.min_size), (0, s.max_size or 0), **_filter(s, value)
    ),
    "ScaleJitter": lambda s, value: images.Rescale(
        "scale jitter", between(s.scale_range), s.target_size, **_filter(s, value)
    ),
    "Grayscale": _grey,
    "RandomInvert": lambda s, _: colours.RandomSolarize(0, s.p),
    "RandomPosterize": lambda s, _: Tone("posterize", among([number("bits", s.bits, 0, 8)]), s.p),
    "RandomAdjustSharpness": lambda s, _: Tone("sharpen", among([number("factor", s.sharpness_factor, 0)]), s.p),
    "RandomAutocontrast": lambda s, _: Tone("autocontrast", p=s.p),
    "RandomEqualize": lambda s, _: Tone("equalize", p=s.p),
    "RandomErasing": _erasing,
    "AutoAugment": lambda s, value: policies.AutoAugment(
        getattr(s, "policies", None) or s._policies, s.interpolation, _for(value, s.fill)
    ),
    "RandomApply": lambda s, value: _choice(policies.RandomApply(s.transforms, s.p), value),
    "RandomChoice": lambda s, value: _choice(policies.RandomChoice(s.transforms, s.p), value),
}
