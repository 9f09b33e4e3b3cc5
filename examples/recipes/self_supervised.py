"""Learns from a folder of images with no labels: two large and four small views of each must agree.

torchrun --standalone --nproc-per-node 2 self_supervised.py PHOTOS --out RUN
"""

import torch
import torchvision
from torch.nn.functional import cross_entropy, normalize
from torchvision.transforms import v2

import pyloader
from pyloader.transforms import Normalize, Views

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("folder")
parser.add_argument("--model", default="resnet50", help="one of torchvision's")
parser.add_argument("--size", type=int, default=224, help="of the large views")
parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
parser.add_argument("--epochs", type=int, default=100)
options = parser.parse_args()

distort = [
    v2.RandomHorizontalFlip(),
    v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
    v2.RandomGrayscale(0.2),
    v2.RandomApply([v2.GaussianBlur(9)], 0.5),
]
large = [v2.RandomResizedCrop(options.size, (0.4, 1)), *distort]
small = [v2.RandomResizedCrop(options.size * 3 // 7, (0.05, 0.4)), *distort]
steps = [Views([large] * 2 + [small] * 4), Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
loader = pyloader.Loader(options.folder, options.batch_size, shuffle=True, transforms={"image": steps})


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = torchvision.models.get_model(options.model, num_classes=128)

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        return normalize(torch.cat([self.network(torch.cat(views[:2])), self.network(torch.cat(views[2:]))]))


def loss(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """Each later view must pick out the first view of its own image."""
    rows, features = len(batch["image"][0]), model(batch["image"])
    own = torch.arange(len(features) - rows, device=features.device) % rows
    return cross_entropy(features[rows:] @ features[:rows].T / 0.1, own)


job = Job(Encoder(), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss, weight=lambda batch: len(batch["image"][0]))
job.close()
