"""Lightning on two ranks, with checkpoints in the middle of an epoch.

python examples/with_lightning.py RUN [--resume RUN/step-3]
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import pyloader

from toy_job import arguments, log_batch, make_data


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        log_batch(batch["id"])
        return torch.nn.functional.mse_loss(self.linear(batch["x"]), batch["y"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


options = arguments(__doc__)
torch.manual_seed(0)
# There are no ranks yet. The loader finds its own at its first len() or loop.
loader = pyloader.Loader(make_data(options.folder), options.batch_size, shuffle=True)
saving = ModelCheckpoint(
    options.folder, "step-{step}", auto_insert_metric_name=False, every_n_train_steps=1, save_top_k=-1
)
trainer = lightning.Trainer(
    devices=2, max_epochs=options.epochs, callbacks=[saving], logger=False, enable_progress_bar=False
)
trainer.fit(model := Regression(), loader, ckpt_path=options.resume and f"{options.resume}.ckpt")
trainer.print("weights", model.linear.weight.tolist())
