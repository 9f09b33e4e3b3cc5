"""A DDP job that can be killed at any moment and restarted on any number of ranks.

    torchrun --standalone --nproc-per-node 3 examples/elastic_ddp.py RUN_FOLDER
    torchrun --standalone --nproc-per-node 2 examples/elastic_ddp.py RUN_FOLDER

The global batch is fixed, so each step holds the same samples and the weights end as those of an unbroken run.
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # If torch imported it later, it would keep the process group from ending.
from torch import nn

import pyloader

SAMPLES, GLOBAL_BATCH, EPOCHS = 480, 24, 2


def make_sample(index: int) -> dict:
    x = np.random.default_rng(index).normal(size=8)
    return {"x": x, "y": float(np.sin(x).sum())}


def train(folder: Path, die_after: int | None) -> None:
    data = pyloader.optimize(make_sample, range(SAMPLES), folder / "data", mode="resume", num_workers=0, progress=False)
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = pyloader.Loader(data, batch_size, shuffle=True, index_key="index", device="cpu")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, trained_on = folder / "checkpoint.pt", []
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        trained_on = saved["trained_on"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            loss = nn.functional.mse_loss(parallel(batch["x"]).squeeze(1), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            # Only to show that each sample is trained on once.
            indices = [torch.empty_like(batch["index"]) for _ in range(dist.get_world_size())]
            dist.all_gather(indices, batch["index"])
            trained_on.append(torch.cat(indices).tolist())

            if dist.get_rank() == 0 and len(trained_on) % 5 == 0:  # The loader's state is the same on all ranks.
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**state, "trained_on": trained_on}, folder / "draft.pt")
                os.replace(folder / "draft.pt", checkpoint)
            if dist.get_rank() == 0 and len(trained_on) == die_after:
                os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 0:
            print(f"epoch {epoch} ended on {dist.get_world_size()} ranks, with loss {loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--die-after", type=int, metavar="STEP", help="kill the job after this step, to try a restart")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    train(options.folder, options.die_after)
    dist.destroy_process_group()
