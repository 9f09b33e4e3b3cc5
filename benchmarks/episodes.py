"""Windows of robot episodes with two AV1 cameras, beside LeRobotDataset under DataLoader. LeRobot writes the data."""

from __future__ import annotations

import argparse
import io
import os
import shutil
import subprocess
import sys
import time
from typing import Any

import numpy as np
import PIL.Image
from torch.utils.data import DataLoader

import pyloader
from benchmarks.contenders import WORKER_COUNTS
from benchmarks.harness import DATA, isolated, print_machine, print_table, side_by_side, warm
from benchmarks.views import rate
from benchmarks.workloads import photographs

HERE = DATA / "episodes"
EPISODES, LENGTH, FPS, BATCH_SIZE = 3, 96, 30, 16
CAMERAS = ["observation.images.top", "observation.images.wrist"]
OFFSETS = {name: range(-1, 1) for name in (*CAMERAS, "observation.state")} | {"action": range(16)}
LEROBOT = DATA / "lerobot"  # It is installed apart, and without its requirements, which would replace torch.


def store(folder: str) -> None:
    """Each camera pans over a photograph, with a sensor's noise."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    camera = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    joints = {"dtype": "float32", "shape": (14,), "names": None}
    features = {name: dict(camera if name in CAMERAS else joints) for name in OFFSETS}
    dataset = LeRobotDataset.create("bench/episodes", FPS, features=features, root=folder)
    photos, random = iter(photographs(EPISODES * len(CAMERAS))), np.random.default_rng(0)
    for _ in range(EPISODES):
        opened = (PIL.Image.open(io.BytesIO(next(photos)["image"])) for _ in CAMERAS)
        scenes = [np.asarray(photo.convert("RGB").resize((640 + 2 * LENGTH, 480 + LENGTH))) for photo in opened]
        for step in range(LENGTH):
            frame = {name: random.random(14, np.float32) for name in OFFSETS}
            for name, scene in zip(CAMERAS, scenes, strict=True):
                view = scene[step : step + 480, 2 * step : 2 * step + 640]
                frame[name] = (view + random.integers(-3, 4, view.shape)).clip(0, 255).astype("uint8")
            dataset.add_frame({**frame, "task": "Look around"})
        dataset.save_episode()
    dataset.finalize()


def theirs() -> Any:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    seconds = {name: [offset / FPS for offset in offsets] for name, offsets in OFFSETS.items()}
    return LeRobotDataset("bench/episodes", HERE, delta_timestamps=seconds)


def ours() -> Any:
    return pyloader.windows(pyloader.Dataset(HERE), OFFSETS, by="episode_index", edges="repeat")


def check() -> None:
    """Both give the same samples. LeRobot's pixels are floats from 0 to 1."""
    dataset, picked = theirs(), [0, LENGTH - 1, LENGTH, 2 * LENGTH + 7]
    batch = next(iter(pyloader.Loader(ours().select(picked), len(picked), device="cpu")))
    for row, index in enumerate(picked):
        for name, value in dataset[index].items():
            assert np.array_equal(batch[name][row], (value * 255).round() if name in CAMERAS else value), name


def read(name: str) -> float:
    if name == "pyloader":
        return rate(pyloader.Loader(ours(), BATCH_SIZE, shuffle=True, device="cpu"), 3)
    # A decoder that this process has opened must not reach a forked worker, so each count has its own process.
    return max(isolated(read_with_workers, workers) for workers in WORKER_COUNTS)


def read_with_workers(workers: int) -> float:
    """The second epoch's rate. One takes many seconds."""
    loader = DataLoader(theirs(), BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(2):
        start = time.perf_counter()
        for _ in loader:
            pass
    return len(loader.dataset) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    options = parser.parse_args()
    if not LEROBOT.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", LEROBOT]
        subprocess.run([*install, "lerobot==0.4.4", "av", "jsonlines"], check=True)
    sys.path.append(str(LEROBOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(LEROBOT)]))
    print_machine("lerobot", "torchcodec")
    if not HERE.exists():
        shutil.rmtree(draft := HERE.with_suffix(".draft"), ignore_errors=True)
        isolated(store, str(draft))
        draft.rename(HERE)
    warm(HERE)
    isolated(check)
    names = ["LeRobotDataset", "pyloader"]
    rates = side_by_side("episodes", read, names, options.rounds)
    print_table(["episodes", "samples/s"], list(zip(names, rates, strict=True)))


if __name__ == "__main__":
    main()
