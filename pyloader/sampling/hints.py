"""Remembers where the lanes of streams can be restarted, and shares that with the other ranks.

A hint is a fact about its lane. It is of use at any later turn, so one that is stale or missing costs only time.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from pyloader.errors import StateError
from pyloader.sampling.rank_agreement import call_site, group_store
from pyloader.sampling.ranks import has_process_group

_KEPT = 64  # For each lane. Another rank, or the user behind a prefetching thread, may be many steps back.
_PUBLISHED = (1, 2, 4, 8, 16, 32, 64)  # Their ages.
_FRESH_SECONDS = 0.5
# All ranks may ask for a state at each step. In a large job, each then reads the others' hints only so often.
_FEW_RANKS, _SECONDS_FOR_EACH_RANK = 8, 0.01

_made: collections.Counter[tuple[str, str]] = collections.Counter()  # For each call site and identity.


class Hint(NamedTuple):
    """At `turn`, a lane has a row that begins in the group that begins at this record."""

    turn: int = 0
    passes: int = 0
    part: int = 0
    record: int = 0
    sample: int = 0  # With which of the group's shuffled samples, and at which of its tokens.
    token: int = 0
    places: int | None = None  # Checksums of the run that starts here: of where its rows come from, and of the rows.
    content: int | None = None

    @property
    def unchecked(self) -> Hint:
        return self._replace(places=None, content=None)


LaneKey = tuple[str, int]  # A stream's label, and the lane's number.
Moment = tuple[int, int]  # An epoch, and a position in it.
Table = Mapping[LaneKey, Hint]
_History = dict[LaneKey, tuple[tuple[Moment, Hint], ...]]  # With when each was handed over, in that order.


class Hints:
    """The loop's thread adds to it while another asks for the `best`, so its members are replaced, never changed."""

    def __init__(self, identity: str) -> None:
        _made[site := call_site(), identity] += 1
        self._name = f"hints/{site}/{identity}/{_made[site, identity]}"
        self.reset({})

    def reset(self, loaded: Table, moment: Moment = (-1, 0)) -> None:
        self._tables: dict[str, tuple[Moment, Table]] = {"loaded": (moment, loaded)}  # Each with when it was valid.
        self._own: _History = {}
        self._theirs: _History = {}
        self._keys: list[str] = []  # In the process group's store, for each rank.
        self._rank = self._pid = 0
        self._gathered = 0.0

    def begin(self, moment: Moment, settings: str, rank: int, world_size: int) -> None:
        """A loop begins. A peek or a `break` may bring the next one back here, or to the epoch's start."""
        here = moment, self.at(moment)
        self._tables = self._tables | {"loop": here} | ({} if moment[1] else {"epoch": here})
        self._own = {key: tuple(one for one in own if one[0] <= moment) for key, own in self._own.items()}
        self._keys = [f"{self._name}/{settings}/{other}" for other in range(world_size * (world_size > 1))]
        self._rank, self._pid = rank, os.getpid()

    def add(self, used: Table, moment: Moment) -> None:
        """The batch that ends at this moment is handed over, with rows from the runs that start at these hints."""
        known = self._own
        new = {key: hint for key, hint in used.items() if not known.get(key) or known[key][-1][1].turn < hint.turn}
        self._own = known | {key: (*known.get(key, ()), (moment, hint))[-_KEPT:] for key, hint in new.items()}
        if new and self._is_connected:
            aged = [[key, [own[-age] for age in _PUBLISHED if age <= len(own)]] for key, own in self._own.items()]
            with contextlib.suppress(dist.DistError):  # The rank that holds the store may have finished.
                group_store().set(self._keys[self._rank], json.dumps(aged, separators=(",", ":")))

    @property
    def _is_connected(self) -> bool:
        return bool(self._keys) and self._pid == os.getpid() and has_process_group()

    def _gather(self, fresh_seconds: float) -> None:
        pause = len(self._keys) * _SECONDS_FOR_EACH_RANK if len(self._keys) > _FEW_RANKS else 0
        if not self._is_connected or time.monotonic() < self._gathered + max(pause, fresh_seconds):
            return
        theirs: _History = {}
        with contextlib.suppress(dist.DistError):
            store, keys = group_store(), self._keys[: self._rank] + self._keys[self._rank + 1 :]
            present = keys if store.check(keys) else [key for key in keys if store.check([key])]
            for published in store.multi_get(present) if present else ():
                for (label, lane), entries in json.loads(published):
                    found = tuple(((epoch, position), Hint(*hint)) for (epoch, position), hint in entries)
                    theirs[label, lane] = theirs.get((label, lane), ()) + found
            self._theirs, self._gathered = theirs, time.monotonic()

    def best(self, key: LaneKey, turn: int) -> Hint | None:
        """The latest that is known for this lane, at or before the turn."""
        self._gather(_FRESH_SECONDS)
        known = [table[key] for _, table in self._tables.values() if key in table]
        known += [hint for history in (self._own, self._theirs) for _, hint in history.get(key, ())]
        return max((hint for hint in known if hint.turn <= turn), default=None)

    def at(self, moment: Moment) -> Table:
        """For each lane, the latest that is valid at this moment."""
        self._gather(0)
        valid = [pair for when, table in self._tables.values() if when <= moment for pair in table.items()]
        for history in self._own, self._theirs:
            valid += [(key, max(own)) for key, entries in history.items() if (own := _until(entries, moment))]
        latest = latest_of(valid)
        self._tables = self._tables | {"latest": (moment, latest)}
        return latest

    def keep_only(self, label: str) -> None:
        """Forgets all, unless all are of this stream."""
        if any(key[0] != label for table in (self._own, *(own for _, own in self._tables.values())) for key in table):
            self.reset({})


def _until(entries: Iterable[tuple[Moment, Hint]], moment: Moment) -> list[Hint]:
    return [hint for when, hint in entries if when <= moment]


def latest_of(hints: Iterable[tuple[LaneKey, Hint]]) -> dict[LaneKey, Hint]:
    return dict(sorted(hints))


def encode(table: Table) -> str:
    streams = collections.defaultdict(list)
    for (label, lane), hint in sorted(table.items()):
        streams[label].append([lane, *hint])
    return json.dumps(streams, separators=(",", ":"))


def decode(state: Mapping[str, Any]) -> list[tuple[LaneKey, Hint]]:
    """A state that was saved with no stream has none."""
    with contextlib.suppress(AttributeError, TypeError, ValueError, RecursionError):
        rows = [(label, row) for label, own in json.loads(state.get("hints", "{}")).items() for row in own]
        if all(len(row) == 9 and all(type(one) is int and 0 <= one < 2**62 for one in row) for _, row in rows):
            return [((label, row[0]), Hint(*row[1:])) for label, row in rows]
    raise StateError(f"this state is damaged: its 'hints' is {repr(state.get('hints'))[:200]}")
