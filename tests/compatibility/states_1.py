"""A loader of every kind, and how the folder states-1 was written. Users have such files: never write them again.

`exact` holds the upgrade step for `split` that CHANGELOG.md gives. The states were written without it.
"""

import itertools
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.utils.data as data
from shards import picture, shards

import pyloader
from pyloader import Budget, DataLoader, Dataset, ElasticSampler, Loader
from pyloader.transforms import RandomCrop, RandomHorizontalFlip

FOLDER = pathlib.Path(__file__).with_name("states-1")
COUNT = 48


def row(i):
    return {"id": i, "label": i // 16, "tokens": [i + 1] * (1 + i % 6)}


class Noisy(data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return {"id": index, "noise": torch.randint(1000, ())}


class Counting(data.IterableDataset):
    done = 0

    def __iter__(self):
        worker = data.get_worker_info()
        for i in range(worker.id, COUNT, worker.num_workers)[self.done :] if worker else range(self.done, COUNT):
            self.done += 1
            yield i
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def with_noise(sample):
    return {"id": sample["id"], "noise": int(pyloader.rng().integers(1000))}


def stored(name="plain", **options):
    return Dataset(FOLDER / name, **options)


def shuffled(source, batch_size=4, **options):
    return Loader(source, batch_size, **{"shuffle": True, "seed": 7, "device": "cpu", **options})


def named_mix(first, second):
    return pyloader.mix({"first": first, "second": second}, {"first": 1, "second": 2}, length=30)


def split_loaders(**exact):
    def part(name="plain", **options):
        return stored(name).split([0.75, 0.25], seed=3, **options, **exact)[0]

    return {
        "split": lambda: shuffled(part()),
        "stratified split": lambda: shuffled(part(stratify="label")),
        "split of a split": lambda: shuffled(part().split([0.5, 0.5], **exact)[1]),
        "split of zstd": lambda: shuffled(part("zstd")),
        "split of Parquet": lambda: shuffled(part("parquet")),
        "split of tars": lambda: shuffled(part("tars")),
        "split of images": lambda: shuffled(part("images", stratify="label")),
        "view of a split": lambda: shuffled(part().select(range(3, 30))),
        "weighted split": lambda: shuffled(pyloader.weighted(part(), by="label")),
        "mix of splits": lambda: shuffled(named_mix(part(), part("zstd"))),
        "pack of a split": lambda: shuffled(pyloader.pack(part(), "tokens", 5)),
        "split of a pack": lambda: shuffled(pyloader.pack(stored(), "tokens", 5).split([0.75, 0.25], **exact)[0]),
    }


def seeded(**options):
    return {"generator": torch.Generator().manual_seed(5), **options}


def loaders(**exact):
    """By name, a function that makes each."""
    crops = {"image": [RandomCrop(4), RandomHorizontalFlip()]}
    return {
        **split_loaders(**exact),
        "split by counts": lambda: shuffled(stored().split([36, 12])[0]),
        "unshuffled": lambda: shuffled(stored(), shuffle=False),
        "second of three ranks": lambda: shuffled(stored(), 3, rank=1, world_size=3),
        "select": lambda: shuffled(stored().select([i * 5 % COUNT for i in range(30)])),
        "slice": lambda: shuffled(stored("zstd").select(slice(5, 45))),
        "filter": lambda: shuffled(stored().filter(pc.field("label") != 1)),
        "concat": lambda: shuffled(pyloader.concat([stored(), stored("zstd")])),
        "weighted": lambda: shuffled(pyloader.weighted(stored(), [1 + i % 4 for i in range(COUNT)])),
        "mix": lambda: shuffled(pyloader.mix([stored(), stored("zstd")], [3, 1], length=28)),
        "named mix": lambda: shuffled(named_mix(stored(), stored().select(range(7)))),
        "mix of packs": lambda: shuffled(
            named_mix(*(pyloader.pack(stored(n), "tokens", 6) for n in ("plain", "zstd")))
        ),
        "pack of zstd": lambda: shuffled(pyloader.pack(stored("zstd"), "tokens", 5, separator=0)),
        "whole pack": lambda: shuffled(pyloader.pack(stored(), "tokens", 7, split=False)),
        "budget": lambda: shuffled(stored(), Budget("tokens", 16, window=16)),
        "budget on zstd": lambda: shuffled(stored("zstd"), Budget("tokens", 16)),
        "budget on a mix": lambda: shuffled(named_mix(stored(), stored("zstd")), Budget("tokens", 12)),
        "zstd": lambda: shuffled(stored("zstd")),
        "Parquet": lambda: shuffled(stored("parquet")),
        "Parquet's columns": lambda: shuffled(FOLDER / "parquet", columns=["id"]),
        "table": lambda: shuffled(pa.Table.from_pylist([row(i) for i in range(COUNT)])),
        "tars": lambda: shuffled(stored("tars"), columns=["__key__", "cls"]),
        "images": lambda: shuffled(stored("images"), transforms=crops),
        "npy": lambda: shuffled(stored("rows.npy")),
        "token file": lambda: shuffled(
            pyloader.pack(pyloader.token_files(FOLDER / "tokens.bin", dtype="uint16", separator=0), "tokens", 4)
        ),
        "map": lambda: shuffled(stored().map(with_noise)),
        "own dataset": lambda: shuffled(Noisy(), num_workers=1),
        "ElasticSampler": lambda: ElasticSampler(COUNT, 4, seed=2),
        "prefetch": lambda: pyloader.prefetch(shuffled(stored()), "cpu"),
        "DataLoader": lambda: DataLoader(range(COUNT), 4, **seeded(shuffle=True)),
        "DataLoader with workers": lambda: DataLoader(Noisy(), 4, **seeded(shuffle=True, num_workers=2)),
        "keyed DataLoader": lambda: DataLoader(Noisy(), 4, **seeded(shuffle=True, num_workers=2, keyed=True)),
        "DataLoader with DistributedSampler": lambda: DataLoader(
            range(COUNT), 4, sampler=data.DistributedSampler(range(COUNT), 2, 1)
        ),
        "DataLoader with ElasticSampler": lambda: DataLoader(
            range(COUNT), batch_sampler=ElasticSampler(COUNT, 4), num_workers=1
        ),
        "DataLoader of a stream": lambda: DataLoader(Counting(), 4, num_workers=2),
    }


def plain(value):
    if isinstance(value, dict):
        return {key: plain(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if getattr(value, "dtype", None) == torch.uint8:
        return value.numpy().tobytes().hex()
    return value.tolist() if hasattr(value, "tolist") else value


def trace(batches):
    return list(map(plain, batches))


def write_data():
    rows = [row(i) for i in range(COUNT)]
    for name, compression in (("plain", None), ("zstd", "zstd")):
        with pyloader.Writer(FOLDER / name, compression=compression, chunk_bytes=600) as writer:
            for one in rows:
                writer.write(one)
    (FOLDER / "parquet").mkdir()
    for part in range(2):
        pq.write_table(pa.Table.from_pylist(rows[24 * part :][:24]), FOLDER / "parquet" / f"{part}.parquet", 10)
    shards(FOLDER / "tars", count=2, rows=9, members=lambda n: {"cls": b"%d" % n}.items())
    for n in range(16):
        (path := FOLDER / "images" / "ab"[n % 2] / f"{n}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(n))
    np.save(FOLDER / "rows.npy", np.arange(2 * COUNT).reshape(COUNT, 2))
    np.array([token for one in rows[:24] for token in (*one["tokens"], 0)], "uint16").tofile(FOLDER / "tokens.bin")


if __name__ == "__main__":
    write_data()
    resumes = {}
    for name, make in loaders().items():
        trace(loader := make())
        at_the_end, loop = loader.state_dict(), iter(loader)
        start = trace(itertools.islice(loop, 2))
        midway, rest = loader.state_dict(), trace(loop)
        resumes[name] = {"end": at_the_end, "start": start, "midway": midway, "rest": rest, "next": trace(loader)}
    torch.save(resumes, FOLDER / "resumes.pt")
