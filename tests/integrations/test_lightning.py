import itertools
import pickle

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DistributedSampler

from pyloader import Budget, DataLoader, Loader, StateError, UsageError, prefetch
from pyloader.integrations.lightning import ExactResume

from own_code import StatefulStream, Stream
from support import FRAMEWORKS, run_python, write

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


def trainer_with(*callbacks, package=lightning.pytorch, **options):
    callbacks = list(filter(None, callbacks))
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(one, package.callbacks.Checkpoint) for one in callbacks)
    options = {"accelerator": "cpu", "max_epochs": 3, "enable_checkpointing": saves, **quiet, **options}
    return package.Trainer(callbacks=callbacks, **options)


def fit(data, batch_size=4, resume=None, callback=None, fail_at=None, validates=False, **options):
    loaders = [Loader(data, batch_size, shuffle=True, device="cpu") for _ in range(1 + validates)]
    trainer_with(callback, **options).fit(model := Recorder(fail_at), *loaders, ckpt_path=resume)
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
            next(iter(loader)), next(iter(loader))

    on_train_start = on_train_epoch_start = look


def fit_real(datasets, mode, calls, callbacks=(), resume=None, **options):
    def make():
        return CombinedLoader([Loader(one, 4, shuffle=True, seed=3, device="cpu") for one in datasets], mode)

    trainer_with(*callbacks, **options).fit(model := Real(make, calls), ckpt_path=resume)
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


def test_a_data_loader_that_prefetch_hides_from_sharding_is_refused(monkeypatch):
    def fit_on_two_ranks(sampler=None, **options):
        trainer = trainer_with(max_epochs=1, **options)
        trainer.fit(model := Recorder(), prefetch(torch.utils.data.DataLoader(range(4), 2, sampler=sampler), "cpu"))
        return model.seen

    monkeypatch.setattr(lightning.Trainer, "world_size", 2)
    with pytest.raises(UsageError, match="cannot shard a DataLoader inside prefetch"):
        fit_on_two_ranks()
    assert fit_on_two_ranks(DistributedSampler(range(4), 2, 1, shuffle=False)) == [[1, 3]]
    assert fit_on_two_ranks(use_distributed_sampler=False) == [[0, 1], [2, 3]]


def test_ranks_that_share_a_model_must_share_their_batches(data, monkeypatch):
    monkeypatch.setattr(lightning.Trainer, "distributed_sampler_kwargs", {"num_replicas": 2, "rank": 1})
    monkeypatch.setattr(lightning.Trainer, "world_size", 4)
    with pytest.raises(UsageError, match="rank=1, world_size=2"):
        fit(data)


def fit_data_loader(loader, saving=None, resume=None, fail_at=None, **options):
    trainer_with(saving, **options).fit(model := Recorder(fail_at), loader, ckpt_path=resume)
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


class Estimating(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


def fit_with(how, loader, saving=None, resume=None, module=Estimating):
    """`how` says where the callback comes from. With "none", the checkpoints are those of a job that lacks it."""
    trainer = trainer_with(ExactResume() if how == "hand" else None, saving)
    if how == "none":
        trainer.callbacks = [one for one in trainer.callbacks if one.state_key != "ExactResume"]
    trainer.fit(model := module(), loader, ckpt_path=resume)
    assert sum(isinstance(one, ExactResume) for one in trainer.callbacks) == (how != "none")
    return model.seen


@pytest.mark.parametrize(("saved", "resumed"), [("hand", "auto"), ("auto", "hand"), ("none", "auto")])
def test_a_checkpoint_resumes_wherever_the_callback_came_from(long_and_short, tmp_path, saved, resumed):
    def make(batch_size=4):
        return Loader(long_and_short[0], batch_size, shuffle=True)

    unbroken = fit_with(saved, make(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3))
    for step in (3, 6, 9):
        assert fit_with(resumed, make(), resume=tmp_path / f"step={step}.ckpt") == unbroken
    if saved != "none":
        assert torch.load(tmp_path / "step=3.ckpt")["callbacks"]["ExactResume"] == {"global_batches": [4]}
        with pytest.raises(StateError, match="the global batch is now 2"):
            fit_with(resumed, make(2), resume=tmp_path / "step=3.ckpt")


@pytest.mark.parametrize("module", [Recorder, Estimating])
def test_a_budget_finishes_an_epoch_that_it_began_without_the_callback(tmp_path, module):
    data = write(tmp_path / "data", range(1, 31))

    def run(how, folder=None, resume=None):
        saving = folder and ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, every_n_train_steps=1)
        loader = Loader(data, Budget("value", 60, window=6), shuffle=True)
        return fit_with(how, loader, saving, resume and tmp_path / f"{resume}.ckpt", module)

    natural, before = Loader(data, Budget("value", 60, window=6), shuffle=True), run("none", "old")
    steps = len(natural)
    for step in (steps, steps + 5, steps - 3):
        resumed = run("auto", f"from {step}", f"old/step={step}")
        seen = list(itertools.chain(*resumed))
        assert [sorted(seen[start:][:30]) for start in range(0, 120, 30)] == [list(range(1, 31))] * 3 + [[]]
        assert resumed[:steps] == before[:steps]
    for later in (steps - 1, steps, steps + 2):
        assert run("auto", resume=f"from {step}/step={later}") == resumed


