"""The producer whose threads are the engine's own."""

from __future__ import annotations

from typing import Any

from pyloader import _core
from pyloader._util import native
from pyloader.datasets.native import NativeDataset
from pyloader.execution.executor import Producer
from pyloader.execution.skipping import SkippedRows
from pyloader.execution.transfer.target import Target
from pyloader.plan.batch_plan import BatchPlan


class Engine(Producer):
    def __init__(
        self,
        dataset: NativeDataset,
        plan: BatchPlan,
        schedule: _core.Schedule,
        target: Target,
        *,
        threads: int,
        depth: int,
        ahead_bytes: int,
        load_threads: int,
    ) -> None:
        self._loads = bool(dataset._traits.loaded_bytes)
        self._transfer_state = native.transfer().TransferState(depth, ahead_bytes)
        outlet = target.native().open_outlet(self._transfer_state, threads)
        self._loop = _core.Loop(dataset._source, plan.compiled, schedule, outlet, threads, depth, load_threads)

    def take(self) -> tuple[list[Any], SkippedRows]:
        return self._loop.take()

    def seconds(self) -> dict[str, float]:
        stages = {"copy": self._transfer_state.copy_seconds}
        if self._loads:
            stages["load"] = self._loop.load_seconds
        gather = self._loop.busy_seconds - self._transfer_state.held_seconds - sum(stages.values())
        return {"wait": self._loop.wait_seconds, "gather": max(0, gather), **stages}

    def close(self) -> None:
        self._loop.close()
