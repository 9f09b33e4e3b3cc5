"""Makes the plan of each field, from the schema and the transforms alone."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyloader._core import Form
from pyloader.errors import UsageError
from pyloader.media import mask_and_box_decoders
from pyloader.media.decoders import PixelDecoder, TensorDecoder
from pyloader.plan.field_plan import PYTHON, FieldPlan, must_come_last
from pyloader.plan.parsing import FieldSteps, Sizes, parse_transforms
from pyloader.plan.pixel_steps import plan_pixels
from pyloader.plan.plain_fields import plan_plain_field
from pyloader.plan.python_steps import PythonPlanner
from pyloader.plan.request import Request
from pyloader.plan.slices import NPY, cuts_list, first_slice, slice_decoder
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.fields import Field
from pyloader.schema.media import MEDIA_TYPES, Decoder, Media, StoredField
from pyloader.schema.projection import check_known, stored_fields
from pyloader.schema.types import Type, required
from pyloader.transforms.from_torchvision import moves_at_random
from pyloader.transforms.images import Decode
from pyloader.transforms.recordings import DecodeAudio
from pyloader.transforms.roles import Boxes, Mask
from pyloader.transforms.slices import RandomPatch, Slice, Truncate
from pyloader.transforms.step import ImageStep, PixelFormat, Spec, specs
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import AsList, Cast, Pad

_FIXED_MOVES = ("resize", "center crop", "pad")


def plan_sample_fields(
    transforms: Mapping[str, Sequence[Any]], buckets: Sizes, *, mapped: bool, collates: bool
) -> dict[str, FieldPlan]:
    """For samples that Python makes, so that no step is native. `mapped` says that `map` makes them."""
    plans, fields = {}, parse_transforms(transforms, buckets)
    for name, parsed in fields.items():
        refused = [step for step in parsed.every_step if _needs_stored_columns(step)]
        if refused or (parsed.steps and type(parsed.steps[0]) is Cast and not mapped):
            raise UsageError(
                f"{(refused or parsed.steps)[0]} cannot apply: it works on stored columns, and another library's "
                "dataset, map, a subclass with a __getitem__ of its own or a collate_fn selects the per-sample path"
            )
        unused = Field(name, Form.objects, None, False)
        steps = list(parsed.steps)
        if collates and steps and isinstance(steps[0], DecodeAudio) and all(type(one) is Truncate for one in steps[1:]):
            steps.append(AsList())  # Sounds differ in length.
        plans[name] = PythonPlanner(name, parsed.new_numbering(), collates=collates).plan(unused, steps)
    _check_lined_up(plans, fields)
    return plans


def _needs_stored_columns(step: Any) -> bool:
    counts_time = isinstance(step, Cast) and step.unit is not None
    return (counts_time or isinstance(step, Decode | Mask | Boxes | FillNull | Lookup)) and not callable(step)


class Planner:
    """Plans the fields that the engine gathers, each when it is asked for."""

    def __init__(self, kind: Type, request: Request) -> None:
        self._fields = {field.name: field for field in stored_fields(kind)}
        self._parsed, self._request = parse_transforms(request.transforms, request.bucket_sizes), request
        self._pictures: dict[str, tuple[PixelDecoder, FieldPlan]] = {}  # Kept for the masks and boxes of each.
        # For each field that moves as an image does: the step that says so, and the field that has that step.
        self._following = {name: (step, name) for name, one in self._parsed.items() if (step := one.mask_or_boxes)}
        self._followed = {step.of for step, _ in self._following.values()}
        for step, name in list(self._following.values()):
            for label in step.labels if isinstance(step, Boxes) else ():
                if label == name or self._following.setdefault(label, (step, name))[1] != name:
                    raise UsageError(f"{step!r} names {label!r}, which follows something already")
                self._field(label, step)

    def plan(self, field: StoredField) -> FieldPlan:
        if field.name in self._pictures:
            return self._pictures[field.name][1]
        parsed = self._steps_of(field)
        step, others = first_slice(parsed.steps)
        if not step or field.name in self._following:
            return self._plan_whole(field, parsed)
        if cuts_list(field.type, step):
            plan = self._plan_whole(field, replace(parsed, steps=others), step)
            plan.native.slicing = step.slicing()
            plan.begin_natively([step])
            return plan
        if decoder := slice_decoder(field, step, others, self._request.npy_types.get(field.name)):
            return _plan_tensors(Field(field.name if field.path else "", Form.decoded, [], False), parsed, decoder)
        return self._plan_whole(field, parsed)

    def _plan_whole(self, field: StoredField, parsed: FieldSteps, cut_by: Slice | None = None) -> FieldPlan:
        """`cut_by` is a step that the engine takes on the field's list before these."""
        _check_declared(field, parsed.steps)
        decoder = self._decoder(field, parsed)
        name = field.name if field.path else ""
        decoded = Field(name, Form.decoded, [], False)
        if isinstance(decoder, PixelDecoder) and decoder.entries and decoder.entries.count and cut_by:
            count = min(decoder.entries.count, *cut_by.sizes(1).values())
            decoder = replace(decoder, entries=replace(decoder.entries, count=count))
        if isinstance(decoder, PixelDecoder):
            plan = plan_pixels(decoded, parsed, decoder, is_followed=field.name in self._followed)
            self._pictures[field.name] = decoder, plan
            return plan
        if isinstance(decoder, TensorDecoder):
            return _plan_tensors(decoded, parsed, decoder)
        parsed = replace(parsed, steps=decoder.other_steps) if decoder else parsed
        native = Field(name, Form.objects, field.path, False)
        is_even = isinstance(cut_by, RandomPatch) or bool(getattr(field.type, "window", None))
        return plan_plain_field(
            native, field.type, parsed, self._request.time_types.get(field.name), is_even=is_even, draws=bool(cut_by)
        )

    def check_lined_up(self) -> None:
        """Once all fields have been planned."""
        alone = {name: plan for name, (_, plan) in self._pictures.items() if _has_the_rows_draws(plan)}
        _check_lined_up(alone, self._parsed)

    def _field(self, name: str, step: Mask | Boxes) -> StoredField:
        check_known(repr(step), [name], self._fields)
        return self._fields[name]

    def _steps_of(self, field: StoredField) -> FieldSteps:
        return self._parsed.get(field.name, FieldSteps(field.name))

    def _decoder(self, field: StoredField, parsed: FieldSteps) -> Decoder | None:
        if field.name in self._following:
            return self._mask_or_box_decoder(field, parsed)
        if field.name in self._followed and isinstance(required(field.type), Media):
            field = field._replace(type=required(field.type))  # A row without one is then a bad row.
        return next(filter(None, (media.decoder(field, parsed.steps) for media in MEDIA_TYPES.values())), None)

    def _mask_or_box_decoder(self, field: StoredField, parsed: FieldSteps) -> TensorDecoder:
        step, owner = self._following[field.name]
        followed = self._field(step.of, step)
        if step.of not in self._following and isinstance(
            self._decoder(followed, self._steps_of(followed)), PixelDecoder
        ):
            self.plan(followed)
        picture = self._pictures[step.of][0] if step.of in self._pictures else None
        if not picture or picture.entries or picture.is_clip:
            found = self._following[step.of][0] if step.of in self._following else followed.type
            raise UsageError(
                f"{step!r} needs an image of bytes in every row, or an array with AsImage, and {step.of!r} is {found}"
            )
        for other in parsed.every_step:
            if (isinstance(other, ImageStep | Slice) and not callable(other)) or moves_at_random(other):
                raise UsageError(f"{field.name!r} takes its geometry from its image, so {other!r} cannot apply")
        image, plan = self._pictures[step.of]
        if isinstance(step, Mask):
            geometries = plan.view_geometries or [plan.geometry]
            decoder = mask_and_box_decoders.mask_decoder(field, parsed.steps, image, geometries)
            is_stacked = plan.native.padding is not None and not plan.native.padding.dimensions
            return replace(decoder, joins_as="stacked" if is_stacked else None, views=len(plan.view_geometries))
        if plan.view_geometries:
            raise UsageError(f"Boxes cannot follow the Views of {step.of!r}")
        others = parsed.steps[1:] if owner == field.name else parsed.steps
        return mask_and_box_decoders.box_decoder(field, others, image, plan.geometry, self._field(owner, step), step)


