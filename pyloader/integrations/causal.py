"""The inputs of a causal language model, made from a batch of packed or padded rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from pyloader._util.ragged import Ragged
from pyloader.datasets.packing import cu_seqlens
from pyloader.errors import UsageError

_IGNORED = -100


def causal_inputs(
    batch: Mapping[str, Any], column: str = "input_ids", *, mask_key: str | None = None
) -> dict[str, Any]:
    """Turns a batch into the keyword arguments of a causal language model.

    With them, no token attends to, or is trained to predict, another document or padding.

    It takes the rows of a `pack`, rows that were padded with `mask_key="attention_mask"`, or a `Ragged`. The labels are
    the batch's `labels`, or else its tokens. `check_isolation` tests whether a model obeys the arguments for a pack.

    If you give the `Loader` a list of `columns`, keep `position_ids` and `padding` in it.

    Args:
        mask_key: The `Loader`'s. Rows that are only fillers then have no labels.
    """
    if not isinstance(batch, Mapping) or not isinstance(batch.get(column), torch.Tensor | Ragged):
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise UsageError(f"causal_inputs needs a batch with tokens in {column!r}, and got {found}. Pass column")
    tokens, mask, positions = batch[column], batch.get("attention_mask"), batch.get("position_ids")
    ids, labels = _dense(tokens), _dense(batch.get("labels", tokens))
    if ids.ndim != 2 or labels.shape != ids.shape:
        raise UsageError(
            f"causal_inputs needs rows of tokens with a label each, not {tuple(ids.shape)} and {tuple(labels.shape)}"
        )
    places = torch.arange(ids.shape[1], device=ids.device)
    if isinstance(tokens, Ragged):
        mask, positions = places < tokens.lengths.to(ids.device)[:, None], None
    elif positions is None and ("seq_lens" in batch or "padding" in batch):
        raise UsageError("causal_inputs needs a packed batch's position_ids: add them to columns")
    elif positions is None and mask is None and "labels" not in batch:
        raise UsageError(
            "causal_inputs cannot tell documents or padding in a batch with no position_ids, attention_mask or labels. "
            'If rows are padded, pass mask_key="attention_mask" to Pad; if they are packed, read position_ids. If each '
            f'is one whole document, pass {{**batch, "labels": batch["{column}"]}}'
        )
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else _dense(mask).to(ids.device) != 0
    if "padding" in batch:
        real &= places < ids.shape[1] - batch["padding"].to(ids.device)[:, None]

    if positions is None:
        positions = (real.cumsum(1) - 1).clamp(min=0)
        inputs: dict[str, Any] = {"attention_mask": real.long()}
    else:  # A model looks for the documents in position_ids only if it gets no mask and keeps no cache.
        positions = positions.to(ids.device, torch.int64)
        positions = positions if mask is None else positions.masked_fill(~real, 0)
        inputs = {"seq_idx": (positions == 0).cumsum(1, dtype=torch.int32) - 1}
        if "seq_lens" in batch:  # Flash attention would otherwise wait for the device in every layer.
            offsets, longest = cu_seqlens(batch)
            inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
            inputs |= {"max_length_q": longest, "max_length_k": longest}
    trained = real & (positions > 0)
    if mask_key is not None:
        trained &= batch[mask_key].to(ids.device)[:, None]
    return {
        "input_ids": ids.masked_fill(~real & (ids < 0), 0),
        "labels": labels.to(ids.device).masked_fill(~trained, _IGNORED),
        "position_ids": positions,
        "use_cache": False,
        **inputs,
    }


def _dense(values: torch.Tensor | Ragged) -> torch.Tensor:
    return (values.to_padded() if isinstance(values, Ragged) else values).long()
