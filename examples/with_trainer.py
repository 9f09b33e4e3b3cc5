"""Hugging Face's Trainer, with gradient accumulation and checkpoints in the middle of an epoch.

torchrun --standalone --nproc-per-node 2 examples/with_trainer.py RUN [--resume RUN/checkpoint-3]
"""

import torch
from transformers import TrainingArguments

import pyloader
from pyloader.integrations.transformers import Trainer

from toy_job import arguments, log_batch, make_data


class Regression(torch.nn.Linear):
    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}


def to_inputs(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    log_batch(batch["id"])
    return {"x": batch["x"], "labels": batch["y"]}


options = arguments(__doc__)
settings = TrainingArguments(
    str(options.folder),
    per_device_train_batch_size=options.batch_size,
    gradient_accumulation_steps=2,
    num_train_epochs=options.epochs,
    learning_rate=0.1,
    save_steps=1,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    report_to=[],
)
with settings.main_process_first():
    data = make_data(options.folder)

torch.manual_seed(0)
loader = pyloader.Loader(data, options.batch_size, shuffle=True)
trainer = Trainer(model := Regression(8, 1), settings, train_dataset=loader, to_inputs=to_inputs)
trainer.train(resume_from_checkpoint=options.resume)
trainer.accelerator.print("weights", model.weight.tolist())
trainer.accelerator.end_training()
