"""Trains one of torchvision's detectors on images with annotations in COCO's format.

torchrun --standalone --nproc-per-node 2 detect.py IMAGES INSTANCES.json --out RUN
"""

import json
from pathlib import Path

import pyarrow as pa
import torch
import torchvision
from torchvision.transforms import v2

import pyloader
from pyloader.transforms import Boxes

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("images", type=Path)
parser.add_argument("annotations", type=Path)
parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", help="one of torchvision's")
parser.add_argument("--size", type=int, default=800, help="of an image's shorter side")
parser.add_argument("--batch-size", type=int, default=2, help="for each rank")
parser.add_argument("--epochs", type=int, default=26)
options = parser.parse_args()

coco = json.loads(options.annotations.read_bytes())
# The label 0 is the background's.
labels = {category["id"]: label for label, category in enumerate(coco["categories"], 1)}
rows = {image["id"]: {"file_name": image["file_name"], "boxes": [], "labels": []} for image in coco["images"]}
for one in coco["annotations"]:
    if not one.get("iscrowd"):
        rows[one["image_id"]]["boxes"].append(one["bbox"])
        rows[one["image_id"]]["labels"].append(labels[one["category_id"]])

# The table holds the annotations. The images are read from where they are.
table = pa.Table.from_pylist(list(rows.values()))
scenes = pyloader.Dataset(table, files={"image": options.images / "{file_name}"}, columns=["image", "boxes", "labels"])

steps = [
    v2.ScaleJitter((options.size, options.size), (0.5, 2.0)),
    v2.RandomCrop(options.size, pad_if_needed=True),
    v2.ColorJitter(0.2, 0.2, 0.2),
    v2.RandomHorizontalFlip(),
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
]
transforms = {"image": steps, "boxes": Boxes(of="image", format="xywh", labels=["labels"])}
loader = pyloader.Loader(scenes, options.batch_size, shuffle=True, transforms=transforms)


def loss(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    targets = [
        {"boxes": torchvision.ops.box_convert(boxes, "xywh", "xyxy"), "labels": labels}
        for boxes, labels in zip(batch["boxes"], batch["labels"], strict=True)
    ]
    return sum(model(list(batch["image"]), targets).values())


sizes = {"min_size": options.size, "max_size": options.size}
job = Job(
    torchvision.models.get_model(options.model, num_classes=len(labels) + 1, weights_backbone=None, **sizes), options
)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss)
job.close()
