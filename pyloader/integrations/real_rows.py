"""Accelerate's `gather_for_metrics`, for ranks whose batches differ in size and may hold fillers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from pyloader._util.torch_internals import index_sampler
from pyloader.errors import UsageError
from pyloader.loaders.loader import Loader
from pyloader.loaders.prefetch import batch_source
from pyloader.sampling.epoch_sampler import EpochSampler


class RealRows(NamedTuple):
    """The rows of one rank's batch that are not fillers."""

    numbers: list[int]
    rows: int  # With the fillers.
    full: int | None = None  # The rows of a full batch.


def real_rows_of(loader: Any) -> Callable[[bool], RealRows | None]:
    """Returns a function that gives the real rows of the latest batch, when told whether that ends the epoch.

    That gives None if no filler is known. From here on, the loader leaves its fillers to us.
    """
    source = batch_source(loader)
    sampler = source.sampler if isinstance(source, Loader) else source
    sampler = index_sampler(source) if isinstance(source, DataLoader) else sampler
    if isinstance(sampler, EpochSampler):
        sampler.handles_fillers = True
        if source is loader and isinstance(loader, Loader):
            return lambda is_last: _of_step(sampler, is_last, loader.skipped)
        return lambda is_last: _of_step(sampler, True, ()) if is_last else None
    if type(sampler) is BatchSampler and isinstance(sampler.sampler, DistributedSampler):
        return lambda is_last: _of_last_batch(sampler) if is_last else None
    return lambda _: None


def _of_step(epochs: EpochSampler, is_last: bool, skipped: Collection[int]) -> RealRows | None:
    if (current := epochs.latest_loop) is None:
        return None
    indices, _, real = current.schedule.deal((current.schedule.steps if is_last else current.done) - 1)
    bad = set(skipped)
    return RealRows([row for row in range(real) if indices[row] not in bad], len(indices), epochs.batch_size)


def _of_last_batch(batches: Any) -> RealRows | None:
    """The real rows under a `DistributedSampler`, which repeats samples at the end until all ranks have as many."""
    sampler, short = batches.sampler, len(batches.sampler) % batches.batch_size
    if short and batches.drop_last:
        return None
    size = len(sampler.dataset) - getattr(sampler, "start_index", 0)
    fillers = max(0, len(sampler) - len(range(sampler.rank, size, sampler.num_replicas)))
    rows = short or batches.batch_size
    return RealRows(list(range(rows - fillers)), rows, batches.batch_size)


def gather_real_rows(accelerator: Any, data: Any, real: RealRows | None, *, as_objects: bool) -> Any:
    """All ranks' results, in the order of the ranks, without those of fillers."""
    from accelerate.utils import gather_object, recursively_apply

    tensors: list[torch.Tensor] = []
    try:
        recursively_apply(lambda tensor: tensors.append(tensor), data, error_on_other_type=True)
    except TypeError:
        as_objects = True
    if accelerator.num_processes == 1:
        return _without_fillers(data, real, as_objects) if real and len(real.numbers) < real.rows else data
    if not as_objects:
        tensors = [_real_part(torch.atleast_1d(tensor), real) for tensor in tensors]
    # One rank may have an empty list where another has objects.
    shapes = gather_object([None if as_objects else [tuple(tensor.shape) for tensor in tensors]])
    if None in shapes or len(set(map(len, shapes))) > 1:
        own = _without_fillers(data, real, True)
        if isinstance(own, Mapping):
            return {key: gather_object(_as_rows(value)) for key, value in own.items()}
        return gather_object(own)
    gathered = map(functools.partial(_gather, accelerator), tensors, zip(*shapes, strict=True))
    return recursively_apply(lambda _: next(gathered), data)


def _gather(accelerator: Any, own: torch.Tensor, shapes: tuple[tuple[int, ...], ...]) -> Any:
    if len({shape[1:] for shape in shapes}) > 1:
        raise UsageError(
            f"gather_for_metrics joins the ranks' rows, and their shapes are {list(shapes)}. Call "
            "accelerator.pad_across_processes(tensor, dim=...) first, or gather lists with use_gather_object=True"
        )
    return accelerator.gather(own) if len(set(shapes)) == 1 else gather_uneven(accelerator, own)


def gather_uneven(accelerator: Any, own: torch.Tensor) -> torch.Tensor:
    """Gathers a tensor whose rows differ in number between the ranks, as a `Loader`'s last batches do."""
    own, ranks = torch.atleast_1d(own), accelerator.num_processes
    if ranks == 1:
        return own
    gather = functools.partial(type(accelerator).gather, accelerator)  # The instance's may be this function.
    counts = gather(torch.tensor([len(own)], device=accelerator.device)).tolist()
    padded = own.new_zeros(max(counts), *own.shape[1:], device=accelerator.device)
    padded[: len(own)] = own.detach()
    parts = gather(padded).tensor_split(ranks)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _as_rows(value: Any) -> list[Any]:
    return list(value) if _has_rows(value) else [value]


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _without_fillers(data: Any, real: RealRows | None, as_objects: bool) -> Any:
    """Removes fillers. Among objects, a list's entries are rows, as are a tuple's, unless each has all rows."""
    if real is None:
        return data
    if isinstance(data, Mapping):
        return {key: _without_fillers(value, real, as_objects) for key, value in data.items()}
    is_fields = isinstance(data, tuple) and all(_has_rows(one) and len(one) == real.rows for one in data)
    if isinstance(data, list | tuple) and (is_fields or not as_objects):
        fields = [_without_fillers(value, real, as_objects) for value in data]
        return getattr(data, "_make", type(data))(fields)
    return _real_part(data, real) if _has_rows(data) else data


def _real_part(value: Any, real: RealRows | None) -> Any:
    """The real rows of a value. One with another length is about the whole batch, as a mean is, and stays whole."""
    if real is None or len(value) == len(real.numbers):
        return value
    if real.numbers and len(value) != real.rows and not _is_repeated_loss(value, real):
        return value
    return [value[row] for row in real.numbers] if isinstance(value, list | tuple) else value[real.numbers]


def _is_repeated_loss(value: Any, real: RealRows) -> bool:
    """Whether it is `loss.repeat(batch_size)`, which Accelerate's examples expect to be cut to a short batch."""
    is_floats = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_floats and value.shape == (real.full,) and real.rows < len(value) and bool((value == value[0]).all())
