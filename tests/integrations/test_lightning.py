import itertools

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DistributedSampler

from pyloader import Budget, DataLoader, Loader, StateError, UsageError
from pyloader.integrations.lightning import ExactResume

from own_code import StatefulStream, Stream
from support import write

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.weight, self.seen, self.fail_at = torch.nn.Parameter(torch.ones(())), [], fail_at

    def training_step(self, batch):
        if len(self.seen) == self.fail_at:
            raise RuntimeError("a bad step")
        self.seen.append(batch.tolist())
        return self.weight * batch.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = list(self.seen)

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


def fit(data, batch_size=4, resume=None, callback=None, fail_at=None, validates=False, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[ExactResume(), *[callback] * bool(callback)],
        enable_checkpointing=bool(callback),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loaders = [Loader(data, batch_size, shuffle=True, device="cpu") for _ in range(1 + validates)]
    trainer.fit(model := Recorder(fail_at), *loaders, ckpt_path=resume)
    return model.seen


@pytest.fixture(scope="module", params=[12, 14])
def data(tmp_path_factory, request):
    return write(tmp_path_factory.mktemp("data"), range(request.param))


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"validates": True}),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 3}),
        ({}, {}),
        ({"save_on_train_epoch_end": False}, {"validates": True, "val_check_interval": 1}),
    ],
    ids=["steps", "steps and validation", "accumulation", "epochs", "after each validation"],
)
def test_every_checkpoint_resumes_exactly(data, tmp_path, saving, options):
    unbroken = fit(data, callback=ModelCheckpoint(tmp_path, save_top_k=-1, **saving), **options)
    paths = sorted(tmp_path.iterdir())
    assert len(paths) >= 3
    for path in paths:
        assert fit(data, resume=path, **options) == unbroken, path.name


@pytest.mark.parametrize("step", [1, 2, 3, 4, 5])
def test_a_checkpoint_saved_in_the_middle_of_a_step(data, tmp_path, step):
    with pytest.raises(RuntimeError, match="a bad step"):
        fit(data, callback=OnExceptionCheckpoint(tmp_path), fail_at=step)
    assert fit(data, resume=tmp_path / "on_exception.ckpt") == fit(data)


@pytest.mark.parametrize("batch_size", [2, 5])
def test_another_global_batch(data, tmp_path, batch_size):
    unbroken = fit(data, callback=ModelCheckpoint(tmp_path / "steps", "{step}", save_top_k=-1, every_n_train_steps=1))
    with pytest.raises(
        StateError, match=f"2 batches of 4 samples into an epoch, and the global batch is now {batch_size}"
    ):
        fit(data, batch_size, tmp_path / "steps" / "step=2.ckpt")
    fit(data, callback=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    for path in (tmp_path / "epoch=0.ckpt", tmp_path / "steps" / f"step={len(unbroken) // 3}.ckpt"):
        assert [i for batch in fit(data, batch_size, path) for i in batch] == [i for batch in unbroken for i in batch]


class Real(Recorder):
    """It makes the calls that real modules make."""

    def __init__(self, make, calls):
        super().__init__()
        self.make, self.calls = make, calls

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        self.seen.append([part if part is None else part.tolist() for part in batch])
        return self.weight * 0

    def configure_optimizers(self):
        if "estimate" in self.calls:
            assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()

    def look(self):
        for loader in self.trainer.train_dataloader if "look" in self.calls else ():
            next(iter(loader))

    on_train_start = on_train_epoch_start = look


def fit_real(datasets, mode, calls, callbacks=(), resume=None, **options):
    def make():
        return CombinedLoader([Loader(one, 4, shuffle=True, seed=3, device="cpu") for one in datasets], mode)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": "cpu", "max_epochs": 3, "enable_checkpointing": bool(callbacks), **quiet, **options}
    lightning.Trainer(callbacks=[ExactResume(), *callbacks], **options).fit(
        model := Real(make, calls), ckpt_path=resume
    )
    return model.seen


@pytest.fixture(scope="module")
def long_and_short(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("data"), range(size)) for size in (24, 8, 14)]


