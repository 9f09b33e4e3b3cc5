"""Keeps a `Loader` in step with Lightning's own count of batches."""

from __future__ import annotations

from typing import Any

from pyloader.errors import StateError
from pyloader.run.loader import Loader

try:
    from lightning.pytorch import Callback
except ImportError:
    from pytorch_lightning import Callback


class ExactResume(Callback):  # type: ignore[misc]
    """Lightning saves a loader's state, but ends a resumed epoch by its own count of batches.

    This refuses a resume at which the two disagree, as they do mid-epoch after a change of the global batch. It also
    takes a loader back over a batch that was handed over and not trained on, as in a checkpoint saved on an exception.
    """

    def __init__(self) -> None:
        self._global_batches: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        return {"global_batches": self._global_batches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._global_batches = list(state_dict["global_batches"])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = [loader for loader in trainer.fit_loop._combined_loader.flattened if isinstance(loader, Loader)]
        saved, self._global_batches = self._global_batches, [loader.sampler.global_batch for loader in loaders]
        if not trainer.ckpt_path or len(saved) != len(loaders):
            return
        epoch, count = trainer.fit_loop.epoch_progress.current.processed, trainer.fit_loop.epoch_loop.batch_progress
        trained, was_last = (
            count.current.processed,
            count.is_last_batch and count.current.processed == count.current.ready,
        )
        if was_last and saved != self._global_batches:  # It tells a finished epoch by comparing with the new length.
            for name, value in vars(count.current).items():
                setattr(count.current, name, value + trainer.num_training_batches - trained)
        for loader, before, now in zip(loaders, saved, self._global_batches, strict=True):
            state = loader.state_dict()
            if was_last or state["epoch"] != epoch or not state["position"]:
                continue
            if before == now and (loader.epoch, loader.sampler.steps_left) != (epoch, len(loader) - trained):
                loader.sampler.seek(epoch, trained)
            if before != now:
                raise StateError(
                    f"this checkpoint is {trained} batches of {before} samples into an epoch, and the global batch is "
                    f"now {now}. Lightning would go on from that count of batches, and lose samples or stop early. "
                    "Keep batch_size times the number of ranks as it was, or resume at an epoch's end"
                )
