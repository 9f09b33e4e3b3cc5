"""Refuses a job whose ranks do not run the same loops over the same order.

It goes through the process group's store and not through a collective, which would hang whenever only some ranks run a
loop, and would race with the training step if a loop began on another thread.

The ranks *meet* at a loader's first loop, and after it loads a state: each waits a little for the others. They also
*join* every loop at its second batch, so that one rank may look at a first batch alone, and no loop ends until all have
joined it. In between, a rank reads the store only at the steps that are powers of two.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from pyloader.errors import UsageError
from pyloader.sampling.ranks import has_process_group

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# A rank that comes later than this still compares itself with the first, which has gone on by then.
_PATIENCE_SECONDS = 10
_ALONE = "To read all of the data on one rank, give that loader rank=0, world_size=1"
_UNCHECKED = "if they are meant to differ, pass check_ranks=False"

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_meetings: collections.Counter[str] = collections.Counter()  # For each call site.
_begun: dict[str, int] = {}  # For each meeting: the number of this rank's latest loop.


class Agreement:
    """One loader's. It is made on the user's line, which pairs the ranks' loaders even if some rank has extra ones."""

    def __init__(self) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        self.site = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
        self.forget()

    def forget(self) -> None:
        """Makes the ranks meet again at the next loop."""
        self.meeting, self.process = "", 0
        self.joined: SharedLoop | None = None  # The latest.

    @property
    def is_connected(self) -> bool:
        """A forked child must not use our connection to the store."""
        return self.process == os.getpid() and has_process_group()

    def begin(self, facts: dict[str, Any], *, continues: bool) -> SharedLoop | None:
        """`continues` says that it starts where the last loop was left.

        If the loader's world size is not the job's, we cannot know who takes part, and wait for nobody.
        """
        has_all, waited = facts["world_size"] == dist.get_world_size(), False
        if not self.meeting:
            _meetings[self.site] += 1
            self.meeting, self.process = f"{self.site}/{_meetings[self.site]}", os.getpid()
            waited = not _meet(self, facts, has_all)
        if not has_all or not self.is_connected:
            return None
        last = self.joined
        if last and last.facts == facts and not last.finished:
            return SharedLoop(self, last.number, facts)
        loop = SharedLoop(self, last.number + 1 if last else 1, facts, waited=waited)
        if last and continues:
            loop.continue_from(last)
        return loop

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "meeting": "", "joined": None}


class SharedLoop:
    """This rank's part in a loop that all ranks must run."""

    def __init__(self, agreement: Agreement, number: int, facts: dict[str, Any], *, waited: bool = False) -> None:
        self._agreement, self._meeting, self.number, self.facts = agreement, agreement.meeting, number, facts
        self._key = f"{self._meeting}/{number}/"
        self.finished = False
        self._waited = waited  # Whether the others failed to come to the meeting before it.
        self._left_alone = False
        self._continued = ""  # The key of the loop that it continues.
        self._limit: int | None = None  # The position at which another rank left it, to continue from there.

    def continue_from(self, last: SharedLoop) -> None:
        with self._store() as store:
            if last._left_alone and store.add(last._key + "left", 0) < dist.get_world_size():
                self._refuse(store, self._drift(dist.get_rank()))
            self._continued = last._key
            store.set(last._key + "limit", json.dumps([dist.get_rank(), self.facts["position"]]))

    def before_batch(self, step: int, steps: int, position: Callable[[], int]) -> None:
        """`step` counts from 1, and `position` gives the one that the user has reached."""
        if (step & (step - 1) and step < steps and self._limit is None) or not self._agreement.is_connected:
            return
        with self._store() as store:
            if step == 1:
                _begun[self._meeting] = self.number
                store.set(f"latest/{dist.get_rank()}", json.dumps([self._meeting, self.number]))
                if self.number == 1 and store.check([self._key + "alone"]):
                    time.sleep(1)  # If that rank is about to refuse its next loop, we need not take a step first.
            elif step == 2:
                self._join(store)
            self._raise_refusals(store)
            if store.check([self._key + "limit"]):
                rank, self._limit = json.loads(store.get(self._key + "limit"))
                if position() >= (self._limit or 0):
                    self._refuse(store, self._drift(rank))
            if step == steps > 1:  # Trainers stop at len(), and never ask for more.
                self._finish(store)

    def after_batches(self) -> None:
        """For a loop that has run out. If it had one batch, only this tells it from a look."""
        if not self.finished and self._agreement.is_connected:
            with self._store() as store:
                self._join(store)
                self._finish(store)

    def leave(self) -> None:
        if self._agreement.joined is self and not self.finished and self._agreement.is_connected:
            with self._store() as store:
                store.add(self._key + "left", 1)
                self._left_alone = self._waited and not store.check([self._key + "all"])
                if self._left_alone:
                    store.set(self._key + "alone", "")

    @contextlib.contextmanager
    def _store(self) -> Iterator[Store]:
        try:
            yield _group_store()
        except dist.DistError:  # The rank that holds the store has done its work and exited.
            self._agreement.process = 0

    def _join(self, store: Store) -> None:
        last, self._agreement.joined = self._agreement.joined, self
        if last is None or last._key != self._key:
            store.append(self._key + "ranks", f" {dist.get_rank()}")  # type: ignore[attr-defined]
            _arrive(store, self._meeting, self._key, self.facts)

    def _finish(self, store: Store) -> None:
        start, suspect = time.monotonic(), None  # A rank that is in another loop, and since when.
        for turn in _until(store, self._key + "all", _timeout()):
            self._raise_refusals(store)
            now = time.monotonic()
            if now - start > _PATIENCE_SECONDS and not self._waited:
                self._waited = True
                _warn_of_waiting(self._agreement.site)
            if not (absent := self._absent(store)):
                continue
            rank = suspect[0] if suspect else absent[turn % len(absent)]
            if rank not in absent or not (other := _unknown_loop(store, rank)):
                suspect = None
            elif suspect is None:
                suspect = rank, now
            elif now - suspect[1] > _PATIENCE_SECONDS / 2:  # It may only be looking at a batch.
                self._refuse(store, self._lonely(f"rank {rank} has begun another, of the loader made at {other}"))
        self._raise_refusals(store)
        if not store.check([self._key + "all"]):
            self._refuse(store, self._lonely(f"the ranks {self._absent(store)[:8]} did not within the group's timeout"))
        self.finished = True
        store.set(self._key + "finished", "")

    def _absent(self, store: Store) -> list[int]:
        return sorted(set(range(dist.get_world_size())).difference(map(int, store.get(self._key + "ranks").split())))

    def _raise_refusals(self, store: Store) -> None:
        _raise_refusal(store, self._meeting)
        if self._continued and store.check([self._continued + "finished"]):
            self._refuse(store, self._drift(dist.get_rank()))

    def _refuse(self, store: Store, message: str) -> NoReturn:
        store.set(f"{self._meeting}/refusal", message)
        raise UsageError(message)

    def _lonely(self, instead: str) -> str:
        return (
            f"rank {dist.get_rank()} reads only its share of the loader made at {self._agreement.site}, so all ranks "
            f"must run that loop, and {instead}. {_ALONE}; {_UNCHECKED}"
        )

    def _drift(self, rank: int) -> str:
        return (
            f"rank {rank} has taken batches without the other ranks from the loader made at {self._agreement.site}, so "
            f"their positions differ, and samples would be lost and repeated. {_ALONE}; {_UNCHECKED}"
        )


