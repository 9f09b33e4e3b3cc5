"""Whole packing and budgets on the `chat` workload, and token files beside the converted dataset."""

from __future__ import annotations

import argparse
import statistics
import struct
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import pyloader
from benchmarks.contenders import WORKER_COUNTS
from benchmarks.harness import DATA, isolated, print_machine, print_table, record, side_by_side, warm
from benchmarks.views import TOKENS, rate
from pyloader.transforms import Pad

FOLDER = DATA / "sequences"
EXAMPLES, LENGTH, BUDGET = 200_000, 2048, 16_384
COLUMNS = ["input_ids", "labels"]
PADDED = {"input_ids": Pad(0, mask_key="attention_mask"), "labels": Pad(-100)}


def chat(examples: int) -> pa.Table:
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *random.lognormal(5.5, 0.8, examples).clip(8, LENGTH).astype(np.int64)])
    tokens = pa.LargeListArray.from_arrays(offsets, random.integers(0, 50_000, offsets[-1], np.int32))
    return pa.table(dict.fromkeys(COLUMNS, tokens))


def store() -> None:
    for name, times in (("chat", 1), ("chat x10", 10)):
        with pyloader.Writer(FOLDER / name, mode="overwrite", durable=False) as writer:
            for table in [chat(EXAMPLES)] * times:
                writer.write_batch(table)
    rows = np.stack(list(TOKENS.samples(TOKENS.size)))
    rows.tofile(FOLDER / "corpus.bin")
    count, bounds = len(rows), np.arange(len(rows) + 1, dtype="<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1)
    (FOLDER / "corpus.idx").write_bytes(b"".join([head, np.full(count, 1024, "<i4"), 4096 * bounds[:-1], bounds]))
    pyloader.save(pyloader.token_files(FOLDER / "corpus"), FOLDER / "converted", mode="overwrite")
    pyloader.save(loader_for("whole packing").dataset, FOLDER / "packed", mode="overwrite")
    with pyloader.Writer(FOLDER / "tokens", mode="overwrite", durable=False) as writer:
        for row in rows:
            writer.write(row)


def loader_for(kind: str, name: str = "chat") -> pyloader.Loader:
    options: dict[str, Any] = {"shuffle": True, "device": "cpu"}
    if kind == "tokens":
        return pyloader.Loader(FOLDER / "tokens", TOKENS.batch_size, **options)
    if kind == "packed beforehand":
        return pyloader.Loader(FOLDER / "packed", 32, **options)
    if kind in ("a budget", "batches of 32"):
        size = pyloader.Budget("input_ids", BUDGET) if kind == "a budget" else 32
        return pyloader.Loader(FOLDER / name, size, transforms=PADDED, **options)
    packed = pyloader.pack(FOLDER / name, COLUMNS, LENGTH, split=False, pad={"labels": -100})
    columns = COLUMNS[:1] if kind == "packed, one column" else None
    return pyloader.Loader(packed, 32, columns=columns, **options)  # As many tokens as a batch of `tokens`.


def tokens_a_second(kind: str) -> float:
    """Padding does not count."""
    loader = loader_for(kind)
    total = 1024 * TOKENS.size if kind == "tokens" else pyloader.Dataset(FOLDER / "chat").lengths("labels").sum()
    return float(rate(loader, 1) * total / len(loader.dataset))


def ready(kind: str, name: str) -> float:
    """From stored examples to the first batch."""
    next(iter(pyloader.Loader(pa.table({"a": [[0]]}), pyloader.Budget("a", 1), device="cpu")))  # Loads the modules.
    start = time.perf_counter()
    next(iter(loader_for(kind, name)))
    return time.perf_counter() - start


def ready_with_trl() -> list[float]:
    """The seconds, and the rows. Its examples are in memory, and it writes no cache."""
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    table = chat(EXAMPLES).cast(pa.schema(dict.fromkeys(COLUMNS, pa.list_(pa.int32()))))
    examples, start = datasets.Dataset(table, fingerprint="chat"), time.perf_counter()
    rows = len(pack_dataset(examples, LENGTH, "bfd"))
    return [time.perf_counter() - start, rows]


class Mapped(torch.utils.data.Dataset[Any]):
    """As Megatron's own IndexedDataset reads a document."""

    def __init__(self, prefix: Path) -> None:
        index = np.memmap(f"{prefix}.idx", np.uint8, "r")
        self.lengths = np.frombuffer(index, np.int32, TOKENS.size, 34)
        self.places = np.frombuffer(index, np.int64, TOKENS.size, 34 + 4 * TOKENS.size)
        self.data = memoryview(np.memmap(f"{prefix}.bin", np.uint8, "c"))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Any:
        return np.frombuffer(self.data, np.int32, self.lengths[index], self.places[index])


def read_in_place(name: str) -> float:
    if name == "DataLoader":
        data = Mapped(FOLDER / "corpus")
        settings = [{"num_workers": count, "persistent_workers": bool(count)} for count in WORKER_COUNTS]
        return max(rate(torch.utils.data.DataLoader(data, TOKENS.batch_size, True, **one), 1) for one in settings)
    source = pyloader.token_files(FOLDER / "corpus") if name == "Megatron's files" else FOLDER / name
    return rate(pyloader.Loader(source, TOKENS.batch_size, shuffle=True, device="cpu"), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["waste", "ready", "speed", "files"])
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    options = parser.parse_args()
    print_machine("trl")
    if not (FOLDER / "tokens").exists():
        store()
    warm(FOLDER)
    total = int(pyloader.Dataset(FOLDER / "chat").lengths("labels").sum())
    if "waste" in options.parts:
        rows, shares = [], {"all": 1.0}
        for kind in ("whole packing", "a budget", "batches of 32"):
            sizes = [batch["labels"].numel() for batch in loader_for(kind)]
            shares[kind], used = total / sum(sizes), ""
            if kind == "a budget":
                shares["budget used"] = sum(sizes) / len(sizes) / BUDGET
                used = f"{shares['budget used']:.1%}"
            rows.append([kind, f"{1 - shares[kind]:.2%}", used])
        record("chat, share of real tokens", shares)
        print_table(["chat", "padding", "of the budget used"], rows)
    if "ready" in options.parts:
        cases = [(kind, name) for kind in ("whole packing", "a budget") for name in ("chat", "chat x10")]
        runs = [[*(isolated(ready, *case) for case in cases), *isolated(ready_with_trl)] for _ in range(options.rounds)]
        *ours, theirs, their_rows = map(statistics.median, zip(*runs, strict=True))
        record("chat, made ready", {"whole packing": EXAMPLES / ours[0], "TRL": EXAMPLES / theirs})
        rows = [[kind, f"{ours[n]:.3f}", f"{ours[n + 1]:.3f}"] for n, (kind, _) in enumerate(cases) if n % 2 == 0]
        trl = [
            f"TRL, with {1 - total / their_rows / LENGTH:.2%} padding",
            f"{theirs:.2f} ({theirs / ours[0]:.0f}x)",
            "",
        ]
        print_table(["seconds until ready", "chat", "ten times as much"], [*rows, trl])
    if "speed" in options.parts:
        kinds = ["tokens", "whole packing", "packed beforehand", "packed, one column", "a budget"]
        found = side_by_side("chat", tokens_a_second, kinds, options.rounds)
        print_table(["", "tokens/s"], list(zip(kinds, found, strict=True)))
    if "files" in options.parts:
        names = ["converted", "Megatron's files", "tokens", "DataLoader"]
        print_table(
            ["", "samples/s"],
            list(zip(names, side_by_side("token files", read_in_place, names, options.rounds), strict=True)),
        )


if __name__ == "__main__":
    main()
