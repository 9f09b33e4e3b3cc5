"""Saves how far a named mix has read each source. A source's *items* are its passes, counted end to end."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pyloader import _core
from pyloader.errors import StateError


class Source(NamedTuple):
    name: str
    identity: str
    quota: int | None  # The samples that it gives to each epoch. None if it has been removed from the mix.
    first: int = 0  # The item at which epoch 0 begins, which may be negative. For a removed source, its next item.


def label_of(names: Sequence[str] | None, number: int) -> int:
    """What a source's seed is derived with."""
    if not names:
        return number
    return int.from_bytes(hashlib.sha256(names[number].encode(errors="surrogatepass")).digest()[:8], "little")


def mix_recipe(
    sources: Sequence[tuple[_core.Recipe, int]],
    quotas: Sequence[int],
    names: Sequence[str] | None,
    firsts: Sequence[int],
) -> _core.Recipe:
    """Each source comes with its size. `firsts` is empty if all begin at item 0."""
    parts = []
    for number, ((recipe, size), quota) in enumerate(zip(sources, quotas, strict=True)):
        passes, position = divmod(firsts[number] if firsts else 0, max(1, size))
        parts.append((recipe, quota, label_of(names, number), passes % 2**64, position))
    return _core.MixRecipe(parts)


def encode(sources: Sequence[Source]) -> str:
    """Returns one string, since torch.distributed.checkpoint needs the same keys whatever the sources are."""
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


def stop_at(sources: Sequence[Source], lanes: int, epoch: int, position: int) -> list[Source]:
    """Marks all sources as removed at this position. Each stops after the furthest item that any lane has drawn."""
    mixed = [source for source in sources if source.quota is not None]
    rows = _core.chunks_recipe([1], 0)
    slots = _core.MixRecipe([(rows, source.quota or 0, 0, 0, 0) for source in mixed]).reached(lanes, position)
    reached = {source.name: epoch * (source.quota or 0) + slot for source, slot in zip(mixed, slots, strict=True)}
    return [source._replace(quota=None, first=source.first + reached.get(source.name, 0)) for source in sources]


def continue_from(stopped: Sequence[Source], wanted: Sequence[Source], epoch: int, advice: str = "") -> list[Source]:
    """Returns the `wanted` sources, set to begin `epoch` where they had stopped, and then the unwanted ones."""
    before, sources = {source.name: source for source in stopped}, []
    for source in wanted:
        old = before.pop(source.name, source)
        if old.identity != source.identity:
            raise StateError(
                f"the source {source.name!r} is not the data that this state was saved on, so its position means "
                f"nothing. Give it a new name to start it from its beginning{advice}"
            )
        sources.append(source._replace(first=old.first - epoch * (source.quota or 0)))
    return [*sources, *before.values()]
