"""One task of `optimize`: a run of inputs becomes staged chunks, and a record from which a later run can resume."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyloader.base.randomness import Streams
from pyloader.errors import PyloaderError, SchemaError, WorkerError
from pyloader.schema import codecs
from pyloader.schema.infer import join, type_of
from pyloader.schema.misfit import Misfit, sketch
from pyloader.schema.serial import from_json, to_json
from pyloader.schema.types import Nothing, Optional, Type
from pyloader.store.manifest import ChunkEntry
from pyloader.store.staging import Staging
from pyloader.store.transaction import storage_errors
from pyloader.write.chunker import Chunker, Shelf, Staged
from pyloader.write.encoder import Encoder

# Each sample that widened the inferred type, and the type after it.
History = list[tuple[str, Type]]


@dataclass(frozen=True)
class Job:
    function: Callable[[Any], Any]
    streams: Streams
    codecs: list[codecs.Codec]
    declared: Type | None
    shelf: Shelf


@dataclass(frozen=True)
class Done:
    inputs: int
    digest: str
    chunks: list[Staged]
    history: History

    def save(self, staging: Staging, name: str) -> None:
        chunks = [(vars(chunk.entry), to_json(chunk.type)) for chunk in self.chunks]
        history = [(sample, to_json(kind)) for sample, kind in self.history]
        staging.write_note(name, json.dumps([self.inputs, self.digest, chunks, history]).encode())

    @classmethod
    def load(cls, staging: Staging, name: str) -> Done | None:
        """None unless the record and its chunks are whole."""
        try:
            inputs, digest, chunks, history = json.loads(staging.read_note(name) or b"")
            staged = [Staged(ChunkEntry(**entry), from_json(kind)) for entry, kind in chunks]
            done = cls(inputs, digest, staged, [(sample, from_json(kind)) for sample, kind in history])
            return done if all(staging.has_chunk(chunk.entry) for chunk in staged) else None
        except (OSError, ValueError, TypeError, PyloaderError):
            return None


class Refusal(Exception):
    """A task refused a sample. The cause may be an earlier one of its samples that is at odds with other tasks."""

    def __init__(self, message: str, start: int, history: History) -> None:
        super().__init__(message, start, history)


def conflict(misfit: Misfit, sample: str, kind: Type, earlier: Iterable[tuple[str, Type]]) -> SchemaError:
    """The error for a sample whose type does not join the others', naming the first that it is at odds with."""
    for other, other_kind in earlier:
        try:
            join(other_kind, kind)
        except Misfit as direct:
            return SchemaError(f"{direct.at(sample)} The type that was expected comes from {other}.")
    return misfit.at(sample)


def run_task(job: Job, start: int, inputs: Sequence[Any]) -> Done:
    staging, record = job.shelf.staging, f"task-{start}.json"
    if (done := Done.load(staging, record)) and done.inputs == len(inputs):
        digest = hashlib.sha256()
        for number in range(len(inputs)):
            digest.update(_fingerprint(inputs[number]))
        if digest.hexdigest() == done.digest:
            return done
    for codec in job.codecs:
        codecs.install(codec)
    job.streams.start(start)
    with storage_errors(staging.place):
        done = _make_chunks(job, start, inputs)
        done.save(staging, record)
    return done


def _fingerprint(value: Any) -> bytes:
    """If it differs from run to run, the input is only made again."""
    try:
        return pickle.dumps(value, 4)
    except Exception:
        return os.urandom(8)


def _make_chunks(job: Job, start: int, inputs: Sequence[Any]) -> Done:
    encoder = Encoder(job.declared or Nothing(), inferring=job.declared is None)
    digest, known = hashlib.sha256(), encoder.type
    history: History = []
    with Chunker(job.shelf, encoder) as chunker:
        for number in range(start, start + len(inputs)):
            for part, sample in _samples(job, inputs, number - start, number, digest):
                try:
                    held = encoder.append(sample)
                except Misfit as misfit:
                    raise Refusal(str(_refusal(misfit, _name(number, part), sample, history)), start, history) from None
                if encoder.type is not known:
                    history.append((_name(number, part), known := encoder.type))
                if held >= chunker.chunk_bytes:
                    chunker.cut()
        return Done(len(inputs), digest.hexdigest(), chunker.finish(), history)


def _name(number: int, part: int | None) -> str:
    return f"the sample of input {number}" if part is None else f"sample {part} of input {number}"


def _refusal(misfit: Misfit, name: str, sample: Any, history: History) -> SchemaError:
    try:
        return conflict(misfit, name, type_of(sample), history)
    except Misfit:
        return misfit.at(name)


def _samples(job: Job, inputs: Sequence[Any], place: int, number: int, digest: Any) -> Iterator[tuple[int | None, Any]]:
    shown = ""
    try:
        shown = value = inputs[place]
        digest.update(_fingerprint(value))
        result = job.function(value)
        if isinstance(result, Iterator):
            yield from enumerate(result)
            return
    except (Exception, SystemExit) as error:
        trace = "".join(traceback.format_exception(error))
        raise WorkerError(f"fn failed on input {number} ({sketch(shown)}):\n{trace}") from error
    if result is None and not isinstance(job.declared, Optional):
        raise SchemaError(f"fn returned None for input {number}. To skip inputs, make it a generator and yield nothing")
    yield None, result
