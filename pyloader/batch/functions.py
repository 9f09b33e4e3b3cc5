"""Applies users' own functions to the rows of batches that the engine made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from pyloader.base.tree import Tree
from pyloader.errors import TransformError


@dataclass(frozen=True)
class RowFunctions:
    name: str
    output: int  # Its place among the engine's.
    steps: Sequence[Callable[[Any], Any]]
    collate: bool
    channels_last: bool

    def apply(self, rows: Iterable[Any], indices: list[int]) -> Any:
        results = []
        for value, index in zip(rows, indices, strict=True):
            try:
                for step in self.steps:
                    value = step(value)
            except Exception as error:
                raise TransformError(f"sample {index}, field {self.name}: a transform raised {error!r}") from error
            results.append(value)
        try:
            batch = default_collate(results) if self.collate else results
        except (RuntimeError, TypeError) as error:
            raise TransformError(
                f"samples {indices}, field {self.name}: the function's results cannot be stacked: {error}"
            ) from error
        if not self.channels_last:
            return batch
        tree = Tree(batch, lambda *_: False)
        return tree.rebuild(map(_channels_last, tree.leaves))


def _channels_last(leaf: Any) -> Any:
    is_images = isinstance(leaf, torch.Tensor) and leaf.ndim == 4
    return leaf.contiguous(memory_format=torch.channels_last) if is_images else leaf
