"""The text of `Loader.describe()`, which says where each step runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pyloader.plan.field_plan import DEVICE, PYTHON, PlacedStep

_LONGEST = 100


def describe(places: Mapping[str, Sequence[PlacedStep]], batch_transforms: Sequence[Any], *, per_sample: bool) -> str:
    rows = [("(samples)", PYTHON, "reading and collating")] * per_sample
    for name, own in places.items():
        rows += [(name if view is None else f"{name}[{view}]", where, _text(step)) for step, where, view in own]
    rows += [("(batch)", DEVICE, _text(function)) for function in batch_transforms]
    width = max((len(name) for name, _, _ in rows), default=0)
    lines = [f"{name:{width}}  {where}  {text}" for name, where, text in rows]
    return "\n".join(lines) or "All fields are read natively."


def _text(step: Any) -> str:
    text = " ".join(str(getattr(step, "__qualname__", None) or repr(step)).split())
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
