"""The speed of the transfer, as parts of ./run gpu-check: python -m benchmarks.gpu PART.

Under simulated CUDA they run small, to prove their own code, and a stall stands in for the model.
"""

from __future__ import annotations

import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

import pyloader
from benchmarks.harness import CORES, print_machine, print_table
from pyloader import _core
from scripts.gpu_check import Verdict
from scripts.simulated_cuda import SIMULATED, stall

BATCH, STEPS, SHAPE = 2 if SIMULATED else 256, 48, (3, 224, 224)
STEP_SECONDS = 0.02
WARM_UP_STEPS = 8


class Judge:
    """Keeps the worst verdict."""

    verdict = Verdict.PASSED

    def speed(self, met: bool) -> str:
        if SIMULATED:
            return "simulated"
        self.verdict = max(self.verdict, Verdict.PASSED if met else Verdict.MISSED)
        return "met" if met else "MISSED"

    def data(self, name: str, right: bool) -> None:
        if not right:
            print(f"WRONG: {name} delivered other data than it was given")
            self.verdict = Verdict.WRONG


class Copied:
    """The usual loop: each batch goes through `.to(non_blocking=True)`."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        for batch in self.batches:
            if isinstance(batch, dict):
                yield {key: tensor.to("cuda", non_blocking=True) for key, tensor in batch.items()}
            else:
                yield batch.to("cuda", non_blocking=True)


def machine(_folder: str, _judge: Judge) -> None:
    print_machine("numpy", "pyarrow", "Pillow")
    print(f"{torch.cuda.get_device_name()}, the last of {torch.cuda.device_count()}; CUDA {torch.version.cuda}")
    print(f"JPEGs are decoded by {'libjpeg-turbo' if _core.has_jpeg else 'Pillow: the build found no libjpeg headers'}")


def stored_rows(folder: str) -> torch.Tensor:
    """Each row is one of a few random pictures, and starts and ends with its own number."""
    rows = torch.randint(256, (BATCH, *SHAPE), dtype=torch.uint8).repeat(STEPS, 1, 1, 1)
    words = rows.flatten(1).view(torch.int64)
    words[:, 0] = words[:, -1] = torch.arange(len(rows))
    with pyloader.Writer(folder, durable=False) as writer:
        for row in rows.numpy():
            writer.write(row)
    return rows


def holds_each_row_once(batches: Iterable[torch.Tensor], rows: torch.Tensor) -> bool:
    """The first and last row of each batch are compared whole."""
    seen: list[int] = []
    for batch in list(batches):
        ends = torch.stack([batch[0].cpu(), batch[-1].cpu()])
        words = batch.flatten(1).view(torch.int64)
        first, last = (words.cpu()[:, end].tolist() if SIMULATED else words[:, end].tolist() for end in (0, -1))
        if first != last or not 0 <= min(first) <= max(first) < len(rows):
            return False
        if not torch.equal(ends, rows[[first[0], first[-1]]]):
            return False
        seen += first
    return sorted(seen) == list(range(len(rows)))


def gigabytes_a_second(batches: Iterable[torch.Tensor]) -> float:
    rates = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        total = sum(batch.nbytes for batch in batches)
        torch.cuda.synchronize()
        rates.append(total / (time.perf_counter() - start) / 1e9)
    return statistics.median(rates[1:])


def bandwidth(folder: str, judge: Judge) -> None:
    rows = stored_rows(folder)
    pageable, pinned = rows.split(BATCH), rows.pin_memory().split(BATCH)
    contenders = {
        "Loader, shuffled": pyloader.Loader(folder, BATCH, shuffle=True),
        "prefetch, pageable source": pyloader.prefetch(pageable),
        "prefetch, pinned source": pyloader.prefetch(pinned),
        "prefetch, pinned source, copy=False": pyloader.prefetch(pinned, copy=False),
    }
    print_rates(f"torch has {torch.get_num_threads()} threads", contenders, rows, pinned, judge)


def workers(folder: str, judge: Judge) -> None:
    """The way from worker processes, which index a tensor by sample, through shared memory to the device."""
    rows, count = stored_rows(folder), min(CORES, 12)
    options = {"shuffle": True, "num_workers": count, "persistent_workers": True}
    contenders = {
        "torch's DataLoader(pin_memory=True)": Copied(DataLoader(rows, BATCH, pin_memory=True, **options)),
        "pyloader.DataLoader": pyloader.DataLoader(rows, BATCH, device="cuda", **options),
        "Loader": pyloader.Loader(rows, BATCH, **options),
    }
    print_rates(f"{count} worker processes", contenders, rows, rows.pin_memory().split(BATCH), judge)


def print_rates(
    title: str, contenders: dict[str, Any], rows: torch.Tensor, pinned: Iterable[torch.Tensor], judge: Judge
) -> None:
    bare = gigabytes_a_second(Copied(pinned))
    table = [["a bare copy from pinned memory", f"{bare:.1f}", "1.00", ""]]
    for name, batches in contenders.items():
        rate = gigabytes_a_second(batches)
        verdict = "" if isinstance(batches, Copied) else judge.speed(rate >= 0.9 * bare)
        table.append([name, f"{rate:.1f}", f"{rate / bare:.2f}", verdict])
        judge.data(name, holds_each_row_once(batches, rows))
    print_table([title, "GB/s", "of the bare copy", "target 0.9"], table)


def step_seconds(batches: Iterable[Any], step: Callable[[Any], object], warm_up: int, limit: float = 60) -> float:
    """The mean after the first steps, to the end of the device's work. At the time limit, the mean of all so far."""
    start = begun = time.perf_counter()
    counted = 0
    for number, batch in enumerate(batches, 1):
        step(batch)
        counted += 1
        if number == warm_up:
            torch.cuda.synchronize()
            start, counted = time.perf_counter(), 0
        if time.perf_counter() - begun > limit:
            start, counted = begun, number
            break
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / counted


