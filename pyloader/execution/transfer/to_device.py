"""Copies a batch of any structure to the device, through pinned memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from pyloader._util.ragged import Ragged
from pyloader._util.tree import Tree, lies_in
from pyloader.errors import UsageError
from pyloader.execution.transfer.custom_to import has_own_to, move_with_own_to
from pyloader.execution.transfer.tensor_parts import Parts, is_plain, storages_of, take_apart

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


def _is_flat(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) is list and _ATOMS.issuperset(map(type, value)))


def _is_leaf(_path: str, value: Any) -> bool:
    if type(value) is dict or type(value) is tuple:
        return False
    return isinstance(value, torch.Tensor | Ragged | PackedSequence) or _is_flat(value) or has_own_to(value)


def _own_copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, list | bytearray | np.ndarray) else leaf


def snapshot(item: Any) -> Any:
    """A copy that stays as it is when the source refills its buffers."""
    tree = Tree(item, lambda _, value: _is_flat(value))
    return tree.rebuild(leaf.clone() if isinstance(leaf, torch.Tensor) else _own_copy(leaf) for leaf in tree.leaves)


def check_paths(item: Any, keep_on_host: Sequence[str]) -> None:
    found = Tree(item, _is_leaf).paths
    for name in keep_on_host:
        if not any(lies_in(path, [name]) for path in found):
            known = ", ".join(path for path in found[:50] if path) or "none"
            raise UsageError(f"keep_on_host names {name!r}, which the first item lacks. Its paths are: {known}")


class Mover:
    """Copies one loop's batches, for one thread at a time. It holds pinned memory until it is dropped."""

    def __init__(self, stager: Any, device: torch.device, keep_on_host: Sequence[str], copy: bool) -> None:
        self.stager = stager
        self._device, self._keep_on_host, self._copy = device, keep_on_host, copy

    def move(self, item: Any) -> tuple[Any, Any]:
        """The item on the device, and its pending copy, which must be received before the item is used."""
        if not self._keep_on_host and (moved := self.stager.send_plain(item)):
            return moved  # type: ignore[no-any-return]
        tree, pending_copy = Tree(item, _is_leaf), self.stager.new_pending_copy()
        stay = [lies_in(path, self._keep_on_host) for path in tree.paths] if self._keep_on_host else None
        moved = self._move_leaves(tree.leaves, stay or [False] * len(tree.leaves), pending_copy)
        return tree.rebuild(moved), pending_copy

    def _move_leaves(self, leaves: list[Any], stay: list[bool], pending_copy: Any) -> list[Any]:
        tensors: list[torch.Tensor] = []
        staying: list[bool] = []
        results = list(leaves)
        waiting: list[tuple[int, int, Parts | None]] = []  # A leaf, and where its tensors start.
        for number, (leaf, stays) in enumerate(zip(leaves, stay, strict=True)):
            if is_plain(leaf):
                waiting.append((number, len(tensors), None))
                tensors.append(leaf)
                staying.append(stays)
            elif type(leaf) in _ATOMS:
                continue
            elif parts := take_apart(leaf, will_copy=self._copy or not (stays or self._device.type == "cpu")):
                waiting.append((number, len(tensors), parts))
                tensors += parts.tensors
                staying += (stays or part in parts.on_host for part in range(len(parts.tensors)))
            else:
                results[number] = self._move_whole(leaf, stays, pending_copy)
        moved = self.stager.send(tensors, staying, pending_copy)
        for number, start, parts in waiting:
            results[number] = parts.rebuild(*moved[start : start + len(parts.tensors)]) if parts else moved[start]
        return results

    def _move_whole(self, leaf: Any, stays: bool, pending_copy: Any) -> Any:
        if isinstance(leaf, torch.Tensor):  # Of a kind that only torch can copy, such as a quantized one.
            moved = leaf.to(leaf.device if stays else self._device, copy=self._copy)
            self.stager.adopt(storages_of(moved), pending_copy)
            return moved
        if not has_own_to(leaf):
            return _own_copy(leaf) if self._copy else leaf
        if stays:
            return snapshot(leaf) if self._copy else leaf

        def send(tensor: torch.Tensor) -> Any:
            return self._move_leaves([tensor], [False], pending_copy)[0]

        return move_with_own_to(leaf, self._device, send, self.stager, pending_copy, detach=self._copy)
