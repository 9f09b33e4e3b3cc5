"""Predicts a column of a Parquet table from its numbers and categories, any of which may be null.

torchrun --standalone --nproc-per-node 2 table.py FILES --target sold --numbers price age --categories city --out RUN
"""

import pyarrow.compute as pc
import torch
from torch import nn

import pyloader
from pyloader.transforms import Cast, FillNull, Lookup

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("files", help="a file, a folder or a pattern")
parser.add_argument("--target", required=True, help="a column of classes")
parser.add_argument("--numbers", nargs="+", default=[])
parser.add_argument("--categories", nargs="+", default=[])
parser.add_argument("--batch-size", type=int, default=1024, help="for each rank")
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()
target, numbers, categories = options.target, options.numbers, options.categories

table = pyloader.Dataset(options.files, columns=[target, *numbers, *categories]).filter(pc.field(target).is_valid())
train, held_out = table.split([0.9, 0.1], stratify=target)

# A null, and a category that training never saw, get the number after the last known one.
known = {name: train.unique(name) for name in categories}
steps = {name: Lookup(values, unknown=len(values)) for name, values in known.items()}
steps |= {name: [FillNull(0, mask_key=f"has {name}"), Cast(torch.float32)] for name in numbers}
steps[target] = Lookup(classes := table.unique(target))
loader = pyloader.Loader(train, options.batch_size, shuffle=True, transforms=steps)
checking = pyloader.Loader(held_out, options.batch_size, transforms=steps, mask_key="real")


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(len(values) + 1, 16) for values in known.values())
        width = 16 * len(categories) + 2 * len(numbers)
        self.layers = nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, len(classes)))

    def forward(self, batch: dict) -> torch.Tensor:
        parts = [embedding(batch[name]) for name, embedding in zip(known, self.embeddings, strict=True)]
        parts += [torch.stack([batch[name].asinh(), batch[f"has {name}"]], 1) for name in numbers]
        return self.layers(torch.cat(parts, 1))


job = Job(Model(), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, lambda model, batch: nn.functional.cross_entropy(model(batch), batch[target]))
    job.evaluate("accuracy", checking, lambda model, batch: model(batch).argmax(1) == batch[target])
job.close()
