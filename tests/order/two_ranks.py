"""Run by test_distributed.py on two ranks."""

import sys

import pytest
import torch
import torch.distributed as dist

import pyloader
from pyloader import ElasticSampler, Loader, UsageError

folder, other = sys.argv[1:]
early = Loader(folder, 3, shuffle=True, mask_key="real")  # Before there are ranks.
dist.init_process_group("gloo")
rank = dist.get_rank()

for loader in (early, Loader(folder, 3, shuffle=True, order="windowed", mask_key="real")):
    counts, steps = torch.zeros(20), 0
    for batch in loader:
        seen = torch.zeros(20).index_fill(0, batch["id"][batch["real"]], 1)
        dist.all_reduce(seen)
        counts, steps = counts + seen, steps + 1
    assert counts.tolist() == [1] * 20 and steps == len(loader) == 4

if rank == 0:  # Work that one rank does alone must not hang, nor upset the checks that follow.
    pyloader.order.agreement._PATIENCE_SECONDS = 0.1
    assert len(list(Loader(folder, 5, rank=0, world_size=1))) == 4
    next(iter(Loader(folder, 7)))
    pyloader.order.agreement._PATIENCE_SECONDS = 60
dist.barrier()

for fact, make in {
    "seed": lambda: Loader(folder, 2, shuffle=True, seed=rank),
    "batch_size": lambda: ElasticSampler(20, 2 + rank),
    "dataset": lambda: Loader([folder, other][rank], 2),
    "size": lambda: Loader(range(20 + rank), 2),
}.items():
    with pytest.raises(UsageError, match=f"ranks . and . disagree on {fact} "):
        next(iter(make()))

if rank == 0:
    early.load_state_dict({**early.state_dict(), "position": 6})
else:
    early.load_state_dict({**early.state_dict(), "position": 12})
with pytest.raises(UsageError, match="disagree on position"):
    next(iter(early))
next(iter(Loader(folder, 2, shuffle=True, seed=rank, check_ranks=False)))
dist.barrier()
dist.destroy_process_group()
