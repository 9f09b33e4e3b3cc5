"""Tests whether a causal model keeps the documents of a packed row apart."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch

from pyloader._util.ragged import Ragged
from pyloader.errors import UsageError
from pyloader.integrations.causal import causal_inputs

_LENGTH = 4  # Of each document in the test.
# A leak is measured against the change that a real context makes. It is 0.5% of that in a small, new hybrid model.
_TOLERANCE = 1e-3
_ADVICE = (
    'Give each document a row of its own, with a Budget and Pad(..., mask_key="attention_mask"). If documents may see '
    'each other, pass the tokens alone: to_inputs=lambda batch: dict.fromkeys(["input_ids", "labels"], '
    'batch["input_ids"].long())'
)


def check_isolation(model: Any) -> None:
    """Raises a `UsageError` if, given `causal_inputs`, one document of a packed row changes another's logits.

    It runs the model on four rows of 12 tokens, with no gradients or dropout. Call it on all ranks if they share the
    model's weights, and after the model is on its device.
    """
    check_rows_stay_whole()
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            first, again = _middle_logits(model), _middle_logits(model)
            swapped, joined = _middle_logits(model, swapped=True), _middle_logits(model, swapped=True, apart=False)
    finally:
        for module, training in modes.items():
            module.training = training
    noise, leak, context = (float((other - first).abs().max()) for other in (again, swapped, joined))
    if leak > max(4 * noise, _TOLERANCE * context):
        raise UsageError(
            f"{type(model).__name__} cannot keep the documents of a packed row apart: a change in one moved another's "
            f"logits by {leak:.2g}. {_ADVICE}"
        )


def check_rows_stay_whole() -> None:
    """Raises if Accelerate is set up to cut rows among the ranks."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    parallelism = state._shared_state.get("parallelism_config") if state else None
    if getattr(parallelism, "cp_size", 1) * getattr(parallelism, "sp_size", 1) > 1:
        raise UsageError(
            "context parallelism and sequence parallelism cut each row among the ranks, and lose the bounds of a "
            f"packed row's documents. {_ADVICE}"
        )


def _middle_logits(model: Any, *, swapped: bool = False, apart: bool = True) -> torch.Tensor:
    """The logits of the second of three documents. Swapping the others keeps each expert's load, and its rounding."""
    weight = next(model.parameters())
    # DeepSpeed may keep weights on the host between their uses.
    device = torch.accelerator.current_accelerator() if hasattr(weight, "ds_id") else weight.device
    words = _embedding(model).num_embeddings
    # From the middle of the vocabulary, since special tokens lie at its ends.
    documents = (words // 2 + torch.arange(_LENGTH) + torch.arange(3)[:, None]) % words
    lengths = torch.tensor([_LENGTH] * 3 if apart else [3 * _LENGTH])
    batch = {
        "input_ids": (documents.flip(0) if swapped else documents).view(1, -1).to(device),
        "position_ids": torch.cat([torch.arange(length) for length in lengths.tolist()])[None].to(device),
        "seq_lens": Ragged(lengths, torch.tensor([0, len(lengths)])),
    }
    inputs = causal_inputs(batch)
    del inputs["labels"]
    output = model(**inputs)
    output = output["logits"] if isinstance(output, Mapping) else output
    logits: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return logits[0, _LENGTH : 2 * _LENGTH].float()


def _embedding(model: Any) -> Any:
    for module in model.modules():
        if hasattr(module, "get_input_embeddings"):
            return module.get_input_embeddings()
        if isinstance(module, torch.nn.Embedding):
            return module
    raise UsageError(f"check_isolation takes a language model, and {type(model).__name__} has no embedding of tokens")
