"""Reads the user's `transforms`, and gives each field's steps one form."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyloader.errors import UsageError
from pyloader.transforms.from_torchvision import flattened
from pyloader.transforms.images import Decode, FitBucket
from pyloader.transforms.recordings import DecodeAudio, RandomClip
from pyloader.transforms.roles import Boxes, Independent, Mask, Views
from pyloader.transforms.slices import RandomPatch, Truncate
from pyloader.transforms.step import DrawNumbering, PixelFormat
from pyloader.transforms.tensors import Pad

Sizes = Sequence[Sequence[int]]  # Heights and widths.


@dataclass(frozen=True)
class FieldSteps:
    """A field's steps, in a flat list. A `Views` comes last, and each of its views is a flat list too."""

    name: str
    steps: Sequence[Any] = ()
    independent: bool = False  # Whether it has random draws of its own.

    @property
    def every_step(self) -> list[Any]:
        """With those inside `Views`."""
        views = self.steps[-1].views if self.steps and isinstance(self.steps[-1], Views) else ()
        return [*self.steps, *(step for view in views for step in view)]

    @property
    def mask_or_boxes(self) -> Mask | Boxes | None:
        """The step that has this field follow an image, if there is one."""
        return next((step for step in self.steps[:2] if isinstance(step, Mask | Boxes)), None)

    def new_numbering(self) -> DrawNumbering:
        return DrawNumbering(self.name if self.independent else None)


def parse_transforms(transforms: Mapping[str, Sequence[Any]], buckets: Sizes | None = None) -> dict[str, FieldSteps]:
    """`buckets` has the sizes for `FitBucket`."""
    fields = {name: _completed(_parse(name, steps), buckets) for name, steps in transforms.items()}
    _join_patches(fields)
    _join_clips(fields)
    _refuse_clips_beside_patches_of_sound(fields)
    return fields


def _join_patches(fields: Mapping[str, FieldSteps]) -> None:
    """Tells the patches that are to lie at one place of each other."""
    patches = [(name, step) for name, one in fields.items() for step in one.steps if isinstance(step, RandomPatch)]
    for name, own in patches:
        alike = {other: step.size for other, step in patches if step.label == own.label}
        sharers = [other for other, size in alike.items() if size == own.size]
        own.sharers = sharers if len(sharers) > 1 else ()
        for other, size in alike.items():
            if size[:-1] == own.size and size[1:] != own.size:
                raise UsageError(
                    f"the patches of {name!r} and {other!r} would not line up, since RandomPatch counts dimensions "
                    f"from the last. Store {other!r} with its channels first; or if they need not line up, wrap its "
                    "transforms in Independent([...])"
                )


def _join_clips(fields: Mapping[str, FieldSteps]) -> None:
    clips = {name: step for name, one in fields.items() for step in one.steps if isinstance(step, RandomClip)}
    for own in clips.values():
        sharers = [name for name, step in clips.items() if (step.label, repr(step)) == (own.label, repr(own))]
        own.sharers = sharers if len(sharers) > 1 else ()


def _refuse_clips_beside_patches_of_sound(fields: Mapping[str, FieldSteps]) -> None:
    sharing = {name: set(map(type, one.steps)) for name, one in fields.items() if not one.independent}
    clips = [name for name, kinds in sharing.items() if RandomClip in kinds]
    sounds = [name for name, kinds in sharing.items() if {DecodeAudio, RandomPatch} <= kinds]
    if clips and sounds:
        raise UsageError(
            f"the clip of {clips[0]!r} and the patch of {sounds[0]!r} would not be of the same time. Take both whole, "
            "with UniformFrames and DecodeAudio; or if they need not line up, wrap one of them in Independent([...])"
        )


def _completed(parsed: FieldSteps, buckets: Sizes | None) -> FieldSteps:
    """Copies the steps that need to know their place or their loader, and tells them."""
    labels = map(parsed.new_numbering().of_slice, itertools.count())

    def complete(step: Any) -> Any:
        if isinstance(step, Views):
            return Views([list(map(complete, view)) for view in step.views])
        if isinstance(step, FitBucket) and buckets is not None:
            step = step.replacing(sizes=buckets)
            step.spec(PixelFormat("L"))  # It raises if there are none.
        return step.replacing(label=next(labels)) if isinstance(step, RandomPatch | RandomClip) else step

    return replace(parsed, steps=list(map(complete, parsed.steps)))


def _parse(name: str, given: Sequence[Any]) -> FieldSteps:
    independent = any(isinstance(step, Independent) for step in given)
    if independent and len(given) > 1:
        raise UsageError(f"Independent wraps all of a field's transforms, and {name!r} has others beside it")
    steps = list(flattened(given[0].steps if independent else given))
    for number, step in enumerate(steps):
        if isinstance(step, Views):  # The steps after it are added to each view.
            steps[number:] = [Views([[*flattened([view]), *steps[number + 1 :]] for view in step.views])]
            break
    if steps and isinstance(steps[0], DecodeAudio) and not steps[0].mono:
        _turn_to_samples(name, steps)
    parsed = FieldSteps(name, steps, independent)
    for number, step in enumerate(parsed.every_step):
        if isinstance(step, Views) and number >= len(steps):
            raise UsageError(f"{name!r} takes one Views at most, and not inside another transform")
        if not isinstance(step, Mask | Boxes):
            continue
        if number > (1 if isinstance(step, Mask) and isinstance(steps[0], Decode) else 0):
            raise UsageError(f"{step!r} cannot stand there: it comes first among the transforms of {name!r}")
        if independent:
            raise UsageError(f"{step!r} takes its image's draws, so Independent cannot apply to {name!r}")
    return parsed


def _turn_to_samples(name: str, steps: list[Any]) -> None:
    """For sound with channels, which come first: has a `Pad` lengthen the samples, unless a function lies between."""
    for number, step in enumerate(itertools.takewhile(lambda step: not callable(step), steps)):
        if isinstance(step, Truncate):
            raise UsageError(f"{step!r} would cut the channels of {name!r}. Use RandomPatch, or a function")
        if isinstance(step, Pad) and step.dim == 0:
            steps[number] = step.replacing(dim=-1)
