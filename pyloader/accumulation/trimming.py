"""Trims a piece of a padded batch to the width of its own longest row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyloader._util.arguments import integer, paths
from pyloader._util.tree import Tree
from pyloader.errors import UsageError


class Trim:
    """Trims one mask and the `fields` that are padded like it: a list of paths, or a dict from path to axis."""

    def __init__(self, tree: Tree, rows: int, mask_path: str, fields: Any) -> None:
        axes = fields if isinstance(fields, Mapping) else dict.fromkeys(paths(fields), 1)
        self._axes: dict[int, int] = {}  # The padded axis, by the index of the tree's leaf.
        for path, axis in {mask_path: 1, **{str(path): axis for path, axis in axes.items()}}.items():
            value = tree.leaves[tree.paths.index(path)] if path in tree.paths else None
            if not isinstance(value, torch.Tensor | np.ndarray):
                raise UsageError(f"trim names {path!r}, which is not a tensor or an array of this batch")
            if not self._axes:
                mask, shape = value, tuple(value.shape)
                if len(shape) != 2 or shape[0] != rows:
                    raise UsageError(f"trim needs a mask of the shape ({rows}, width), and {path!r} has {shape}")
            axis = integer(f"the axis of {path!r} in trim", axis, -value.ndim, 63)
            if axis >= value.ndim or value.shape[axis] != shape[1]:
                raise UsageError(
                    f"trim needs {path!r} to be as wide as {mask_path!r}, which is {shape[1]}, along axis {axis}. It "
                    f"has the shape {tuple(value.shape)}; a dict gives each field its own axis"
                )
            self._axes[tree.paths.index(path)] = axis % value.ndim
        self._real = (torch.as_tensor(mask) != 0).cpu().numpy()

    def apply(self, leaves: list[Any], start: int, stop: int) -> None:
        """Narrows the leaves in place, to a width of at least 1. They are made contiguous, as models call `view`."""
        used = np.flatnonzero(self._real[start:stop].any(0))
        span = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(1)
        for number, axis in self._axes.items():
            part = leaves[number][(slice(None),) * axis + (span,)]
            leaves[number] = part.contiguous() if isinstance(part, torch.Tensor) else np.ascontiguousarray(part)
