"""The executor whose threads are the engine's own, and run no Python."""

from __future__ import annotations

from pyloader import _core
from pyloader._util import native
from pyloader.execution.executor import BatchReport, Entry, Executor
from pyloader.execution.transfer.target import TransferOptions

_NOTHING_SKIPPED = BatchReport(0, 0, ())


class NativeExecutor(Executor):
    """Its `peek` also takes the batch: after an interrupt, a `Loader` makes that batch again."""

    def __init__(
        self,
        source: _core.Source,
        plan: _core.Plan,
        schedule: _core.Schedule,
        options: TransferOptions,
        threads: int,
        read_ahead: _core.ReadAhead,
    ) -> None:
        self._transfer = native.transfer().TransferState(options.depth, options.ahead_bytes)
        outlet = options.target.native().open_outlet(self._transfer, threads)
        self._pipeline = _core.Loop(source, plan, schedule, outlet, threads, options.depth, read_ahead)

    def peek(self, closings: int) -> Entry:
        outputs, skipped = self._pipeline.take()
        return Entry(outputs, None, BatchReport(0, 0, skipped) if skipped else _NOTHING_SKIPPED)

    def seconds(self) -> dict[str, float]:
        stages = {"copy": self._transfer.copy_seconds}
        if load := self._pipeline.load_seconds:
            stages["load"] = load
        gather = self._pipeline.busy_seconds - self._transfer.held_seconds - sum(stages.values())
        return {"wait": self._pipeline.wait_seconds, "gather": max(0, gather), **stages}

    def close(self) -> None:
        self._pipeline.close()
