import io
import itertools
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.elastic.utils import data as theirs
from torch.utils.data import DataLoader

import pyloader
from pyloader import ElasticDistributedSampler, ElasticSampler, Loader, StateError, UsageError, prefetch

from support import ids_of


def flat(batches):
    return [index for batch in batches for index in batch]


@pytest.mark.parametrize(("size", "replicas", "start"), [(10, 1, 0), (10, 3, 4), (1000, 4, 400), (7, 4, 3)])
def test_the_drop_in_sampler_equals_torchs(size, replicas, start):
    for rank, epoch in itertools.product(range(replicas), (0, 3)):
        arguments = range(size), replicas, rank, start
        pair = ElasticDistributedSampler(*arguments), theirs.ElasticDistributedSampler(*arguments)
        for sampler in pair:
            sampler.set_epoch(epoch)
        assert (list(pair[0]), len(pair[0])) == (list(pair[1]), len(pair[1]))


@pytest.mark.parametrize("arguments", [(range(5), 1, 0, 5), (range(5), 2, 2), (iter(()), 1, 0), (range(5),)])
def test_the_drop_in_sampler_raises_as_torchs_does(arguments):
    with pytest.raises(Exception) as expected:
        theirs.ElasticDistributedSampler(*arguments)
    with pytest.raises(expected.type) as found:
        ElasticDistributedSampler(*arguments)
    assert str(found.value) == str(expected.value)


def test_start_index_repeats_samples_as_the_docs_warn():
    seen = list(ElasticDistributedSampler(range(1000), 1, 0))[:400]
    assert len(set(seen) & set(ElasticDistributedSampler(range(1000), 1, 0, start_index=400))) == 228


def test_sampler_and_loader_share_order_and_state(records):
    options = {"shuffle": True, "seed": 9, "rank": 1, "world_size": 3}
    for subject in (records, 1003):
        sampler, loader = ElasticSampler(subject, 16, **options), Loader(records, 16, **options)
        for _ in range(2):
            assert list(sampler) == [batch["id"].tolist() for batch in loader] and len(sampler) == len(loader)
        next(iter(sampler))
        loader.load_state_dict(sampler.state_dict())
        sampler.load_state_dict(loader.state_dict())
        assert flat(sampler) == ids_of(loader) and loader.epoch == sampler.epoch == 3
    with pytest.raises(StateError, match="windowed"):
        sampler.load_state_dict(Loader(records, 1, shuffle=True, order="windowed").state_dict())


def test_a_state_fits_only_the_data_that_it_was_saved_on(records):
    state = ElasticSampler(records, 4).state_dict()
    assert state["dataset"] == records.identity
    with pytest.raises(StateError, match="of other data"):
        ElasticSampler(records.select(slice(None, None, -1)), 4).load_state_dict(state)


def test_a_subclass_is_sampled_by_its_own_length(records):
    class FirstTen(pyloader.Dataset):
        def __len__(self):
            return 10

    assert sorted(flat(ElasticSampler(FirstTen(records._provider.name), 4))) == list(range(10))


def test_a_mapped_dataset_keeps_its_identity_and_its_refusal(records):
    assert ElasticSampler(records.map(dict), 4).state_dict() == ElasticSampler(records, 4).state_dict()
    with pytest.raises(UsageError, match="give it to a Loader"):
        ElasticSampler(pyloader.mix([records, records], [1, 2]).map(dict), 4)


def test_take_40_on_4_ranks_and_resume_on_3():
    first = [ElasticSampler(100, 5, rank=rank, world_size=4) for rank in range(4)]
    seen = [i for sampler in first for batch in itertools.islice(sampler, 2) for i in batch]
    assert len(seen) == 40 and all(sampler.state_dict() == first[0].state_dict() for sampler in first)
    for rank in range(3):
        sampler = ElasticSampler(100, 5, rank=rank, world_size=3)
        sampler.load_state_dict(first[0].state_dict())
        seen += flat(sampler)
    assert sorted(seen) == list(range(100))


def test_steps_done_undoes_the_read_ahead_of_workers():
    sampler = ElasticSampler(40, 4)
    batches = DataLoader(range(40), batch_sampler=sampler, num_workers=2)
    for epoch in range(2):
        loop = iter(batches)
        states, seen = [sampler.state_dict(steps_done=0)], []
        for step, batch in enumerate(loop, 1):
            seen.append(batch.tolist())
            states.append(sampler.state_dict(steps_done=step))
        for step, state in enumerate(states):
            resumed = ElasticSampler(40, 4)
            resumed.load_state_dict(state)
            resumed.set_epoch(epoch)
            assert list(resumed) == seen[step:]
    with pytest.raises(UsageError, match="steps_done must be an integer from 0 to 10"):
        sampler.state_dict(steps_done=11)


def test_a_state_needs_steps_done_while_batches_are_drawn_ahead():
    sampler = ElasticSampler(40, 4)
    for step, _ in enumerate(DataLoader(range(40), batch_sampler=sampler, num_workers=2), 1):
        if step < 10:
            with pytest.raises(UsageError, match="steps_done"):
                sampler.state_dict()
    assert sampler.state_dict()["position"] == 40
    for step, _ in enumerate(DataLoader(range(40), batch_sampler=sampler), 1):
        assert sampler.state_dict()["position"] == 4 * step
    next(loop := iter(prefetch(DataLoader(range(40), batch_sampler=sampler), "cpu")))
    with pytest.raises(UsageError, match="steps_done"):
        sampler.state_dict()
    loop.close()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("kind", [DataLoader, pyloader.DataLoader])
def test_after_a_break_the_sampler_goes_on_where_the_user_was(kind, options):
    batches, whole = kind(range(80), batch_sampler=ElasticSampler(80, 4), **options), list(ElasticSampler(80, 4))
    seen = [batch.tolist() for steps in (1, 3, 2, 99) for batch in itertools.islice(batches, steps)]
    assert seen == whole[:1] + whole


@pytest.mark.parametrize(
    ("size", "batch_size", "paddings"), [(2, 4, [0, 0, 1, 1]), (5, 1, [0, 1, 1, 1]), (17, 4, [0] * 4)]
)
def test_padding(size, batch_size, paddings):
    samplers = [ElasticSampler(size, batch_size, rank=rank, world_size=4) for rank in range(4)]
    assert [sampler.padding for sampler in samplers] == paddings
    real = [i for sampler in samplers for i in flat(sampler)[: -sampler.padding or None]]
    assert sorted(real) == list(range(size))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("order", ["striped", "windowed"])
def test_the_state_survives_every_way_of_saving(records, tmp_path, order):
    loader = Loader(records, 10, shuffle=True, seed=2**64 - 1, order=order, lanes=4)
    next(iter(loader))
    state, fresh = loader.state_dict(), Loader(records, 3, shuffle=True)
    torch.save(state, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == json.loads(json.dumps(state)) == state
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": fresh}, checkpoint_id=tmp_path)
    assert fresh.state_dict() == state
    with pytest.raises(StateError, match="4 lanes"):
        Loader(records, 3, shuffle=True, lanes=8).load_state_dict(state)
