"""Run by torchrun: `prepare` with an `Accelerator`. It prints a line for each check, and goes on after a failure."""

import copy
import itertools
import random
import shutil
import sys
import tempfile
import traceback

import datasets
import pyarrow as pa
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import GradientState
from accelerate.utils import broadcast_object_list, gather_object
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DistributedSampler, IterableDataset, Subset

import pyloader
from pyloader import Budget, ElasticSampler, Loader, StateError, UsageError
from pyloader.integrations.accelerate import once_per_step
from pyloader.transforms import Pad

RANK = Accelerator(cpu=True).process_index
KINDS = pyloader.DataLoader, torch.utils.data.DataLoader


def new_accelerator(**configuration):
    GradientState().dataloader_references = [None]  # As in a new process.
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))


def table(size):
    return pa.table({"id": range(size), "tokens": [[i] * (1 + i % 7) for i in range(size)]})


def numbers(size, batch_size, **options):
    return Loader(table(size), batch_size, columns=["id"], **options)


def ids(batch):
    return batch["id"] if isinstance(batch, dict) else batch


def own_ids(batches):
    return [i for batch in batches for i in ids(batch).tolist()]


def all_ids(batches):
    return sorted(gather_object(own_ids(batches)))


def gathered(accelerator, loader):
    return [i for batch in loader for i in accelerator.gather_for_metrics(ids(batch)).tolist()]


def of_rank_0(value):
    return broadcast_object_list([value])[0]


def optimizer_and_scheduler():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 10)


def advances(optimizer, scheduler, loader, between=()):
    """In each of the first three steps."""
    found = []
    for _ in itertools.islice(loader, 3):
        before = scheduler.scheduler.last_epoch
        optimizer.step(), scheduler.step()
        found.append(scheduler.scheduler.last_epoch - before)
        next(iter(between), None)
    return found


def a_scheduler_follows_the_loader_that_is_trained_from():
    for make, each_step in [
        (lambda: numbers(40, 2), 1),
        (lambda: KINDS[1](range(40), batch_sampler=ElasticSampler(40, 2)), 1),
        *((lambda kind=kind: kind(range(40), 2, sampler=DistributedSampler(range(40))), 1) for kind in KINDS),
        *((lambda kind=kind: kind(range(40), 2), 2) for kind in KINDS),
    ]:
        for others in ([], [numbers(8, 2)], [KINDS[1](range(8), 2)]):
            objects = pyloader.prepare(*optimizer_and_scheduler(), make(), *others, accelerator=new_accelerator())
            assert advances(*objects) == [each_step] * 3
        accelerator = new_accelerator()
        first = accelerator.prepare(*optimizer_and_scheduler())
        loader = pyloader.prepare(make(), accelerator=accelerator)
        assert advances(*first, loader) == [each_step] * 3
        assert advances(*accelerator.prepare(*optimizer_and_scheduler()), loader) == [each_step] * 3
        optimizer, scheduler, loader = pyloader.prepare(
            *optimizer_and_scheduler(), make(), accelerator=new_accelerator()
        )
        optimizer.step(), scheduler.step()
        assert scheduler.scheduler.last_epoch == each_step
        assert advances(optimizer, once_per_step(scheduler), loader) == [1] * 3


def metrics_count_each_sample_once():
    accelerator = new_accelerator()
    for size, batch_size in (37, 4), (37, 1), (33, 4), (1, 4):
        rows = range(size)
        for loader in (
            numbers(size, batch_size),
            numbers(size, batch_size, pad_last=True),
            Loader(table(size), Budget("tokens", 7 * batch_size), transforms={"tokens": Pad(0)}),
            pyloader.prefetch(numbers(size, batch_size, pad_last=True)),
            *(kind(rows, batch_sampler=ElasticSampler(size, batch_size)) for kind in KINDS),
            *(kind(rows, batch_size, sampler=DistributedSampler(rows)) for kind in KINDS),
            *(kind(rows, batch_size) for kind in KINDS),
        ):
            found = gathered(accelerator, pyloader.prepare(loader, accelerator=accelerator))
            assert sorted(found) == list(rows), (size, batch_size, loader, found)
    loader = pyloader.prepare(numbers(37, 4), accelerator=accelerator)
    assert gathered(accelerator, loader) == all_ids(loader) == list(range(37))
    assert sorted(accelerator.gather_for_metrics(torch.tensor(own_ids(loader))).tolist()) == list(range(37))
    other, found = accelerator.prepare(KINDS[1](range(8))), []
    for batch in loader:
        found += accelerator.gather_for_metrics(batch["id"]).tolist()
        next(iter(other))
    assert found == list(range(37))


