"""Trains one of torchvision's segmentation models on Pascal VOC, or on any folder that is laid out like it.

torchrun --standalone --nproc-per-node 2 segment.py VOCdevkit/VOC2012 --out RUN
"""

from pathlib import Path

import pyarrow as pa
import torch
import torchvision
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import pyloader
from pyloader.transforms import Cast, Mask

from training import Job, arguments

IGNORED = 255  # The label of objects' rims, and here of the padding too.

parser = arguments(__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="deeplabv3_resnet50", help="one of torchvision's")
parser.add_argument("--classes", type=int, default=21, help="with the background")
parser.add_argument("--size", type=int, default=480)
parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
parser.add_argument("--epochs", type=int, default=30)
options = parser.parse_args()


def open_split(name: str) -> pyloader.Dataset:
    """Most images have no mask, so the split's list says which to read."""
    ids = (options.folder / f"ImageSets/Segmentation/{name}.txt").read_text().split()
    files = {"image": options.folder / "JPEGImages/{id}.jpg", "mask": options.folder / "SegmentationClass/{id}.png"}
    return pyloader.Dataset(pa.table({"id": ids}), files=files, columns=["image", "mask"])


floats = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]
augment = [
    v2.RandomResize(options.size // 2, options.size * 2),
    v2.RandomCrop(options.size, pad_if_needed=True),
    v2.RandomHorizontalFlip(),
]
centre = [v2.Resize(options.size), v2.CenterCrop(options.size)]
# A Mask gives the palette's indices, and moves as its image does.
labels = [Mask(of="image", fill=IGNORED), Cast(torch.int64)]
loader = pyloader.Loader(
    open_split("train"),
    options.batch_size,
    shuffle=True,
    drop_last=True,  # Batch normalization cannot train on one image.
    transforms={"image": [*augment, *floats], "mask": labels},
)
checking = pyloader.Loader(
    open_split("val"), options.batch_size, transforms={"image": [*centre, *floats], "mask": labels}, mask_key="real"
)


def loss(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    return cross_entropy(model(batch["image"])["out"], batch["mask"], ignore_index=IGNORED)


def pixel_accuracy(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    right = model(batch["image"])["out"].argmax(1) == batch["mask"]
    return right.sum((1, 2)) / (batch["mask"] != IGNORED).sum((1, 2)).clamp(min=1)


job = Job(torchvision.models.get_model(options.model, num_classes=options.classes, weights_backbone=None), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss, weight=lambda batch: (batch["mask"] != IGNORED).sum())
    job.evaluate("pixel accuracy", checking, pixel_accuracy)
job.close()
