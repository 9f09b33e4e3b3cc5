"""Decides what Hugging Face's `Trainer` gives its model for a batch of a `Loader`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pyloader.datasets.native import NativeDataset
from pyloader.errors import UsageError
from pyloader.integrations.causal import causal_inputs
from pyloader.integrations.isolation import check_isolation, check_rows_stay_whole
from pyloader.integrations.other_trainers import needs_collator, trl_name
from pyloader.loaders.loader import Loader
from pyloader.plan.batch_plan import BatchPlan
from pyloader.schema.types import Struct
from pyloader.transforms import Pad

_OF_A_PACK = ("position_ids", "seq_lens", "padding")
_LOSS_MASKS = ("completion_mask", "assistant_masks")


class TrainerInputs:
    """Turns batches into a model's arguments: with the user's `to_inputs` if there is one, else by its own rules."""

    def __init__(self, trainer: Any, to_inputs: Callable[[Any], Any] | None) -> None:
        self._trainer, self._to_inputs = trainer, to_inputs
        self._is_sft = trl_name(trainer) == "SFTTrainer"
        self._is_isolated = False  # Whether the model has passed `check_isolation`.

    def check(self, loader: Loader) -> None:
        """Refuses what can be told before the first batch."""
        if self._to_inputs not in (None, causal_inputs) or _runs_user_code(loader):
            return
        if advice := needs_collator(self._trainer):
            raise UsageError(f"this trainer's data_collator cannot apply to a Loader. Give the Loader {advice}")
        if (fields := _packed_by(loader)) and _is_causal(self._trainer.model):
            check_rows_stay_whole()
            read = loader._resolved.request.columns or fields
            if missing := [name for name in ("position_ids", "padding") if name in fields and name not in read]:
                raise UsageError(
                    f"a causal model needs a pack's {' and '.join(missing)} to tell its documents apart: add that to "
                    "the Loader's columns. To pass the batch on as it is, give the trainer to_inputs=dict"
                )

    def convert(self, loader: Loader, batch: Any) -> Any:
        inputs = self._to_inputs(batch) if self._to_inputs else self._by_default(loader, batch)
        is_packed = isinstance(inputs, Mapping) and "seq_idx" in inputs
        if is_packed and not self._is_isolated and _is_causal(self._trainer.model):
            check_isolation(self._trainer.model)  # Not before the first batch, when its weights may be unprepared.
            self._is_isolated = True
        return inputs

    def _by_default(self, loader: Loader, batch: Any) -> Any:
        names = batch.keys() if isinstance(batch, Mapping) else ()
        fields, mask_key = _packed_by(loader), loader._resolved.request.mask_key
        if "seq_idx" in names and "seq_lens" not in names:  # The user has called causal_inputs.
            return batch
        column = fields[0] if fields and "input_ids" not in names else "input_ids"
        mask_key = mask_key if mask_key in names else None
        if self._is_sft:
            if "labels" not in names and (masks := [name for name in _LOSS_MASKS if name in names]):
                raise UsageError(
                    f"{masks[0]} belongs to TRL's own preparation of data, and cannot apply to a Loader. Store labels, "
                    "with -100 for the tokens that are not trained on"
                )
            is_padded = any(isinstance(step, Pad) for step in loader._resolved.request.transforms.get(column, ()))
            if column in names and not (fields or is_padded or _runs_user_code(loader)):
                batch = {"labels": batch[column], **batch}  # Each row is a whole document, as it was stored.
            return causal_inputs(batch, column, mask_key=mask_key)
        is_packed = "position_ids" in names and (fields or "seq_lens" in names)
        if not is_packed or column not in names or not _is_causal(self._trainer.model):
            return batch
        used = (column, mask_key, "attention_mask", *_OF_A_PACK)
        others = {name: value for name, value in batch.items() if name not in used}
        return others | causal_inputs(batch, column, mask_key=mask_key)


def _runs_user_code(loader: Loader) -> bool:
    """Whether a function of the user's decides which fields a batch has."""
    return not isinstance(loader._plan, BatchPlan) or bool(loader._batch_transforms)


def _packed_by(loader: Loader) -> list[str]:
    packs = [one.packing for one in loader._resolved.streams if one.packing]
    return [*packs[0].columns, *_OF_A_PACK] if packs else packed_fields(loader._resolved.stored)


def packed_fields(stored: NativeDataset | None) -> list[str]:
    """The fields of a dataset's rows, tokens first, if they are a pack's. They may be a view's or a mix's of one."""
    root = None if stored is None else stored.schema.root
    fields = list(root.fields) if isinstance(root, Struct) else []
    return fields if "position_ids" in fields and "seq_lens" in fields else []


def _is_causal(model: Any) -> bool:
    """Whether it is a causal language model. PEFT's and torch.compile's wrappers pass these attributes on."""
    generates = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    return bool(generates) or type(model).__name__.endswith("ForCausalLM")
