"""Where each source of a named mix stands in its endless sequence of passes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pyloader import _core
from pyloader.errors import StateError


class Source(NamedTuple):
    name: str
    identity: str
    quota: int | None  # None for one that has been taken out of the mix.
    first: int = 0  # The item at which epoch 0 begins, which may be negative. For one taken out, its place.


def encode(sources: Sequence[Source]) -> str:
    """As one string, since torch.distributed.checkpoint needs the same keys whatever the sources are."""
    return json.dumps(sources, separators=(",", ":"))


def decode(state: Mapping[str, Any]) -> list[Source]:
    try:
        sources = [Source(*source) for source in json.loads(state["sources"])]
        quotas = [source.quota for source in sources if source.quota is not None]
        if (
            all(type(number) is int for number in (*quotas, *(source.first for source in sources)))
            and all(type(text) is str for source in sources for text in source[:2])
            and len({source.name for source in sources}) == len(sources)
            and min(quotas) >= 0
            and sum(quotas) == state["size"] <= 2**56
        ):
            return sources
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    raise StateError(f"this state is damaged: its 'sources' is {repr(state.get('sources'))[:200]}")


def places(sources: Sequence[Source], lanes: int, epoch: int, position: int) -> list[Source]:
    """As if all were taken out at this position. Each stands after the furthest item that any lane has drawn."""
    mixed = [source for source in sources if source.quota is not None]
    rows = _core.chunks_recipe([1], 0)
    slots = _core.MixRecipe([(rows, source.quota or 0, 0, 0, 0) for source in mixed]).reached(lanes, position)
    reached = {one.name: epoch * (one.quota or 0) + slot for one, slot in zip(mixed, slots, strict=True)}
    return [one._replace(quota=None, first=one.first + reached.get(one.name, 0)) for one in sources]


def going_on(wanted: Sequence[Source], left: Sequence[Source], epoch: int, advice: str = "") -> list[Source]:
    """The sources of a mix whose epoch of this number begins at the places that were left."""
    before, sources = {source.name: source for source in left}, []
    for source in wanted:
        old = before.pop(source.name, source)
        if old.identity != source.identity:
            raise StateError(
                f"the source {source.name!r} is not the data that this state was saved on, so its place means nothing. "
                f"Give it a new name to start it from its beginning{advice}"
            )
        sources.append(source._replace(first=old.first - epoch * (source.quota or 0)))
    return [*sources, *before.values()]
