"""Checks that a sampler's saved state is well formed, and fits the data. docs/format.md lists its keys."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pyloader.errors import FormatVersionError, StateError
from pyloader.sampling.shuffling import LANE_COUNTS, LANED, MAX_SEED, DatasetInfo

STATE_VERSION = 1
# Appended to a state's "order" under a Budget. So a loader cannot mistake that position for one under a batch size,
# even if a checkpoint has dropped the key "budget".
BY_BUDGET = " by budget"


def check_version(state: Mapping[str, Any], latest: int) -> None:
    """Raises unless it is a dict, and not from a later release. A `DataLoader`'s state is checked so too."""
    if not isinstance(state, Mapping):
        raise StateError(f"a state is the dict that state_dict() returned, not {type(state).__name__}")
    if type(state.get("version")) is int and state["version"] > latest:
        raise FormatVersionError(
            f"this state has version {state['version']}, and this release reads up to {latest}. Upgrade pyloader"
        )


def same_states(given: Any) -> Sequence[Mapping[str, Any]]:
    """Checks a state, or a list of several ranks' states. Those may differ only in their hints."""
    states = given if isinstance(given, list | tuple) and given else [given]
    for state in states:
        _check_form(state)
        for key in (key for key in {*state, *states[0]} - {"hints"} if state is not states[0]):
            if state.get(key) != states[0].get(key):
                raise StateError(f"these states are not of one step of one job: they differ in {key!r}")
    return states


def _check_form(state: Mapping[str, Any]) -> None:
    check_version(state, STATE_VERSION)
    for key in ("version", "dataset", "size", "order", "lanes", "seed", "epoch", "position"):
        if type(state.get(key)) is not (str if key in ("dataset", "order") else int):
            raise StateError(f"this state is not one of ours, or is damaged: its {key!r} is {state.get(key)!r}")
    allowed = {
        "version": [STATE_VERSION],
        "lanes": LANE_COUNTS if state["order"].startswith(LANED) else [0],
        "seed": range(MAX_SEED + 1),
        "epoch": range(2**63),
        "position": range(state["size"] + 1),
    }
    for key, values in allowed.items():
        if state[key] not in values:
            raise StateError(f"this state is damaged: its {key!r} is {state[key]}")


def saved_budget(state: Mapping[str, Any]) -> dict[str, Any] | None:
    """The checked settings of the Budget that a state was saved under. None if it was saved with a batch size."""
    if not state["order"].endswith(BY_BUDGET):
        return None
    try:
        saved = dict(json.loads(state["budget"]))
        lowest = {"max_rows": 1, "window": 1, "sorted": 1, "sizes": 0, "batches": 0}
        lowest |= {"reach": 0} if "sources" in state else {}
        sound = all(type(saved[key]) is int and least <= saved[key] < 2**32 for key, least in lowest.items())
        if sound and type(saved["total"]) is float and saved.get("reach", 0) <= state["size"]:
            return saved
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    raise StateError(
        f"this state was saved under a Budget, and its 'budget' is lost or damaged: {repr(state.get('budget'))[:200]}"
    )


def check_data(state: Mapping[str, Any], info: DatasetInfo, *, carry_over: bool) -> bool:
    """Returns whether the state was saved on other data, which is an error unless a named mix is carried over."""
    can_carry_over = bool(info.sources) and "sources" in state
    if carry_over and not can_carry_over:
        raise StateError(
            f"carry_over goes by the names of a mix's sources, and {'the state' if info.sources else 'this data'} has "
            'none. Name them from the start, as in mix({"web": web, "code": code}, {"web": 0.7, "code": 0.3})'
        )
    changed = state["size"] != info.size or (info.identity != "" and state["dataset"] not in ("", info.identity))
    if changed and not carry_over:
        raise StateError(
            f"this state is of other data: it was saved on {state['size']} samples with identity "
            f"{state['dataset']!r}, and these are {info.size} samples with identity {info.identity!r}"
            + ". To go on with other weights or sources, pass carry_over=True" * can_carry_over
            + info.advice
        )
    return changed
