"""Each contender stores a workload in its own way, and reads it shuffled under each of the settings worth trying."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.harness import CORES
from benchmarks.workloads import WORKLOADS

WORKER_COUNTS = sorted({0, max(1, CORES // 2), CORES})


@dataclass(frozen=True)
class Contender:
    store: Callable[[str, Path], None]
    read: Callable[..., Iterable[Any]]  # Each loop over the result is one epoch.
    settings: Callable[[str], list[dict[str, Any]]]


def samples(workload: str) -> Iterator[Any]:
    return WORKLOADS[workload].samples(WORKLOADS[workload].size)


def collate_records(rows: list[dict[str, Any]]) -> dict[str, Any]:
    lists = [row["ids"] for row in rows]
    return {
        "id": torch.from_numpy(np.array([row["id"] for row in rows])),
        "score": torch.from_numpy(np.array([row["score"] for row in rows])),
        "ids": torch.from_numpy(np.concatenate(lists)),
        "lengths": torch.from_numpy(np.array([len(ids) for ids in lists])),
        "name": [row["name"] for row in rows],
    }


def loader_options(workload: str, workers: int) -> dict[str, Any]:
    return {
        "batch_size": WORKLOADS[workload].batch_size,
        "num_workers": workers,
        "persistent_workers": workers > 0,
        "collate_fn": collate_records if workload == "records" else default_collate,
    }


def store_pyloader(workload: str, folder: Path) -> None:
    import pyloader

    with pyloader.Writer(
        folder, schema={"image": pyloader.Image(), "y": int} if workload == "jpeg" else None
    ) as writer:
        for sample in samples(workload):
            writer.write(sample)


def read_pyloader(workload: str, folder: Path) -> Iterable[Any]:
    import pyloader

    transforms = {"image": [pyloader.transforms.RandomResizedCrop(224)]} if workload == "jpeg" else None
    return pyloader.Loader(folder, WORKLOADS[workload].batch_size, shuffle=True, device="cpu", transforms=transforms)


def store_memory_map(workload: str, folder: Path) -> None:
    rows = list(samples(workload))
    if workload == "tokens":
        columns = {"rows": np.stack(rows)}
    elif workload == "arrays":
        columns = {"rows": np.stack([row["x"] for row in rows]), "y": np.array([row["y"] for row in rows])}
    else:
        columns = {key: np.array([row[key] for row in rows]) for key in ("id", "score", "name")}
        columns["ids"] = np.concatenate([row["ids"] for row in rows])
        columns["ends"] = np.cumsum([0] + [len(row["ids"]) for row in rows])
    for name, column in columns.items():
        np.save(folder / f"{name}.npy", column)
    if "rows" in columns:
        columns["rows"].tofile(folder / "rows.bin")


class MemoryMapped(torch.utils.data.Dataset):
    def __init__(self, workload: str, folder: Path) -> None:
        self.workload = workload
        for path in folder.glob("*.npy"):
            setattr(self, path.stem, np.load(path, mmap_mode="c").view(np.ndarray))

    def __len__(self) -> int:
        return WORKLOADS[self.workload].size

    def __getitem__(self, i: int) -> Any:
        if self.workload == "tokens":
            return self.rows[i]
        if self.workload == "arrays":
            return {"x": self.rows[i], "y": self.y[i]}
        ids = self.ids[self.ends[i] : self.ends[i + 1]]
        return {"id": self.id[i], "score": self.score[i], "ids": ids, "name": str(self.name[i])}


def read_memory_map(workload: str, folder: Path, workers: int) -> Iterable[Any]:
    return DataLoader(MemoryMapped(workload, folder), shuffle=True, **loader_options(workload, workers))


def store_litdata(workload: str, folder: Path) -> None:
    from litdata.streaming import Cache, TokensLoader

    for name in ("plain", "tokens") if workload == "tokens" else ("plain",):
        cache = Cache(str(folder / name), chunk_bytes="64MB", item_loader=TokensLoader() if name == "tokens" else None)
        for number, sample in enumerate(samples(workload)):
            cache[number] = torch.from_numpy(sample) if name == "tokens" else sample
        cache.done()
        cache.merge()


def read_litdata(workload: str, folder: Path, workers: int, layout: str) -> Iterable[Any]:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    item_loader = TokensLoader(block_size=1024) if layout == "tokens" else None
    dataset = StreamingDataset(str(folder / layout), shuffle=True, drop_last=False, item_loader=item_loader)
    return StreamingDataLoader(dataset, **loader_options(workload, workers))


def _litdata_settings(workload: str) -> list[dict[str, Any]]:
    layouts = ("plain", "tokens") if workload == "tokens" else ("plain",)
    return [{"workers": workers, "layout": layout} for workers in WORKER_COUNTS for layout in layouts]


CONTENDERS = {
    "pyloader": Contender(store_pyloader, read_pyloader, lambda _: [{}]),
    "DataLoader": Contender(store_memory_map, read_memory_map, lambda _: [{"workers": n} for n in WORKER_COUNTS]),
    "litdata": Contender(store_litdata, read_litdata, _litdata_settings),
}
