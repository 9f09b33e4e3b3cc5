"""One task of `optimize`: a run of inputs becomes staged chunks, and a record from which a later run can resume."""

from __future__ import annotations

import contextlib
import json
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from pyloader._util.arrow import pa
from pyloader._util.randomness import Streams
from pyloader.errors import PyloaderError, SchemaError, UsageError, WorkerError
from pyloader.schema import codecs
from pyloader.schema.infer import type_of
from pyloader.schema.mismatch import TypeMismatch, short_repr
from pyloader.schema.serialization import from_json, to_json
from pyloader.schema.types import Nothing, Optional, Type
from pyloader.storage.commit import storage_errors
from pyloader.storage.encoding.chunker import Chunker, ChunkSink, Staged
from pyloader.storage.encoding.encoder import Encoder
from pyloader.storage.manifest import ChunkEntry
from pyloader.storage.staging import Staging
from pyloader.writing import fingerprints

# Each sample that widened the inferred type, and the type after it.
History = list[tuple[str, Type]]


@dataclass(frozen=True)
class Job:
    function: Callable[[Any], Any]
    streams: Streams
    codecs: list[codecs.Codec]
    declared: Type | None
    sink: ChunkSink
    place: str  # Of the dataset.
    skips: bool  # Whether a failing input is left out.


@dataclass(frozen=True)
class Task:
    """A run of inputs."""

    numbers: range
    inputs: Any = None  # All of the call's inputs, which `numbers` index.
    pickles: Sequence[bytes] = ()  # In their place: a pickle of each of these inputs.

    def input(self, number: int) -> Any:
        return pickle.loads(self.pickles[number - self.numbers.start]) if self.pickles else self.inputs[number]

    def digest(self) -> int:
        digest = 0
        for number in self.numbers:
            with contextlib.suppress(Exception):  # An input that cannot be read adds nothing, as when it was skipped.
                digest += fingerprints.of_input(number, self.input(number))
        return digest


@dataclass(frozen=True)
class Done:
    inputs: int
    digest: int
    chunks: list[Staged]
    history: History
    skipped: Sequence[tuple[int, str]]  # Each input's number, and why.

    def save(self, staging: Staging, name: str) -> None:
        chunks = [(vars(chunk.entry), to_json(chunk.type)) for chunk in self.chunks]
        history = [(sample, to_json(kind)) for sample, kind in self.history]
        staging.write_note(name, json.dumps([self.inputs, self.digest, chunks, history, self.skipped]).encode())

    @classmethod
    def load(cls, staging: Staging, name: str) -> Done | None:
        """None unless the record and its chunks are whole."""
        try:
            inputs, digest, chunks, history, skipped = json.loads(staging.read_note(name) or b"")
            staged = [Staged(ChunkEntry(**entry), from_json(kind)) for entry, kind in chunks]
            done = cls(inputs, digest, staged, [(sample, from_json(kind)) for sample, kind in history], skipped)
            return done if all(staging.has_chunk(chunk.entry) for chunk in staged) else None
        except (OSError, ValueError, TypeError, PyloaderError):
            return None


class Refusal(Exception):
    """A task refused a sample. The cause may be an earlier one of its samples that is at odds with other tasks.

    Its arguments are the message, the number of the task's first input, and the task's `History`.
    """


def refuse_other_inputs(place: str, difference: str) -> NoReturn:
    raise UsageError(
        f"the data in {place} was made by a call with other inputs: {difference}. Call optimize once with "
        'mode="overwrite" to replace all of the data, or with mode="append" and only the new inputs to add those'
    )


def run_task(job: Job, task: Task) -> Done:
    start, staging = task.numbers.start, job.sink.staging
    record = f"task-{start}.json"
    if (done := Done.load(staging, record)) and done.inputs == len(task.numbers) and (job.skips or not done.skipped):
        if done.digest != task.digest():
            refuse_other_inputs(job.place, f"one of those from number {start} to {task.numbers[-1]} differs")
        return done
    for codec in job.codecs:
        codecs.install(codec)
    job.streams.start(start)
    with storage_errors(staging.place):
        done = _Runner(job, task).run()
        done.save(staging, record)
    return done


