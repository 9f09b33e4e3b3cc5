"""One phase of a job on a named mix. It goes on from the checkpoint of an earlier phase, if there is one."""

import itertools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import pyloader

data, output, phase, weights, steps = sys.argv[1:]
weights, checkpoint = json.loads(weights), Path(output, "first")
dist.init_process_group("gloo")
mixed = pyloader.mix({name: Path(data, name) for name in weights}, weights)
loader = pyloader.Loader(mixed, 4, shuffle=True, seed=7 if phase == "first" else 0, device="cpu")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if phase != "first":
    dcp.load(state := {"model": model.state_dict(), "data": loader.state_dict()}, checkpoint_id=checkpoint)
    loader.load_state_dict(state["data"], carry_over=True)

seen = []
for batch in itertools.islice(loader, int(steps)):
    optimizer.zero_grad()
    model(batch["id"][:, None] / 4000).square().mean().backward()
    optimizer.step()
    dist.all_gather_object(ranks := [None] * dist.get_world_size(), batch["id"].tolist())
    seen += itertools.chain(*ranks)

dcp.save({"model": model.state_dict(), "data": loader.state_dict()}, checkpoint_id=Path(output, phase))
if dist.get_rank() == 0:
    Path(output, f"{phase}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
