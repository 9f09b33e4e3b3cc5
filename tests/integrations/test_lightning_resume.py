"""Lightning resumes a `Loader` where an unbroken run has it."""

import itertools

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader

from pyloader import Budget, Loader, StateError, prefetch

from lightning_jobs import Recorder, fit, fit_with, trainer_with
from support import write

pytestmark = pytest.mark.filterwarnings("ignore")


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
            next(iter(loader)), next(iter(loader))

    on_train_start = on_train_epoch_start = look


def fit_real(datasets, mode, calls, callbacks=(), resume=None, **options):
    def make():
        return CombinedLoader([Loader(one, 4, shuffle=True, seed=3, device="cpu") for one in datasets], mode)

    trainer_with(*callbacks, **options).fit(model := Real(make, calls), ckpt_path=resume)
    return model.seen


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
    assert len(paths) >= 6 and unbroken == fit_real(*run[:2], "", **options)
    for path in paths:
        assert fit_real(*run, resume=path, **options) == unbroken, path.name


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"])
def test_a_run_that_max_steps_ended_goes_on(long_and_short, tmp_path, saving):
    run = long_and_short[:2], "max_size_cycle", "estimate"
    unbroken = fit_real(*run)
    for steps in range(1, 13):
        fit_real(*run, [saver := ModelCheckpoint(tmp_path / str(steps), **saving)], max_steps=steps)
        assert fit_real(*run, resume=saver.best_model_path) == unbroken, steps


def test_a_budget_trains_whole_epochs_and_resumes_exactly(tmp_path):
    data, budget = write(tmp_path / "data", range(1, 31)), Budget("value", 60, window=6)
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
    natural = Loader(data, budget, shuffle=True)
    first, *later = (sum(1 for _ in natural) for _ in range(3))
    assert first < max(later)
    unbroken = fit(data, budget, callback=saving, validates=True)
    seen = list(itertools.chain(*unbroken))
    assert [sorted(seen[start:][:30]) for start in range(0, 120, 30)] == [list(range(1, 31))] * 3 + [[]]
    for path in sorted(tmp_path.glob("*.ckpt")):
        assert fit(data, budget, resume=path, validates=True) == unbroken


def test_a_loader_inside_prefetch_resumes(long_and_short, tmp_path):
    def make():
        return prefetch(Loader(long_and_short[0], 4, shuffle=True), "cpu")

    unbroken = fit_with("auto", make(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4))
    assert fit_with("auto", make(), resume=tmp_path / "step=8.ckpt") == unbroken


def test_a_search_for_the_learning_rate_costs_no_samples(long_and_short, tmp_path):
    model, loader = Recorder(), Loader(long_and_short[0], 4, shuffle=True)
    model.lr = 0.1
    Tuner(trainer := trainer_with(default_root_dir=tmp_path)).lr_find(model, loader, num_training=4)
    trainer.fit(model, loader)
    assert model.seen == fit(long_and_short[0])
