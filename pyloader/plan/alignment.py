"""Refuses image fields that share random draws, but would not line up."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from pyloader.errors import UsageError
from pyloader.plan.chains import Chain
from pyloader.transforms.step import Material, Spec, specs

_FIXED_MOVES = ("resize", "center crop", "pad")


def check_lined_up(chains: Iterable[Chain]) -> None:
    sharing = [chain for chain in chains if chain.geometry and not chain.independent]
    moves = {chain.name: _moves(specs(chain.geometry, Material("L", (0,)))) for chain in sharing}
    for (name, own), (other, theirs) in itertools.combinations(moves.items(), 2):
        if own != theirs and any(step in theirs and step["kind"] not in _FIXED_MOVES for step in own):
            raise UsageError(
                f"{name!r} and {other!r} share a random step, but their crops, flips and turns differ, so they will "
                f"not line up. Give both the same steps; or if {other!r} is a mask, give it Mask(of={name!r}); or if "
                "they need not line up, wrap its steps in Independent([...])"
            )


def _moves(steps: list[Spec]) -> list[Spec]:
    """Up to the last random one, and without what leaves the shown area as it is."""
    sized = any(step["kind"] == "random crop" for step in steps)
    ignored = {"label", "filter", "antialias", "edge", "pads_twice"}
    kept = [
        {key: value for key, value in step.items() if key not in ignored and (sized or key != "size")} for step in steps
    ]
    while kept and kept[-1]["kind"] in _FIXED_MOVES:
        kept.pop()
    return kept
