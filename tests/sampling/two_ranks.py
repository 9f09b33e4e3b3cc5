"""Run by test_distributed.py on two ranks."""

import contextlib
import itertools
import sys
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pyloader import ElasticSampler, Loader, UsageError
from pyloader._util import torch_internals
from pyloader.sampling import rank_agreement

folder, other = sys.argv[1:]
early = Loader(folder, 3, shuffle=True, mask_key="real")  # Before there are ranks.
dist.init_process_group("gloo")
rank = dist.get_rank()

for loader in (early, Loader(folder, 3, shuffle=True, order="striped", mask_key="real")):
    counts, steps = torch.zeros(20), 0
    for batch in loader:
        seen = torch.zeros(20).index_fill(0, batch["id"][batch["real"]], 1)
        dist.all_reduce(seen)
        counts, steps = counts + seen, steps + 1
    assert counts.tolist() == [1] * 20 and steps == len(loader) == 4

if rank == 0:  # Work that one rank does alone must not hang, nor upset the checks that follow.
    rank_agreement._PATIENCE_SECONDS = 0.1
    assert len(list(Loader(folder, 5, rank=0, world_size=1))) == 4
    next(iter(Loader(folder, 7)))
    rank_agreement._PATIENCE_SECONDS = 60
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
rank_agreement._PATIENCE_SECONDS = 0.2


def shuffled(size=400):
    return Loader(range(size), 2, shuffle=True)


def take(loader, steps=None):
    return [i for batch in itertools.islice(loader, steps) for i in batch.tolist()]


def of_all(own):
    dist.all_gather_object(parts := [None, None], own)
    return sorted(itertools.chain(*parts))


@contextlib.contextmanager
def refused(message, ranks=(0, 1)):
    with pytest.raises(UsageError, match=message) if rank in ranks else contextlib.suppress(UsageError):
        yield
    dist.barrier()


# Only rank 0 evaluates, while rank 1 begins to train.
train = Loader(range(400), 2, shuffle=True)
held_out = Loader(range(101), 8)
with warnings.catch_warnings(record=True) as heard, refused("rank 1 has begun another.*rank=0, world_size=1", [0]):
    take(held_out) if rank == 0 else next(iter(train))
assert "rank=0, world_size=1" in str(heard[0].message)

# Or while rank 1 does nothing, until the group's timeout. That holds for a later loop too, and for one of one batch.
backend = dist.group.WORLD._get_backend(torch.device("cpu"))
assert torch_internals.group_timeout() == 1800
backend._set_default_timeout(timedelta(seconds=0.5))
assert torch_internals.group_timeout() == 0.5
backend._set_default_timeout(timedelta(seconds=1800))
for size in (101, 4):
    held_out = Loader(range(size), 8)
    assert len(of_all(take(held_out))) == size
    short_timeout = mock.patch.object(torch_internals, "group_timeout", lambda: 0.5)
    with refused(r"the ranks \[1\] did not within", [0]), short_timeout:
        take(held_out, 0 if rank else None)

# Rank 0 takes batches alone, and then all train: as the first loop, in a later epoch, or by peeks.
for warm, alone in itertools.product((False, True), ([5], [1, 1, 1])):
    train = shuffled()
    take(train, None if warm else 0)
    for steps in alone if rank == 0 else ():
        take(train, steps)
    dist.barrier()
    with refused("without the other ranks|disagree on position", [0]):
        take(train)

# The same with no barrier, and a collective in each step. Rank 1 is stopped soon after it has passed rank 0's place.
train, steps = shuffled(), 0
with refused("rank 0 has taken batches without the other ranks", [1]):
    take(train, 0 if rank else 5)
    loop = iter(train)
    while True:
        error = None
        try:
            next(loop)
        except UsageError as found:
            error = found
        if any(of_all([error is not None])):
            raise error or UsageError()
        steps += 1
assert steps < 8

# None of these is a fault: a lone peek, a lone loop that is started anew, and a rank that is late at any point.
train = shuffled()
take(train, 0 if rank else 1)
assert of_all(take(train)) == list(range(400))
take(train, 0 if rank else 5)
train.set_epoch(1)
assert of_all(take(train)) == list(range(400))
for late in range(3):
    train, seen = shuffled(), []
    for number, steps in enumerate((3, 4, None)):
        time.sleep(0.5 * (rank == 1 and number == late))
        seen += take(train, steps)
        dist.barrier() if number == 0 else None
    assert of_all(seen) == list(range(400))

with refused("too few for 2 ranks"):
    len(Loader(range(9), 1))
dist.destroy_process_group()
