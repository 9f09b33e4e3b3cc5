"""Applies users' own functions to the rows of batches that the engine made, on a pool of threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from pyloader.device.threads import as_this_thread
from pyloader.errors import TransformError


@dataclass(frozen=True)
class RowFunctions:
    name: str
    field: int  # Its place in the engine's list.
    steps: Sequence[Callable[[Any], Any]]
    collate: bool = True

    def apply(self, rows: Iterable[Any], indices: list[int]) -> Any:
        results = []
        for value, index in zip(rows, indices, strict=True):
            try:
                for step in self.steps:
                    value = step(value)
            except Exception as error:
                raise TransformError(f"sample {index}, field {self.name}: a transform raised {error!r}") from error
            results.append(value)
        try:
            return default_collate(results) if self.collate else results
        except (RuntimeError, TypeError) as error:
            raise TransformError(
                f"samples {indices}, field {self.name}: the function's results cannot be stacked: {error}"
            ) from error


def apply_in_threads(
    make: Callable[[], Any], count: int, apply: Callable[[Any], Any], threads: int, device: torch.device
) -> Iterator[Any]:
    """Yields `apply(make())`, `count` times and in order. An error from either arrives in its batch's place."""
    if not threads:
        yield from (apply(make()) for _ in range(count))
        return
    pool = ThreadPoolExecutor(threads, "pyloader-transform", as_this_thread(device))
    pending: deque[Future[Any]] = deque()
    try:
        for _ in range(count):
            try:
                pending.append(pool.submit(apply, make()))
            except Exception:
                yield from (future.result() for future in pending)
                raise
            if len(pending) >= threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
