"""Run by torchrun: our `DataLoader` under Accelerate and Lightning, beside torch's, and resumed from rank 0's state."""

import sys
import warnings
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import pyloader

FOLDER = Path(sys.argv[1])


class Numbers(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 21))


def under_accelerate():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = accelerator.prepare(torch.nn.Linear(1, 1))

    def steps(loader):
        for batch in loader:
            with accelerator.accumulate(model):
                yield batch.tolist(), accelerator.sync_gradients, accelerator.gather_for_metrics(batch).tolist()

    def prepared(kind, dataset, seed=0, **options):
        torch.manual_seed(seed + accelerator.process_index)
        return pyloader.prepare(kind(dataset, 2, num_workers=1, **options), accelerator=accelerator)

    ours, theirs = (
        prepared(kind, range(21), shuffle=True) for kind in (pyloader.DataLoader, torch.utils.data.DataLoader)
    )
    assert type(ours) is pyloader.DataLoader and len(ours) == len(theirs) == 6
    for _ in range(2):
        found = list(steps(ours))
        assert found == list(steps(theirs)) and sorted(i for *_, all_ in found for i in all_) == list(range(21))
    stream = prepared(pyloader.DataLoader, Numbers())
    for first in (0, 100):
        found = list(steps(stream))
        assert [i for *_, all_ in found for i in all_][:21] == list(range(first, first + 21)) and found[-1][1]

    accelerator.register_for_checkpointing(ours)
    loop = iter(ours)
    next(loop), accelerator.save_state(FOLDER / "accelerate"), accelerator.wait_for_everyone()
    rest = [batch.tolist() for batch in (*loop, *ours)]
    accelerator._custom_objects[0] = resumed = prepared(pyloader.DataLoader, range(21), 7, shuffle=True)
    accelerator.load_state(FOLDER / "accelerate")
    assert [batch.tolist() for batch in (*resumed, *resumed)] == rest


class Recorder(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.weight, self.seen, self.kind = torch.nn.Parameter(torch.ones(())), [], kind

    def train_dataloader(self):
        options = {"keyed": True, "ahead_bytes": 10**6} if self.kind is pyloader.DataLoader else {}
        return self.kind(range(20), 4, shuffle=True, num_workers=1, **options)

    def training_step(self, batch):
        loader = self.trainer.train_dataloader
        assert type(loader) is self.kind and getattr(loader, "keyed", True)
        self.seen.append(batch.tolist())
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def under_lightning():
    def fit(kind, hook=True, resume=None, saves=False):
        saving = [ModelCheckpoint(FOLDER / "lightning", "{step}", save_top_k=-1, every_n_train_steps=1)] * saves
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=3,
            callbacks=saving,
            enable_checkpointing=saves,
            **quiet,
        )
        model = Recorder(kind)
        trainer.fit(model, *[] if hook else [model.train_dataloader()], ckpt_path=resume)
        return model.seen

    whole = fit(torch.utils.data.DataLoader)
    assert fit(pyloader.DataLoader, hook=False) == whole
    assert fit(pyloader.DataLoader, saves=True) == whole and len(whole) == 9
    for step in (3, 4):
        assert fit(pyloader.DataLoader, resume=FOLDER / "lightning" / f"step={step}.ckpt") == whole[step:], step


warnings.filterwarnings("error", "rank . is given")
under_accelerate()
under_lightning()
print("passed")
