"""Trains a small 3D segmentation model on random cubes of scans, and reads only those cubes from the files.

The folder has images/CASE.npy, of depth x height x width with or without channels before them, and labels/CASE.npy.

torchrun --standalone --nproc-per-node 2 volumes.py FOLDER --classes 3 --out RUN
"""

import torch
from torch import nn

import pyloader
from pyloader.transforms import Cast, RandomPatch

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("folder")
parser.add_argument("--classes", type=int, default=2, help="with the background")
parser.add_argument("--channels", type=int, default=1)
parser.add_argument("--size", type=int, default=64, help="a cube's side, which every scan must reach")
parser.add_argument("--patches", type=int, default=32, help="from each scan in an epoch")
parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
parser.add_argument("--epochs", type=int, default=100)
options = parser.parse_args()

# Whole scans are held out, since the cubes of one scan overlap.
scans = pyloader.Dataset(options.folder, files={"scan": "images/{key}.npy", "labels": "labels/{key}.npy"})
parts = scans.split([0.8, 0.2], exact=True)  # With few scans, a draw for each could leave a part empty.
train, held_out = (pyloader.repeat(part, options.patches * len(part)) for part in parts)

cube = RandomPatch([options.size] * 3)  # A scan and its labels have one size, so they are cut at one place.
steps = {"scan": [cube, Cast(torch.float32)], "labels": [cube, Cast(torch.int64)]}
loader = pyloader.Loader(train, options.batch_size, shuffle=True, transforms=steps)
checking = pyloader.Loader(held_out, options.batch_size, transforms=steps, mask_key="real")


def scores(model: nn.Module, batch: dict) -> torch.Tensor:
    return model(batch["scan"] if batch["scan"].ndim == 5 else batch["scan"][:, None])


def voxel_accuracy(model: nn.Module, batch: dict) -> torch.Tensor:
    return (scores(model, batch).argmax(1) == batch["labels"]).float().mean((1, 2, 3))


layers = [nn.Conv3d(options.channels, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()]
layers += [nn.Conv3d(16, 16, 3, padding=2, dilation=2), nn.GroupNorm(4, 16), nn.ReLU()]
job = Job(nn.Sequential(*layers, nn.Conv3d(16, options.classes, 1)), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, lambda model, batch: nn.functional.cross_entropy(scores(model, batch), batch["labels"]))
    checking.set_epoch(0)  # So that every epoch is scored on the same cubes.
    job.evaluate("voxel accuracy", checking, voxel_accuracy)
job.close()
