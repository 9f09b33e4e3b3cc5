"""A `DataLoader` that is given another rank's state, in a real job."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from pyloader import DataLoader, StateError

from own_code import Calls, StatefulStream, draws, plain, seed_all
from support import TESTS, torchrun

SIZE = 16


class Shares:
    """All ranks shuffle alike, and each takes its part."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return SIZE // 2

    def __iter__(self):
        return iter(self.generator.permutation(SIZE)[dist.get_rank() :: 2].tolist())


class KnownToShare(Shares, data.DistributedSampler):
    def __init__(self):
        data.DistributedSampler.__init__(self, range(SIZE))
        Shares.__init__(self)


def of_rank_0(state):
    dist.broadcast_object_list(box := [state])
    return box[0]


def check_resumes(make, taken):
    """For the rest of the second epoch, and the third."""
    seed_all(dist.get_rank())
    list(loader := make())
    loop = iter(loader)
    list(itertools.islice(loop, taken))
    state = of_rank_0(loader.state_dict())
    expected = plain([*loop, *loader])
    seed_all(10 + dist.get_rank())
    (resumed := make()).load_state_dict(state)
    assert plain([batch for _ in range(1 + bool(taken)) for batch in resumed]) == expected


def check_refused(make, taken):
    list(itertools.islice(loader := make(), taken))
    make().load_state_dict(loader.state_dict())
    state = of_rank_0(loader.state_dict())
    if dist.get_rank():
        with pytest.raises(StateError, match=r"Save a state for each rank.*shared_state=True"):
            make().load_state_dict(state)


def keyed():
    options = {"sampler": data.DistributedSampler(range(SIZE)), "generator": torch.Generator().manual_seed(5)}
    return DataLoader(Calls(SIZE, draws), 2, num_workers=1, keyed=True, **options)


def check_a_generator_of_each_ranks_own_stays_so():
    generator = torch.Generator().manual_seed(dist.get_rank())
    list(loader := DataLoader(range(SIZE), 2, shuffle=True, generator=generator))
    loader.load_state_dict(of_rank_0(loader.state_dict()))
    order = torch.cat(list(loader)).tolist()
    assert (order == of_rank_0(order)) == (dist.get_rank() == 0)


def job():
    dist.init_process_group("gloo")
    for taken in (1, None):
        check_resumes(keyed, taken)
        check_resumes(lambda: DataLoader(range(SIZE), 2, sampler=KnownToShare()), taken)
        check_refused(lambda: DataLoader(range(SIZE), 2, sampler=Shares()), taken)
        check_resumes(lambda: DataLoader(range(SIZE), 2, sampler=Shares(), shared_state=True), taken)
        check_resumes(lambda: DataLoader(range(dist.get_rank(), SIZE, 2), 2), taken)
    check_refused(lambda: DataLoader(range(SIZE), 2, shuffle=True), 1)
    check_refused(lambda: DataLoader(StatefulStream(SIZE), 2), 1)
    check_a_generator_of_each_ranks_own_stays_so()
    dist.barrier()
    print("checked", flush=True)


@pytest.mark.slow
def test_rank_0s_state_serves_all_or_is_refused(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        f"import sys\nsys.path += {[str(TESTS), str(TESTS / 'loaders')]}\nfrom test_ranks import job\njob()"
    )
    assert torchrun(2, script).count("checked") == 2
