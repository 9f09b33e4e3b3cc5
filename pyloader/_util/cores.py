"""How many cores this process may use."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path

import torch

from pyloader._util.arguments import variable

MOST_COPY_THREADS = 8  # A few cores saturate the memory system.


def local_ranks() -> int:
    """The number of ranks on this machine, as torchrun, Open MPI, Slurm or Lightning report it."""
    if reported := variable("LOCAL_WORLD_SIZE") or variable("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return max(1, reported)
    if slurm := re.match(r"[1-9]\d*", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):  # As in "8(x2)".
        return int(slurm[0])
    if variable("LOCAL_RANK") is not None:  # Counting the devices does not initialise them.
        return max(1, min(variable("WORLD_SIZE") or 1, torch.accelerator.device_count()))
    return 1


def usable_cores() -> int:
    """This rank's share of the cores, given the affinity mask, the cgroup's quota and this machine's other ranks."""
    ranks = local_ranks()
    allowed, machine = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    # A mask of no more than a rank's share was most likely set for this rank alone.
    mine = allowed if allowed * ranks <= machine else allowed / ranks
    return max(1, int(min(mine, cgroup_quota() / ranks) + 0.5))


@functools.cache  # Reading the files would take half the time that a loop needs to start.
def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota on this process's cgroup and those above it, in cores."""
    quota = math.inf
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / level for level in (relative, *relative.parents)):
            text = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
            match text.split():
                case [limit, period] if limit.isdigit():
                    quota = min(quota, int(limit) / int(period))
    return quota


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
