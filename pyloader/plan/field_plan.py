"""The planner's result: what is done to one field natively, then in Python, then on the device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyloader._core import Form, RowDecoder
from pyloader.errors import UsageError
from pyloader.plan.device_steps import DeviceSteps
from pyloader.plan.row_functions import RowFunctions
from pyloader.schema.dtypes import DType
from pyloader.schema.fields import Field, Padding
from pyloader.transforms.step import NumberedStep
from pyloader.transforms.tensors import Pad

NATIVE, PYTHON, DEVICE = "native", "python", "device"
_LONGEST_TEXT = 100


class PlacedStep(NamedTuple):
    """One of the user's steps, and where it runs."""

    step: Any
    where: str
    view: int | None = None


@dataclass
class FieldPlan:
    native: Field  # What the engine does. It does nothing for samples that Python makes.
    python: RowFunctions | None = None  # For each row, before the transfer.
    device: DeviceSteps | None = None  # For the batch, after the transfer.
    as_list: bool = False  # Whether the batch's tensor is then split into its rows.
    views: list[FieldPlan] = field(default_factory=list)  # If the engine has an output for each: what follows for it.
    mask_key: str | None = None  # The keys that its steps add beside it.
    size_key: str | None = None
    box: tuple[str, RowDecoder] | None = None  # The key that its `FitBucket` adds, and what fills that.

    steps: list[PlacedStep] = field(default_factory=list)
    geometry: Sequence[NumberedStep] = ()  # The steps before any `Views` that move pixels, wherever they run.
    view_geometries: Sequence[Sequence[NumberedStep]] = ()  # The same, to the end of each view.

    @property
    def added_keys(self) -> list[str]:
        return [key for key in (self.mask_key, self.size_key) if key is not None]

    def begin_natively(self, steps: Iterable[Any]) -> None:
        """Lists these steps before all others, as native."""
        self.steps[:0] = [PlacedStep(step, NATIVE) for step in steps]

    def pad_natively(self, pad: Pad, dtype: DType, rank: int | None) -> None:
        self.native.form = Form.padded
        self.native.padding = Padding(pad.element(dtype), pad.dimensions(rank), pad.multiple_of, pad.side == "left")
        self.mask_key, self.size_key = pad.mask_key, pad.size_key

    def stack_natively(self, dtype: DType) -> None:
        """Makes one tensor of a decoder's rows, which must then have one shape."""
        self.native.form, self.native.padding = Form.padded, Padding(bytes(dtype.size), [], 1, False)


def must_come_last(step: Any, name: str) -> UsageError:
    return UsageError(f"{step} works on a whole batch, so no step or function of a row of {name!r} can follow it")


def describe(
    places: Mapping[str, Sequence[PlacedStep]],
    batch_transforms: Sequence[Any],
    notes: Sequence[tuple[str, str]],
    *,
    per_sample: bool,
) -> str:
    """The text of `Loader.describe()`, which says where each step runs."""
    rows = [(heading, NATIVE, text) for heading, text in notes]
    rows += [("(samples)", PYTHON, "reading and collating")] * per_sample
    for name, own in places.items():
        rows += [(name if view is None else f"{name}[{view}]", where, _text(step)) for step, where, view in own]
    rows += [("(batch)", DEVICE, _text(function)) for function in batch_transforms]
    width = max((len(name) for name, _, _ in rows), default=0)
    lines = [f"{name:{width}}  {where}  {text}" for name, where, text in rows]
    return "\n".join(lines) or "All fields are read natively."


def _text(step: Any) -> str:
    text = " ".join(str(getattr(step, "__qualname__", None) or repr(step)).split())
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."