def steps(folder: str, judge: Judge) -> None:
    rows, options = stored_rows(folder), {"num_workers": min(CORES, 8), "persistent_workers": True}
    usual = Copied(DataLoader(rows, BATCH, shuffle=True, pin_memory=True, **options))
    contenders = {
        "DataLoader(pin_memory=True)": usual,
        "prefetch(DataLoader)": pyloader.prefetch(DataLoader(rows, BATCH, shuffle=True, **options)),
        "Loader": pyloader.Loader(folder, BATCH, shuffle=True),
    }
    for name, batches in contenders.items():  # This epoch also pays for workers, page faults and checksums.
        judge.data(name, holds_each_row_once(batches, rows))

    def unsynced(batch: torch.Tensor) -> torch.Tensor:
        stall(STEP_SECONDS, torch.cuda.current_stream())
        return batch.view(-1)[-1:].clone()

    for title, step in {"with a sync": lambda batch: unsynced(batch).item(), "with no sync": unsynced}.items():
        alone, table = step_seconds([rows[:BATCH].to("cuda")] * STEPS, step, WARM_UP_STEPS), []
        for name, batches in contenders.items():
            seconds = step_seconds(batches, step, WARM_UP_STEPS)
            waiting = 1 - alone / seconds  # All time beyond the step's own, on the host or on the device.
            verdict = "" if batches is usual else judge.speed(waiting < 0.01)
            table.append([name, f"{seconds * 1e3:.2f}", f"{waiting:.1%}", verdict])
        print_table([f"a step of {alone * 1e3:.2f} ms, {title}", "ms a step", "waiting", "target 1%"], table)


def resnet(folder: str, judge: Judge) -> None:
    if missing := [name for name in ("torchvision", "sklearn") if not importlib.util.find_spec(name)]:
        print(f"It needs {' and '.join(missing)}.")
        judge.verdict = Verdict.SKIPPED
        return
    from benchmarks import gpu_vision as vision

    # The first steps use up what DataLoader's workers made ahead. The rest are whole rounds of theirs.
    processes = min(CORES, 16)
    warm_up, count = 2 * processes, 5 * processes
    photographs, train = vision.Photographs(folder, count * BATCH), vision.training_step()
    ready = vision.ready_batch(BATCH)
    step_seconds([ready] * 5, train, 0)
    alone = step_seconds([ready] * count, train, warm_up)
    table = [["a batch that is on the device", "", f"{BATCH / alone:,.0f}", "1.00", ""]]
    for workload, contender in itertools.product(vision.RECIPES, ("DataLoader(pin_memory=True)", "Loader")):
        ours, labels = contender == "Loader", list[torch.Tensor]()
        batches = photographs.ours(workload, BATCH) if ours else Copied(photographs.torchs(workload, BATCH, processes))

        def step(batch: dict[str, torch.Tensor], labels: list[torch.Tensor] = labels) -> None:
            labels.append(batch["y"].clone())
            train(batch)

        seconds = step_seconds(batches, step, warm_up, limit=15)
        seen = [label for part in labels for label in part.tolist()]
        judge.data(contender, len(set(seen).intersection(range(len(photographs)))) == len(seen))
        verdict = judge.speed(alone / seconds >= 0.97) if ours else ""
        note = "" if len(labels) == count else f", stopped after {len(labels)} steps"
        table.append([contender + note, workload, f"{BATCH / seconds:,.0f}", f"{alone / seconds:.2f}", verdict])
    print_table(["ResNet-50 in bfloat16", "workload", "images/s", "of the first", "target 0.97"], table)


if __name__ == "__main__":
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    with tempfile.TemporaryDirectory() as temporary:
        parts = {part.__name__: part for part in (machine, bandwidth, workers, steps, resnet)}
        parts[sys.argv[1]](temporary, judged := Judge())
    sys.exit(int(judged.verdict))