@pytest.mark.parametrize(
    "count, mode, calls, options",
    [
        (1, "max_size_cycle", "estimate", {}),
        (1, "max_size_cycle", "estimate look", {"limit_train_batches": 4}),
        (2, "max_size_cycle", "", {}),
        (3, "max_size_cycle", "estimate look", {}),
        (3, "max_size_cycle", "estimate", {"reload_dataloaders_every_n_epochs": 1}),
        (3, "max_size_cycle", "", {"limit_train_batches": 5, "accumulate_grad_batches": 2}),
        (3, "max_size", "estimate", {}),
        (3, "min_size", "look", {}),
    ],
    ids=str,
)
def test_real_modules_resume_at_every_step(long_and_short, tmp_path, count, mode, calls, options):
    run = long_and_short[:count], mode, calls
    unbroken = fit_real(*run, [ModelCheckpoint(tmp_path, save_top_k=-1, every_n_train_steps=1)], **options)
    paths = sorted(tmp_path.iterdir())
    assert len(paths) >= 6
    for path in paths:
        assert fit_real(*run, resume=path, **options) == unbroken, path.name


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"])
def test_a_run_that_max_steps_ended_goes_on(long_and_short, tmp_path, saving):
    run = long_and_short[:2], "max_size_cycle", "estimate"
    unbroken = fit_real(*run)
    for steps in range(1, 13):
        fit_real(*run, [saver := ModelCheckpoint(tmp_path / str(steps), **saving)], max_steps=steps)
        assert fit_real(*run, resume=saver.best_model_path) == unbroken, steps


def test_ranks_that_share_a_model_must_share_their_batches(data, monkeypatch):
    monkeypatch.setattr(lightning.Trainer, "distributed_sampler_kwargs", {"num_replicas": 2, "rank": 1})
    monkeypatch.setattr(lightning.Trainer, "world_size", 4)
    with pytest.raises(UsageError, match="rank=1, world_size=2"):
        fit(data)


def fit_data_loader(loader, saving=None, resume=None, exact=False, fail_at=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[*[ExactResume()] * exact, *[saving] * bool(saving)],
        enable_checkpointing=bool(saving),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 3, **options},
    )
    trainer.fit(model := Recorder(fail_at), loader, ckpt_path=resume)
    return model.seen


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
    whole = fit_data_loader(data_loader(), checkpoints, exact=True, **options)
    goes_on = options and isinstance(data_loader().dataset, Stream)  # Left early, it does not start over.
    assert goes_on or (len(whole), len(list(tmp_path.iterdir()))) == (6 if options else 9, 9 if saving else 3)
    for path in () if goes_on else sorted(tmp_path.iterdir()):
        assert fit_data_loader(data_loader(), resume=path, exact=True, **options) == whole, path.name


@pytest.mark.parametrize("step", [1, 4, 5])
def test_a_data_loader_resumes_after_an_exception_and_after_max_steps(tmp_path, data_loader, step):
    whole = fit_data_loader(data_loader())
    with pytest.raises(RuntimeError, match="a bad step"):
        fit_data_loader(data_loader(), OnExceptionCheckpoint(tmp_path), exact=True, fail_at=step)
    assert fit_data_loader(data_loader(), resume=tmp_path / "on_exception.ckpt", exact=True) == whole
    fit_data_loader(data_loader(), saving := ModelCheckpoint(tmp_path), exact=True, max_steps=step)
    assert fit_data_loader(data_loader(), resume=saving.best_model_path, exact=True) == whole


def test_an_iterable_with_no_state_is_checkpointed_as_torchs_is(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)
    assert fit_data_loader(DataLoader(Stream(10), 4, num_workers=1), saving, max_steps=2) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]
    assert len(fit_data_loader(DataLoader(Stream(10), 4), resume=saving.best_model_path, max_steps=3)) == 3


def test_a_budget_trains_whole_epochs_and_resumes_exactly(tmp_path):
    data, budget = write(tmp_path / "data", range(1, 31)), Budget("value", 70, window=6)
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
    natural = Loader(data, budget, shuffle=True)
    assert len({sum(1 for _ in natural) for _ in range(3)}) > 1
    unbroken = fit(data, budget, callback=saving, validates=True)
    seen = list(itertools.chain(*unbroken))
    assert [sorted(seen[start:][:30]) for start in range(0, 120, 30)] == [list(range(1, 31))] * 3 + [[]]
    for path in sorted(tmp_path.glob("*.ckpt")):
        assert fit(data, budget, resume=path, validates=True) == unbroken
