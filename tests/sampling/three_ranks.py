"""Trains by a budget under torchrun, and compares each step's gradient with that of one process."""

import copy
import sys

import torch
import torch.distributed as dist

import pyloader
from pyloader.transforms import Cast, Pad


def loss_of(model, batch):
    """The mean over real tokens."""
    counted = batch["mask"] & batch["real"][:, None]
    return model(batch["text"])[counted].square().mean()


dist.init_process_group("gloo")
torch.manual_seed(0)
alone = torch.nn.Sequential(torch.nn.Embedding(600, 4), torch.nn.Linear(4, 2)).double()
model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
whole = pyloader.Dataset(sys.argv[1])
options = {"transforms": {"text": [Cast(torch.int64), Pad(0, mask_key="mask")]}, "mask_key": "real", "device": "cpu"}

for data in (whole.select(range(200)), whole.select([1, 2])):  # The second leaves one rank a filler.
    seen = []
    for batch in pyloader.Loader(data, pyloader.Budget("text", 96), shuffle=True, **options):
        model.zero_grad()
        alone.zero_grad()
        for micro in pyloader.accumulate(
            batch, 3, model=model, weight=lambda b: (b["mask"] & b["real"][:, None]).sum(), trim={"mask": ["text"]}
        ):
            micro.backward(loss_of(model, micro.batch))
        shares = [None] * dist.get_world_size()
        dist.all_gather_object(shares, batch["id"][batch["real"]].tolist())
        seen += (ids := [i for share in shares for i in share])
        (together,) = pyloader.Loader(whole.select(ids), len(ids), rank=0, world_size=1, **options)
        loss_of(alone, together).backward()
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad)
    assert sorted(seen) == data.column("id").tolist()
print("agrees")
dist.destroy_process_group()
