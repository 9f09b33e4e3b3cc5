"""Runs the ranks of a job one after another."""

import itertools
import json

from pyloader import Loader


def run_ranks(dataset, ranks, batch_size, state=None, steps=None, *, carry_over=False, **options):
    """One loop, or its first steps. Gives each step's batches, and the state after them."""
    taken, states = [], []
    for rank in range(ranks):
        loader = Loader(dataset, batch_size, rank=rank, world_size=ranks, mask_key="real", device="cpu", **options)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)), carry_over=carry_over)
        taken.append(list(itertools.islice(loader, steps)))
        states.append(loader.state_dict())
    assert all(other == states[0] for other in states)
    return list(zip(*taken, strict=True)), states[0]


def real(steps, field):
    """A field's values, without the fillers."""
    return [
        value
        for batch in itertools.chain(*steps)
        for value, counts in zip(batch[field].tolist(), batch["real"].tolist(), strict=True)
        if counts
    ]
