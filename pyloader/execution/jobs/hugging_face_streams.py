"""Works around the faults in the saved state of a Hugging Face `IterableDataset`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from pyloader._util import generators
from pyloader.errors import StateError


def is_hugging_face_stream(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would start every later loop from the state that it was once given."""
    if is_hugging_face_stream(dataset):
        dataset.load_state_dict(None)


def resumable(dataset: Any, state: Any) -> Any:
    """What one loop reads, and takes its states from: the dataset, unless that is a shuffled Hugging Face stream.

    `state` is the one that the loop will start from, or None. Only the stream can go on from a state of its own.
    """
    if not is_hugging_face_stream(dataset) or "examples_iterable" in (state or ()):
        return dataset
    stages = [dataset._ex_iterable]
    for stage in stages:
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    buffers = [stage for stage in stages if type(stage).__name__ == "BufferShuffledExamplesIterable"]
    return _Replayed(dataset, buffers) if buffers else dataset


class _Replayed:
    """One loop of a shuffled stream. It resumes by reading the samples before its place again.

    The stream's own state lacks the samples in its shuffle buffer, so they would be lost. In a worker, the stream also
    loads that state before it has taken its share of the shards, which can raise an `IndexError`.
    """

    def __init__(self, dataset: Any, buffers: list[Any]) -> None:
        self._dataset, self._epoch, self._taken = dataset, dataset.epoch, 0
        shuffles = [(one.buffer_size, generators.states_of({"seed": one.generator})) for one in buffers]
        self._order = generators.to_text([dataset.num_shards, shuffles])

    def __iter__(self) -> Iterator[Any]:
        samples = iter(self._dataset)
        if (found := sum(1 for _ in itertools.islice(samples, self._taken))) < self._taken:
            raise StateError(f"this state is {self._taken} samples into a stream that now ends after {found}")
        for sample in samples:
            self._taken += 1
            yield sample

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "order": self._order, "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["epoch"] != self._epoch:  # Another epoch starts from its beginning, as with the stream's own state.
            return
        if generators.from_text(state["order"]) != generators.from_text(self._order):
            raise StateError(
                "this Hugging Face stream has another order than when the state was saved, so samples would be "
                "lost and repeated. Call shuffle(seed=...) with a fixed seed, and keep its buffer_size and the shards"
            )
        self._taken = state["taken"]
