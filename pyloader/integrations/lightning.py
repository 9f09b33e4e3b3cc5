"""Keeps our loaders in step with Lightning's own count of batches."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from pyloader.errors import StateError
from pyloader.run.data_loader import DataLoader
from pyloader.run.loader import Loader
from pyloader.run.places import MIDDLE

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
        self._states: list[Any] = []  # The loaders', in the checkpoint that is being resumed.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning asks for a loader's length once, as soon as it has the loader."""
        for source in _sources(trainer):
            source.dataloader = functools.partial(_evened_out, source)

    def state_dict(self) -> dict[str, Any]:
        return {"global_batches": self._global_batches}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._global_batches = list(state_dict["global_batches"])

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning takes a batch ahead from a loader with no length, and a step may have been cut short."""
        states, count = _states_in(checkpoint), trainer.fit_loop.epoch_loop.batch_progress
        trained = count.current.processed
        for number, loader in enumerate(_stateful(trainer) if states else ()):
            if isinstance(loader, DataLoader) and loader._place:
                is_over = count.is_last_batch and trained == count.current.ready
                states[number] = loader._place.state(trained, is_over=is_over)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._states = _states_in(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        fit, states, self._states = trainer.fit_loop, self._states, []
        were_loaded = not fit._combined_loader_states_to_load
        self._resume_loaders(trainer)
        saved = [pair for pair in zip(_stateful(trainer), states, strict=False) if isinstance(pair[0], DataLoader)]
        epochs = fit.epoch_progress.current
        if epochs.processed == epochs.started and any(state["phase"] == MIDDLE for _, state in saved):
            _reopen_epoch(trainer)
        # An iterable that starts a new epoch needs nothing, and Lightning has taken its first batch already.
        saved = [
            (one, state)
            for one, state in saved
            if state["phase"] == MIDDLE or not isinstance(one.dataset, IterableDataset)
        ]
        if saved and not were_loaded:
            for loader, state in saved:
                loader.load_state_dict(state)
            fit._combined_loader_states_to_load = []
            iter(fit._data_fetcher)

    def _resume_loaders(self, trainer: Any) -> None:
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
        for loader, before, now in zip(loaders, saved, self._global_batches, strict=True):
            if before != now and trained and loader.budget:
                raise StateError(
                    f"this checkpoint is {trained} steps into an epoch, on {before} ranks, and there are now {now}. "
                    "Lightning would go on from that count of steps. Keep the ranks, or resume at an epoch's end"
                )
            if before != now and trained:
                raise StateError(
                    f"this checkpoint is {trained} batches of {before} samples into an epoch, and the global batch is "
                    f"now {now}. Lightning would go on from that count of batches, and lose samples or stop early. "
                    "Keep batch_size times the number of ranks as it was, or resume at an epoch's end"
                )
        if trained:
            trainer.fit_loop._combined_loader._load_state_dicts(states)
        for loader in loaders:
            loader.sampler.even_out()  # It refuses a state from a run that lacked this callback.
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

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._has_trained = False
        for source in _sources(trainer):
            vars(source).pop("dataloader", None)


def _sources(trainer: Any) -> list[Any]:
    return [trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source]


def _evened_out(source: Any) -> Any:
    given = type(source).dataloader(source)
    for loader in given.flattened if hasattr(given, "flattened") else tree_leaves(given):
        if isinstance(loader, Loader):
            loader.sampler.even_out()
    return given


def _loaders(trainer: Any) -> list[Loader]:
    return [loader for loader in trainer.fit_loop._combined_loader.flattened if isinstance(loader, Loader)]


def _stateful(trainer: Any) -> list[Any]:
    """The loaders whose states Lightning saves."""
    loaders = trainer.fit_loop._combined_loader.flattened
    return [loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]


def _states_in(checkpoint: dict[str, Any]) -> list[Any]:
    saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return saved.get("combined_loader", [])  # type: ignore[no-any-return]


def _reopen_epoch(trainer: Any) -> None:
    """Lightning counts an epoch that max_steps or should_stop cut short as done."""
    progress = trainer.fit_loop.epoch_progress
    for tracker in (progress.current, progress.total):
        tracker.processed, tracker.completed = tracker.processed - 1, min(tracker.completed, tracker.processed - 1)
    trainer.fit_loop.restarting = True


def _unfinished_epoch(trainer: Any, longest: Loader, trained: int) -> int:
    progress = trainer.fit_loop.epoch_progress
    epoch, reached = int(progress.current.processed), longest.state_dict()["epoch"]
    if trained and reached == epoch - 1:
        _reopen_epoch(trainer)
        return epoch - 1
    if trained and reached != epoch and len(longest) > trained:
        raise StateError(
            f"this checkpoint is {trained} batches into Lightning's epoch {epoch}, and the Loader was in its epoch "
            f"{reached}. Leave set_epoch to Lightning"
        )
    return epoch
