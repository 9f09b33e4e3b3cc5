"""Resuming, and index generation."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable

from torch.utils.data import BatchSampler, DistributedSampler

import pyloader
from benchmarks.harness import isolated, print_machine, print_table
from benchmarks.scale import anonymous_bytes

RANKS = 4096


def resume(size: int) -> list[float]:
    """The slowest rank's seconds from construction to its first batch, and the memory that all of them added."""
    state = {**pyloader.ElasticSampler(size, 64).state_dict(), "position": size // 2}
    before, slowest = anonymous_bytes(), 0.0
    for rank in range(RANKS):
        start = time.perf_counter()
        sampler = pyloader.ElasticSampler(size, 64, rank=rank, world_size=RANKS)
        sampler.load_state_dict(state)
        next(iter(sampler))
        slowest = max(slowest, time.perf_counter() - start)
    return [slowest, anonymous_bytes() - before]


def indices_a_second(batches: Iterable[list[int]]) -> float:
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        rates.append(sum(map(len, batches)) / (time.perf_counter() - start))
    return statistics.median(rates)


def main() -> None:
    print_machine()
    resumes = {power: isolated(resume, 10**power) for power in (6, 12)}
    rows = [
        [f"10^{power}", f"{seconds * 1e3:.2f}", f"{memory / 1e3:.0f}"] for power, (seconds, memory) in resumes.items()
    ]
    print_table(["indices", f"resume on the slowest of {RANKS:,} ranks, ms", "memory added, KB"], rows)

    size, rows = 2_000_000, []
    for ranks, batch_size in ((1, 64), (8, 64), (1, 1)):
        ours = pyloader.ElasticSampler(size, batch_size, rank=0, world_size=ranks)
        theirs = BatchSampler(DistributedSampler(range(size), ranks, 0), batch_size, drop_last=False)
        rows.append([f"{ranks}, {batch_size}", *(f"{indices_a_second(one) / 1e6:.1f}" for one in (ours, theirs))])
    print_table(
        ["ranks, batch size", "`ElasticSampler`, million indices/s", "`DistributedSampler` with `BatchSampler`"], rows
    )


if __name__ == "__main__":
    main()
