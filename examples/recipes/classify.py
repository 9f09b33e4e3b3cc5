"""Trains an image classifier on a folder that has a subfolder for each class, with torchvision's full recipe.

torchrun --standalone --nproc-per-node 2 classify.py PHOTOS --out RUN
"""

import torch
import torchvision
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import pyloader
from pyloader.transforms import CutMix, MixUp, RandomChoice

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("folder")
parser.add_argument("--model", default="resnet50", help="one of torchvision's")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
parser.add_argument("--epochs", type=int, default=90)
options = parser.parse_args()

photos = pyloader.Dataset(options.folder)
train, held_out = photos.split([0.9, 0.1], stratify="label")
classes = len(photos.classes)

floats = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]
augment = [v2.RandomResizedCrop(options.size), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
centre = [v2.Resize(options.size * 8 // 7), v2.CenterCrop(options.size)]
loader = pyloader.Loader(
    train,
    options.batch_size,
    shuffle=True,
    transforms={"image": v2.Compose([*augment, *floats, v2.RandomErasing(0.1)])},
    batch_transforms=[RandomChoice([MixUp(0.2, num_classes=classes), CutMix(1.0, num_classes=classes)])],
)
checking = pyloader.Loader(held_out, options.batch_size, transforms={"image": [*centre, *floats]}, mask_key="real")


def loss(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    return cross_entropy(model(batch["image"]), batch["label"], label_smoothing=0.1)


job = Job(torchvision.models.get_model(options.model, num_classes=classes), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss)
    job.evaluate("accuracy", checking, lambda model, batch: model(batch["image"]).argmax(1) == batch["label"])
job.close()
