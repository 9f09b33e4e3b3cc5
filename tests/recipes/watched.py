"""Runs a recipe as it is, but logs the batches that it trains on: watched.py LOG LAST_STEP RECIPE ARGUMENTS...

Rank 0 kills itself once it has the batch of that step.
"""

import itertools
import os
import pickle
import runpy
import signal
import sys
from pathlib import Path

import pyloader

log, last_step, *sys.argv = sys.argv[1:]
rank, steps = int(os.environ.get("RANK", 0)), itertools.count(1)
accumulate_batches = pyloader.accumulate_batches


def logged(loader):
    for batch in loader:
        with open(f"{log}-{rank}", "ab") as file:
            file.write(pickle.dumps((batch, loader.describe())))
        if next(steps) == int(last_step) and rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        yield {key: value for key, value in batch.items() if key != "index"}


if "raw" not in Path(sys.argv[0]).name:  # The rows of a stream have no indices.
    pyloader.Loader.__init__.__kwdefaults__["index_key"] = "index"
pyloader.accumulate_batches = lambda loader, *more, **options: accumulate_batches(logged(loader), *more, **options)
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
