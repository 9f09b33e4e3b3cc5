"""What the command line asked for, and the folders that keep the data between runs."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cold.rows import ROW_BYTES
from benchmarks.cold.stores import write
from benchmarks.harness import isolated

SHARE = 0.25  # Of an epoch.
# These store and read a record at a time in Python, and would take a quarter of an hour to write 4 GB of them.
SMALLER = {("records", "litdata"): 16, ("records", "Streaming"): 16}


@dataclass(frozen=True)
class Job:
    gigabytes: float
    repeats: int
    folder: Path
    seconds: float
    workloads: list[str]
    formats: list[str]
    peers: list[str]
    loader: dict[str, Any]
    dataset: dict[str, Any]

    @property
    def ours(self) -> dict[str, Any]:
        """pyloader's setting, which is empty unless the command line gave one."""
        return self.loader | ({"dataset": self.dataset} if self.dataset else {})

    @property
    def few_repeats(self) -> int:
        """For runs that are long, or that hardly vary."""
        return -(-self.repeats // 3)

    def rows(self, workload: str, store: str = "pyloader") -> int:
        return int(self.gigabytes * 1e9 / ROW_BYTES[workload] / SMALLER.get((workload, store), 1))

    def stored(self, workload: str, store: str = "pyloader") -> Path:
        rows = self.rows(workload, store)
        return self.kept(f"{workload}-{rows}-{store}", write, workload, store, rows)

    def kept(self, name: str, make: Callable[..., None], *arguments: Any) -> Path:
        """The folder of this name, which `make` fills if it is missing. So delete a folder to have it written anew."""
        folder = self.folder.resolve() / name
        if not folder.exists():
            print(f"writing {folder}", file=sys.stderr, flush=True)
            unfinished = folder.with_name("unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            isolated(make, str(unfinished), *arguments)
            os.sync()
            unfinished.rename(folder)
        return folder
