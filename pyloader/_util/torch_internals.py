"""Every use of torch's private API from Python. Check this file first when a new release of torch breaks something."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sized
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_iter, tree_leaves, tree_map_only
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import collate, fetch, worker
from torch.utils.data._utils.pin_memory import pin_memory

if TYPE_CHECKING:  # Some builds of torch have no distributed package.
    from torch._C._distributed_c10d import Store as Store

__all__ = ["collate", "pin_memory", "tree_iter", "tree_leaves", "tree_map_only"]

FETCH_MODULE = fetch.__name__  # Where torch's DataLoader calls a dataset.
DataLoaderIterator = dataloader._BaseDataLoaderIter
ProfilerRange = torch._C._profiler._RecordFunctionFast  # record_function costs microseconds even with no profiler.
nested_view_from_buffer = torch._nested_view_from_buffer
make_subclass = torch.Tensor._make_subclass

# How torch's DataLoader shards and seeds a DataPipe.
pipe_sharding = dataloader._get_distributed_settings
pipe_worker_init = dataloader._sharding_worker_init_fn
share_pipe_seed = dataloader._share_dist_seed


def on_the_host() -> contextlib.AbstractContextManager[object]:
    """A context that undoes `torch.set_default_device`. It does nothing unless needed, as it slows torch's calls."""
    if torch._C._is_torch_function_mode_enabled() and torch.get_default_device().type != "cpu":
        return torch.device("cpu")
    return contextlib.nullcontext()


def index_sampler(loader: DataLoader[Any]) -> Any:
    """The sampler that the loader draws from: its batch sampler if it has one."""
    return loader._index_sampler


def reported_length(loader: DataLoader[Any]) -> int | None:
    """The samples of an `IterableDataset`, if `len(loader)` has been asked for."""
    return loader._IterableDataset_len_called


def outstanding_worker_tasks() -> Sized:
    """If torch's DataLoader is the caller, drawing for its workers: its live record of batches not yet handed over."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not dataloader._MultiProcessingDataLoaderIter._try_put_index.__code__:
        frame = frame.f_back
    return frame.f_locals["self"]._task_info if frame else ()


def fsdp_parameter_groups(module: Any) -> list[Any]:
    """Where FSDP2 keeps a module's setting for gradient sync, which has a setter but no getter."""
    state = module._get_fsdp_state()
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [getattr(state, "_fsdp_param_group", None)]))


def group_timeout() -> float:
    """The default process group's timeout, in seconds."""
    group = dist.distributed_c10d._get_default_group()
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return float(getattr(options, "_timeout", dist.default_pg_timeout).total_seconds())


def default_store(prefix: str) -> Store:
    """The default process group's key-value store, under a prefix."""
    return torch._C._distributed_c10d.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def untyped_storage(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """Like `storage.untyped()`, without its deprecation warning."""
    return storage._untyped_storage


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def become_worker(number: int, count: int, base_seed: int, dataset: Any) -> None:
    """Names this process, seeds numpy and sets `get_worker_info`, as torch does in its workers."""
    torch.multiprocessing._set_thread_name("pyloader-worker")
    np.random.seed(worker._generate_state(base_seed, number))
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=base_seed + number, dataset=dataset)


def forget_worker_info() -> None:
    """Makes `get_worker_info` give None again."""
    worker._worker_info = None


def replace_shared_storage(allocate: Callable[..., torch.UntypedStorage]) -> None:
    """Sets what torch's collation calls in a worker to get the memory for a batch."""
    torch.UntypedStorage._new_shared = classmethod(allocate)  # type: ignore[assignment, method-assign]
