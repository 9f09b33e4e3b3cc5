"""The training loop that the recipes share: plain DDP with a checkpoint. Copy it with them, or use your own."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # If torch imported it later, it would keep the process group from ending.
from torch import nn

import pyloader


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the run's folder; give it again to resume")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--accumulate", type=int, default=1, help="batches in a step")
    parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
    torch.manual_seed(0)
    return parser


class Job:
    """Joins torchrun's other ranks, and loads the run's checkpoint if there is one.

    Attributes:
        place: The loader's state at the last checkpoint, or None.
        epoch: The epoch that comes next from there.
    """

    def __init__(self, model: nn.Module, options: argparse.Namespace) -> None:
        self.options, self.path = options, options.out / "checkpoint.pt"
        self.device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", **alone)

        self.model = model.to(self.device)
        self.optimizer = torch.optim.AdamW(model.parameters(), options.lr)
        self.place, self.epoch, self.steps = None, 0, 0
        if self.path.exists():
            saved = torch.load(self.path, self.device)
            model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.place, self.epoch, self.steps = saved["loader"], saved["epoch"], saved["steps"]
            if dist.get_rank() == 0:
                print(f"resuming after step {self.steps}, with {self.epoch} epochs done", flush=True)
        self.parallel = nn.parallel.DistributedDataParallel(model)

    def train(
        self,
        loader: pyloader.Loader,
        loss_of: Callable[[nn.Module, Any], torch.Tensor],
        weight: Callable[[Any], Any] | None = None,
        decay: Callable[[], float] | None = None,
    ) -> None:
        """Runs to the end of the loader's epoch.

        `weight` counts what a batch's loss is a mean over, if not its rows. `decay` scales the learning rate.
        """
        self.model.train()
        for micro in pyloader.accumulate_batches(loader, self.options.accumulate, model=self.parallel, weight=weight):
            if micro.index == 0:  # So that dropout draws the same after a resume.
                torch.manual_seed(self.steps * dist.get_world_size() + dist.get_rank())
            micro.backward(loss := loss_of(self.parallel, micro.batch))
            if micro.is_last:
                self.optimizer.param_groups[0]["lr"] = self.options.lr * (decay() if decay else 1)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.steps += 1
                if self.steps % self.options.save_every == 0:
                    self.save(loader, loss)
        self.save(loader, loss)

    def save(self, loader: pyloader.Loader, loss: torch.Tensor) -> None:
        self.place, self.epoch = loader.state_dict(), loader.epoch
        if dist.get_rank() == 0:  # Any rank's state resumes the loader on all.
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            state |= {"loader": self.place, "epoch": self.epoch, "steps": self.steps}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, draft := self.path.with_suffix(".draft"))
            draft.replace(self.path)
            print(f"step {self.steps}: loss {loss.item():.4f}", flush=True)

    @torch.no_grad()
    def evaluate(self, name: str, loader: pyloader.Loader, score_of: Callable[[nn.Module, Any], torch.Tensor]) -> None:
        """Prints the mean of a score for each row. The loader has `mask_key="real"`, so that no row counts twice."""
        self.model.eval()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in loader:
            total += (score_of(self.model, batch) * batch["real"]).sum()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"{name} {total.item() / len(loader.dataset):.4f} on {len(loader.dataset)} held-out rows", flush=True)

    def close(self) -> None:
        """Ends the process group. If gloo's threads outlived the script, it could abort as it exits."""
        dist.barrier()
        del self.parallel  # It holds the group.
        dist.destroy_process_group()
