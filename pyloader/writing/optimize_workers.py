"""Runs the tasks of `optimize`: in this process, in forked ones, or on the user's executor."""

from __future__ import annotations

import concurrent.futures as futures
import ctypes
import itertools
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import cloudpickle
import torch

from pyloader._util.arrow import pa
from pyloader.errors import PyloaderError, UsageError, WorkerError
from pyloader.writing.optimize_task import Done, Job, Refusal, Task, run_task

T = TypeVar("T")

# Tasks depend on the inputs alone, so that neither the dataset nor a resume depends on the number of workers.
_TASKS = 512
_MOST_INPUTS_A_TASK = 10_000
_STREAMED_TASK_BYTES = 1 << 20

_PR_SET_PDEATHSIG = 1

_inherited: tuple[Job, Any]  # In a forked worker.


def split_inputs(inputs: Any, *, indexed: bool) -> Iterator[Task]:
    if indexed:
        size = min(max(1, -(-len(inputs) // _TASKS)), _MOST_INPUTS_A_TASK)
        for start in range(0, len(inputs), size):
            yield Task(range(start, min(start + size, len(inputs))), inputs)
        return
    stream, start = iter(inputs), 0
    while True:
        # Pickled at once, since a stream may refill what it yields. With no length to go by, tasks grow as it goes on.
        task, size = [], 0
        for value in itertools.islice(stream, min(max(1, start // 64), _MOST_INPUTS_A_TASK)):
            task.append(_dumps(value, "an input"))
            if (size := size + len(task[-1])) >= _STREAMED_TASK_BYTES:
                break
        if not task:
            return
        yield Task(range(start, start + len(task)), pickles=task)
        start += len(task)


def _dumps(value: Any, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(f"{what} must go to a worker, and cannot be pickled: {error}") from error


class Workers:
    """Runs calls in forked processes or on an executor. With neither, they run in this process."""

    def __init__(self, job: Job, inputs: Any, num_workers: int, executor: futures.Executor | None) -> None:
        self._job, self._executor, self._forked = job, executor, executor is None and num_workers > 0
        self._window = 4 * num_workers if self._forked else _TASKS
        self._pending: dict[futures.Future[Any], Any] = {}
        self._pickled_job = _dumps(job, "fn") if executor else b""
        if self._forked:
            # Forking lets fn be anything at all, and needs no `if __name__ == "__main__"` in the user's script.
            pa.load()
            context = multiprocessing.get_context("fork")
            arguments = job, inputs, os.getpid()
            self._executor = futures.ProcessPoolExecutor(num_workers, context, _enter_worker, arguments)

    def run_tasks(self, tasks: Iterable[Task]) -> Iterator[tuple[range, Done]]:
        return self.run((task.numbers, self._call_for(task)) for task in tasks)

    def _call_for(self, task: Task) -> tuple[Any, ...]:
        if self._executor is None:
            return run_task, self._job, task
        if self._forked:
            return _run_inherited, replace(task, inputs=None)
        pickles = task.pickles or [_dumps(task.input(number), "an input") for number in task.numbers]
        return _run_pickled, self._pickled_job, Task(task.numbers, pickles=pickles)

    def run(self, calls: Iterable[tuple[T, tuple[Any, ...]]]) -> Iterator[tuple[T, Any]]:
        """Takes pairs of a label and (function, *arguments). Yields labels and results, as they finish."""
        for label, (function, *arguments) in calls:
            if self._executor is None:
                yield label, function(*arguments)
                continue
            self._pending[self._guarded(self._executor.submit, function, *arguments)] = label
            if len(self._pending) >= self._window:
                yield from self._finished()
        while self._pending:
            yield from self._finished()

    def _finished(self) -> Iterator[tuple[Any, Any]]:
        futures.wait(self._pending, return_when=futures.FIRST_COMPLETED)
        for future in [future for future in self._pending if future.done()]:
            result = self._guarded(future.result)
            yield self._pending.pop(future), result

    def _guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return function(*arguments)
        except (PyloaderError, Refusal):
            raise
        except Exception as error:
            spans = [label for label in self._pending.values() if isinstance(label, range)]
            among = f" while inputs {spans[0].start} to {spans[-1].stop - 1} were under way" if spans else ""
            raise WorkerError(
                f"a worker died or failed{among}; it may have been killed, or run out of memory. "
                f'mode="resume" goes on from here. {type(error).__name__}: {error}'
            ) from error

    def close(self) -> None:
        """Forked workers are killed, so that none is left to write to the folder."""
        if not isinstance(self._executor, futures.ProcessPoolExecutor) or not self._forked:
            for future in self._pending:
                future.cancel()
            return
        if self._pending:
            for process in list(self._executor._processes.values()):
                process.kill()
        self._executor.shutdown()


def _enter_worker(job: Job, inputs: Any, parent: int) -> None:
    global _inherited
    _inherited = job, inputs
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


def _run_inherited(task: Task) -> Done:
    job, inputs = _inherited
    return run_task(job, replace(task, inputs=inputs))


def _run_pickled(job: bytes, task: Task) -> Done:
    return run_task(pickle.loads(job), task)
