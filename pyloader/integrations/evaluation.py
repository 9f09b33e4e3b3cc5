"""Lets Hugging Face's `Trainer` evaluate from a `Loader`, whose ranks' batches differ in size and may be fillers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from pyloader._util.torch_internals import tree_map_only
from pyloader.accumulation.rows import Rows
from pyloader.errors import UsageError
from pyloader.integrations.accelerate import announcing
from pyloader.integrations.other_trainers import gathering_with
from pyloader.integrations.real_rows import gather_uneven
from pyloader.integrations.trainer_inputs import TrainerInputs
from pyloader.loaders.loader import Loader


class Evaluation:
    """The trainer's evaluation loader. It also gathers the ranks' results in the trainer's place, without fillers."""

    def __init__(self, loader: Loader, trainer: Any, inputs: TrainerInputs) -> None:
        ranks = trainer.accelerator.num_processes
        for applies, reason in [
            (loader.sampler.drop_last, "drop_last would lose some"),
            (loader._resolved.request.max_skipped is not None, 'on_error="skip" would put others in their place'),
            (
                loader.sampler.ranks.resolve()[1] != ranks,
                f"its world_size is not the trainer's {ranks}. If ranks share a model, pass a Dataset",
            ),
            (trainer.is_in_train and loader is trainer.train_dataset, "this one is being trained from. Make another"),
            (trainer.args.eval_use_gather_object and ranks > 1, "eval_use_gather_object cannot tell fillers"),
        ]:
            if applies:
                raise UsageError(f"evaluation from a Loader counts each sample once, and {reason}")
        inputs.check(loader)
        loader.sampler.handles_fillers = True
        loader._deliver_to(trainer.args.device)
        self._loader, self.dataset, self._trainer, self._convert = loader, loader.dataset, trainer, inputs.convert
        self._indices: list[torch.Tensor] = []  # Of all ranks' samples so far.
        self._rows = 0  # This rank's, in this step.
        self._loss_is_next = self._is_last = False
        loader.sampler.seek(0, 0)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return announcing(self._trainer.accelerator, self._inputs, is_last=lambda: self._is_last)

    def _inputs(self) -> Iterator[Any]:
        self._loader.sampler.seek(0, 0)
        self._indices = []
        for step, batch in enumerate(self._loader):
            assert self._loader.sampler.latest_loop
            schedule = self._loader.sampler.latest_loop.schedule
            indices, _, self._rows = schedule.deal(step)
            if 0 < self._rows < len(indices):
                rows = Rows(batch)
                if rows.count != len(indices):
                    raise UsageError(
                        f"a batch of {len(indices)} samples has {rows.count} rows, so its fillers cannot be told. "
                        "Leave pad_last off"
                    )
                batch = rows.piece(0, self._rows)
            self._indices.append(self._of_all_ranks(torch.tensor(indices[: self._rows or None])).cpu())
            self._is_last = step + 1 == schedule.steps
            yield self._convert(self._loader, batch)

    def _of_all_ranks(self, own: torch.Tensor) -> torch.Tensor:
        return gather_uneven(self._trainer.accelerator, torch.atleast_1d(own)[: None if self._rows else 0])

    def _gather(self, results: Any) -> Any:
        if self._loss_is_next:  # The trainer has repeated it for its own batch size.
            self._loss_is_next, results = False, results[:1].repeat(self._rows)
        return tree_map_only(torch.Tensor, self._of_all_ranks, results)

    def in_order(self, results: Any) -> Any:
        """Sorts the arrays that have one entry for each sample by the samples' indices."""
        indices = torch.cat(self._indices).numpy() if self._indices else np.zeros(0)
        if (indices[1:] >= indices[:-1]).all() or not self._trainer.args.eval_do_concat_batches:
            return results
        order = np.argsort(indices, kind="stable")
        return tree_map_only(np.ndarray, lambda one: one[order] if len(one) == len(order) else one, results)

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Patches the trainer, for one evaluation, to gather and to compute metrics through this object."""

        def measure(found: Any) -> Any:
            parts = {name: getattr(found, name) for name in ("predictions", "label_ids", "inputs", "losses")}
            return compute(transformers.EvalPrediction(**self.in_order(parts)))

        def step(*arguments: Any, **options: Any) -> Any:
            with gathering_with(trainer, self._of_all_ranks):
                results = predict(*arguments, **options)
            self._loss_is_next = results[0] is not None
            return results

        trainer, compute, predict = self._trainer, self._trainer.compute_metrics, self._trainer.prediction_step
        metrics = measure if compute and not trainer.args.batch_eval_metrics else compute
        with (
            mock.patch.multiple(trainer, prediction_step=step, gather_function=self._gather, compute_metrics=metrics),
            mock.patch.object(trainer.args, "average_tokens_across_devices", False),  # It would count fillers' tokens.
        ):
            yield
