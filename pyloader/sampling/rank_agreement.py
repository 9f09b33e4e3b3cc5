"""Refuses a job whose ranks do not run the same loops over the same order.

The check goes through the process group's store. A collective would hang whenever only some ranks run a loop, and
would race with the training step if a loop began on another thread.

At a loader's first loop, and after it loads a state, the ranks *rendezvous*: each waits a little for the others. They
also *join* every loop at its second batch, so that one rank may peek at a first batch alone. No loop ends until all
have joined it. In between, a rank reads the store only at the steps that are powers of two.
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

import torch.distributed as dist

from pyloader._util import torch_internals
from pyloader.errors import UsageError
from pyloader.sampling.ranks import has_process_group

if TYPE_CHECKING:
    from pyloader._util.torch_internals import Store

# How long a rank waits at a rendezvous. One that comes later still compares its settings with the first rank's.
_PATIENCE_SECONDS = 10
_ONE_RANK_ADVICE = "To read all of the data on one rank, give that loader rank=0, world_size=1"
_ADVICE = f"{_ONE_RANK_ADVICE}; if they are meant to differ, pass check_ranks=False"

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_rendezvous_counts: collections.Counter[str] = collections.Counter()  # For each call site.
_latest_loops: dict[str, int] = {}  # For each rendezvous: the number of this rank's latest loop.


def call_site() -> str:
    """The line of the user's code that has called us."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


class RankAgreement:
    """One loader's check. Ranks compare the loaders made on the same source line, so a rank may have extra ones."""

    def __init__(self) -> None:
        self.site = call_site()
        self.reset()

    def reset(self) -> None:
        """Makes the ranks rendezvous again at the next loop."""
        self.rendezvous, self.pid = "", 0
        self.joined: SharedLoop | None = None  # The latest loop that this rank has joined.

    @property
    def is_connected(self) -> bool:
        """Whether the store can be used. A forked child must not use its parent's connection."""
        return self.pid == os.getpid() and has_process_group()

    def begin(self, settings: dict[str, Any], *, continues: bool) -> SharedLoop | None:
        """Starts to check a loop. `continues` says that it starts where the last loop was left.

        If the loader's world size is not the job's, we cannot know who takes part, and wait for nobody.
        """
        is_whole_job = settings["world_size"] == dist.get_world_size()
        waited = not self.rendezvous and not self._meet(settings, is_whole_job)
        if not is_whole_job or not self.is_connected:
            return None
        last = self.joined
        if last and last.settings == settings and not last.finished:
            return SharedLoop(self, last.number, settings)
        loop = SharedLoop(self, last.number + 1 if last else 1, settings, waited=waited)
        if last and continues:
            loop.continue_from(last)
        return loop

    def _meet(self, settings: dict[str, Any], is_whole_job: bool) -> bool:
        """A rendezvous: compares settings, and waits a little for the other ranks. Returns whether all came."""
        _rendezvous_counts[self.site] += 1
        self.rendezvous, self.pid = f"{self.site}/{_rendezvous_counts[self.site]}", os.getpid()
        store, key = group_store(), f"{self.rendezvous}/0/"
        _arrive(store, self.rendezvous, key, settings)
        if is_whole_job:
            wait_briefly_for(store, key + "all")
        try:
            _raise_posted_error(store, self.rendezvous)
        except UsageError:
            self.reset()  # The user may fix the settings, and try again.
            raise
        came = bool(store.check([key + "all"]))
        if is_whole_job and not came:
            _warn_of_waiting(self.site)
        return came

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "rendezvous": "", "joined": None}