def metrics_of_other_shapes():
    accelerator = new_accelerator()

    def gather(results):
        return accelerator.gather_for_metrics(results)

    for options, size in itertools.product(({}, {"pad_last": True}), (37, 33)):
        names, fields, masked, losses = [], [], [], []
        for batch in pyloader.prepare(numbers(size, 4, mask_key="real", **options), accelerator=accelerator):
            names += gather([f"n{i}" for i in batch["id"].tolist()])
            fields += gather({"id": batch["id"], "name": list(map(str, batch["id"].tolist()))})["name"]
            values, real = gather((batch["id"], batch["real"]))
            masked += values[real].tolist()
            losses += gather(torch.tensor(0.5).repeat(4)).tolist()
        assert masked == [int(name[1:]) for name in names] == list(map(int, fields)) == list(range(size))
        assert len(losses) == size
    loader = pyloader.prepare(Loader(table(8), 2, transforms={"tokens": Pad(0)}), accelerator=accelerator)
    for batch in loader:
        with pytest.raises(UsageError, match="pad_across_processes"):
            gather(batch["tokens"])
        assert len(gather(accelerator.pad_across_processes(batch["tokens"], dim=1))) == 4
        assert gather(torch.tensor(RANK)).tolist() == [0, 1]


class OneIsBad:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 5:
            raise pyloader.CorruptDataError("bad")
        return index


def metrics_leave_out_the_filler_of_a_skipped_row():
    accelerator = new_accelerator()
    loader = pyloader.prepare(Loader(OneIsBad(), 2, on_error="skip"), accelerator=accelerator)
    assert gathered(accelerator, loader) == [i for i in range(16) if i != 5]


def a_shuffle_resumes_at_the_end_of_an_epoch():
    def prepared(seed):
        torch.manual_seed(seed + RANK)
        return pyloader.prepare(pyloader.DataLoader(range(48), 4, shuffle=True), accelerator=new_accelerator())

    loader = prepared(0)
    states = [[loader.state_dict() for _ in loader][-1], loader.state_dict()]
    following = own_ids(loader), own_ids(loader)
    assert sorted(gather_object(following[0])) == list(range(48))
    for state in of_rank_0(states):
        (resumed := prepared(7)).load_state_dict(state)
        assert (own_ids(resumed), own_ids(resumed)) == following


def the_option_for_stateful_loaders_saves_ours():
    folder = of_rank_0(tempfile.mkdtemp() if RANK == 0 else None)
    for make in (lambda: pyloader.DataLoader(range(48), 4, shuffle=True), lambda: numbers(48, 4, shuffle=True)):
        accelerator = new_accelerator(use_stateful_dataloader=True)
        loop = iter(pyloader.prepare(make(), accelerator=accelerator))
        next(loop), next(loop)
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        rest = own_ids(loop)
        accelerator = new_accelerator(use_stateful_dataloader=True)
        resumed = pyloader.prepare(make(), accelerator=accelerator)
        accelerator.load_state(folder)
        with pytest.raises(UsageError, match="skip_first_batches"):
            list(accelerator.skip_first_batches(resumed, 2))
        assert own_ids(resumed) == rest and len(rest) == 16
        accelerator.wait_for_everyone()
    shutil.rmtree(folder, ignore_errors=True)


