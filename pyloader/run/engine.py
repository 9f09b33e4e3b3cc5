"""The producer whose threads are the engine's own."""

from __future__ import annotations

from typing import Any

from pyloader import _core
from pyloader.base import native
from pyloader.batch.plan import BatchPlan
from pyloader.batch.skipping import SkippedRows
from pyloader.datasets.native import NativeDataset
from pyloader.device.target import Target
from pyloader.run.producer import Producer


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
        self._traffic = native.transfer().Traffic(depth, ahead_bytes)
        outlet = target.native().open_outlet(self._traffic, threads)
        self._loop = _core.Loop(dataset._source, plan.compiled, schedule, outlet, threads, depth, load_threads)

    def take(self) -> tuple[list[Any], SkippedRows]:
        return self._loop.take()

    def seconds(self) -> dict[str, float]:
        stages = {"copy": self._traffic.copy_seconds}
        if self._loads:
            stages["load"] = self._loop.load_seconds
        gather = self._loop.busy_seconds - self._traffic.held_seconds - sum(stages.values())
        return {"wait": self._loop.wait_seconds, "gather": max(0, gather), **stages}

    def close(self) -> None:
        self._loop.close()
