"""Tracks the epoch and the position in it, and decides where the next loop starts, also after a `break`.

A *peek* is a loop that is left after one batch, as by `next(iter(loader))`. `Loader`'s docstring has the rules.
"""

from __future__ import annotations

import copy
from collections.abc import Sized
from dataclasses import dataclass
from typing import NamedTuple

from pyloader import _core
from pyloader.errors import StateError, UsageError
from pyloader.sampling.rank_agreement import SharedLoop

NESTED_LOOP = (
    "a loop has run inside another loop over the same loader, which is still open, so it is not known whose position "
    "to save. Evaluate with a second loader. Or if the outer iterator is no longer needed, delete it first"
)
_MAX_PEEKS = 100  # At one loaded position. A program that takes more is training on the same batch.


def check_peeks(peeks: int, other_remedy: str = "") -> None:
    """Refuses too many peeks in a row at a loaded position."""
    if peeks >= _MAX_PEEKS:
        raise UsageError(
            f"{peeks} loops in a row have each taken the same one batch, since a peek does not use up a loaded "
            f"position. Keep one iterator and call next on it{other_remedy}"
        )


class LoopStart(NamedTuple):
    epoch: int
    position: int
    loaded: bool = False  # Whether the position comes from `load_state_dict` or `seek`.
    peeks: int = 0  # How many peeks in a row have come just before this loop.


@dataclass(eq=False)
class EpochPass:
    """One loop over an epoch, or over the rest of one. Whoever runs the loop keeps `done` and `running` up to date."""

    schedule: _core.Schedule
    epoch: int
    start: int  # This and the next two are as in `LoopStart`.
    loaded: bool
    peeks: int
    generation: int  # The tracker's `generation` when the loop began.
    done: int = 0  # How many batches the loop has handed over.
    running: bool = False  # Set it inside a `try`, and clear it by plain assignment, which no interrupt can skip.
    waiting: Sized = ()  # The batches that count as done, but are still with a DataLoader's workers.
    exhausted: bool = False  # Whether the loop was asked for a batch after its last.
    outer: EpochPass | None = None  # The loop that was running when this one began.
    shared: SharedLoop | None = None  # Checks that the other ranks run this loop too.

    @property
    def position(self) -> int:
        return self.schedule.position_after(self.done)

    @property
    def taken(self) -> int:
        """How many batches have reached the user."""
        return max(0, self.done - len(self.waiting))

    def reached(self) -> int:
        """The position after the batches that have reached the user."""
        return self.schedule.position_after(self.taken) if self.taken else self.start


class PositionTracker:
    """Follows a sampler's loops. Its `epoch` and `position` are the ones that a state saves."""

    def __init__(self, size: int, after_break: str | None) -> None:
        self._size, self.after_break = size, after_break
        self.generation = 0  # Counts the calls of `move_to`. Loops that began before the latest are not followed.
        self.alias: tuple[int, LoopStart] | None = None  # An epoch number, and where the next `set_epoch` of it leads.
        self.move_to(0, 0)

    def move_to(self, epoch: int, position: int, loaded: bool = False) -> None:
        self.epoch, self._start, self._loaded = epoch, position, loaded
        self.loop: EpochPass | None = None  # The loop that is followed. Without one, the next loop starts at `_start`.
        self._inner: EpochPass | None = None  # The latest loop that began inside another.
        self._undecided: tuple[EpochPass, EpochPass] | None = None  # A nested loop that has passed its outer one.
        self._stays_in_epoch = False  # Whether `set_epoch` has picked this epoch, even if nothing is left of it.
        self._restarts = False  # Whether `set_epoch` was called since the latest loop began.
        self.generation += 1

    @property
    def position(self) -> int:
        return self.loop.position if self.loop else self._start

    @property
    def _epoch_ended(self) -> bool:
        loop = self.loop
        if loop and self.after_break is None and loop.loaded and loop.start and loop.done == 1:
            return loop.schedule.steps == 1 and (loop.running or loop.exhausted)  # A peek keeps a loaded position.
        return self.position == self._size > 0

    @property
    def next_epoch(self) -> int:
        return self.epoch + (self._epoch_ended and not self._stays_in_epoch)

    def set_epoch(self, epoch: int) -> None:
        alias, self.alias = self.alias, None
        if alias and alias[0] == epoch:
            self.move_to(alias[1].epoch, alias[1].position, loaded=True)
        elif epoch != self.epoch or (self.loop and self._epoch_ended):
            self.move_to(epoch, 0)
        elif not (self.loop or self._loaded or self.after_break == "continue"):
            self._start = 0  # A copy made after a `break` has no loop, but starts where its original's was left.
        self._stays_in_epoch, self._restarts, self._inner = self.loop is None, True, None

    def next_start(self) -> LoopStart:
        if self.next_epoch != self.epoch:
            return LoopStart(self.next_epoch, 0, self._loaded and self.loop is None)
        return self._start_after(self.loop) if self.loop else LoopStart(self.epoch, self._start, self._loaded)

    def _start_after(self, last: EpochPass) -> LoopStart:
        """Where a loop starts in the same epoch as `last`, which was left early or is still running."""
        if self.after_break == "continue":
            return LoopStart(self.epoch, last.position)
        if last.running and last.taken > 1 and self.after_break is None:
            # The new loop is nested. Nested loops continue from each other, so that none repeats the same few samples.
            inner = self._inner
            if inner is None or inner.done == inner.schedule.steps:
                return LoopStart(self.epoch, 0)
            last = inner
        was_peek = last.taken <= 1
        peeks = last.peeks + last.taken if was_peek else 0
        if was_peek and last.loaded:
            return LoopStart(self.epoch, last.start, True, peeks)
        if self.after_break == "restart" or self._restarts:
            return LoopStart(self.epoch, 0)
        was_first_peek = was_peek and not last.peeks  # Only the first peek in a row is given again.
        return LoopStart(self.epoch, last.start if was_first_peek else last.reached(), False, peeks)

    def begin(self, loop: EpochPass, outer: EpochPass | None) -> None:
        self._restarts, loop.outer = False, outer
        self._inner = loop if outer and outer.epoch == loop.epoch else None
        self.follow(loop)

    def follow(self, loop: EpochPass) -> None:
        if loop is not self.loop and loop.generation == self.generation:
            self.loop, self.epoch, self._start, self._stays_in_epoch = loop, loop.epoch, loop.start, False

    def end(self, loop: EpochPass) -> None:
        """Goes back to following the outer loop after a peek, or after a nested loop that was left behind it."""
        outer, loop.outer = loop.outer, None
        if outer and outer.running and loop is self.loop and loop.epoch == outer.epoch:
            finished = loop.done == loop.schedule.steps
            if loop.done <= 1 or (not finished and loop.position <= outer.position):
                self.follow(outer)
            elif 1 < outer.taken < outer.schedule.steps:
                self._undecided = loop, outer

    def check_one_loop(self) -> None:
        """An open outer loop may be the training, or an iterator that the user has kept and will never use again."""
        if self._undecided and self._undecided[0] is self.loop and self._undecided[1].running:
            raise StateError(NESTED_LOOP)

    def detached_copy(self) -> PositionTracker:
        """A picklable copy that follows no loop, and starts where this tracker's next loop would."""
        clone = copy.copy(self)
        if self.loop:
            start = LoopStart(self.epoch, self.position) if self._epoch_ended else self._start_after(self.loop)
            clone.loop = clone._inner = clone._undecided = None
            clone._start, clone._loaded = start.position, start.loaded
        return clone