class _Runner:
    def __init__(self, job: Job, task: Task) -> None:
        self._job, self._task = job, task
        self._encoder = Encoder(job.declared or Nothing(), inferring=job.declared is None)
        self._history: History = []
        self._known = self._encoder.type
        self._digest = self._rows = 0

    def run(self) -> Done:
        skipped, dropped = [], []
        with Chunker(self._job.sink, self._encoder) as chunker:
            for number in self._task.numbers:
                first_row = self._rows
                try:
                    self._store(number, chunker)
                except (WorkerError, SchemaError, Refusal) as error:
                    # Inferred types conflict between two inputs, and neither is the one at fault.
                    if not self._job.skips or (isinstance(error, Refusal) and self._job.declared is None):
                        raise
                    skipped.append((number, _reason(error)))
                    dropped += [range(first_row, self._rows)] * (first_row < self._rows)
            chunks = _without(self._job.sink, chunker.finish(), dropped)
        return Done(len(self._task.numbers), self._digest, chunks, self._history, skipped)

    def _store(self, number: int, chunker: Chunker) -> None:
        encoder, history = self._encoder, self._history
        for part, sample in self._samples(number):
            try:
                held = encoder.append(sample)
            except TypeMismatch as mismatch:
                if self._job.declared is None:  # So that the error can name the sample that it is at odds with.
                    with contextlib.suppress(TypeMismatch):
                        history.append((_name(number, part), type_of(sample)))
                raise Refusal(str(mismatch.at(_name(number, part))), self._task.numbers.start, history) from None
            self._rows += 1
            if encoder.type is not self._known:
                self._known = encoder.type
                history.append((_name(number, part), encoder.type))
            if held >= chunker.chunk_bytes:
                chunker.cut()

    def _samples(self, number: int) -> Iterator[tuple[int | None, Any]]:
        shown = ""
        try:
            shown = value = self._task.input(number)
            self._digest += fingerprints.of_input(number, value)
            result = self._job.function(value)
            if isinstance(result, Iterator):
                yield from enumerate(result)
                return
        except (Exception, SystemExit) as error:
            trace = "".join(traceback.format_exception(error))
            raise WorkerError(f"fn failed on input {number} ({short_repr(shown)}):\n{trace}") from error
        if result is None and not isinstance(self._job.declared, Optional):
            raise SchemaError(
                f"fn returned None for input {number}. To skip inputs, make it a generator and yield nothing"
            )
        yield None, result


def _reason(error: Exception) -> str:
    """One short line, since the manifest keeps it."""
    cause = error.__cause__
    return (f"{type(cause).__name__}: {cause}" if cause else str(error.args[0])).partition("\n")[0][:200]


def _without(sink: ChunkSink, chunks: list[Staged], dropped: list[range]) -> list[Staged]:
    """Takes out the rows that a generator had yielded before it failed."""
    kept, end = [], 0
    for chunk in chunks:
        begin, end = end, end + chunk.entry.rows
        gaps = [rows for rows in dropped if rows.start < end and rows.stop > begin]
        if not gaps:
            kept.append(chunk)
            continue
        samples = sink.read(chunk, chunk.type)
        edges = [0, *(max(0, edge - begin) for rows in gaps for edge in (rows.start, rows.stop)), end - begin]
        rest = pa.concat_arrays([samples[first:last] for first, last in zip(edges[::2], edges[1::2], strict=True)])
        kept += [sink.stage(rest, chunk.type)] if len(rest) else []
        sink.staging.remove_chunk(chunk.entry)
    return kept


def _name(number: int, part: int | None) -> str:
    return f"the sample of input {number}" if part is None else f"sample {part} of input {number}"
