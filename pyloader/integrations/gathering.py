"""Gathers tensors whose rows differ in number between the ranks, as a `Loader`'s last batches do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from pyloader._util.torch_internals import tree_map_only
from pyloader.integrations.other_trainers import trl_name


def gather_uneven(accelerator: Any, own: torch.Tensor) -> torch.Tensor:
    own, ranks = torch.atleast_1d(own), accelerator.num_processes
    if ranks == 1:
        return own
    gather = functools.partial(type(accelerator).gather, accelerator)  # The instance's may be this function.
    counts = gather(torch.tensor([len(own)], device=accelerator.device)).tolist()
    padded = own.new_zeros(max(counts), *own.shape[1:], device=accelerator.device)
    padded[: len(own)] = own.detach()
    parts = gather(padded).tensor_split(ranks)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def gathering_with(trainer: Any, gather: Callable[[torch.Tensor], Any]) -> contextlib.AbstractContextManager[Any]:
    """TRL's trainers gather metrics of their own inside a step, and expect equal shapes. This has them use `gather`."""
    if trainer.accelerator.num_processes == 1 or not trl_name(trainer):
        return contextlib.nullcontext()
    return mock.patch.object(trainer.accelerator, "gather", functools.partial(tree_map_only, torch.Tensor, gather))
