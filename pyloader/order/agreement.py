"""Tells the ranks of a job when they disagree about the order.

It goes through the process group's store and not through a collective, which would hang whenever only some ranks run a
loop, and would race with the training step if a loop began on another thread.
"""

from __future__ import annotations

import collections
import json
import os
import sys
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed

from pyloader.errors import UsageError

# A rank that comes later than this still compares itself with the first; the first is then not told.
_PATIENCE_SECONDS = 10

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_checks: collections.Counter[str] = collections.Counter()


def call_site() -> str:
    """The user's line that is making a loader. It pairs up the ranks' loaders even if some rank has extra ones."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def check_agreement(site: str, facts: dict[str, Any], world_size: int) -> None:
    """`world_size` is the loader's. If it is not the job's, we cannot know who takes part, and wait for nobody."""
    store, ranks = torch.distributed.distributed_c10d._get_default_store(), torch.distributed.get_world_size()
    _checks[site] += 1
    key = f"pyloader/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{ranks}/{site}/{_checks[site]}/"
    mine = json.dumps([torch.distributed.get_rank(), facts])
    first = json.loads(store.compare_set(key + "first", "", mine))
    if first[1] != facts:
        store.set(key + "other", mine)
    if store.add(key + "arrived", 1) == ranks:
        store.set(key + "all", "")
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS * (world_size == ranks), 0.001
    while not store.check([key + "all"]) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.2))
    if store.check([key + "other"]):
        other = json.loads(store.get(key + "other"))
        differences = [
            f"{name} ({value} and {theirs})"
            for name, value in first[1].items()
            if (theirs := other[1].get(name)) != value
        ]
        raise UsageError(
            f"ranks {first[0]} and {other[0]} disagree on {', '.join(differences)}, so samples would be lost and "
            "repeated. Give all ranks the same; if they are meant to differ, pass check_ranks=False"
        )
