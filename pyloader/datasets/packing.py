"""Joins documents into rows of one length, for language models."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pyloader._util.arguments import paths
from pyloader._util.ragged import Ragged
from pyloader.datasets.concatenating import fixed_rows
from pyloader.datasets.native import impl_of
from pyloader.datasets.pack_base import Pack
from pyloader.datasets.pack_cut import PackImpl
from pyloader.datasets.pack_whole import WholePack, WholePackImpl
from pyloader.datasets.streams.packing import PackStep
from pyloader.datasets.streams.stream import Stream
from pyloader.errors import UsageError


def pack(
    dataset: Any,
    column: str | Iterable[str],
    length: int,
    *,
    separator: float | Mapping[str, float] | None = None,
    split: bool = True,
    pad: float | Mapping[str, float] | None = None,
    too_long: str = "raise",
    keep: str | Iterable[str] = (),
) -> Any:
    """Joins documents into rows of `length` tokens.

    A row is `{column: [length], "position_ids": [length], "seq_lens": List}`.

    Rows are packed before they are shuffled, so every epoch has the same rows, except under `order="windowed"`. With
    `split=False`, the result's `examples(row)` lists a row's documents, and `overlong` lists those that were truncated
    or dropped.

    In a column whose name ends in `mask` or `masks`, a single `pad` is written as 0, and a single `separator` as 1
    unless it is 0. Unsigned labels cannot hold -100, so they need a `pad`.

    Args:
        dataset: One whose rows are the same in every epoch, or anything that `Dataset` opens. A stream gives a stream.
        column: A field of lists or 1-D arrays of numbers. Or several of equal lengths, such as tokens and labels;
            `separator` and `pad` may then be dicts by column.
        length: The tokens in a row.
        separator: A token to put after each document.
        split: Whether a document may be cut. It then goes on in the next row as a sequence of its own, from position 0,
            and only the last partial row is dropped.
        pad: With `split=False`, what a row ends in; by default 0. A column named `labels` ends in -100, unless a dict
            names it. The padding is a last sequence, and the field `padding` counts it.
        too_long: With `split=False`, what to do about a document longer than a row: "raise", "truncate" or "drop".
        keep: With `split=False`, other columns to keep. A row has its documents' lists end to end, such as all their
            images; and for any other column, a list with each document's value. A null list or image adds nothing.
    """
    if not (names := paths(column if isinstance(column, Iterable) else str(column))):
        raise UsageError("pack needs a column")
    if split and (pad not in (None, 0) or too_long != "raise"):
        raise UsageError("pad and too_long cannot apply to rows that are cut from joined documents: pass split=False")
    if (kept := paths(keep)) and split:
        raise UsageError("keep needs whole documents in each row: pass split=False")
    if isinstance(dataset, Stream):
        if kept:
            raise UsageError("keep cannot apply to a stream. Store its samples with a Writer, and pack that dataset")
        return dataset.with_step(PackStep(names, length, separator, bool(split), pad, too_long))
    rows = fixed_rows(dataset, "pack", [*names, *kept])
    if not split:
        return WholePack(rows, WholePackImpl(impl_of(rows), names, length, separator, pad, too_long, kept))
    return Pack(rows, PackImpl(impl_of(rows), names, length, separator))


def cu_seqlens(batch: Mapping[str, Any]) -> tuple[torch.Tensor, int]:
    """For a batch of packed rows, or a micro-batch: flat int32 offsets of its documents, and the longest's length.

    The offsets are on the device of `position_ids`. With `keep_on_host=["seq_lens"]`, this never waits for the device.
    """
    lengths = batch.get("seq_lens") if isinstance(batch, Mapping) else None
    if not isinstance(lengths, Ragged):
        raise UsageError('cu_seqlens takes a batch of a packed dataset, which has a Ragged "seq_lens"')
    values = lengths.values
    offsets = torch.nn.functional.pad(values.cumsum(0, dtype=torch.int32), (1, 0))
    tensors = (one for one in (batch.get("position_ids"), *batch.values()) if isinstance(one, torch.Tensor))
    device = next(tensors, values).device
    return offsets.to(device, non_blocking=offsets.is_cpu), int(values.max()) if len(values) else 0
