"""What the examples for the frameworks share: their command line, their data, and a log of what each rank sees."""

import argparse
import os
from pathlib import Path

import numpy as np
import torch

import pyloader


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
    parser.add_argument("--epochs", type=int, default=3)
    return parser.parse_args()


def make_data(folder: Path) -> Path:
    if not (folder / "data" / "manifest.json").exists():
        x = np.random.default_rng(0).normal(size=(53, 8)).astype(np.float32)
        with pyloader.Writer(folder / "data") as writer:
            writer.write_batch({"id": np.arange(len(x)), "x": x, "y": x.sum(1, keepdims=True)})
    return folder / "data"


def log_batch(ids: torch.Tensor) -> None:
    print(f"rank {os.environ.get('LOCAL_RANK', 0)} trains on {ids.tolist()}\n", end="", flush=True)
