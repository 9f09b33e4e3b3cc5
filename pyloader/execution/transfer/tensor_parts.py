"""Reduces arrays, and tensors of every layout, to the plain strided tensors that the native stager sends."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from pyloader._util import torch_internals
from pyloader._util.ragged import Ragged
from pyloader.schema.dtypes import find_dtype


class Parts(NamedTuple):
    tensors: list[torch.Tensor]
    rebuild: Callable[..., Any]  # Takes the tensors, once moved, as its arguments.
    on_host: tuple[int, ...] = ()  # Which of them must stay there.


def is_plain(value: Any) -> bool:
    is_strided = type(value) is torch.Tensor and value.layout is torch.strided
    return is_strided and not (value.requires_grad or value.is_nested or value.is_quantized)


def take_apart(value: Any, *, will_copy: bool) -> Parts | None:
    """None for a value that has no such parts. `will_copy` promises that the parts are only read."""
    if isinstance(value, np.ndarray):
        return _array(value, will_copy)
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, Ragged):
        host = [value.host_offsets] if value.knows_offsets else []
        return _nest([value.values, value.offsets, *host], Ragged, on_host=2)
    if isinstance(value, PackedSequence):
        return _nest([part for part in value if part is not None], type(value), on_host=1)
    return None


def _nest(members: list[torch.Tensor], rebuild: Callable[..., Any], on_host: int) -> Parts:
    """For a container whose first member may need gradients."""
    first = members[0]
    return Parts([first.detach(), *members[1:]], lambda new, *rest: rebuild(_attached(first, new), *rest), (on_host,))


def _array(array: Any, will_copy: bool) -> Parts | None:
    dtype = find_dtype(array.dtype)
    if dtype is None or isinstance(array, np.ma.MaskedArray):
        return None
    awkward = not array.flags.aligned or any(stride < 0 or stride % dtype.size for stride in array.strides)
    if awkward or not array.dtype.isnative or not (array.flags.writeable or will_copy):
        array = np.array(array, dtype.carrier, order="C")
    elif not array.flags.writeable:
        # torch has no read-only tensors, and warns when it is shown such an array.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array))
    return Parts([torch.from_numpy(array.view(dtype.carrier, np.ndarray))], lambda tensor: tensor)


def _tensor(tensor: torch.Tensor) -> Parts | None:
    detached = tensor.detach()
    parts = _nested(detached) if tensor.is_nested else _dense(detached, tensor) or _sparse(detached)
    if parts is None:
        return None
    return Parts(parts.tensors, lambda *moved: _attached(tensor, parts.rebuild(*moved)))


def _dense(detached: torch.Tensor, tensor: torch.Tensor) -> Parts | None:
    kind = type(tensor)
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return None
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return Parts([detached], lambda moved: moved)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None  # It may have no memory of its own.

    def rebuild(moved: torch.Tensor) -> torch.Tensor:
        moved = moved.as_subclass(kind)
        vars(moved).update(vars(tensor))
        return moved

    return Parts([detached.as_subclass(torch.Tensor)], rebuild)


def _sparse(tensor: torch.Tensor) -> Parts | None:
    size, layout = tensor.shape, tensor.layout
    make: Callable[..., torch.Tensor] = functools.partial(torch.sparse_compressed_tensor, layout=layout)
    if layout is torch.sparse_coo:
        make = functools.partial(torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced())
        members = [tensor._indices(), tensor._values()]
    elif layout in (torch.sparse_csr, torch.sparse_bsr):
        members = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif layout in (torch.sparse_csc, torch.sparse_bsc):
        members = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        return None
    return Parts(members, lambda *moved: make(*moved, size=size, device=moved[-1].device, check_invariants=False))


def _nested(tensor: Any) -> Parts:
    if tensor.layout is torch.jagged:
        options = {
            "jagged_dim": tensor._ragged_idx,
            "min_seqlen": tensor._maybe_min_seqlen,
            "max_seqlen": tensor._maybe_max_seqlen,
        }
        members = [one for one in (tensor.values(), tensor.offsets(), tensor.lengths()) if one is not None]
        return Parts(members, functools.partial(torch.nested.nested_tensor_from_jagged, **options))
    tensor = tensor.contiguous()
    shapes = tensor._nested_tensor_size(), tensor._nested_tensor_strides(), tensor._nested_tensor_storage_offsets()
    return Parts([tensor.values()], lambda buffer: torch_internals.nested_view_from_buffer(buffer, *shapes))


class _Attach(torch.autograd.Function):
    """Makes a copy stand in the graph where `source.to(device)` would."""

    @staticmethod
    def forward(context: Any, source: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        context.device = source.device
        return hidden[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0].to(context.device), None


def _attached(source: torch.Tensor, moved: torch.Tensor) -> Any:
    return _Attach.apply(source, [moved]) if source.requires_grad else moved


def storages_of(tensor: Any) -> list[torch.Tensor]:
    """The tensors that own the memory of one of any kind."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [owner for part in inner if isinstance(part, torch.Tensor) for owner in storages_of(part)]
    sparse = _sparse(tensor.detach())
    return sparse.tensors if sparse else [tensor]
