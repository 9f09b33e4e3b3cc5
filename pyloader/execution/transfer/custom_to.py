"""Runs an object's own `to`, with the copies that it asks for going through our engine."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pyloader._util import native
from pyloader._util.tree import Tree, attributes, set_attributes
from pyloader.execution.transfer.tensor_parts import storages_of

Send = Callable[[torch.Tensor], torch.Tensor]


def has_own_to(value: Any) -> bool:
    method = getattr(type(value), "to", None)
    if not callable(method) or isinstance(value, torch.nn.Module):
        return False
    # BatchEncoding and its kin only move their values, which we do faster, and for numpy arrays too.
    return not (isinstance(value, Mapping) and str(getattr(method, "__module__", "")).startswith("transformers."))


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in Tree(value).leaves if isinstance(leaf, torch.Tensor)]


class _Redirect(TorchFunctionMode):
    """While it is active the side stream is current, so that kernels in the user's `to` run after our copies."""

    def __init__(self, device: torch.device, send: Send, source: torch.Stream | None) -> None:
        super().__init__()
        self._device, self._send, self._source = device, send, source
        self.made: dict[int, torch.Tensor] = {}
        self.borrowed = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._source:
            for tensor in _tensors_in((args, kwargs)):
                self._borrow(tensor, self._source)
        if self._moves(function, args, kwargs):
            args = (self._send(args[0]), *args[1:])
            self.made[id(args[0])] = args[0]
        result = function(*args, **kwargs)
        self.made |= {id(tensor): tensor for tensor in _tensors_in(result) if not tensor.is_cpu}
        return result

    def _borrow(self, tensor: torch.Tensor, source: torch.Stream) -> None:
        """Lets the side stream use a tensor that the source made on the device."""
        if tensor.device == self._device and id(tensor) not in self.made:
            side = torch.accelerator.current_stream(self._device)
            side.wait_stream(source)
            for owner in storages_of(tensor):
                native.transfer().share_with(owner, side)
            self.borrowed = True

    def _moves(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if function is not torch.Tensor.to or id(args[0]) in self.made:
            return False
        wanted = kwargs.get("device", args[1] if len(args) > 1 else None)
        return isinstance(wanted, torch.device | str) and torch.device(wanted) == self._device


def move_with_own_to(
    value: Any, device: torch.device, send: Send, stager: Any, pending_copy: Any, *, detach: bool
) -> Any:
    """With `detach`, the result shares no tensor or array with `value`."""
    originals: dict[int, Any] = {}
    twin = _copied(value, lambda leaf: originals.setdefault(id(leaf), leaf), {})  # `to` may work in place.
    source = None if device.type == "cpu" else torch.accelerator.current_stream(device)
    redirect = _Redirect(device, send, source)
    with stager.side_stream or contextlib.nullcontext():
        try:
            with redirect:
                moved = twin.to(device)
        finally:
            if source and redirect.borrowed:
                source.wait_stream(stager.side_stream)  # Before the source refills what we read.
        stager.adopt([owner for tensor in redirect.made.values() for owner in storages_of(tensor)], pending_copy)
    moved = twin if moved is None else moved

    def keep(leaf: Any) -> Any:
        if id(leaf) not in originals:
            return leaf
        if isinstance(leaf, np.ndarray):
            return leaf.copy() if detach else leaf
        if leaf.device == device:
            return send(leaf)
        return leaf.clone() if detach and leaf.is_cpu else leaf

    return _copied(moved, keep, {})


def _copied(value: Any, change: Callable[[Any], Any], enclosing: Mapping[int, Any]) -> Any:
    """Copies containers, and objects that have a `to`, at any depth. `change` maps the tensors and arrays in them.

    A part may refer back to its owner, strongly or weakly. `enclosing` has, by id, what such a reference becomes.
    """
    if id(value) in enclosing:
        return enclosing[id(value)]
    if isinstance(value, torch.Tensor | np.ndarray):
        return change(value)
    opaque = has_own_to(value) and not isinstance(value, tuple | dict | list)
    twin, content = (copy.copy(value), attributes(value)) if opaque else (value, value)
    enclosing = {**enclosing, id(value): twin}
    for reference in weakref.getweakrefs(value) if opaque else ():
        if type(reference) in (weakref.ref, *weakref.ProxyTypes):
            enclosing[id(reference)] = weakref.ref(twin) if type(reference) is weakref.ref else weakref.proxy(twin)
    tree = Tree(content, lambda _, member: member is not content and (id(member) in enclosing or has_own_to(member)))
    content = tree.rebuild(_copied(leaf, change, enclosing) for leaf in tree.leaves)
    return set_attributes(twin, content) if opaque else content
