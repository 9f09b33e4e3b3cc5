"""Logs each step's rows, and is killed: killed_job.py FOLDER LAST_STEP. Rank 0 saves its state after every step."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import pyloader
import pyloader.datasets.streams.lane

pyloader.datasets.streams.lane.GROUP_BYTES = 600
folder, last_step = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, saved, read = dist.get_rank(), folder / "state.json", []


def loader_of(shards, note):
    documents = pyloader.stream(shards).map(lambda row: note(row["id"]) or row)
    rows = pyloader.repeat(pyloader.pack(documents, "tokens", 16, separator=0), 100)
    return pyloader.Loader(rows, 6 // dist.get_world_size(), shuffle=True, lanes=8)


loader, held_out = loader_of(folder / "shards", read.append), loader_of(folder / "shards/0.jsonl", [].append)
step, state = json.loads(saved.read_text()) if saved.exists() else (0, None)
if state:
    loader.load_state_dict(state)
while loader.epoch < 8:
    for batch in loader:
        step += 1
        with open(folder / f"log-{rank}", "a") as log:
            print(json.dumps([step, batch["tokens"].tolist(), read]), file=log)
        if step == last_step:  # Its hints must not be taken for the other loader's.
            held_out.set_epoch(0)
            list(held_out)
        dist.barrier()
        if rank == 0:
            saved.write_text(json.dumps([step, loader.state_dict()]))
            if step == last_step:
                os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
