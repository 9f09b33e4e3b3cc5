"""Finds signs that a `DataLoader` has only this rank's share of the data, which sharding would halve again."""

from __future__ import annotations

import collections
import re
import zlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from pyloader._util.torch_internals import index_sampler
from pyloader.datasets.native import NativeDataset
from pyloader.errors import UsageError
from pyloader.execution.loop import is_prepared
from pyloader.formats import hugging_face
from pyloader.loaders.prefetch import Prefetcher
from pyloader.sampling.rank_agreement import group_store, wait_briefly_for
from pyloader.sampling.ranks import has_process_group
from pyloader.sampling.sampler_chain import SamplerChain, length_of

_MOST_PARTS = 16
_SAMPLED = 16
_compared: collections.Counter[str] = collections.Counter()  # For each call site.


def refuse_if_sharded(loader: DataLoader[Any], ranks: int, site: str) -> None:
    """Raises if it seems to be sharded. Ranks compare the loaders that were prepared on the same line, `site`."""
    parts = _parts(loader)
    sign = next(filter(None, (_sign_in(part, ranks) for part in parts)), None) or _difference(loader, parts, site)
    if sign:
        raise UsageError(
            f"this DataLoader seems to have only this rank's share of the data: {sign}. Sharding it again would lose "
            "samples. If it has, call pyloader.prepare with sharded=True. If every rank has the same data in the same "
            "order, pass sharded=False"
        )


def hides_unsharded_loader(value: Any) -> bool:
    """Whether it is `prefetch` of a map-style `DataLoader` that shows no sign of being sharded."""
    source = value
    while isinstance(source, Prefetcher):
        source = source.source
    if source is value or not isinstance(source, DataLoader) or is_prepared(value) or is_prepared(source):
        return False
    return not (isinstance(source.dataset, IterableDataset) or SamplerChain(source).shards)


def _parts(loader: DataLoader[Any]) -> list[Any]:
    """Its sampler and its dataset, and those that they wrap."""
    parts = [index_sampler(loader), loader.dataset]
    for part in parts:
        members = getattr(part, "__dict__", {})
        inner = [members.get(name) for name in ("batch_sampler", "sampler", "dataset")]
        inner += members["datasets"] if isinstance(members.get("datasets"), list | tuple) else []
        parts += [one for one in inner if one is not None][: _MOST_PARTS - len(parts)]
    return parts


def _sign_in(part: Any, ranks: int) -> str | None:
    members, name = getattr(part, "__dict__", {}), type(part).__name__
    if getattr(members.get("_distributed"), "world_size", 1) > 1:
        return "split_dataset_by_node has split it"
    for key in ("num_replicas", "world_size", "_num_replicas", "_world_size"):
        if type(members.get(key)) is int and members[key] == ranks:
            return f"its {name} has {key}={ranks}"
    code = getattr(getattr(type(part), "__iter__", None), "__code__", None)
    if code and "get_world_size" in code.co_names:
        return f"its {name} asks for the world size"
    return None


def _difference(loader: DataLoader[Any], parts: list[Any], site: str) -> str | None:
    """Compares the ranks' data through the group's store. A collective would hang if they prepare in turn."""
    if isinstance(loader.dataset, IterableDataset) or not has_process_group():
        return None
    _compared[site] += 1
    store, key = group_store(), f"prepared/{site}/{_compared[site]}/"
    own = str(zlib.crc32(repr([length_of(loader.dataset), *map(_outline, parts)]).encode(errors="replace")))
    if store.compare_set(key + "first", "", own).decode() != own:
        store.set(key + "differs", "")
    if store.add(key + "arrived", 1) == dist.get_world_size():
        store.set(key + "all", "")
    wait_briefly_for(store, key + "all")
    if store.check([key + "differs"]):
        return "the ranks have other samples or indices, as they also do after a random split with a seed for each rank"
    return None


def _outline(part: Any) -> Any:
    """What is the same on ranks that have the same data, as far as that is known without running the user's code."""
    if isinstance(part, NativeDataset):
        return part.identity
    if hugging_face.is_dataset(part):
        columns = part.with_format("arrow")[:1].columns
        integers_or_text = re.compile(r"(int\d+>*|^(large_)?string)$")
        return [column.to_pylist() for column in columns if integers_or_text.search(str(column.type))]
    members = getattr(part, "__dict__", {})
    values = members.get("indices", part.tensors[0] if type(part) is TensorDataset and part.tensors else part)
    if isinstance(values, range | list | tuple | np.ndarray | torch.Tensor) and length_of(values):
        sampled = (values[number] for number in range(0, len(values), -(-len(values) // _SAMPLED)))
        return list(map(_as_index, sampled))
    return None


def _as_index(value: Any) -> int | None:
    """The value if it is an integer. Any other may be noise that each rank has drawn for itself."""
    if isinstance(value, np.generic | torch.Tensor) and not value.ndim:
        value = value.item()
    return value if isinstance(value, int) else None
