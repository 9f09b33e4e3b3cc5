"""Accelerate, with gradient accumulation, a scheduler, and checkpoints in the middle of an epoch.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py RUN [--resume RUN/step-3]
"""

import math

import torch
from accelerate import Accelerator

import pyloader

from toy_job import arguments, log_batch, make_data

options = arguments(__doc__)
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
with accelerator.main_process_first():
    data = make_data(options.folder)

torch.manual_seed(0)
loader = pyloader.Loader(data, options.batch_size, shuffle=True)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
steps = options.epochs * math.ceil(len(loader) / accelerator.gradient_accumulation_steps)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
model, optimizer, loader, scheduler = pyloader.prepare(model, optimizer, loader, scheduler, accelerator=accelerator)

accelerator.register_for_checkpointing(loader)
if options.resume:
    accelerator.load_state(options.resume)

for _ in range(loader.epoch, options.epochs):
    for batch in loader:
        log_batch(batch["id"])
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:  # Between two windows, no gradient is pending.
            accelerator.save_state(options.folder / f"step-{scheduler.scheduler.last_epoch}")

accelerator.print("weights", accelerator.unwrap_model(model).weight.tolist())
accelerator.end_training()
