"""Forecasts many series from a Parquet table that has a row for each series and time, and is sorted by them.

torchrun --standalone --nproc-per-node 2 forecast.py FILES --series store --time day --targets sales visits --out RUN
"""

import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn

import pyloader
from pyloader.transforms import Cast, FillNull

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("files", help="a file, a folder or a pattern")
parser.add_argument("--series", required=True, help="a column of ids")
parser.add_argument("--time", required=True, help="a column of numbers, dates or times")
parser.add_argument("--targets", nargs="+", required=True, help="columns of numbers")
parser.add_argument("--past", type=int, default=96, help="the rows that the model sees")
parser.add_argument("--future", type=int, default=24, help="the rows that it predicts")
parser.add_argument("--held-out", type=float, default=0.1, help="the share of the times, from the end")
parser.add_argument("--batch-size", type=int, default=256, help="for each rank")
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()
series, time, targets = options.series, options.time, options.targets

table = pyloader.Dataset(options.files, columns=[series, time, *targets])
for name in targets:  # A row with a null leaves a gap in time, which no window crosses.
    table = table.filter(pc.field(name).is_valid())
_, rows = np.unique(table.column(time), return_index=True)  # A row for each time, from the earliest to the latest.
cutoff = table[rows[int(len(rows) * (1 - options.held_out))]][time]

# Training has no row from the cutoff on. A held-out window predicts only such rows, but may look back at earlier ones.
fields = {name: range(-options.past, options.future) for name in targets}
train = pyloader.windows(table.filter(pc.field(time) < cutoff), fields, by=series, time=time)
held_out = pyloader.windows(table, fields, by=series, time=time).filter(pc.field(time) >= cutoff)
steps = {name: [FillNull(0), Cast(torch.float32)] for name in targets}  # No null is left, but the type allows them.
loader = pyloader.Loader(train, options.batch_size, shuffle=True, columns=targets, transforms=steps)
checking = pyloader.Loader(held_out, options.batch_size, columns=targets, transforms=steps, mask_key="real")


def scaled_error(model: nn.Module, batch: dict) -> torch.Tensor:
    """Each window's mean absolute error. Only its past sets the scale, so that the future does not leak in."""
    past, future = torch.stack([batch[name] for name in targets], 1).split([options.past, options.future], 2)
    level, scale = past.mean(2, keepdim=True), 1 + past.abs().mean(2, keepdim=True)
    return (model((past - level) / scale) - (future - level) / scale).abs().mean((1, 2))


layers = [nn.Flatten(), nn.Linear(len(targets) * options.past, 256), nn.ReLU()]
layers += [nn.Linear(256, len(targets) * options.future), nn.Unflatten(1, (len(targets), options.future))]
job = Job(nn.Sequential(*layers), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, lambda model, batch: scaled_error(model, batch).mean())
    job.evaluate("scaled error", checking, scaled_error)
job.close()
