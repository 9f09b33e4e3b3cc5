"""Rows of 2,048 tokens, straight from 16 shards of compressed JSON Lines. It downloads GPT-2's tokenizer."""

from __future__ import annotations

import argparse
import gzip
import itertools
import json
import pydoc_data.topics
import re
import sysconfig
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES, DATA, in_turns, isolated, print_machine, print_table, record, warm

FOLDER, TOKENIZER = DATA / "text", DATA / "gpt2.json"
SHARDS, SHARD_BYTES, LENGTH, BATCH, SEPARATOR = 16, 10**7, 2048, 8, 50256
WARM_STEPS = 150  # By then each lane has as much made ahead as it will have at the end.


def prepare() -> None:
    """The documents are stretches of Python's own manual and docstrings, of 4 KB on average."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not TOKENIZER.exists():
        from huggingface_hub import hf_hub_download

        TOKENIZER.write_bytes(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes())
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    docstrings = (text for path in sources for text in re.findall(r'"""(.*?)"""', path.read_text("utf-8"), re.DOTALL))
    prose = re.sub(r"\s+", " ", " ".join([*pydoc_data.topics.topics.values(), *docstrings]))
    for shard in range(SHARDS):
        if (path := FOLDER / f"{shard:02}.jsonl.gz").exists():
            continue
        draws = np.random.default_rng(shard)
        with open(draft := DATA / "draft", "wb") as file, gzip.open(file, "wb", 1) as lines:
            while file.tell() < SHARD_BYTES:
                text = prose[draws.integers(len(prose)) :][: int(draws.lognormal(7.8, 1))]
                lines.write(json.dumps({"text": text, "url": f"https://example.org/{file.tell()}"}).encode() + b"\n")
        draft.rename(path)


def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(TOKENIZER))


def _loader(tokenizer: Any, batch_size: int = BATCH, **options: Any) -> Any:
    import pyloader

    rows = pyloader.pack(pyloader.stream(FOLDER).tokenize(tokenizer), "input_ids", LENGTH, separator=SEPARATOR)
    return pyloader.Loader(pyloader.repeat(rows, 10**9), batch_size, shuffle=True, device="cpu", **options)


def _rate(batches: Iterable[Any], steps: int) -> float:
    loop = iter(batches)
    assert all(batch["input_ids"].shape == (BATCH, LENGTH) for batch in itertools.islice(loop, WARM_STEPS))
    start = time.perf_counter()
    return sum(len(batch["input_ids"]) for batch in itertools.islice(loop, steps)) / (time.perf_counter() - start)


def _bare(steps: int, together: int) -> float:
    """Only the tokenizer's own call, on texts that are in memory, so many at a time."""
    tokenizer, tokens, seconds = _tokenizer(), 0, 0.0

    def texts() -> Iterator[str]:
        for path in sorted(FOLDER.iterdir()):
            with gzip.open(path) as lines:
                yield from (json.loads(line)["text"] for line in lines)

    source = texts()
    tokenizer.encode_batch_fast(list(itertools.islice(source, 1000)), add_special_tokens=False)
    while tokens < steps * BATCH * LENGTH:
        some, start = list(itertools.islice(source, together)), time.perf_counter()
        found = tokenizer.encode_batch_fast(some, add_special_tokens=False)
        seconds += time.perf_counter() - start
        tokens += sum(map(len, found)) + len(found)
    return tokens / LENGTH / seconds


def _datasets(workers: int) -> Any:
    import datasets
    import torch

    tokenizer = _tokenizer()

    def packed(batch: dict[str, Any]) -> dict[str, Any]:
        found = tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)
        tokens = np.fromiter(itertools.chain.from_iterable([*one.ids, SEPARATOR] for one in found), np.int64)
        return {"input_ids": list(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    rows = datasets.load_dataset("json", data_files=str(FOLDER / "*"), split="train", streaming=True)
    rows = rows.shuffle(seed=0, buffer_size=1000).map(packed, batched=True, remove_columns=["text", "url"])
    return torch.utils.data.DataLoader(rows, BATCH, num_workers=workers)


def measure(contender: str, workers: int, steps: int) -> float:
    if contender == "bare":
        return max(_bare(steps // 3, together) for together in (32, 128, 1000))
    return _rate(_loader(_tokenizer(), num_workers=workers) if contender == "pyloader" else _datasets(workers), steps)


def saved_mid_shard() -> list[dict[str, Any]]:
    """The states of two ranks that have read half of every shard."""
    with gzip.open(FOLDER / "00.jsonl.gz") as lines:
        half = sum(1 for _ in lines) // 2
    states = []
    for rank in range(2):
        loop = iter(loader := _loader(_tokenizer(), BATCH // 2, rank=rank, world_size=2))
        for _ in itertools.islice(loop, states[0]["position"] // BATCH) if states else loop:
            if not states and loader.sampler.latest_loop.done % 100 == 0:
                records = [hint[4] for hint in json.loads(loader.state_dict()["hints"])["0"]]
                if np.median(records) >= half:
                    break
        states.append(loader.state_dict())
    return states


def resume(states: list[dict[str, Any]]) -> list[float]:
    """On one rank: the seconds from making the stream to its first batch, and until every lane has given a row."""
    import pyloader  # noqa: F401

    tokenizer, start = _tokenizer(), time.perf_counter()
    loader = _loader(tokenizer)
    loader.load_state_dict(states)
    times = [time.perf_counter() - start for _ in itertools.islice(loader, 64 // BATCH)]
    return [times[0], times[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    prepare()
    warm(FOLDER)
    print_machine("tokenizers", "datasets")
    contenders = {"pyloader": ("pyloader", 0), "pyloader, with workers": ("pyloader", CORES), "bare": ("bare", 0)}
    contenders |= {"datasets": ("datasets", 0), "datasets, with workers": ("datasets", CORES)}
    rates = in_turns(measure, {name: (*own, options.steps) for name, own in contenders.items()}, options.rounds)
    record("text", rates)
    rows = [[name, f"{rate:,.0f}", f"{rates['pyloader'] / rate:.2f}x"] for name, rate in rates.items()]
    print_table(["text", "rows/s", "pyloader is"], rows)
    if not (saved := DATA / "text-states.json").exists():
        saved.write_text(json.dumps(isolated(saved_mid_shard)))
    (times,) = in_turns(resume, {"": [json.loads(saved.read_text())]}, options.rounds).values()
    record("text, resumed", {"first batch": times[0]})
    print_table(["a resume, s", "first batch", "all lanes"], [["from two ranks to one", *map("{:.2f}".format, times)]])


if __name__ == "__main__":
    main()
