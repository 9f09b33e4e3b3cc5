"""Trains a robot's policy on a LeRobot folder: from the latest frames and states, it predicts the next actions.

torchrun --standalone --nproc-per-node 2 robot.py FOLDER --cameras observation.image --out RUN
"""

import torch
from torch import nn

import pyloader
from pyloader import transforms as T

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("folder", help="a LeRobot dataset, v2.1 or v3")
parser.add_argument("--cameras", nargs="+", required=True, help="fields such as observation.images.top")
parser.add_argument("--past", type=int, default=2, help="the frames that the policy sees")
parser.add_argument("--future", type=int, default=16, help="the actions that it predicts")
parser.add_argument("--size", type=int, default=96, help="the side of a frame, in pixels")
parser.add_argument("--held-out", type=float, default=0.1, help="the share of the episodes")
parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()
cameras, state = options.cameras, "observation.state"

frames = pyloader.Dataset(options.folder, columns=["episode_index", *cameras, state, "action"])
fields = {name: range(1 - options.past, 1) for name in (*cameras, state)} | {"action": range(options.future)}
samples = pyloader.windows(frames, fields, by="episode_index", edges="repeat")
# Frames of one episode are much alike, so whole episodes are held out.
train, held_out = samples.split([1 - options.held_out, options.held_out], by="episode_index", seed=0)

scale = T.Normalize([0.5] * 3, [0.5] * 3)
augmented = dict.fromkeys(cameras, (T.RandomResizedCrop(options.size, scale=(0.8, 1)), scale))  # One crop a window.
whole = dict.fromkeys(cameras, (T.Resize((options.size, options.size)), scale))
loader = pyloader.Loader(train, options.batch_size, shuffle=True, transforms=augmented)
checking = pyloader.Loader(held_out, options.batch_size, transforms=whole, mask_key="real")


class Policy(nn.Module):
    def __init__(self, states: int, actions: int) -> None:
        super().__init__()
        layers = [nn.Conv2d(3, 32, 5, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4)]
        self.eye = nn.Sequential(*layers, nn.Flatten())
        seen = options.past * (len(cameras) * 64 * 4 * 4 + states)
        self.head = nn.Sequential(nn.Linear(seen, 256), nn.ReLU(), nn.Linear(256, options.future * actions))

    def forward(self, images: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        seen = self.eye(images.flatten(0, 1)).view(len(images), -1)
        return self.head(torch.cat([seen, states.flatten(1)], 1)).view(len(images), options.future, -1)


def action_error(model: nn.Module, batch: dict) -> torch.Tensor:
    """Each sample's mean absolute error, over the actions that lie inside its episode."""
    predicted = model(torch.cat([batch[name] for name in cameras], 1), batch[state].float())
    inside = ~batch["action_is_pad"]
    return ((predicted - batch["action"]).abs().mean(2) * inside).sum(1) / inside.sum(1)


features = frames.metadata["features"]
job = Job(Policy(features[state]["shape"][0], features["action"]["shape"][0]), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, lambda model, batch: action_error(model, batch).mean())
    job.evaluate("action error", checking, action_error)
job.close()