def _has_the_rows_draws(plan: FieldPlan) -> bool:
    entries = plan.native.entries
    return not plan.view_geometries and (not entries or entries.share_draws)


def _check_declared(field: StoredField, steps: Sequence[Any]) -> None:
    """An array of no declared dtype is read by Python, so the engine's steps cannot come first."""
    needs_engine = steps and not callable(steps[0]) and not isinstance(steps[0], AsList | Slice)
    if needs_engine and required(field.type) == NPY:
        raise UsageError(
            f"{steps[0]!r} needs real numbers of a known dtype, which {field.name!r} does not declare. For .npy files, "
            f"pass types={{{field.name!r}: Array(dtype, shape)}} to Dataset, with None for a size that varies"
        )


def _plan_tensors(native: Field, parsed: FieldSteps, decoder: TensorDecoder) -> FieldPlan:
    """Casts, and one `Pad` or `AsList`, are native for as long as they come first."""
    steps, dtype = decoder.other_steps, decoder.dtype
    taken: list[Any] = []
    join: Pad | AsList | None = None
    for step in steps:
        if type(step) is Cast and step.unit is None:
            dtype = DTYPES[step.dtype]
        elif type(step) in (Pad, AsList) and not join:
            join = step
        else:
            break
        taken.append(step)
    plan = PythonPlanner(parsed.name, parsed.new_numbering()).plan(native, steps[len(taken) :])
    if join and len(taken) < len(steps):
        raise must_come_last(join, parsed.name)
    native.decoder = decoder.compile(dtype)
    plan.begin_natively([*decoder.own_steps, *taken])
    if decoder.views and join:
        raise UsageError(f"{join} cannot apply to the Views of {parsed.name!r}")
    if decoder.views:
        return FieldPlan(native, views=[plan] * decoder.views, steps=plan.steps)
    if isinstance(join, Pad):
        plan.pad_natively(decoder.fit_pad(join), dtype, decoder.rank)
    elif join:
        plan.as_list = True
    elif decoder.joins_as == "stacked" and not plan.python:
        plan.stack_natively(dtype)
    elif decoder.joins_as == "ragged" and not plan.python:
        native.form = Form.ragged
    return plan


