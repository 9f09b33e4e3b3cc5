"""Small Lightning jobs that record the batches that they train on."""

import lightning
import torch

from pyloader import Loader
from pyloader.integrations.lightning import ExactResume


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


def fit_data_loader(loader, saving=None, resume=None, fail_at=None, **options):
    trainer_with(saving, **options).fit(model := Recorder(fail_at), loader, ckpt_path=resume)
    return model.seen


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
