"""The steps of a loop whose batches Python makes."""

from __future__ import annotations

from pyloader import _core
from pyloader.execution.jobs.job import BatchIndices


class Tasks:
    """Gives out a schedule's steps, each once its blocks have been read. The engine's threads do this by themselves."""

    def __init__(self, schedule: _core.Schedule, lookahead: _core.Lookahead | None) -> None:
        self._schedule, self._lookahead = schedule, lookahead

    @property
    def steps(self) -> int:
        return self._schedule.steps

    def has(self, step: int) -> bool:
        return step < self.steps

    def get(self, step: int) -> BatchIndices:
        if self._lookahead:
            self._lookahead.wait_for(step)
        return BatchIndices(*self._schedule.deal_keyed(step))

    def advance(self) -> None:
        """The consumer has taken one more."""
        if self._lookahead:
            self._lookahead.advance()

    def close(self) -> None:
        if self._lookahead:
            self._lookahead.close()