def test_a_loader_inside_prefetch_resumes(long_and_short, tmp_path):
    def make():
        return prefetch(Loader(long_and_short[0], 4, shuffle=True), "cpu")

    unbroken = fit_with("auto", make(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4))
    assert fit_with("auto", make(), resume=tmp_path / "step=8.ckpt") == unbroken


def test_pytorch_lightning_resumes_too(long_and_short, tmp_path):
    class Module(pytorch_lightning.LightningModule):
        training_step, on_save_checkpoint = Recorder.training_step, Recorder.on_save_checkpoint
        on_load_checkpoint, fail_at = Recorder.on_load_checkpoint, None

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 18
            return torch.optim.SGD(self.parameters())

    def run(saving=None, resume=None):
        trainer = pickle.loads(pickle.dumps(trainer_with(saving, package=pytorch_lightning)))  # As ddp_spawn does.
        model = Module()
        model.weight, model.seen = torch.nn.Parameter(torch.ones(())), []
        trainer.fit(model, Loader(long_and_short[0], 4, shuffle=True), ckpt_path=resume)
        return model.seen

    unbroken = run(
        pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4)
    )
    assert run(resume=tmp_path / "step=8.ckpt") == unbroken


def test_a_job_imports_pyloader_only_when_it_chooses_to(tmp_path):
    script = """
        import lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint

        class Module(lightning.LightningModule):
            def __init__(self, make):
                super().__init__()
                self.weight, self.seen, self.train_dataloader = torch.nn.Parameter(torch.ones(())), [], make

            def training_step(self, batch):
                self.seen.append(batch.tolist())

            def configure_optimizers(self):
                assert self.trainer.estimated_stepping_batches == 5
                return torch.optim.SGD(self.parameters())

        def fit(make, folder, resume=None):
            saving = ModelCheckpoint(f"{sys.argv[1]}/{folder}", "{step}", save_top_k=-1, every_n_train_steps=2)
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[saving])
            trainer.fit(model := Module(make), ckpt_path=resume)
            return model.seen

        def ours():
            import pyloader
            return pyloader.Loader(range(20), 4, shuffle=True, device="cpu")

        fit(lambda: torch.utils.data.DataLoader(range(20), 4), "other")
        assert "pyloader" not in sys.modules
        print("seen", fit(ours, "again", f"{sys.argv[1]}/step=2.ckpt"))
    """
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    unbroken = fit_data_loader(Loader(range(20), 4, shuffle=True), saving, max_epochs=1)
    assert f"seen {unbroken[2:]}" in run_python(script, tmp_path, imported=FRAMEWORKS).stdout
    assert "ExactResume" not in torch.load(tmp_path / "other" / "step=2.ckpt")["callbacks"]


def test_a_job_without_our_loaders_is_left_alone(tmp_path):
    found = []
    for how in ("auto", "none"):
        loader = torch.utils.data.DataLoader(range(10), 4)
        fit_with(how, loader, ModelCheckpoint(tmp_path / how, "{step}", save_top_k=-1, every_n_train_steps=2))
        saved = torch.load(path := tmp_path / how / "step=4.ckpt")
        found.append((fit_with(how, loader, resume=path), saved["loops"], list(saved["callbacks"])))
    assert found[0] == found[1]


def test_a_search_for_the_learning_rate_costs_no_samples(long_and_short, tmp_path):
    model, loader = Recorder(), Loader(long_and_short[0], 4, shuffle=True)
    model.lr = 0.1
    Tuner(trainer := trainer_with(default_root_dir=tmp_path)).lr_find(model, loader, num_training=4)
    trainer.fit(model, loader)
    assert model.seen == fit(long_and_short[0])


class Evaluating(Recorder):
    def __init__(self):
        super().__init__()
        self.loops = []

    def on_validation_epoch_start(self):
        self.loops.append([])

    def validation_step(self, batch):
        self.loops[-1] += batch.tolist()

    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    test_step = predict_step = validation_step


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("limit", [3, 6])
def test_each_evaluation_starts_at_the_beginning(long_and_short, shuffle, limit):
    limits = {f"limit_{stage}_batches": limit for stage in ("train", "val", "test", "predict")}
    trainer, model = trainer_with(max_epochs=1, val_check_interval=1, **limits), Evaluating()
    trained, held, fresh = (Loader(long_and_short[0], 4, shuffle=one) for one in (True, shuffle, shuffle))
    trainer.fit(model, trained, held)
    for run in (trainer.validate, trainer.test, trainer.test, trainer.predict):
        run(model, held)
    first, second = (torch.cat(list(fresh)).tolist()[: 4 * limit] for _ in range(2))
    assert model.loops == [first[:8], *[first] * limit, *[second] * 4]


def test_a_ragged_batch_is_weighed_by_its_rows(tmp_path):
    class Lengths(Recorder):
        def validation_step(self, batch):
            self.log("length", batch["tokens"].lengths.float().mean())

    data = write(tmp_path, ({"tokens": np.arange(1 + i)} for i in range(10)))
    assert trainer_with().validate(Lengths(), Loader(data, 4), verbose=False) == [{"length": 5.5}]