class Shuffles(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(random.Random(RANK).sample(range(self.size), self.size))


def a_stream_that_shuffles_gives_each_sample_once():
    for size, drop_last, split in itertools.product((32, 10, 9, 14), (False, True), (False, True)):
        accelerator = new_accelerator(split_batches=split)
        ours, theirs = (
            pyloader.prepare(kind(Shuffles(size), 4, drop_last=drop_last), accelerator=accelerator) for kind in KINDS
        )
        expected = gathered(accelerator, theirs)
        assert gathered(accelerator, ours) == expected and len(set(expected)) == len(expected)
        ends = [accelerator.gradient_state.end_of_dataloader for _ in ours]
        assert ends == [False] * (len(theirs) - 1) + [True] and len(ours) == len(theirs)
        assert size == 9 or all_ids(ours) == sorted(expected)
    assert not hasattr(ours, "load_state_dict")


class EpochSampler(IterableDataset):
    """Its state holds its place in an epoch, and the epoch is set from outside."""

    number = start = taken = 0

    def set_epoch(self, epoch):
        self.number = epoch

    def __iter__(self):
        self.taken, self.start = self.start, 0
        for index in random.Random(self.number).sample(range(32), 32)[self.taken :]:
            self.taken += 1
            yield 100 * self.number + index

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.start = state["taken"]


def hugging_face_stream():
    return datasets.Dataset.from_dict({"id": range(32)}).to_iterable_dataset(4)


def a_stream_resumes_in_any_epoch():
    def prepared(make, workers):
        loader = pyloader.DataLoader(make(), 4, num_workers=workers)
        return pyloader.prepare(loader, accelerator=new_accelerator())

    for make, workers in (EpochSampler, 0), (EpochSampler, 1), (hugging_face_stream, 0):
        loader = prepared(make, workers)
        steps = [(ids(batch).tolist(), loader.state_dict()) for _ in range(3) for batch in loader]
        whole = [i for batch, _ in steps for i in batch]
        assert sorted(i % 100 for i in gather_object(whole[16:32])) == list(range(32))
        assert make is not EpochSampler or [i // 100 for i in whole] == [0] * 16 + [1] * 16 + [2] * 16
        for done in (4, 6) if workers else range(1, 9):
            (resumed := prepared(make, workers)).load_state_dict(of_rank_0(steps[done - 1][1]))
            assert own_ids(itertools.chain(*[resumed] * (3 - done // 4))) == whole[4 * done :], (make, done)
    for done, epoch, rest in (6, 1, whole[24:32]), (6, 2, whole[32:]), (8, 1, []):
        (resumed := prepared(make, 0)).load_state_dict(steps[done - 1][1])  # Each rank's own.
        resumed.set_epoch(epoch)
        assert own_ids(resumed) == rest, (done, epoch)
    next(loop := iter(resumed := prepared(make, 0)))
    resumed.load_state_dict(of_rank_0(steps[5][1]))
    assert own_ids(loop) == whole[24:32] and resumed.state_dict()["epoch"] == 2

    each_reads = pyloader.prepare(pyloader.DataLoader(make(), 4), accelerator=new_accelerator(dispatch_batches=False))
    steps = [(own_ids([batch]), each_reads.state_dict()) for _ in range(2) for batch in each_reads]
    with pytest.raises(StateError, match="dispatch_batches=False"):
        resumed.load_state_dict(steps[5][1])
    resumed = pyloader.prepare(pyloader.DataLoader(make(), 4), accelerator=new_accelerator(dispatch_batches=False))
    resumed.load_state_dict(steps[5][1])
    assert own_ids(resumed) == steps[6][0] + steps[7][0]


class OwnShare(torch.utils.data.Sampler):
    def __init__(self):
        self.rank, self.world_size = RANK, 2

    def __iter__(self):
        return iter(range(self.rank, 32, self.world_size))


def sharded_data_is_not_sharded_again():
    accelerator = new_accelerator()
    rows = datasets.Dataset.from_dict({"id": range(32)})
    for kind in KINDS:
        for make in (
            lambda kind: kind(range(32), 4, sampler=OwnShare()),
            lambda kind: kind(range(32), 4, sampler=range(RANK, 32, 2)),
            lambda kind: kind(Subset(range(32), range(RANK, 32, 2)), 4),
            lambda kind: kind(split_dataset_by_node(rows, RANK, 2), 4),
            lambda kind: kind(split_dataset_by_node(rows.to_iterable_dataset(4), RANK, 2), 4),
        ):
            with pytest.raises(UsageError, match="sharded=True"):
                pyloader.prepare(make(kind), accelerator=accelerator)
            assert all_ids(pyloader.prepare(make(kind), accelerator=accelerator, sharded=True)) == list(range(32))
        known = pyloader.prepare(kind(range(32), 4, sampler=DistributedSampler(range(32))), accelerator=accelerator)
        assert all_ids(known) == list(range(32)) and own_ids(known) != own_ids(known)
        whole = Shuffles(32)
        whole.world_size = 2
        assert all_ids(pyloader.prepare(kind(whole, 4), accelerator=accelerator, sharded=False)) == list(range(32))
        once = pyloader.prepare(kind(rows, 4, shuffle=True), accelerator=accelerator)
        for again in (pyloader.prepare(once, accelerator=accelerator), accelerator.prepare(once)):
            assert all_ids(again) == list(range(32))
    shuffles = KINDS[1](range(32), 4, sampler=DistributedSampler(range(32), num_replicas=1, rank=0))
    assert all_ids(pyloader.prepare(shuffles, accelerator=accelerator)) == list(range(32))


def accelerates_own_prepare_refuses_our_loaders():
    accelerator = new_accelerator()
    sharded = pyloader.DataLoader(range(8), sampler=DistributedSampler(range(8)))
    for loader in (numbers(8, 2), pyloader.prefetch(sharded), copy.copy(sharded)):
        with pytest.raises(UsageError, match=r"Call pyloader\.prepare"):
            accelerator.prepare(loader)
        assert accelerator.prepare(pyloader.prepare(loader, accelerator=accelerator)) is loader
    with pytest.raises(UsageError, match="inside prefetch cannot be sharded"):
        pyloader.prepare(own := pyloader.prefetch(KINDS[1](range(RANK, 8, 2))), accelerator=accelerator)
    assert all_ids(pyloader.prepare(own, accelerator=accelerator, sharded=True)) == list(range(8))
    with pytest.raises(UsageError, match="lose keyed=True"):
        accelerator.prepare(keyed := pyloader.DataLoader(range(8), keyed=True))
    assert all_ids(pyloader.prepare(keyed, accelerator=accelerator)) == list(range(8))


def prefetch_of_a_prepared_loader_keeps_the_last_batch_last():
    accelerator = new_accelerator()
    for loader in (KINDS[1](range(37), 4), numbers(37, 4, pad_last=True)):
        batches = pyloader.prefetch(pyloader.prepare(loader, accelerator=accelerator), depth=8)
        assert gathered(accelerator, batches) == list(range(37))


def prefetch_is_rolled_back_however_far_each_rank_has_read():
    for shuffle in (True, False):
        batches = pyloader.prefetch(numbers(40, 2, shuffle=shuffle), depth=1 + 15 * RANK)
        plain = numbers(40, 2, shuffle=shuffle)
        counts = 1, 1, 1, 3, 2, 99, 8, 99
        found, expected = ([own_ids(itertools.islice(one, count)) for count in counts] for one in (batches, plain))
        assert found == expected


for name in sys.argv[1:]:
    try:
        globals()[name]()
    except (Exception, pytest.fail.Exception):
        print(f"rank {RANK} failed {name}\n{traceback.format_exc()}", end="", flush=True)
    else:
        print(f"rank {RANK} passed {name}\n", end="", flush=True)
