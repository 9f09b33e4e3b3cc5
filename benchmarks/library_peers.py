"""The peers that have a format of their own: litdata, MosaicML Streaming and Hugging Face datasets."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.contenders import WORKER_COUNTS, Contender, arrow_table, from_arrow, loader_options, samples
from benchmarks.workloads import WORKLOADS


class Cropping:
    """Collates encoded images."""

    def __init__(self, decoder: str) -> None:
        from torchvision.io import decode_jpeg
        from torchvision.transforms import v2

        crop = v2.RandomResizedCrop(224)
        self.make: Callable[[bytes], torch.Tensor] = {
            "Pillow": lambda data: v2.functional.pil_to_tensor(crop(PIL.Image.open(io.BytesIO(data)))),
            "decode_jpeg": lambda data: crop(decode_jpeg(torch.frombuffer(data, dtype=torch.uint8))),
        }[decoder]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        return default_collate([{"image": self.make(row["image"]), "y": row["y"]} for row in rows])


def options_for(workload: str, workers: int, decoder: str | None) -> dict[str, Any]:
    return loader_options(workload, workers) | ({"collate_fn": Cropping(decoder)} if decoder else {})


def settings(*layouts: str, of: tuple[str, ...] = ()) -> Callable[[str], list[dict[str, Any]]]:
    """Only the workloads `of` have a choice of layout."""

    def all_for(workload: str) -> list[dict[str, Any]]:
        if workload == "jpeg":
            return [{"workers": WORKER_COUNTS[-1], "decoder": decoder} for decoder in ("Pillow", "decode_jpeg")]
        choices = [{"layout": layout} for layout in layouts] if workload in of else [{}]
        return [{"workers": workers, **choice} for workers in WORKER_COUNTS for choice in choices]

    return all_for


def store_litdata(workload: str, folder: Path) -> None:
    from litdata.streaming import Cache, TokensLoader

    for name in ("plain", "tokens") if workload == "tokens" else ("plain",):
        cache = Cache(str(folder / name), chunk_bytes="64MB", item_loader=TokensLoader() if name == "tokens" else None)
        for number, sample in enumerate(samples(workload)):
            cache[number] = torch.from_numpy(sample) if name == "tokens" else sample
        cache.done()
        cache.merge()


def read_litdata(
    workload: str, folder: Path, workers: int, layout: str = "plain", decoder: str | None = None
) -> Iterable[Any]:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    item_loader = TokensLoader(block_size=1024) if layout == "tokens" else None
    dataset = StreamingDataset(str(folder / layout), shuffle=True, drop_last=False, item_loader=item_loader)
    return StreamingDataLoader(dataset, **options_for(workload, workers, decoder))


MDS_COLUMNS = {
    "tokens": {"tokens": "ndarray:int32:1024"},
    "records": {"id": "int", "score": "float64", "ids": "ndarray:int64", "name": "str"},
    "arrays": {"x": "ndarray:uint8:3,224,224", "y": "int"},
    "jpeg": {"image": "bytes", "y": "int"},
}


def store_streaming(workload: str, folder: Path) -> None:
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns=MDS_COLUMNS[workload]) as writer:
        for sample in samples(workload):
            writer.write({"tokens": sample} if workload == "tokens" else sample)


def read_streaming(workload: str, folder: Path, workers: int, decoder: str | None = None) -> Iterable[Any]:
    from streaming import StreamingDataset

    dataset = StreamingDataset(local=str(folder), shuffle=True, batch_size=WORKLOADS[workload].batch_size)
    return DataLoader(dataset, **options_for(workload, workers, decoder))


def store_datasets(workload: str, folder: Path) -> None:
    import datasets

    datasets.Dataset(pa.Table.from_batches(arrow_table(workload, "list").to_batches(1000))).save_to_disk(folder)


class Batched(torch.utils.data.Dataset):
    """Asks the library for a whole batch at a time, which is its fastest way."""

    def __init__(self, workload: str, folder: Path, layout: str) -> None:
        import datasets

        self.workload, self.rows = workload, datasets.load_from_disk(folder).with_format(layout)

    def __getitem__(self, indices: list[int]) -> Any:
        batch = self.rows[indices]
        if isinstance(batch, pa.Table):
            return from_arrow(self.workload, batch.combine_chunks().to_batches()[0])
        if self.workload == "records":
            lists = batch["ids"]
            batch |= {
                "ids": np.concatenate(lists),
                "lengths": np.array(list(map(len, lists))),
                "name": batch["name"].tolist(),
            }
        return batch


class Shuffled:
    def __init__(self, workload: str) -> None:
        self.workload = WORKLOADS[workload]

    def __iter__(self) -> Iterator[list[int]]:
        order, step = np.random.permutation(self.workload.size).tolist(), self.workload.batch_size
        return (order[start : start + step] for start in range(0, len(order), step))


def read_datasets(
    workload: str, folder: Path, workers: int, layout: str = "", decoder: str | None = None
) -> Iterable[Any]:
    if decoder:
        import datasets

        return DataLoader(datasets.load_from_disk(folder), shuffle=True, **options_for(workload, workers, decoder))
    rows = Batched(workload, folder, layout)
    return DataLoader(
        rows,
        None,
        sampler=Shuffled(workload),
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=_as_it_is,
    )


def _as_it_is(batch: Any) -> Any:
    return batch


LIBRARY_PEERS = {
    "litdata": Contender(store_litdata, read_litdata, settings("plain", "tokens", of=("tokens",))),
    "Streaming": Contender(store_streaming, read_streaming, settings()),
    "datasets": Contender(
        store_datasets, read_datasets, settings("numpy", "arrow", of=("tokens", "records", "arrays"))
    ),
}
