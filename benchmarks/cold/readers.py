"""Opens each contender's shuffled loop. Their libraries are imported only in the process that measures."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES


@dataclass(frozen=True)
class Peer:
    store: str
    settings: list[dict[str, Any]]


# More workers than cores keep more reads in flight. litdata's layout is its best in `./run bench read`.
PEERS = {
    "full": Peer("pyloader", [{"order": "full"}]),
    "DataLoader": Peer("npy", [{"workers": CORES, "random": False}, {"workers": 8 * CORES, "random": True}]),
    "litdata": Peer("litdata", [{"workers": 0}, {"workers": CORES}]),
    "Streaming": Peer("Streaming", [{"workers": 0}, {"workers": CORES}]),
}


def _memory_map(workload: str, folder: Path, workers: int, random: bool) -> Iterable[Any]:
    """With `random`, the kernel is told not to read ahead."""
    from torch.utils.data import DataLoader

    from benchmarks.contenders import MemoryMapped
    from benchmarks.workloads import WORKLOADS

    rows, batch_size = MemoryMapped(workload, folder), WORKLOADS[workload].batch_size
    for column in vars(rows).values():
        if random and isinstance(column, np.ndarray):
            column.base.base.madvise(mmap.MADV_RANDOM)

    class Batches:
        def __getitem__(self, indices: np.ndarray) -> Any:
            batch = rows.batch(indices)
            return batch if workload == "tokens" else batch | {"name": [name.decode() for name in batch["name"]]}

    order = np.random.permutation(len(rows.rows if workload == "tokens" else rows.id))
    hands = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    return DataLoader(Batches(), None, sampler=hands, num_workers=workers, collate_fn=lambda batch: batch)


def opener(name: str, workload: str) -> Callable[..., Iterable[Any]]:
    """A function of the data's place and a setting. What it needs is loaded by now, so that no clock counts that."""
    from benchmarks import contenders, library_peers

    if name == "DataLoader":
        return lambda place, **setting: _memory_map(workload, Path(place), **setting)
    if name == "litdata":
        import litdata  # noqa: F401

        layout = "tokens" if workload == "tokens" else "plain"
        return lambda place, workers: library_peers.read_litdata(workload, Path(place), workers, layout)
    if name == "Streaming":
        import streaming  # noqa: F401

        return lambda place, workers: library_peers.read_streaming(workload, Path(place), workers)
    import pyarrow as pa

    import pyloader

    def read(place: str, dataset: dict[str, Any] | None = None, **options: Any) -> Any:
        return contenders.read_pyloader(workload, pyloader.Dataset(place, **dataset or {}), **options)

    list(pyloader.Loader(pa.table({"number": [0]}), 1, device="cpu"))
    return read
