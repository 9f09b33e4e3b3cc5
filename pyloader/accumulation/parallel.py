"""What accumulation needs from DDP, FSDP and the process group."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pyloader._util.arguments import one_of
from pyloader._util.torch_internals import fsdp_parameter_groups
from pyloader.errors import UsageError
from pyloader.execution.transfer.target import Target
from pyloader.sampling.ranks import has_process_group


class Parallel:
    def __init__(self, model: nn.Module | None, group: Any, sync: str) -> None:
        one_of("sync", sync, ("last", "each"))
        if model is not None and not isinstance(model, nn.Module):
            raise UsageError(f"model must be a torch module, not {type(model).__name__}")
        if group is not None and not has_process_group():
            raise UsageError("a group was given, but torch.distributed is not running")
        # This sees through torch.compile's wrapper, and finds several wrapped models inside one module.
        modules = list(model.modules()) if model is not None else []
        fsdp = sys.modules.get("torch.distributed.fsdp")  # If it was never imported, no model uses it.
        self._sharded: list[Any] = [module for module in modules if fsdp and isinstance(module, fsdp.FSDPModule)]
        self._wrappers: list[Any] = _outermost_wrappers(model) if model is not None else []
        replicated = [module for module in self._wrappers if isinstance(module, DistributedDataParallel)]
        self._group = replicated[0].process_group if group is None and replicated else group
        self._model, self._defers_sync = model, sync == "last"
        # Whether every piece takes part in a collective, so that all ranks must run as many.
        self.lockstep = (
            model is None
            or bool(self._sharded)
            or len(replicated) < len(self._wrappers)
            or (bool(replicated) and not self._defers_sync)
            or any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        )

    def summed(self, values: list[float], own: int) -> tuple[list[float], list[float]]:
        """The sums of `values` over the ranks, and each rank's `own`. It takes one all-reduce."""
        ranks = dist.get_world_size(self._group) if has_process_group() else 1
        if ranks == 1:
            return values, [own]
        each = [0] * ranks
        each[dist.get_rank(self._group)] = own
        sums = torch.tensor([*values, *each], dtype=torch.float64, device=self._device())
        dist.all_reduce(sums, group=self._group)
        found = sums.tolist()
        return found[:-ranks], found[-ranks:]

    def _device(self) -> torch.device:
        """The device to all-reduce on: the CPU if the group can, which avoids a sync, and else the model's device."""
        backends = dict(pair.split(":") for pair in dist.get_backend_config(self._group).split(","))
        if backends.get("cpu") == "gloo":
            return torch.device("cpu")
        tensors = itertools.chain(self._model.parameters(), self._model.buffers()) if self._model is not None else ()
        devices = (tensor.device for tensor in tensors if tensor.device.type in backends)
        return next(devices, None) or Target(None).resolve()

    @contextlib.contextmanager
    def piece(self, is_last: bool) -> Iterator[None]:
        """Wraps a piece's forward and backward, to defer gradient sync. The model's own setting is then restored."""
        with contextlib.ExitStack() as stack:
            if self._defers_sync and not is_last:
                for module in self._wrappers:
                    stack.enter_context(module.no_sync())
                for module in self._sharded:
                    for group in fsdp_parameter_groups(module):
                        stack.callback(setattr, group, "reduce_grads", group.reduce_grads)
                        stack.callback(setattr, group, "all_reduce_grads", group.all_reduce_grads)
                    module.set_requires_gradient_sync(False, recurse=False)
            yield


def _outermost_wrappers(module: nn.Module) -> list[nn.Module]:
    if hasattr(type(module), "no_sync"):
        return [module]
    return [wrapper for child in module.children() for wrapper in _outermost_wrappers(child)]
