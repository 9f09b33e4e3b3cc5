"""Lets Hugging Face's `Trainer` train and evaluate from a `Loader`, and resume it exactly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from pyloader.datasets.native import NativeDataset
from pyloader.errors import StateError, UsageError
from pyloader.integrations.accelerate import check_sharding
from pyloader.integrations.causal import causal_inputs
from pyloader.integrations.evaluation import Evaluation
from pyloader.integrations.isolation import check_isolation
from pyloader.integrations.other_trainers import check_batching, gathering_with, is_ready, with_stand_in
from pyloader.integrations.real_rows import gather_uneven
from pyloader.integrations.trainer_inputs import TrainerInputs, packed_fields
from pyloader.loaders.loader import Loader

__all__ = ["LoaderMixin", "Trainer", "causal_inputs", "check_isolation"]

_KEY = "pyloader"  # Among the callbacks' states, so that it is saved in one file with the step count.


class _Batches(transformers.TrainerCallback):  # type: ignore[misc]
    """The trainer's training loader. It is not given to Accelerate, which would shard it again.

    As a callback, it saves the loader's state with the trainer's, and restores it when training begins.
    """

    def __init__(self, loader: Loader, inputs: TrainerInputs) -> None:
        self.loader, self.dataset, self.set_epoch = loader, loader.dataset, loader.set_epoch
        self._convert = functools.partial(inputs.convert, loader)
        self._resumes_at: tuple[int, int] | None = None  # Until a step has ended, since a callback may look at a batch.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._resumes_at:
            self.loader.sampler.seek(*self._resumes_at)
        return map(self._convert, self.loader)

    def _global_batch(self, args: Any) -> int:
        return int(self.loader.sampler.global_batch * args.gradient_accumulation_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._resumes_at = None
        state.stateful_callbacks[_KEY] = {"loader": self.loader.state_dict(), "global_batch": self._global_batch(args)}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader, saved = self.loader, state.stateful_callbacks.get(_KEY)
        self._resumes_at = None
        if not state.global_step or args.ignore_data_skip:
            loader.sampler.seek(0, 0)
            return
        advice = "Set ignore_data_skip=True to start that epoch again"
        if saved is None:
            raise StateError(
                f"this checkpoint was not trained from a Loader, so its position in the data is unknown. {advice}"
            )
        loader.load_state_dict(saved["loader"])
        together = args.gradient_accumulation_steps
        epoch, steps = divmod(state.global_step, -(-len(loader) // together))
        in_step = loader.epoch == epoch and loader.sampler.steps_left == len(loader) - steps * together
        if saved["global_batch"] != self._global_batch(args) or not in_step:
            raise StateError(
                f"this checkpoint was saved with a global batch of {saved['global_batch']}, and that is now "
                f"{self._global_batch(args)}{' (counted in batches)' * bool(loader.budget)}. Trainer finds its "
                "position from its count of steps, which no longer fits. Keep batch size times ranks times "
                f"accumulation steps as it was. {advice}"
            )
        self._resumes_at = epoch, steps * together


def _refuse_bare_pack(data: Any) -> None:
    if isinstance(data, NativeDataset) and packed_fields(data):
        raise UsageError("Trainer's own loader would mix the documents of packed rows: pass Loader(pack, batch_size)")


class LoaderMixin:
    """Lets any `Trainer` class take a `Loader` as `train_dataset`, and for evaluation. Put it before that class.

    Other libraries' trainers need these samples:

    - TRL's `SFTTrainer`: `input_ids`, and `labels` with -100 for tokens that are not trained on.
    - TRL's `DPOTrainer`: `prompt_ids`, `chosen_ids` and `rejected_ids`. Give the `Loader`
      `trl.trainer.dpo_trainer.DataCollatorForPreference` as its `collate_fn`.
    - TRL's `RewardTrainer`: `chosen_ids` and `rejected_ids`, with the class of that name from
      `trl.trainer.reward_trainer`.
    - `SentenceTransformerTrainer`: the texts that its loss takes, with `SentenceTransformerDataCollator` as the
      `collate_fn`. Pass any `prompts` to that collator. On several ranks, the `Loader` needs `drop_last=True`.

    TRL's options that prepare data, such as `packing`, are refused, and `max_length` is not applied. Its other
    trainers, which arrange their own batches, are refused too.

    Args:
        to_inputs: Turns a batch into the model's keyword arguments. By default that is `causal_inputs` for a pack and a
            causal model, and for any batch of TRL's `SFTTrainer`. Other batches are passed on as they are.
    """

    _batches: _Batches | None = None

    def __init__(self: Any, *arguments: Any, to_inputs: Callable[[Any], Any] | None = None, **options: Any) -> None:
        loader, arguments, options = with_stand_in(self, arguments, options)
        super().__init__(*arguments, **options)
        if loader is not None:
            self.train_dataset = loader
        self._loader_inputs = TrainerInputs(self, to_inputs)
        if self.train_dataset is not None:
            self._adopt(self.train_dataset)

    def _adopt(self: Any, loader: Any) -> None:
        if not isinstance(loader, Loader):
            raise UsageError(f"train_dataset must be a pyloader.Loader, not {type(loader).__name__}")
        differs = loader.batch_size not in (None, self.args.train_batch_size)
        if self.args.n_gpu > 1 and differs:
            raise UsageError(
                f"Trainer has found {self.args.n_gpu} GPUs in one process, and would spread batches of "
                f"{self.args.train_batch_size} over them, but the Loader makes batches of {loader.batch_size}. Start "
                "the script with torchrun, or with CUDA_VISIBLE_DEVICES=0, or give the Loader that batch size"
            )
        if differs or self.args.auto_find_batch_size:
            raise UsageError(
                f"the Loader makes batches of {loader.budget or loader.batch_size}: set per_device_train_batch_size to "
                "match, and leave auto_find_batch_size off"
            )
        loader.sampler.require_length("Trainer")
        check_batching(self, loader)
        self._loader_inputs.check(loader)
        tensor_parallel = self.get_tp_size() if hasattr(self, "get_tp_size") else 1
        check_sharding(loader, self.accelerator, tensor_parallel)
        loader._deliver_to(self.args.device)
        loader.sampler.handles_fillers = True  # To train on a sample twice does no harm.
        loader.sampler.even_out()
        self._batches = _Batches(loader, self._loader_inputs)
        self.callback_handler.callbacks.insert(0, self._batches)  # Before any that looks at a batch.

    def get_train_dataloader(self: Any) -> Any:
        if self._batches is None:
            raise UsageError("to train, pass a pyloader.Loader as train_dataset")
        return self._batches

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        named = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if isinstance(data := self.eval_dataset if named is None else named, Loader):
            return Evaluation(data, self, self._loader_inputs)
        _refuse_bare_pack(data)
        return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return Evaluation(test_dataset, self, self._loader_inputs)
        _refuse_bare_pack(test_dataset)
        return super().get_test_dataloader(test_dataset)  # type: ignore[misc]

    def evaluation_loop(self: Any, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        loop = super().evaluation_loop  # type: ignore[misc]
        if not isinstance(dataloader, Evaluation):
            return loop(dataloader, *arguments, **options)
        with dataloader.in_charge():
            output = loop(dataloader, *arguments, **options)
        ordered = dataloader.in_order({"predictions": output.predictions, "label_ids": output.label_ids})
        return output._replace(**ordered)

    def training_step(self: Any, *arguments: Any, **options: Any) -> Any:
        accelerator = self.accelerator

        def gather(own: torch.Tensor) -> Any:
            return gather_uneven(accelerator, own) if own.ndim else type(accelerator).gather(accelerator, own)

        with gathering_with(self, gather):
            return super().training_step(*arguments, **options)  # type: ignore[misc]

    # TRL's trainers call the next two for each dataset. A Loader's is ready.
    def _prepare_dataset(self: Any, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if is_ready(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)  # type: ignore[misc]

    def _reject_skip_prepare_without_labels(self: Any, datasets: dict[str, Any], *arguments: Any) -> None:
        others = {name: one for name, one in datasets.items() if not isinstance(one, Loader)}
        super()._reject_skip_prepare_without_labels(others, *arguments)  # type: ignore[misc]

    # Sentence Transformers calls the next two.
    def preprocess_dataset(self: Any, dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        if is_ready(dataset):
            return dataset
        return super().preprocess_dataset(dataset, *arguments, **options)  # type: ignore[misc]

    def add_model_card_callback(self: Any, *arguments: Any, **options: Any) -> None:
        """Hides our loaders from the model card, which can describe only a Hugging Face dataset."""
        evaluated = None if is_ready(self.eval_dataset) else self.eval_dataset
        with mock.patch.multiple(self, train_dataset=None, eval_dataset=evaluated):
            super().add_model_card_callback(*arguments, **options)  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # It is at its place already.

    def train(self: Any, *arguments: Any, **options: Any) -> Any:
        # Releases that lack the method above rebuild the loader with this function.
        with mock.patch("transformers.trainer.skip_first_batches", self.get_resumed_dataloader):
            return super().train(*arguments, **options)  # type: ignore[misc]


class Trainer(LoaderMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, for a `Loader`.

    The loader's state is kept in `trainer_state.json`. A resume with another global batch is refused;
    `ignore_data_skip=True` starts that epoch again. With several GPUs in one process, give the `Loader` the batch size
    of all. A `Loader` for evaluation cannot have `drop_last` or `on_error="skip"`. Packed rows are refused under
    context or sequence parallelism.
    """
