"""Trains a video classifier on a folder that has a subfolder of videos for each class, as Kinetics has.

torchrun --standalone --nproc-per-node 2 actions.py VIDEOS --out RUN
"""

import itertools

import torch
from torch import nn

import pyloader
from pyloader import transforms as T

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("folder")
parser.add_argument("--frames", type=int, default=16)
parser.add_argument("--fps", type=float, default=8, help="of a training clip")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
parser.add_argument("--epochs", type=int, default=30)
options = parser.parse_args()

videos = pyloader.Dataset(options.folder)
train, held_out = videos.split([0.9, 0.1], stratify="label")

floats = T.Normalize(0.45, 0.225)
clip = T.RandomClip(options.frames, fps=options.fps)
augment = [clip, T.RandomResizedCrop(options.size, (0.4, 1)), T.RandomHorizontalFlip(), floats]
centre = [clip, T.Resize(options.size * 8 // 7), T.CenterCrop(options.size), floats]
# Collections from the web always have a few broken files.
loader = pyloader.Loader(
    train, options.batch_size, shuffle=True, transforms={"video": augment}, on_error="skip", mask_key="real"
)
checking = pyloader.Loader(held_out, options.batch_size, transforms={"video": centre}, on_error="skip", mask_key="real")


def scores(model: nn.Module, batch: dict) -> torch.Tensor:
    return model(batch["video"].transpose(1, 2))  # Conv3d takes the channels before the frames.


def loss(model: nn.Module, batch: dict) -> torch.Tensor:
    return (nn.functional.cross_entropy(scores(model, batch), batch["label"], reduction="none") * batch["real"]).mean()


layers: list[nn.Module] = []
for before, after in itertools.pairwise([3, 32, 64, 128]):
    layers += [nn.Conv3d(before, after, 3, stride=2, padding=1), nn.GroupNorm(8, after), nn.GELU()]
job = Job(nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(128, len(videos.classes))), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss)
    checking.set_epoch(0)  # The same clips each time.
    job.evaluate("accuracy", checking, lambda model, batch: scores(model, batch).argmax(1) == batch["label"])
for row in {*loader.skipped, *checking.skipped}:
    print(f"skipped: {row.reason}", flush=True)
job.close()
