"""Each contender stores a workload in its own way, and reads it shuffled under each of the settings worth trying."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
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


def read_pyloader(workload: str, folder: Any, **options: Any) -> Any:
    import pyloader

    transforms = {"image": [pyloader.transforms.RandomResizedCrop(224)]} if workload == "jpeg" else None
    return pyloader.Loader(
        folder, WORKLOADS[workload].batch_size, shuffle=True, device="cpu", transforms=transforms, **options
    )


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

    def batch(self, rows: np.ndarray) -> Any:
        """With no Python for each sample."""
        if self.workload == "tokens":
            return torch.from_numpy(self.rows[rows])
        if self.workload == "arrays":
            return {"x": torch.from_numpy(self.rows[rows]), "y": torch.from_numpy(self.y[rows])}
        lengths, ends = self.ends[rows + 1] - self.ends[rows], self.ends[rows + 1]
        ids = self.ids[np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())]
        columns = {"id": self.id[rows], "score": self.score[rows], "ids": ids, "lengths": lengths}
        return {key: torch.from_numpy(one) for key, one in columns.items()} | {"name": self.name[rows].tolist()}


@dataclass
class WholeBatches:
    """DataLoader at its best: the dataset makes each batch in one call, and nothing is collated."""

    size: int
    batch: Callable[[np.ndarray], Any]

    def __len__(self) -> int:
        return self.size

    def __getitems__(self, indices: list[int]) -> Any:
        return self.batch(np.array(indices))

    def loader(self, batch_size: int, workers: int) -> Iterable[Any]:
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(self, batch_size, shuffle=True, collate_fn=lambda batch: batch, **options)


def read_memory_map(workload: str, folder: Path, workers: int, by: str) -> Iterable[Any]:
    if by == "batch":
        rows = MemoryMapped(workload, folder)
        return WholeBatches(len(rows), rows.batch).loader(WORKLOADS[workload].batch_size, workers)
    return DataLoader(MemoryMapped(workload, folder), shuffle=True, **loader_options(workload, workers))


def arrow_table(workload: str, layout: str) -> pa.Table:
    """With the layout "binary", each array is one value, which Arrow copies whole and not element by element."""
    rows = [{"tokens": sample} if workload == "tokens" else sample for sample in samples(workload)]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    for key in {"tokens", "x"} & columns.keys():
        flat, size = np.stack(columns[key]).reshape(-1), columns[key][0].size
        whole = pa.Array.from_buffers(pa.binary(size * flat.itemsize), len(rows), [None, pa.py_buffer(flat)])
        columns[key] = whole if layout == "binary" else pa.FixedSizeListArray.from_arrays(flat, size)
    return pa.table(columns)


def from_arrow(workload: str, batch: pa.RecordBatch) -> Any:
    def tensor(array: pa.Array) -> torch.Tensor:
        return torch.from_numpy(array.to_numpy())

    def block(array: pa.Array, dtype: type, *shape: int) -> torch.Tensor:
        flat = np.frombuffer(array.buffers()[-1], dtype, len(array) * math.prod(shape))
        return torch.from_numpy(flat.reshape(-1, *shape))

    if workload == "tokens":
        return block(batch.column(0), np.int32, 1024)
    if workload == "arrays":
        return {"x": block(batch.column(0), np.uint8, 3, 224, 224), "y": tensor(batch.column(1))}
    number, score, lists, names = batch.columns
    columns = {"id": number, "score": score, "ids": lists.values, "offsets": lists.offsets}
    return {key: tensor(column) for key, column in columns.items()} | {"name": names.to_numpy(False).tolist()}


def store_arrow(workload: str, folder: Path) -> None:
    table = arrow_table(workload, "binary").combine_chunks()
    with pa.ipc.new_file(str(folder / "rows.arrow"), table.schema) as writer:
        writer.write_table(table)


class ArrowTake:
    """One mapped record batch, and one `take` for each batch. It has no ranks, resume, checksums or transfer."""

    def __init__(self, workload: str, folder: Path, threads: int) -> None:
        self.rows = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).get_batch(0)
        self.workload, self.threads = workload, threads

    def batch(self, indices: pa.Array) -> Any:
        return from_arrow(self.workload, pc.take(self.rows, indices, boundscheck=False))

    def __iter__(self) -> Iterator[Any]:
        order, step = pa.array(np.random.permutation(len(self.rows))), WORKLOADS[self.workload].batch_size
        hands = (order[start : start + step] for start in range(0, len(order), step))
        if not self.threads:
            yield from map(self.batch, hands)
            return
        with ThreadPoolExecutor(self.threads) as pool:
            pending = deque(pool.submit(self.batch, hand) for hand in itertools.islice(hands, 2 * self.threads))
            while pending:
                pending.extend(pool.submit(self.batch, hand) for hand in itertools.islice(hands, 1))
                yield pending.popleft().result()


class SpdlRows:
    """The memory map, through SPDL's threads."""

    def __init__(self, workload: str, folder: Path, threads: int) -> None:
        self.rows, self.threads, self.batch_size = (
            MemoryMapped(workload, folder),
            threads,
            WORKLOADS[workload].batch_size,
        )

    def __iter__(self) -> Iterator[Any]:
        yield from spdl_epoch(len(self.rows), self.batch_size, self.batch, self.threads)

    def batch(self, indices: list[int]) -> Any:
        return self.rows.batch(np.array(indices))


def spdl_epoch(size: int, batch_size: int, load: Callable[[list[int]], Any], threads: int) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    order = np.random.permutation(size).tolist()
    source = PipelineBuilder().add_source(order[start : start + batch_size] for start in range(0, size, batch_size))
    pipeline = source.pipe(load, concurrency=threads).add_sink(4).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def store_row_files(workload: str, folder: Path) -> None:
    for number, sample in enumerate(samples(workload)):
        np.save(folder / f"{number}.npy", sample if workload == "tokens" else sample["x"])


class DaliRows:
    """Its reader of arrays takes a file for each."""

    def __init__(self, workload: str, folder: Path, threads: int) -> None:
        from nvidia.dali import fn, pipeline_def

        self.name, self.workload = workload, WORKLOADS[workload]

        @pipeline_def(batch_size=self.workload.batch_size, num_threads=threads, device_id=None)
        def pipeline() -> Any:
            return fn.readers.numpy(
                file_root=str(folder), shuffle_after_epoch=True, pad_last_batch=True, cache_header_information=True
            )

        self.pipeline = pipeline()
        self.pipeline.build()

    def __iter__(self) -> Iterator[Any]:
        for left in range(self.workload.size, 0, -self.workload.batch_size):
            (rows,) = self.pipeline.run()
            block = rows.as_array()[:left]
            names = (rows[n].source_info() for n in range(len(block)))
            yield block if self.name == "tokens" else {"x": block, "y": [int(Path(name).stem) for name in names]}


def _threads(*counts: int) -> Callable[[str], list[dict[str, Any]]]:
    return lambda _: [{"threads": count} for count in sorted(set(counts))]


OURS = Contender(store_pyloader, read_pyloader, lambda _: [{}])
ROW_PEERS = {
    "DataLoader": Contender(
        store_memory_map,
        read_memory_map,
        lambda _: [{"workers": n, "by": by} for n in WORKER_COUNTS for by in ("sample", "batch")],
    ),
    "Arrow take": Contender(store_arrow, ArrowTake, _threads(0, CORES)),
    "SPDL": Contender(store_memory_map, SpdlRows, _threads(1, CORES)),
    "DALI": Contender(store_row_files, DaliRows, _threads(1, CORES)),
}
