"""Runs a step in pieces, whose gradients sum to that of the whole global batch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from pyloader._util.arguments import integer
from pyloader.accumulation.parallel import Parallel
from pyloader.accumulation.rows import Rows, count_rows
from pyloader.accumulation.split import Weight, spans, weigh
from pyloader.errors import UsageError
from pyloader.execution.loop import DeviceIterable, LoopOwner
from pyloader.execution.transfer.to_device import snapshot


@dataclass(frozen=True)
class Micro:
    """One micro-batch of an optimizer step.

    Attributes:
        batch: The rows of this micro-batch.
        weight: What its loss is a mean over. It is 0 for an extra one, which only keeps this rank level with the
            others.
        scale: What its loss is multiplied by: the number of ranks, times its share of the global weight.
        index: Its number within the optimizer step.
        is_last: Whether the gradient is complete after its backward.
    """

    batch: Any = field(repr=False)
    weight: float
    scale: float
    index: int
    is_last: bool
    _scaler: Any = field(repr=False)

    def backward(self, loss: torch.Tensor, **options: Any) -> torch.Tensor:
        """Returns the scaled loss, detached. Its sum over an optimizer step, averaged over ranks, is the global batch's
        loss.
        """
        scaled = loss * self.scale
        amplified = scaled if self._scaler is None else self._scaler.scale(scaled)
        with contextlib.nullcontext() if self.weight else _zero_gradients(amplified):
            amplified.backward(**options)
        return scaled.detach() if self.weight else torch.zeros_like(scaled.detach())


@contextlib.contextmanager
def _zero_gradients(loss: torch.Tensor) -> Iterator[None]:
    """Makes a backward give zero gradients. A filler's must run, for its collectives, but its loss may well be NaN.

    Every node gets zeros, not only the parameters: some, such as a reentrant checkpoint, hide their parameters.
    """

    def zeros(gradients: tuple[torch.Tensor | None, ...]) -> Any:
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)

    with contextlib.ExitStack() as hooks:
        seen, waiting = set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                hooks.callback(node.register_prehook(zeros).remove)
                waiting += (following for following, _ in node.next_functions)
        yield


def accumulate(
    batch: Any,
    n: int | None = None,
    *,
    model: nn.Module | None = None,
    weight: Weight | None = None,
    scaler: Any = None,
    group: Any = None,
    sync: str = "last",
    max_rows: int | None = None,
    max_weight: float | None = None,
    **split_options: Any,
) -> Iterator[Micro]:
    """Splits a batch as `split_batch` does. Call `micro.backward(loss)` with the mean loss over each `micro.batch`.

    One all-reduce tells every rank the total weight. Under FSDP, with `SyncBatchNorm`, with `sync="each"` or with no
    `model`, all ranks must run equally many micro-batches. A rank that has fewer then gets extra ones of weight 0.
    Their gradients count as zeros, but their forward pass still updates running statistics.

    Args:
        model: Lets DDP or FSDP reduce gradients only when `sync` says. It may be compiled. Its sync state is restored
            after an exception or a `break`.
        weight: A function of a micro-batch that counts what its loss is a mean over; by default its rows. Micro-batches
            of weight 0 are skipped.
        scaler: A `GradScaler`. Call its `step` and `update` as usual.
        group: The data-parallel ranks, all of which must make this call. By default DDP's group, else all ranks.
        sync: "last" reduces gradients once for each optimizer step; under FSDP2 that keeps whole gradients in memory
            between micro-batches. "each" reduces after every micro-batch, and keeps them sharded.
    """
    parallel, rows = Parallel(model, group, sync), Rows(batch, **split_options)
    cuts = spans(rows, n, max_rows, max_weight, weight)
    pieces = [rows.piece(*span) for span in cuts]
    weights = weigh(pieces, weight) if weight else [float(stop - start) for start, stop in cuts]
    return _step(parallel, pieces, weights, pieces[-1:] or [batch], scaler, has_data=True)


def accumulate_batches(
    iterable: Iterable[Any],
    n: int,
    *,
    model: nn.Module | None = None,
    weight: Weight | None = None,
    scaler: Any = None,
    group: Any = None,
    sync: str = "last",
) -> Iterator[Micro]:
    """Makes an optimizer step of every `n` batches, and of those left at the end. The options are those of
    `accumulate`.

    Step the optimizer, and checkpoint, when `micro.is_last`: the iterable has then been read up to that step, and no
    further. A rank whose iterable ends early runs micro-batches of weight 0 until all have ended.

    It holds `n` batches at once, and copies those of a source that might refill a buffer. To give a `Loader`'s fillers
    no weight, count and average only the rows that its `mask_key` marks.
    """
    parallel, size = Parallel(model, group, sync), integer("n", n, 1)

    def run() -> Iterator[Micro]:
        batches = (batch for batch in iterable)
        copies = size - 1 if _may_refill(iterable) else 0  # A step's last batch is used before the next is asked for.
        latest: list[Any] = []
        goes_on = True
        while goes_on:
            window = list(map(snapshot, itertools.islice(batches, copies)))
            window += itertools.islice(batches, size - copies)
            latest, weights = window[-1:] or latest, weigh(window, weight or _row_count)
            goes_on = yield from _step(parallel, window, weights, latest, scaler, has_data=bool(window))
            del window

    return run()


def _may_refill(iterable: Iterable[Any]) -> bool:
    """Whether the iterable may overwrite a batch once the next is asked for, so that batches must be copied."""
    if isinstance(iterable, DataLoader) and (type(iterable) is DataLoader or isinstance(iterable, LoopOwner)):
        return not iterable.num_workers and iterable.collate_fn is not default_collate
    return not isinstance(iterable, list | tuple | DeviceIterable)


def _row_count(batch: Any) -> int:
    try:
        return count_rows(batch)
    except UsageError as error:
        raise UsageError(f"cannot count this batch's rows, so pass a weight function. {error}") from None


def _step(
    parallel: Parallel, pieces: list[Any], weights: list[float], stand_in: list[Any], scaler: Any, *, has_data: bool
) -> Generator[Micro, None, bool]:
    """Returns whether any rank had data. `stand_in` holds the batch that fillers run on, if this rank ever had one."""
    work = [(piece, weight) for piece, weight in zip(pieces, weights, strict=True) if weight]
    (total, with_data, without_stand_in), counts = parallel.summed([sum(weights), has_data, not stand_in], len(work))
    if not with_data:
        return False
    if without_stand_in:
        raise UsageError("a rank has no batch at all while others have, so it has nothing to keep in step with")
    ranks, count = len(counts), max(1, int(max(counts)) if parallel.lockstep else len(work))
    for index, (piece, weight) in enumerate(work + [(stand_in[0], 0.0)] * (count - len(work))):
        is_last = index == count - 1
        with parallel.piece(is_last):
            yield Micro(piece, weight, weight and ranks * weight / total, index, is_last, scaler)
    return True
