"""Keeps importable the paths that pickles name, and that are no longer files."""

from __future__ import annotations

import importlib
import sys
import types

_HOMES = {
    "device.prefetcher": "run.prefetcher",
    "device.puller": "run.puller",
    "device.shutdown": "run.producer",
    "device.stats": "run.stats",
    "read.dataset": "datasets.dataset",
    "read.loader": "run.loader",
    "read.mixing": "datasets.mixing",
    "read.packing": "datasets.packing",
    "read.plan": "batch.plan",
    "read.ragged": "base.ragged",
    "read.skipping": "batch.skipping",
    "write.optimize": "bulk.optimize",
}


def _register(path: str, module: types.ModuleType) -> None:
    parent, _, name = path.rpartition(".")
    setattr(importlib.import_module(parent), name, module)
    sys.modules[path] = module


_register("pyloader.read", types.ModuleType("pyloader.read"))
for _path, _home in _HOMES.items():
    _register(f"pyloader.{_path}", importlib.import_module(f"pyloader.{_home}"))
