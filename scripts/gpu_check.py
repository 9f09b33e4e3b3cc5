"""Builds against the installed torch with no network, tests the transfer on a GPU, and measures it."""

from __future__ import annotations

import argparse
import contextlib
import enum
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scripts import built_copy

NEEDS = ("torch", "numpy", "pyarrow", "PIL", "tqdm", "cloudpickle", "setuptools", "pytest", "hypothesis")
SECONDS = 570  # With the build, and the start before it, a call stays within ten minutes.
SECOND_CALL = ("compile", "resnet")  # These would not fit in the first.
_SHOWN_LINES = 40


class Verdict(enum.IntEnum):
    """A part's. The benchmarks exit with these."""

    PASSED = 0
    SKIPPED = 10  # It cannot run here, and says why.
    MISSED = 11  # All was right, but slower than a target.
    BLIND = 12  # Unsafe code gave right results, so the other parts prove little on this device.
    BROKEN = 13  # It crashed, or ran out of time.
    WRONG = 14  # A test failed, or a benchmark got wrong data.


@dataclass(frozen=True)
class Part:
    about: str
    seconds: int  # It is stopped after this long.
    command: Sequence[str]
    failure: Verdict = Verdict.BROKEN  # What the exit status 1 means.
    variables: Mapping[str, str] = field(default_factory=dict)
    needs_kernels: bool = False


def _tests(files: str, *selection: str) -> list[str]:
    paths = [f"tests/execution/transfer/contract/test_{name}.py" for name in files.split()]
    return ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths, *selection]


def _training(about: str, seconds: int, selection: str) -> Part:
    return Part(about, seconds, _tests("training", "-k", selection), Verdict.WRONG, needs_kernels=True)


def _allocator(about: str, setting: str) -> Part:
    tests = _tests("rules training", "-m", "allocator")
    return Part(about, 80, tests, Verdict.WRONG, {"PYTORCH_CUDA_ALLOC_CONF": setting})


_SPEED = ("-m", "benchmarks.gpu")
PARTS = {
    "controls": Part("unsafe code must go wrong", 60, _tests("rules", "-m", "control"), Verdict.BLIND),
    "rules": Part("the contract, with streams stalled", 120, _tests("rules", "-m", "not control"), Verdict.WRONG),
    "batches": Part("every kind of batch", 120, _tests("loader prefetch process workers"), Verdict.WRONG),
    "training": _training("no syncs, a CUDA graph, forked workers, Normalize", 60, "not compiled"),
    "bandwidth": Part("GB/s to the device", 60, [*_SPEED, "bandwidth"]),
    "one-thread": Part(
        "the same under torchrun's setting", 60, [*_SPEED, "bandwidth"], variables={"OMP_NUM_THREADS": "1"}
    ),
    "workers": Part("GB/s from worker processes to the device", 80, [*_SPEED, "workers"]),
    "steps": Part("waiting beside a step of 20 ms", 80, [*_SPEED, "steps"]),
    "malloc-async": _allocator("the cudaMallocAsync backend", "backend:cudaMallocAsync"),
    "expandable": _allocator("expandable segments", "expandable_segments:True"),
    "compile": _training('torch.compile(mode="reduce-overhead")', 200, "compiled"),
    "resnet": Part("ResNet-50 from JPEGs", 240, [*_SPEED, "resnet"]),
}
_BUILD = Part("pyloader, for this torch", 300, built_copy.BUILD)
_MACHINE = Part("what is being checked", 60, [*_SPEED, "machine"])


def run(part: Part, place: Path, environment: Mapping[str, str], seconds: float) -> tuple[Verdict, str]:
    """In a process group of its own, none of which outlives it."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"cwd": place, "env": {**environment, **part.variables}, "stdout": log, "stderr": log}
        process = subprocess.Popen([sys.executable, *part.command], start_new_session=True, **options)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read().strip()
    if status == 1:
        return part.failure, output
    if status in set(Verdict):
        return Verdict(status), output
    ending = f"It was stopped after {seconds:.0f} s." if status is None else f"It ended with status {status}."
    return Verdict.BROKEN, f"{output}\n{ending}"


class Report:
    """On the screen, and in files that are whole after each part."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.verdicts = folder, dict[str, Verdict]()
        self._results: list[dict[str, object]] = []
        self._summary: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.txt").write_text("")

    def add(self, name: str, part: Part, verdict: Verdict, output: str, seconds: float) -> None:
        self.verdicts[name] = verdict
        self._summary.append(line := f"{verdict.name:8}{name:14}{seconds:4.0f} s  {part.about}")
        self._results.append({"part": name, "verdict": verdict.name, "seconds": round(seconds), "output": output})
        (self._folder / "results.json").write_text(json.dumps(self._results, indent=1))
        with open(self._folder / "report.txt", "a") as file:
            print(f"== {line}\n{output}\n", file=file)
        shown = [] if part is _BUILD and verdict == Verdict.PASSED else output.splitlines()[-_SHOWN_LINES:]
        print(f"== {line}", *shown, "", sep="\n", flush=True)

    def finish(self) -> int:
        print(*self._summary, f"All output is in {self._folder / 'report.txt'}", sep="\n")
        worst = max(self.verdicts.values())
        return 1 if worst > Verdict.MISSED else 3 if worst == Verdict.MISSED else 0


def check(
    parts: Mapping[str, Part], place: Path, environment: Mapping[str, str], report: Report, seconds: float
) -> int:
    """Goes on after any failure, but for one of the build or of the device itself."""
    deadline = time.monotonic() + seconds
    for name, part in parts.items():
        start = time.monotonic()
        if part.needs_kernels and "SIMCUDA_DEVICES" in environment:
            verdict, output = Verdict.SKIPPED, "Simulated CUDA runs no kernels."
        elif start >= deadline:
            verdict, output = Verdict.BROKEN, f"No time was left. Run it alone: ./run gpu-check {name}"
        else:
            verdict, output = run(part, place, environment, min(part.seconds * seconds / SECONDS, deadline - start))
        report.add(name, part, verdict, output, time.monotonic() - start)
        if verdict != Verdict.PASSED and part in (_BUILD, _MACHINE):
            report.finish()
            return 1
    return report.finish()


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("./run gpu-check", description=__doc__, epilog=f"parts: {', '.join(PARTS)}")
    parser.add_argument("parts", nargs="*", help=f"by default, all but {' and '.join(SECOND_CALL)}")
    parser.add_argument("--output", type=Path, default=built_copy.ROOT / "build" / "gpu-check", help="for the results")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole; each part's limit follows it")
    parser.add_argument("--simulated", action="store_true", help="use simulated CUDA, with one device")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts).difference(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. The parts are: {', '.join(PARTS)}")
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or name another with PYTHON=...")
    import torch

    from scripts import simulated_cuda

    if options.simulated and (reason := simulated_cuda.lack()):
        sys.exit(reason)
    if not options.simulated and not torch.cuda.device_count():
        sys.exit(f"torch {torch.__version__} sees no GPU. With --simulated, most parts run without one.")
    place = built_copy.refresh()
    environment = built_copy.environment(place)
    if options.simulated:
        environment = {**simulated_cuda.build(place, environment), "SIMCUDA_DEVICES": "1"}
    names = options.parts or [name for name in PARTS if name not in SECOND_CALL]
    parts = {"build": _BUILD, "machine": _MACHINE, **{name: PARTS[name] for name in names}}
    status = check(parts, place, environment, Report(options.output), options.seconds)
    if not options.parts:
        print(f"The rest is a second call: ./run gpu-check {' '.join(SECOND_CALL)}")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
