"""Pickles any value so that its large tensors and arrays stay in shared memory, and are not copied again."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from pyloader import _core
from pyloader._util import torch_internals
from pyloader._util.tree import is_container

# A smaller tensor is copied. To hold one, such as a batch's labels, then keeps no shared memory from being used again.
LARGE_BYTES = 64 << 10
_MAKERS = (torch.dtype, np.dtype, type, FunctionType, BuiltinFunctionType)  # What a pickle rebuilds values with.


class Serialized(NamedTuple):
    pickled: bytes
    spans: list[tuple[int, int]]  # The offset and size of each large buffer in the slot.
    is_plain: bool  # Whether a `Mover` finds all of those buffers.

    def open(self, memory: Any, own: Callable[[memoryview], Any] = lambda view: view) -> Any:
        """Unpickles the value around views of the slot's `memory`, each passed through `own`."""
        whole = memoryview(memory) if self.spans else memoryview(b"")
        return pickle.loads(self.pickled, buffers=[own(whole[start : start + size]) for start, size in self.spans])


def serialize(value: Any, slot: _core.WorkerSlot | None = None) -> Serialized:
    """With no slot, all of it is in the pickle."""
    spans = []

    def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if slot is None or buffer.raw().nbytes < LARGE_BYTES:
            return True
        spans.append(slot.bring_in(buffer))
        return False

    pickler = _Pickler(file := io.BytesIO(), 5, False, keep_in_pickle)
    pickler.dump(value)
    return Serialized(file.getvalue(), spans, pickler.is_plain)


class _Pickler(ForkingPickler):
    """Sends CPU tensors as plain buffers, where torch would make a file in /dev/shm for each."""

    is_plain = True

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor) and value.is_cpu:
            is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
            if kind is torch.Tensor and is_dense and not (value.requires_grad or vars(value)):
                return _reduce_tensor(value)
            self.is_plain = False
            if kind is torch.Tensor and value.layout is not torch.strided:
                return NotImplemented  # A sparse tensor's own pickle has torch keep a reference to it for good.
            return (_compact(value) if is_dense else value).__reduce_ex__(5)
        if kind is torch.TypedStorage and torch_internals.untyped_storage(value).device.type == "cpu":
            return torch_internals.typed_storage, (torch_internals.untyped_storage(value), value.dtype)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return torch.Tensor.untyped_storage, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(value),)
        if kind is np.ndarray and not value.flags.writeable:  # It would arrive read-only, as torch's never do.
            return value.copy("A").__reduce_ex__(5)
        if self.is_plain and not (kind is np.ndarray or isinstance(value, _MAKERS)):
            self.is_plain = is_container(value) and not hasattr(kind, "to")
        return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous() and not _is_one_run(tensor):
        tensor = tensor.contiguous()
    numbers: Any = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy() if tensor.numel() else b""
    return _tensor, (pickle.PickleBuffer(numbers), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _is_one_run(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions, as with channels last."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    if not len(buffer):
        return torch.empty(shape, dtype=dtype, device="cpu")
    numbers = torch.frombuffer(buffer, dtype=dtype)
    return (numbers.clone() if type(buffer) is bytearray else numbers).as_strided_(shape, strides)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a view out of a much larger storage, which would otherwise be pickled whole."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    if tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes:
        return tensor
    twin = torch_internals.make_subclass(type(tensor), tensor.detach().clone(), tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin
