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
    """Lightning ends a resumed epoch by its own count of batches, and does not always load a loader's state.

    This puts each loader where an unbroken run has it at that count. It refuses a resume at which the count means
    something else, as it does mid-epoch after a change of the global batch.
    """

    def __init__(self) -> None:
        self._global_batches: list[int] = []
        self._has_trained = False

    def state_dict(self) -> dict[str, Any]:
        return {"global_batches": self._global_batches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._global_batches = list(state_dict["global_batches"])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = _loaders(trainer)
        shares = trainer.distributed_sampler_kwargs or {}
        for loader in loaders if shares.get("num_replicas", trainer.world_size) < trainer.world_size else ():
            loader.sampler.ranks.require_data_parallel(shares["rank"], shares["num_replicas"])
        saved, self._global_batches = self._global_batches, [loader.sampler.global_batch for loader in loaders]
        if not trainer.ckpt_path or not loaders:
            return
        if len(saved) != len(loaders):
            saved = self._global_batches
        # Lightning has not loaded these if estimated_stepping_batches had the loaders set up early, or after max_steps.
        states, trainer.fit_loop._combined_loader_states_to_load = trainer.fit_loop._combined_loader_states_to_load, []
        count = trainer.fit_loop.epoch_loop.batch_progress
        trained = count.current.processed
        if count.is_last_batch and trained == count.current.ready:
            if saved != self._global_batches:  # It tells a finished epoch by comparing with the new length.
                for name, value in vars(count.current).items():
                    setattr(count.current, name, value + trainer.num_training_batches - trained)
            for loader in loaders:
                loader.sampler.seek(0, 0)  # Lightning sets the epoch.
            return
        for before, now in zip(saved, self._global_batches, strict=True):
            if before != now and trained:
                raise StateError(
                    f"this checkpoint is {trained} batches of {before} samples into an epoch, and the global batch is "
                    f"now {now}. Lightning would go on from that count of batches, and lose samples or stop early. "
                    "Keep batch_size times the number of ranks as it was, or resume at an epoch's end"
                )
        if trained:
            trainer.fit_loop._combined_loader._load_state_dicts(states)
        epoch = _unfinished_epoch(trainer, max(loaders, key=len), trained)
        cycles = trainer.fit_loop._combined_loader._mode == "max_size_cycle"
        for loader in loaders:
            passes, steps = divmod(trained, len(loader)) if cycles else (0, min(trained, len(loader)))
            loader.sampler.seek(epoch + passes, steps, alias=epoch)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # A short loader may have cycled into this epoch already, and would keep a place in it.
        if self._has_trained:
            for loader in _loaders(trainer):
                loader.sampler.seek(loader.epoch, 0)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._has_trained = True

    def teardown(self, *_: Any, **__: Any) -> None:
        self._has_trained = False


def _loaders(trainer: Any) -> list[Loader]:
    return [loader for loader in trainer.fit_loop._combined_loader.flattened if isinstance(loader, Loader)]


def _unfinished_epoch(trainer: Any, longest: Loader, trained: int) -> int:
    progress = trainer.fit_loop.epoch_progress
    epoch, reached = int(progress.current.processed), longest.state_dict()["epoch"]
    if trained and reached == epoch - 1:  # It counts an epoch that max_steps or should_stop cut short as done.
        for tracker in (progress.current, progress.total):
            tracker.processed, tracker.completed = tracker.processed - 1, min(tracker.completed, tracker.processed - 1)
        trainer.fit_loop.restarting = True
        return epoch - 1
    if trained and reached != epoch and len(longest) > trained:
        raise StateError(
            f"this checkpoint is {trained} batches into Lightning's epoch {epoch}, and the Loader was in its epoch "
            f"{reached}. Leave set_epoch to Lightning"
        )
    return epoch
