"""What the trainers of TRL and Sentence Transformers need, since they expect a Hugging Face dataset."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from pyloader._util.torch_internals import tree_map_only
from pyloader.errors import UsageError
from pyloader.loaders.loader import Loader

# For each of TRL's trainers that works with a Loader, the settings that belong to its own preparation of data.
_TRL_SETTINGS = {
    "SFTTrainer": ("packing", "padding_free", "assistant_only_loss", "completion_only_loss", "formatting_func"),
    "DPOTrainer": ("precompute_ref_log_probs",),
    "RewardTrainer": (),
}


def _class_from(package: str, trainer: Any) -> type | None:
    """The trainer's nearest class that this package defines."""
    return next((kind for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] == package), None)


def trl_name(trainer: Any) -> str | None:
    kind = _class_from("trl", trainer)
    return kind.__name__ if kind else None


def needs_collator(trainer: Any) -> str | None:
    """The `collate_fn` to advise, if this trainer reads a layout that only its own collator makes."""
    if _class_from("sentence_transformers", trainer):
        module = "sentence_transformers.sentence_transformer.data_collator"
        return f"collate_fn={module}.SentenceTransformerDataCollator(model.preprocess)"
    kind = _class_from("trl", trainer)
    if kind and kind.__name__ != "SFTTrainer":
        return f"collate_fn={kind.__module__}.DataCollatorForPreference(pad_token_id)"
    return None


def with_stand_in(
    trainer: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Loader | None, tuple[Any, ...], dict[str, Any]]:
    """Takes the `Loader` out of the arguments for one of TRL's trainers, which looks at its dataset's first sample."""
    kind = _class_from("trl", trainer)
    if kind is None:
        return None, arguments, options
    if kind.__name__ not in _TRL_SETTINGS:
        raise UsageError(
            f"{kind.__name__} arranges its own batches, and cannot train from a Loader. Give it a Hugging Face "
            f"dataset, without LoaderMixin. Of TRL's trainers, {', '.join(_TRL_SETTINGS)} take a Loader"
        )
    names = list(inspect.signature(kind).parameters)
    given = dict(zip(names, arguments, strict=False)) | options
    if not isinstance(given.get("train_dataset"), Loader):
        return None, arguments, options
    for name in _TRL_SETTINGS[kind.__name__]:
        if given.get(name) or getattr(given.get("args"), name, None):
            advice = (
                "Store tokens, with -100 in labels for those that are not trained on, and pack them with "
                "pyloader.pack(..., split=False)"
            )
            raise UsageError(
                f"{name} belongs to TRL's own preparation of data, and cannot apply to a Loader. "
                + (advice if kind.__name__ == "SFTTrainer" else "Leave it off")
            )
    import datasets

    stand_in = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
    stand_in._stands_in = True
    if "train_dataset" in options:
        return options["train_dataset"], arguments, {**options, "train_dataset": stand_in}
    place = names.index("train_dataset")
    return arguments[place], (*arguments[:place], stand_in, *arguments[place + 1 :]), options


def is_ready(dataset: Any) -> bool:
    """Whether a trainer must leave this dataset, or dict of them, as it is."""
    parts = dataset.values() if isinstance(dataset, dict) else [dataset]
    return any(isinstance(one, Loader) or getattr(one, "_stands_in", False) for one in parts)


def check_batching(trainer: Any, loader: Loader) -> None:
    """Refuses the settings of Sentence Transformers that say how to make batches, unless the `Loader` agrees."""
    if not _class_from("sentence_transformers", trainer):
        return
    if trainer.args.batch_sampler != "batch_sampler":
        raise UsageError("batch_sampler cannot apply to a Loader, which makes its own batches. Leave it at its default")
    for name in ("prompts", "router_mapping", "max_length"):
        wanted = getattr(trainer.args, name, None)
        if wanted and getattr(loader.collate_fn, name, wanted) != wanted:
            raise UsageError(f"the trainer's {name} cannot apply to a Loader. Pass the same to its collate_fn")
    if trainer.args.dataloader_drop_last and not loader.sampler.drop_last:
        raise UsageError(
            "dataloader_drop_last is on, as Sentence Transformers has it on several ranks, and cannot apply to a "
            "Loader. Give the Loader drop_last=True"
        )


def gathering_with(trainer: Any, gather: Callable[[torch.Tensor], Any]) -> contextlib.AbstractContextManager[Any]:
    """TRL's trainers gather metrics of their own inside a step, and expect equal shapes. This has them use `gather`."""
    if trainer.accelerator.num_processes == 1 or not trl_name(trainer):
        return contextlib.nullcontext()
    return mock.patch.object(trainer.accelerator, "gather", functools.partial(tree_map_only, torch.Tensor, gather))
