"""Writes the rows in each contender's format."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.cold.rows import pieces, samples


def _pyloader(folder: Path, workload: str, rows: int, compression: str | None = None) -> None:
    import pyloader

    with pyloader.Writer(folder, compression=compression) as writer:
        for piece in pieces(workload, rows):
            if workload == "records":
                piece["ids"] = _ragged(piece["ids"])
            writer.write_batch(piece)


def _ragged(lists: pa.LargeListArray) -> Any:
    """Rows of arrays, as `records` has, where Arrow's would be read as lists of numbers."""
    import torch

    import pyloader

    return pyloader.Ragged(*(torch.from_numpy(np.array(part)) for part in (lists.values, lists.offsets)))


def _npy(folder: Path, workload: str, rows: int) -> None:
    """The files that `MemoryMapped` reads, with names as bytes. A header goes in front once the length is known."""
    files, forms, end = {}, {}, 0
    with contextlib.ExitStack() as stack:
        for piece in pieces(workload, rows):
            if workload == "records":
                ends = piece["ids"].offsets.to_numpy()[bool(end) :] + end
                piece |= {"ids": piece["ids"].values.to_numpy(), "ends": ends}
                piece["name"], end = np.array(piece["name"].tolist(), "S16"), ends[-1]
            for name, column in ({"rows": piece["tokens"]} if workload == "tokens" else piece).items():
                if name not in files:
                    files[name], forms[name] = stack.enter_context(open(folder / f"{name}.npy", "wb")), column
                    files[name].seek(_HEADER_BYTES)
                files[name].write(column)
        for name, file in files.items():
            shape = ((file.tell() - _HEADER_BYTES) // forms[name][:1].nbytes, *forms[name].shape[1:])
            file.seek(0)
            header = {"descr": forms[name].dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            assert file.tell() == _HEADER_BYTES


def _litdata(folder: Path, workload: str, rows: int) -> None:
    import torch
    from litdata.streaming import Cache, TokensLoader

    is_tokens = workload == "tokens"
    layout, item_loader = ("tokens", TokensLoader()) if is_tokens else ("plain", None)
    cache = Cache(str(folder / layout), chunk_bytes="64MB", item_loader=item_loader)
    for number, sample in enumerate(samples(workload, rows)):
        cache[number] = torch.from_numpy(sample["tokens"]) if is_tokens else sample
    cache.done()
    cache.merge()


def _streaming(folder: Path, workload: str, rows: int) -> None:
    from streaming import MDSWriter

    from benchmarks.library_peers import MDS_COLUMNS

    with MDSWriter(out=str(folder), columns=MDS_COLUMNS[workload]) as writer:
        for sample in samples(workload, rows):
            writer.write(sample)


_HEADER_BYTES = 128
_COMMON = {"pyloader": _pyloader, "npy": _npy, "litdata": _litdata, "Streaming": _streaming}
STORES = {"tokens": _COMMON | {"zstd": functools.partial(_pyloader, compression="zstd")}, "records": _COMMON}


def write(folder: str, workload: str, store: str, rows: int) -> None:
    STORES[workload][store](Path(folder), workload, rows)
