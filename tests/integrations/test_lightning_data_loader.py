"""Lightning resumes a `pyloader.DataLoader`."""

import itertools

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from pyloader import DataLoader, prefetch

from lightning_jobs import Recorder, fit_data_loader, fit_with, trainer_with
from own_code import Calls, StatefulStream, Stream

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=list(itertools.product(["generator", "distributed", "iterable"], [0, 1])), ids=str)
def data_loader(request):
    kind, workers = request.param

    def make():
        if kind == "iterable":
            return DataLoader(StatefulStream(10), 4, num_workers=workers)
        if kind == "generator":
            return DataLoader(range(11), 4, True, generator=torch.Generator().manual_seed(1), num_workers=workers)
        return DataLoader(range(20), 4, sampler=DistributedSampler(range(20), 2, 1), num_workers=workers)

    return make


@pytest.mark.parametrize(
    ("saving", "options"), [({"every_n_train_steps": 1}, {}), ({}, {}), ({}, {"limit_train_batches": 2})], ids=str
)
def test_a_data_loader_resumes_from_every_checkpoint(tmp_path, data_loader, saving, options):
    checkpoints = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    whole = fit_data_loader(data_loader(), checkpoints, **options)
    goes_on = options and isinstance(data_loader().dataset, Stream)  # Left early, it does not start over.
    assert goes_on or (len(whole), len(list(tmp_path.iterdir()))) == (6 if options else 9, 9 if saving else 3)
    for path in () if goes_on else sorted(tmp_path.iterdir()):
        assert fit_data_loader(data_loader(), resume=path, **options) == whole, path.name


@pytest.mark.parametrize("step", [1, 4, 5])
def test_a_data_loader_resumes_after_an_exception_and_after_max_steps(tmp_path, data_loader, step):
    whole = fit_data_loader(data_loader())
    with pytest.raises(RuntimeError, match="a bad step"):
        fit_data_loader(data_loader(), OnExceptionCheckpoint(tmp_path), fail_at=step)
    assert fit_data_loader(data_loader(), resume=tmp_path / "on_exception.ckpt") == whole
    fit_data_loader(data_loader(), saving := ModelCheckpoint(tmp_path), max_steps=step)
    assert fit_data_loader(data_loader(), resume=saving.best_model_path) == whole


def test_an_iterable_with_no_state_is_checkpointed_as_torchs_is(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)
    assert fit_data_loader(DataLoader(Stream(10), 4, num_workers=1), saving, max_steps=2) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]
    assert len(fit_data_loader(DataLoader(Stream(10), 4), resume=saving.best_model_path, max_steps=3)) == 3


UNSEEDED = {
    "shuffle": lambda: DataLoader(range(11), 4, shuffle=True),
    "draws in a worker": lambda: DataLoader(Calls(8, lambda i: i + torch.rand(())), 4, shuffle=True, num_workers=1),
    "weighted, in prefetch": lambda: prefetch(
        DataLoader(range(9), 4, sampler=WeightedRandomSampler([1] * 9, 8)), "cpu"
    ),
}


@pytest.mark.parametrize(("name", "reloads"), [*((name, 0) for name in UNSEEDED), ("shuffle", 1)])
def test_a_shuffle_with_no_generator_resumes_its_later_epochs(tmp_path, name, reloads):
    def run(seed, saving=None, resume=None):
        torch.manual_seed(seed)
        (model := Recorder()).train_dataloader = UNSEEDED[name]
        trainer_with(saving, reload_dataloaders_every_n_epochs=reloads).fit(model, ckpt_path=resume)
        return model.seen

    whole = run(0, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1))
    steps = len(whole) // 3
    assert run(0) == whole != run(1) and whole[:steps] != whole[steps : 2 * steps] != whole[2 * steps :]
    for step in (1, steps, steps + 1):
        assert run(1, resume=tmp_path / f"step={step}.ckpt") == whole, step


def test_a_shuffle_with_no_generator_resumes_after_an_exception_and_is_left_as_it_was(tmp_path):
    loader = UNSEEDED["shuffle"]()
    torch.manual_seed(0)
    whole = fit_data_loader(loader)
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="a bad step"):
        fit_data_loader(loader, OnExceptionCheckpoint(tmp_path), fail_at=4)
    assert loader.generator is loader.sampler.generator is None
    assert fit_data_loader(loader, resume=tmp_path / "on_exception.ckpt") == whole


def test_an_epoch_that_the_global_generator_shuffled_is_finished(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit_with("none", UNSEEDED["shuffle"](), saving, module=Recorder)
    assert fit_with("auto", UNSEEDED["shuffle"](), resume=tmp_path / "step=4.ckpt")[:6] == whole[:6]
