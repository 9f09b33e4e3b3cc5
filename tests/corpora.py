"""Shards of documents that reveal their numbers, and loops over streams on several ranks."""

import gzip
import itertools
import json
import random

import pytest

from pyloader import Loader


def document(number):
    """No other document has any of its tokens, and none is 0."""
    tokens = [100 * number + 1 + n for n in range(random.Random(number).choice([0, 1, 3, 7, 12, 40]))]
    return {"id": number, "tokens": tokens, "text": " ".join(str(1 + token % 50) for token in tokens)}


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_shards(folder, counts, first=0, suffix=".jsonl"):
    """Returns their pattern."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=first))):
        content = as_lines(map(document, range(start, end)))
        (folder / f"{shard}{suffix}").write_bytes(gzip.compress(content, 1) if suffix.endswith(".gz") else content)
    return str(folder / f"*{suffix}")


def with_small_groups(monkeypatch, size=600):
    """So that small data has many groups and blocks, and lanes outrun each other."""
    monkeypatch.setattr("pyloader.datasets.streams.lane.GROUP_BYTES", size)
    monkeypatch.setattr("pyloader.datasets.streams.readers._KEPT_BYTES", size)
    for module in ("files", "custom"):
        monkeypatch.setattr(f"pyloader.formats.shards.{module}.BLOCK_BYTES", size + 150)


def word_tokenizer(words=60):
    """Its words are numbers, and each is its own token."""
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(words)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def rows_of(batch, field="tokens"):
    """Without fillers."""
    rows = batch[field].tolist()
    return list(itertools.compress(rows, batch["real"].tolist())) if "real" in batch else rows


def ranks(source, world_size, global_batch, **options):
    options = {"shuffle": True, "device": "cpu", "world_size": world_size, **options}
    return [Loader(source, global_batch // world_size, rank=rank, **options) for rank in range(world_size)]


def take_steps(loaders, count, field="tokens"):
    """Each step's rows on all ranks, sorted. It goes on into later epochs."""
    loops = [itertools.chain.from_iterable(itertools.repeat(loader)) for loader in loaders]
    return [sorted(row for loop in loops for row in rows_of(next(loop), field)) for _ in range(count)]
