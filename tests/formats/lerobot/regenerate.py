"""Has LeRobot write a dataset beside this file, and records the samples that it reads from it.

Run it once with lerobot 0.4.4, which writes v3.0, and once with 0.3.3 and datasets 3.6, which writes v2.1.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

ROOT = Path(__file__).parent / CODEBASE_VERSION
IS_V3 = CODEBASE_VERSION == "v3.0"
FPS, LENGTHS = 30, [7, 4, 10, 5, 8] if IS_V3 else [7, 4, 5]
SUBSET = [1, 3, 4] if IS_V3 else [0, 1]  # 0.3.3 itself misplaces a subset that has a gap.
TOP, WRIST, STILL = "observation.images.top", "observation.images.wrist", "observation.images.still"
CAMERAS = {TOP: ("video", (64, 96, 3)), **({WRIST: ("video", (64, 64, 3))} if IS_V3 else {STILL: ("image", (6, 8, 3))})}
OFFSETS = {TOP: [-2, 0], "observation.state": [-1, 0], "action": [0, 1, 2, 3, 4]} | ({} if IS_V3 else {STILL: [0, 1]})


def picture(index, shape):
    """Its bars spell its number, so that no two frames are alike."""
    bits = (index + 1) >> (np.arange(shape[1]) * 8 // shape[1]) & 1
    return np.broadcast_to(np.where(bits[:, None], [220, 180, 60], [30, 60, 120]), shape).astype("uint8")


def write():
    shutil.rmtree(ROOT, ignore_errors=True)
    features = {
        name: {"dtype": dtype, "shape": shape, "names": ["height", "width", "channels"]}
        for name, (dtype, shape) in CAMERAS.items()
    }
    features |= {name: {"dtype": "float32", "shape": (2,), "names": None} for name in ("observation.state", "action")}
    dataset = LeRobotDataset.create("test/robot", FPS, features=features, root=ROOT)
    if IS_V3:
        dataset.meta.update_chunk_settings(chunks_size=2, data_files_size_in_mb=0.002, video_files_size_in_mb=0.0045)
    index = 0
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            frame = {name: picture(index, shape) for name, (_, shape) in CAMERAS.items()}
            frame |= {"observation.state": np.float32([episode, step]), "action": np.float32([index, -index / 4])}
            task = ["Push the block", "Öffne die Tür"][(episode + (step > 5)) % 2]
            dataset.add_frame({**frame, "task": task}) if IS_V3 else dataset.add_frame(frame, task)
            index += 1
        dataset.save_episode()
    if IS_V3:
        dataset.finalize()
    shutil.rmtree(ROOT / "images", ignore_errors=True)


def recorded(name, value):
    """A picture is recorded by the mean colours of its bars, since FFmpeg's rounding depends on the processor."""
    if name not in CAMERAS:
        return np.asarray(value)
    return (value * 255).round().unflatten(-1, (8, -1)).mean((-3, -1)).round().to(torch.uint8).numpy()


def record():
    seconds = {name: [offset / FPS for offset in offsets] for name, offsets in OFFSETS.items()}
    arrays = {}
    for part, episodes in {"all": None, "subset": SUBSET}.items():
        dataset = LeRobotDataset("test/robot", ROOT, episodes, delta_timestamps=seconds)
        samples = [dataset[i] for i in range(len(dataset))]
        arrays |= {f"{part}/{name}": np.stack([recorded(name, one[name]) for one in samples]) for name in samples[0]}
    np.savez_compressed(f"{ROOT}.npz", offsets=json.dumps(OFFSETS), **arrays)


if __name__ == "__main__":
    write()
    record()
    for unread in ROOT.glob("meta/*stats.json*"):
        unread.unlink()
