"""Transfer speed on a real GPU. The exit status is 1 if a target is missed."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader

import pyloader
from benchmarks.harness import CORES, print_machine, print_table

SAMPLES, BATCH, SHAPE = 16_384, 256, (3, 224, 224)
STEP_SECONDS = 0.02
WARM_UP_STEPS = 8


def gigabytes_a_second(batches: Iterable[torch.Tensor]) -> float:
    rates = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        total = sum(batch.nbytes for batch in batches)
        torch.cuda.synchronize()
        rates.append(total / (time.perf_counter() - start) / 1e9)
    return statistics.median(rates[1:])


class Copied:
    """The usual loop: each batch goes through `.to(non_blocking=True)`."""

    def __init__(self, batches: Iterable[torch.Tensor]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (batch.to("cuda", non_blocking=True) for batch in self.batches)


def calibrated_step() -> Callable[[torch.Tensor], None]:
    """Keeps the GPU busy for STEP_SECONDS, reads the batch, and waits for the result as logging a loss does."""
    cycles = 100_000_000
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        cycles = int(cycles * STEP_SECONDS / (time.perf_counter() - start))

    def step(batch: torch.Tensor) -> None:
        torch.cuda._sleep(cycles)
        batch.view(-1)[-1].item()

    return step


def step_seconds(batches: Iterable[torch.Tensor], step: Callable[[torch.Tensor], None]) -> float:
    for _ in batches:  # The first epoch pays for page faults and checksums.
        pass
    ends = []
    for batch in batches:
        step(batch)
        ends.append(time.perf_counter())
    return statistics.mean(np.diff(ends[WARM_UP_STEPS:]))


def main(folder: str) -> bool:
    print_machine()
    rows = np.random.default_rng(0).integers(0, 256, (SAMPLES, *SHAPE), dtype=np.uint8)
    with pyloader.Writer(folder, durable=False) as writer:
        for row in rows:
            writer.write(row)
    loader = pyloader.Loader(folder, BATCH, shuffle=True)
    pageable = list(torch.from_numpy(rows).split(BATCH))
    pinned = [batch.pin_memory() for batch in pageable[:8]] * (len(pageable) // 8)
    verdicts = []

    def verdict(met: bool) -> str:
        verdicts.append(met)
        return "met" if met else "MISSED"

    bare = gigabytes_a_second(Copied(pinned))
    table = [["bare copy from pinned memory", f"{bare:.1f}", "1.00", ""]]
    for name, batches in {
        "Loader, shuffled": loader,
        "prefetch, pageable source": pyloader.prefetch(pageable),
        "prefetch, pinned source": pyloader.prefetch(pinned),
        "prefetch, pinned source, copy=False": pyloader.prefetch(pinned, copy=False),
    }.items():
        rate = gigabytes_a_second(batches)
        table.append([name, f"{rate:.1f}", f"{rate / bare:.2f}", verdict(rate >= 0.9 * bare)])
    print_table(["host to device", "GB/s", "of the bare copy", "target 0.9"], table)

    def torch_loader(pin: bool) -> DataLoader:
        return DataLoader(rows, BATCH, shuffle=True, num_workers=min(CORES, 8), pin_memory=pin, persistent_workers=True)

    step, table = calibrated_step(), []
    alone = step_seconds([pinned[0].to("cuda")] * len(pinned), step)
    for name, batches in {
        "DataLoader(pin_memory=True), .to(non_blocking=True)": Copied(torch_loader(True)),
        "prefetch(DataLoader)": pyloader.prefetch(torch_loader(False)),
        "Loader": loader,
    }.items():
        seconds = step_seconds(batches, step)
        waiting = 1 - alone / seconds  # All time beyond the step's own, on the host or on the device.
        table.append(
            [
                name,
                f"{seconds * 1e3:.2f}",
                f"{waiting:.1%}",
                "" if isinstance(batches, Copied) else verdict(waiting < 0.01),
            ]
        )
    print_table([f"step of {alone * 1e3:.2f} ms", "ms a step", "waiting", "target 1%"], table)
    return all(verdicts)


if __name__ == "__main__":
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(temporary) else 1)
