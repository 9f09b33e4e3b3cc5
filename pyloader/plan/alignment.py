"""Refuses image fields that share random draws, but would not line up."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from pyloader.errors import UsageError
from pyloader.plan.field_plan import FieldPlan
from pyloader.plan.parsing import FieldSteps
from pyloader.transforms.step import PixelFormat, Spec, specs

_FIXED_MOVES = ("resize", "center crop", "pad")


def check_lined_up(plans: Mapping[str, FieldPlan], parsed: Mapping[str, FieldSteps]) -> None:
    sharing = [name for name, plan in plans.items() if plan.geometry and not parsed[name].independent]
    moves = {name: _moves(specs(plans[name].geometry, PixelFormat("L", (0,)))) for name in sharing}
    for (name, own), (other, theirs) in itertools.combinations(moves.items(), 2):
        if own != theirs and any(step in theirs and step["kind"] not in _FIXED_MOVES for step in own):
            raise UsageError(
                f"{name!r} and {other!r} share a random step, but their crops, flips and turns differ, so they will "
                f"not line up. Give both the same steps; or if {other!r} is a mask, give it Mask(of={name!r}); or if "
                "they need not line up, wrap its steps in Independent([...])"
            )


def _moves(steps: list[Spec]) -> list[Spec]:
    """The steps up to the last random one, without the arguments that do not change which area is shown."""
    sized = any(step["kind"] == "random crop" for step in steps)
    ignored = {"label", "filter", "antialias", "edge", "pads_twice"}
    kept = [
        {key: value for key, value in step.items() if key not in ignored and (sized or key != "size")} for step in steps
    ]
    while kept and kept[-1]["kind"] in _FIXED_MOVES:
        kept.pop()
    return kept