def _check_drawn_together(plans: Mapping[str, FieldPlan]) -> None:
    """Refuses fields for which one of torchvision's objects would draw in Python, and so anew for each."""
    firsts: dict[str, str] = {}  # The first field that has each such step.
    for name, plan in plans.items():
        for step in (placed.step for placed in plan.steps if placed.where == PYTHON and moves_at_random(placed.step)):
            first = firsts.setdefault(repr(step), name)
            if first != name:
                raise UsageError(
                    f"{first!r} and {name!r} will not line up: torchvision's {type(step).__name__} runs in Python "
                    "here, and draws anew for each. Use pyloader's transforms, or dataset.map; or if they need not "
                    "line up, wrap one field's transforms in Independent([...])"
                )


def _check_lined_up(plans: Mapping[str, FieldPlan], parsed: Mapping[str, FieldSteps]) -> None:
    """Refuses image fields that share random draws, but would not line up."""
    plans = {name: plan for name, plan in plans.items() if name in parsed and not parsed[name].independent}
    _check_drawn_together(plans)
    sharing = [name for name, plan in plans.items() if plan.geometry]
    moves = {name: _moves(specs(plans[name].geometry, PixelFormat("L", (0,)))) for name in sharing}
    for (name, own), (other, theirs) in itertools.combinations(moves.items(), 2):
        if own != theirs and any(step in theirs and step["kind"] not in _FIXED_MOVES for step in own):
            raise UsageError(
                f"{name!r} and {other!r} share a random transform, but their crops, flips and turns differ, so they "
                f"will not line up. Give both the same transforms; or if {other!r} is a mask, give it "
                f"Mask(of={name!r}); or if they need not line up, wrap its transforms in Independent([...])"
            )


def _moves(steps: list[Spec]) -> list[Spec]:
    """The steps up to the last random one, without the arguments that do not change which area is shown."""
    sized = any(step["kind"] == "random crop" for step in steps)
    ignored = {"label", "filter", "antialias", "edge", "pads_twice"} | (set() if sized else {"size"})
    kept = [{key: value for key, value in step.items() if key not in ignored} for step in steps]
    while kept and kept[-1]["kind"] in _FIXED_MOVES:
        kept.pop()
    return kept
