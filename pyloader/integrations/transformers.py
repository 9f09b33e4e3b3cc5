"""Lets Hugging Face's `Trainer` train from a `Loader`, and resume it exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import transformers

from pyloader.device.target import Target
from pyloader.errors import StateError, UsageError
from pyloader.integrations.accelerate import check_sharding
from pyloader.run.loader import Loader

_KEY = "pyloader"  # Among the callbacks' states, so that it is saved in one file with the step count.


class _Batches:
    """What the trainer loops over. It is not given to Accelerate, which would shard it again."""

    def __init__(self, loader: Loader, to_inputs: Callable[[Any], Any] | None) -> None:
        self.loader, self.dataset, self.set_epoch, self._to_inputs = loader, loader.dataset, loader.set_epoch, to_inputs
        self.resumes_at: tuple[int, int] | None = None  # Until a step has ended, since a callback may look at a batch.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.resumes_at:
            self.loader.sampler.seek(*self.resumes_at)
        return map(self._to_inputs, self.loader) if self._to_inputs else iter(self.loader)


class _KeepState(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, batches: _Batches) -> None:
        self._batches, self._loader = batches, batches.loader

    def _global_batch(self, args: Any) -> int:
        return int(self._loader.sampler.global_batch * args.gradient_accumulation_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._batches.resumes_at = None
        state.stateful_callbacks[_KEY] = {"loader": self._loader.state_dict(), "global_batch": self._global_batch(args)}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader, saved = self._loader, state.stateful_callbacks.get(_KEY)
        self._batches.resumes_at = None
        if not state.global_step or args.ignore_data_skip:
            loader.sampler.seek(0, 0)
            return
        advice = "Set ignore_data_skip=True to start that epoch again"
        if saved is None:
            raise StateError(
                f"this checkpoint was not trained from a Loader, so its place in the data is unknown. {advice}"
            )
        loader.load_state_dict(saved["loader"])
        together = args.gradient_accumulation_steps
        epoch, steps = divmod(state.global_step, -(-len(loader) // together))
        in_step = loader.epoch == epoch and loader.sampler.steps_left == len(loader) - steps * together
        if saved["global_batch"] != self._global_batch(args) or not in_step:
            raise StateError(
                f"this checkpoint was saved with a global batch of {saved['global_batch']}, and that is now "
                f"{self._global_batch(args)}. Trainer finds its place in the data from its count of steps, which no "
                f"longer fits. Keep batch size times ranks times accumulation steps as it was. {advice}"
            )
        self._batches.resumes_at = epoch, steps * together


class LoaderMixin:
    """Put it before any `Trainer` class, and pass a `Loader` as `train_dataset`.

    Args:
        to_inputs: Turns a batch into the model's keyword arguments, as by adding labels.
    """

    def __init__(self: Any, *arguments: Any, to_inputs: Callable[[Any], Any] | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            raise UsageError(f"train_dataset must be a pyloader.Loader, not {type(loader).__name__}")
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if any(isinstance(one, Loader) for one in evaluated):
            raise UsageError("Trainer gathers evaluation batches in its own order: pass a Dataset as eval_dataset")
        if self.args.n_gpu > 1 and self.args.train_batch_size != loader.batch_size:
            raise UsageError(
                f"Trainer has found {self.args.n_gpu} GPUs in one process, and would spread batches of "
                f"{self.args.train_batch_size} over them, but the Loader makes batches of {loader.batch_size}. Start "
                "the script with torchrun, or with CUDA_VISIBLE_DEVICES=0, or give the Loader that batch size"
            )
        if self.args.train_batch_size != loader.batch_size or self.args.auto_find_batch_size:
            raise UsageError(
                f"the Loader makes batches of {loader.batch_size}: set per_device_train_batch_size to match, and leave "
                "auto_find_batch_size off"
            )
        tensor_parallel = self.get_tp_size() if hasattr(self, "get_tp_size") else 1
        check_sharding(loader, self.accelerator, tensor_parallel)
        loader._target = Target(self.args.device)
        self._batches = _Batches(loader, to_inputs)
        self.add_callback(_KeepState(self._batches))

    def get_train_dataloader(self: Any) -> Any:
        return self._batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # It is at its place already.

    def train(self: Any, *arguments: Any, **options: Any) -> Any:
        # Releases that lack the method above rebuild the loader with this function.
        with mock.patch("transformers.trainer.skip_first_batches", self.get_resumed_dataloader):
            return super().train(*arguments, **options)  # type: ignore[misc]


class Trainer(LoaderMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with a `Loader` as `train_dataset`."""
