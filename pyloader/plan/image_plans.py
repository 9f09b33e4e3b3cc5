"""Sets up the engine's decoder for an image and its steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyloader import _core
from pyloader._core import Form
from pyloader.errors import UsageError
from pyloader.plan.chains import Chain, around_views
from pyloader.plan.image_fields import ImageColumn, Leaf
from pyloader.plan.python_steps import NATIVE, PlacedStep, Remaining, left_to, padded, stack
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.fields import Field
from pyloader.schema.types import Array, Image, required
from pyloader.transforms import from_torchvision
from pyloader.transforms.from_torchvision import Held, flattened
from pyloader.transforms.images import Decode, RandomResizedCrop, fits_in_bytes
from pyloader.transforms.roles import AsImage, Views
from pyloader.transforms.step import Material, Spec, specs

_BYTE = DTYPES["uint8"]


class ImagePlan:
    def __init__(
        self, name: str, column: ImageColumn, held: Held, steps: Sequence[Any], *, followed: bool, independent: bool
    ) -> None:
        self.name, self.column = name, column
        shared, views = around_views(steps)

        def begun() -> Chain:
            options = {"channels_last": column.decode.channels_last, "followed": followed, "independent": independent}
            return Chain(name, held, max_pixels=column.decode.max_pixels, **options).extend(shared)

        first = begun()
        self._decoded, self.chains, self.has_views = [first], [first], views is not None
        self._splits = views is not None and first.in_engine  # Whether the engine has an output for each view.
        self._shared = len(first.places)
        if views and not first.in_engine:
            self.chains = first.branch_on_rows(views)
        elif views:
            self._decoded = self.chains = [begun() for _ in views]
            for number, (chain, own) in enumerate(zip(self.chains, views, strict=True)):
                chain.begin_view(number)
                if chain.extend(own).pad:
                    raise UsageError(f"{chain.pad} cannot apply to Views: give each view of {name!r} a size")
        fixed = _core.ImageSteps(first.specs(), 1).size_after(column.size) is not None
        # As functions, torchvision's objects had their results stacked.
        self.stacks = first.borrows and first.in_engine and not (fixed or views or first.pad or first.as_list)

    def fit(self, target: Field) -> Remaining:
        decode, chains = self.column.decode, self._decoded
        dct_scaling = decode.dct_scaling
        if dct_scaling is None:  # It changes pixels a little: harmless in augmentation, but not in evaluation.
            dct_scaling = all(isinstance(chain.first_resize, RandomResizedCrop) for chain in chains)
        views = [chain.specs() for chain in chains]
        target.form, target.path = Form.decoded, []
        target.decoder = _core.image_decoder(self.column.source(), views, _BYTE, dct_scaling, decode.channels_last)
        parts, marks = [], itertools.accumulate((chain.tail.marks for chain in chains), initial=0)
        for chain, first_mark in zip(chains, marks, strict=False):
            part = padded(target, chain.pad.for_images(decode.channels_last), _BYTE, 3) if chain.pad else Remaining()
            tail = replace(chain.tail, first_mark=first_mark)
            parts.append(
                replace(part, tail=tail, as_list=chain.as_list) if chain.in_engine else left_to(*chain.functions())
            )
        if self.stacks:
            stack(target, _BYTE)
        places = [PlacedStep(self.column.first_step, NATIVE)]
        if not self._splits:
            return replace(parts[0], places=places + chains[0].places)
        if any(part.mask_key or part.size_key for part in parts):
            raise UsageError(f"a mask_key or size_key cannot apply to the Views of {self.name!r}")
        places += chains[0].places[: self._shared]
        for number, chain in enumerate(chains):
            places += [PlacedStep(step, where, number) for step, where, _ in chain.places[self._shared :]]
        return Remaining(views=parts, places=places)

    def geometry(self, fill: tuple[int, ...] = (0,)) -> list[list[Spec]]:
        """For each view."""
        return [specs(chain.geometry, Material("L", fill)) for chain in self.chains]


def image_plan(name: str, leaf: Leaf, steps: Sequence[Any], *, followed: bool, independent: bool) -> ImagePlan | None:
    """None if the engine does not decode this field."""
    steps, kind = list(flattened(steps)), leaf.kind
    first = steps[0] if steps else None
    declared = isinstance(first, Decode | AsImage) and not callable(first)
    if isinstance(required(kind), Image) and (declared or followed or _needs_an_image(first)):
        leaf = leaf._replace(kind=(kind := required(kind)))  # A row without one is then a bad row.
    if isinstance(kind, Image) and not isinstance(first, AsImage):
        decode = first if declared and isinstance(first, Decode) else Decode()
        if not fits_in_bytes(decode.mode or kind.mode or "RGB"):
            return None
        column, is_pil = ImageColumn(name, leaf, decode), True
    elif isinstance(first, AsImage):
        column, is_pil = ImageColumn(name, leaf, first), False
    elif layout := _implied_layout(kind, first):
        column, is_pil = ImageColumn(name, leaf, AsImage(layout)), layout == "HWC"
    else:
        return None
    held = Held("PIL" if is_pil else "tensor", column.mode)
    return ImagePlan(name, column, held, steps[declared:], followed=followed, independent=independent)


def _needs_an_image(first: Any) -> bool:
    held = Held("PIL", "RGB")
    return bool(
        isinstance(first, Views)
        or from_torchvision.native_step(first, held)
        or from_torchvision.conversion(first, held)
    )


def _implied_layout(kind: Any, first: Any) -> str | None:
    """How torchvision would take an array."""
    if not isinstance(kind, Array) or kind.dtype != "uint8" or len(shape := kind.shape or ()) != 3 or 0 in shape:
        return None
    name, channels = from_torchvision.class_name(first), shape[0 if kind.tensor else 2]
    if not name or channels not in (1, 3):
        return None
    held = Held("tensor" if kind.tensor else "PIL", "L" if channels == 1 else "RGB")
    if kind.tensor:
        return "CHW" if from_torchvision.native_step(first, held) or from_torchvision.conversion(first, held) else None
    return "HWC" if name in ("ToPILImage", "ToTensor", "ToImage") and from_torchvision.conversion(first, held) else None
