"""The callback comes by itself or by hand, and leaves other jobs alone."""

import itertools
import pickle

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from pyloader import Budget, Loader, StateError

from lightning_jobs import Estimating, Recorder, fit_data_loader, fit_with, trainer_with
from support import FRAMEWORKS, run_python, write

pytestmark = pytest.mark.filterwarnings("ignore")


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