class SharedLoop:
    """This rank's part in a loop that all ranks must run."""

    def __init__(self, agreement: RankAgreement, number: int, settings: dict[str, Any], waited: bool = False) -> None:
        self._agreement, self._rendezvous = agreement, agreement.rendezvous
        self.number, self.settings = number, settings
        self.key = f"{self._rendezvous}/{number}/"
        self.finished = False
        self._waited = waited  # Whether this rank has already waited in vain for the others, and warned.
        self.left_alone = False  # Whether this rank left the loop after such a wait, before all had joined it.
        self._continued_key = ""  # The store's key for the loop that this one continues.
        self._limit: int | None = None  # The position at which a rank left this loop, to continue from there.

    def continue_from(self, last: SharedLoop) -> None:
        with self._store() as store:
            if last.left_alone and store.add(last.key + "left", 0) < dist.get_world_size():
                self._fail_for_drift(store, dist.get_rank())
            self._continued_key = last.key
            store.set(last.key + "limit", json.dumps([dist.get_rank(), self.settings["position"]]))

    def before_batch(self, step: int, steps: int, position: Callable[[], int]) -> None:
        """`step` counts from 1, and `position()` gives the position that the user has reached."""
        is_due = step & (step - 1) == 0 or step >= steps or self._limit is not None
        if not is_due or not self._agreement.is_connected:
            return
        with self._store() as store:
            if step == 1:
                _latest_loops[self._rendezvous] = self.number
                store.set(f"latest/{dist.get_rank()}", json.dumps([self._rendezvous, self.number]))
                if self.number == 1 and store.check([self.key + "alone"]):
                    time.sleep(1)  # If that rank is about to refuse its next loop, we need not take a step first.
            elif step == 2:
                self._join(store)
            self._raise_if_failed(store)
            if store.check([self.key + "limit"]):
                rank, self._limit = json.loads(store.get(self.key + "limit"))
                if position() >= (self._limit or 0):
                    self._fail_for_drift(store, rank)
            if step == steps > 1:  # Trainers stop at len(), and never ask for more.
                self._finish(store)

    def after_batches(self) -> None:
        """Called when the loop has run out. Only this call tells a loop of one batch from a peek."""
        if not self.finished and self._agreement.is_connected:
            with self._store() as store:
                self._join(store)
                self._finish(store)

    def leave(self) -> None:
        if self._agreement.joined is self and not self.finished and self._agreement.is_connected:
            with self._store() as store:
                store.add(self.key + "left", 1)
                self.left_alone = self._waited and not store.check([self.key + "all"])
                if self.left_alone:
                    store.set(self.key + "alone", "")

    @contextlib.contextmanager
    def _store(self) -> Iterator[Store]:
        try:
            yield group_store()
        except dist.DistError:  # The rank that holds the store has done its work and exited.
            self._agreement.pid = 0

    def _join(self, store: Store) -> None:
        last, self._agreement.joined = self._agreement.joined, self
        if last is None or last.key != self.key:
            store.append(self.key + "ranks", f" {dist.get_rank()}")  # type: ignore[attr-defined]
            _arrive(store, self._rendezvous, self.key, self.settings)

    def _finish(self, store: Store) -> None:
        start, suspect = time.monotonic(), None  # A rank that is in another loop, and since when.
        for attempt in _until(store, self.key + "all", torch_internals.group_timeout()):
            self._raise_if_failed(store)
            now = time.monotonic()
            if now - start > _PATIENCE_SECONDS and not self._waited:
                self._waited = True
                _warn_of_waiting(self._agreement.site)
            if not (absent := self._absent(store)):
                continue
            rank = suspect[0] if suspect else absent[attempt % len(absent)]
            if rank not in absent or not (other := _unknown_loop(store, rank)):
                suspect = None
            elif suspect is None:
                suspect = rank, now
            elif now - suspect[1] > _PATIENCE_SECONDS / 2:  # Until then, it may only be peeking.
                self._fail_for_absence(store, f"rank {rank} has begun another, of the loader made at {other}")
        self._raise_if_failed(store)
        if not store.check([self.key + "all"]):
            self._fail_for_absence(store, f"the ranks {self._absent(store)[:8]} did not within the group's timeout")
        self.finished = True
        store.set(self.key + "finished", "")

    def _absent(self, store: Store) -> list[int]:
        return sorted(set(range(dist.get_world_size())).difference(map(int, store.get(self.key + "ranks").split())))

    def _raise_if_failed(self, store: Store) -> None:
        _raise_posted_error(store, self._rendezvous)
        if self._continued_key and store.check([self._continued_key + "finished"]):
            self._fail_for_drift(store, dist.get_rank())

    def _fail_for_absence(self, store: Store, instead: str) -> NoReturn:
        message = (
            f"rank {dist.get_rank()} reads only its share of the loader made at {self._agreement.site}, so all ranks "
            f"must run that loop, and {instead}. {_ADVICE}"
        )
        self._fail_all_ranks(store, message)

    def _fail_for_drift(self, store: Store, rank: int) -> NoReturn:
        message = (
            f"rank {rank} has taken batches without the other ranks from the loader made at {self._agreement.site}, so "
            f"their positions differ, and samples would be lost and repeated. {_ADVICE}"
        )
        self._fail_all_ranks(store, message)

    def _fail_all_ranks(self, store: Store, message: str) -> NoReturn:
        store.set(f"{self._rendezvous}/refusal", message)
        raise UsageError(message)


def _arrive(store: Store, rendezvous: str, key: str, settings: dict[str, Any]) -> None:
    """Compares our settings with those of the rank that came first."""
    first, theirs = json.loads(store.compare_set(key + "first", "", json.dumps([dist.get_rank(), settings])))
    differing = [name for name in theirs if settings.get(name) != theirs[name]]
    differences = ", ".join(f"{name} ({theirs[name]} and {settings.get(name)})" for name in differing)
    if differences:
        store.set(
            f"{rendezvous}/refusal",
            f"ranks {first} and {dist.get_rank()} disagree on {differences}, so samples would be lost and "
            f"repeated. Give all ranks the same, and have them take the same batches. {_ADVICE}",
        )
    if store.add(key + "arrived", 1) == dist.get_world_size():
        store.set(key + "all", "")


def _raise_posted_error(store: Store, rendezvous: str) -> None:
    if store.check([f"{rendezvous}/refusal"]):
        raise UsageError(store.get(f"{rendezvous}/refusal").decode())


def _unknown_loop(store: Store, rank: int) -> str:
    """The call site of that rank's latest loop, if this rank has not begun that loop."""
    rendezvous, number = json.loads(store.get(f"latest/{rank}")) if store.check([f"latest/{rank}"]) else ("", 0)
    return str(rendezvous).rpartition("/")[0] if number > _latest_loops.get(rendezvous, 0) else ""


def _warn_of_waiting(site: str) -> None:
    warnings.warn(
        f"rank {dist.get_rank()} has waited {_PATIENCE_SECONDS} s for the other ranks to loop over the loader made at "
        f"{site}. It reads only its own share, so its loop cannot end until they have begun. {_ONE_RANK_ADVICE}",
        stacklevel=1,
    )


def wait_briefly_for(store: Store, key: str) -> None:
    collections.deque(_until(store, key, _PATIENCE_SECONDS), 0)


def _until(store: Store, key: str, seconds: float) -> Iterator[int]:
    """Polls until the key is set or the time is up, and yields the attempt's number after each sleep."""
    deadline = time.monotonic() + seconds
    for attempt in itertools.count():
        if store.check([key]) or time.monotonic() >= deadline:
            return
        time.sleep(0.001 * 2 ** min(attempt, 8))
        yield attempt


def group_store() -> Store:
    prefix = f"pyloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{dist.get_world_size()}"
    return torch_internals.default_store(prefix)