def _meet(agreement: Agreement, facts: dict[str, Any], has_all: bool) -> bool:
    """Returns whether all came."""
    store, key = _group_store(), f"{agreement.meeting}/0/"
    _arrive(store, agreement.meeting, key, facts)
    collections.deque(_until(store, key + "all", _PATIENCE_SECONDS * has_all), 0)
    try:
        _raise_refusal(store, agreement.meeting)
    except UsageError:
        agreement.forget()  # The user may mend it, and try again.
        raise
    if not (came := bool(store.check([key + "all"]))) and has_all:
        _warn_of_waiting(agreement.site)
    return came


def _arrive(store: Store, meeting: str, key: str, facts: dict[str, Any]) -> None:
    """Compares our facts with those of the rank that came first."""
    first, theirs = json.loads(store.compare_set(key + "first", "", json.dumps([dist.get_rank(), facts])))
    differences = [
        f"{name} ({value} and {facts.get(name)})" for name, value in theirs.items() if facts.get(name) != value
    ]
    if differences:
        store.set(
            f"{meeting}/refusal",
            f"ranks {first} and {dist.get_rank()} disagree on {', '.join(differences)}, so samples would be lost and "
            f"repeated. Give all ranks the same, and have them take the same batches. {_ALONE}; {_UNCHECKED}",
        )
    if store.add(key + "arrived", 1) == dist.get_world_size():
        store.set(key + "all", "")


def _raise_refusal(store: Store, meeting: str) -> None:
    if store.check([f"{meeting}/refusal"]):
        raise UsageError(store.get(f"{meeting}/refusal").decode())


def _unknown_loop(store: Store, rank: int) -> str:
    """The call site of that rank's latest loop, if this rank has not begun that loop."""
    meeting, number = json.loads(store.get(f"latest/{rank}")) if store.check([f"latest/{rank}"]) else ("", 0)
    return str(meeting).rpartition("/")[0] if number > _begun.get(meeting, 0) else ""


def _warn_of_waiting(site: str) -> None:
    warnings.warn(
        f"rank {dist.get_rank()} has waited {_PATIENCE_SECONDS} s for the other ranks to loop over the loader made at "
        f"{site}. It reads only its own share, so its loop cannot end until they have begun. {_ALONE}",
        stacklevel=1,
    )


def _until(store: Store, key: str, seconds: float) -> Iterator[int]:
    """Counts the pauses until the key is set, or the time is up."""
    deadline = time.monotonic() + seconds
    for turn in itertools.count():
        if store.check([key]) or time.monotonic() >= deadline:
            return
        time.sleep(0.001 * 2 ** min(turn, 8))
        yield turn


def _timeout() -> float:
    group = dist.distributed_c10d._get_default_group()
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return float(getattr(options, "_timeout", dist.default_pg_timeout).total_seconds())


def _group_store() -> Store:
    prefix = f"pyloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{dist.get_world_size()}"
    return torch._C._distributed_c10d.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
