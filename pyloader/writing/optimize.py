"""Writes a dataset in parallel, from a function and its inputs."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

from pyloader._util.arguments import integer, one_of
from pyloader._util.cores import usable_cores
from pyloader._util.progress import progress_bar
from pyloader._util.randomness import Streams
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.mapping import Mapped
from pyloader.datasets.native import NativeDataset, impl_of
from pyloader.errors import SchemaError, UsageError, WorkerError
from pyloader.execution.skipping import Skipped, note_skipped
from pyloader.schema.codecs import user_codecs
from pyloader.schema.infer import join, settle
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.types import Nothing, Schema, Type
from pyloader.storage.commit import Transaction, storage_errors
from pyloader.storage.destination import Destination
from pyloader.storage.encoding.chunker import ChunkSink, Staged
from pyloader.storage.manifest import Manifest
from pyloader.writing.optimize_resume import Call
from pyloader.writing.optimize_task import Done, History, Job, Refusal
from pyloader.writing.optimize_workers import Workers, split_inputs
from pyloader.writing.save import overlap_note

# The sizes, as shares of chunk_bytes, that are near enough for a task's chunk to be published as it is.
_NEAR = 0.85, 1.1


def optimize(
    fn: Callable[[Any], Any],
    inputs: Iterable[Any],
    output_dir: str | os.PathLike[str],
    *,
    num_workers: int | None = None,
    chunk_bytes: int | str = "64MB",
    schema: Any = None,
    compression: str | None = None,
    mode: str = "create",
    executor: Executor | None = None,
    durable: bool = True,
    progress: bool = True,
    metadata: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    version: Any = None,
    on_error: str = "raise",
) -> Dataset:
    """Stores what `fn` returns, or yields, for each input, and opens the result. Samples keep the order of `inputs`.

    The options that are not described here are those of `Writer`.

    Workers are forked, so `fn` may be a lambda, but it cannot use CUDA once your process has. The dataset is the same
    for any number of workers. The random draws of `fn` follow from your process's generators, so seed those to repeat
    them. Until the dataset is published, it can take twice its space.

    `mode="resume"` compares the inputs, the code of `fn` and of your own functions that it uses, and the values that
    this code reads from closures, globals and defaults. It does not compare the content of files, installed libraries,
    environment variables or random generators. Of a large `np.memmap` or a table in memory, it compares a sample.
    Another minor version of Python makes another function.

    Args:
        num_workers: Processes to fork, by default one for each core. With 0, `fn` runs in this process.
        mode: As for `Writer`, or "resume". That finishes an interrupted call, in that call's mode. If there is none, it
            opens the dataset that is there, or creates one. In a local folder it waits for a process that is writing
            there, so all ranks of a job can make the call. It raises if other inputs or another function made the data.
        executor: Any `concurrent.futures.Executor`, such as Dask's, to run the work instead of forked processes. Its
            workers need pyloader, and must see `output_dir` at the same path or URL.
        progress: Whether to show a progress bar.
        version: Stands for `fn` when mode="resume" compares two calls. Use it if `fn` holds something that differs
            between runs, such as the rank. Change it whenever the samples change.
        on_error: "raise", or "skip" to leave a failing input out and list it in the result's `skipped`.
    """
    one_of("mode", mode, ("create", "append", "overwrite", "resume"))
    one_of("on_error", on_error, ("raise", "skip"))
    if not callable(fn) or isinstance(inputs, str | bytes) or not (isinstance(inputs, Iterable) or _is_indexed(inputs)):
        raise UsageError("optimize takes a function, and a list or other iterable of its inputs")
    if executor is not None and num_workers is not None:
        raise UsageError("an executor has workers of its own, so num_workers cannot apply")
    count = usable_cores() if num_workers is None else integer("num_workers", num_workers, 0, 4096)
    to = Destination(output_dir, schema, chunk_bytes, compression, metadata, storage_options, durable)
    if isinstance(stored := inputs.source if isinstance(inputs, Mapped) else inputs, NativeDataset):
        to.metadata |= overlap_note(impl_of(stored))
    indexed = _is_indexed(inputs)
    total = len(inputs) if indexed else None  # type: ignore[arg-type]

    call = Call(fn, version, inputs, total, to, forks=count > 0 and executor is None)
    tasks, skips = split_inputs(inputs, indexed=indexed), on_error == "skip"

    transaction = to.begin(mode)
    try:
        with storage_errors(transaction.place):
            work = call.open_work(transaction, mode)
        if work is not None:
            sink, declared = ChunkSink(to.chunk_bytes, to.compression, work), to.declared_type(transaction)
            job = Job(fn, Streams(fn), user_codecs(), declared, sink, transaction.place, skips)
            workers = Workers(job, inputs, count if total is None else min(count, total), executor)
            try:
                with progress_bar(total, " inputs", shown=progress) as bar:
                    kind, finished = _collect(workers.run_tasks(tasks), call, transaction, bar)
                kind = job.declared or kind
                chunks = _assemble(workers, sink, [chunk for done in finished for chunk in done.chunks], kind)
            finally:
                workers.close()
            record = call.record(finished)
            if 0 < record["inputs"] == len(record["skipped"]):
                raise WorkerError(f"fn failed on all {record['inputs']} inputs. The first: {record['skipped'][0][1]}")
            manifest = Manifest(Schema(kind), metadata=to.metadata, made_by=record)
            transaction.commit(manifest, [chunk.entry for chunk in chunks], work)
    except BaseException:
        with contextlib.suppress(OSError):
            call.note_interruption(transaction.staging)
        transaction.close(keep_staging=True)
        raise
    transaction.close()
    if work is None:  # With the folder unlocked, so that ranks compare their inputs side by side.
        assert transaction.old
        call.check_finished(manifest := transaction.old, transaction.place, tasks, skips=skips)
    dataset = Dataset(output_dir, storage_options=storage_options)
    left_out: list[Skipped] = []
    note_skipped(left_out, manifest.made_by.get("skipped", []), sys.maxsize)
    dataset.skipped = left_out
    if left_out:
        print(
            f"pyloader: {transaction.place} lacks {len(left_out)} inputs that failed, which the result lists in "
            f"`skipped`. The first is input {left_out[0]:d}: {left_out[0].reason}",
            file=sys.stderr,
        )
    return dataset


def _is_indexed(inputs: Any) -> bool:
    """A mapping or a pandas object is looped over, since its keys are not positions."""
    kind = type(inputs)
    has_keys = isinstance(inputs, Mapping) or hasattr(kind, "iloc")
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not has_keys


def _collect(
    results: Iterable[tuple[range, Done]], call: Call, transaction: Transaction, bar: Any
) -> tuple[Type, list[Done]]:
    """Notes each task as it finishes. Returns the type of all their samples, and the tasks in order."""
    finished: dict[int, Done] = {}
    histories: dict[int, History] = {}
    kind: Type = Nothing()
    refusal = ""
    try:
        for numbers, done in results:
            finished[numbers.start], histories[numbers.start] = done, done.history
            bar.update(done.inputs)
            if len(done.skipped) < done.inputs:
                with storage_errors(transaction.place):
                    call.note_progress(transaction.staging)
            kind = join(kind, done.history[-1][1]) if done.history else kind
    except TypeMismatch:
        pass  # Found again below, in the order of the inputs and with both samples' names.
    except Refusal as error:
        refusal, start, histories[start] = error.args
    kind = _join_all([step for start in sorted(histories) for step in histories[start]])
    if refusal:
        raise SchemaError(refusal)
    return settle(kind), [finished[start] for start in sorted(finished)]


def _join_all(history: History) -> Type:
    """Raises for a sample whose type does not join the others', and names the first that it is at odds with."""
    kind: Type = Nothing()
    for number, (sample, found) in enumerate(history):
        try:
            kind = join(kind, found)
        except TypeMismatch as mismatch:
            for other, other_kind in history[:number]:
                try:
                    join(other_kind, found)
                except TypeMismatch as direct:
                    raise SchemaError(f"{direct.at(sample)} The type that was expected comes from {other}.") from None
            raise mismatch.at(sample) from None
    return kind


def _runs(parts: list[Staged], chunk_bytes: int) -> Iterator[tuple[list[Staged], int]]:
    """Groups the tasks' chunks into runs that divide into chunks near the size asked for, and says into how many."""
    run: list[Staged] = []
    size = count = 0
    for part in parts:
        if part.entry.rows == 1 and part.entry.decoded >= chunk_bytes:
            yield from [(run, count)] * bool(run)
            yield [part], 1
            run, size = [], 0
            continue
        run.append(part)
        size += part.entry.decoded
        count = 1 if len(run) == 1 else max(1, math.ceil(size / (_NEAR[1] * chunk_bytes)))
        if size >= count * _NEAR[0] * chunk_bytes:
            yield run, count
            run, size = [], 0
    if run:
        yield run, count


def _assemble(workers: Workers, sink: ChunkSink, parts: list[Staged], kind: Type) -> list[Staged]:
    runs = list(_runs(parts, sink.chunk_bytes))
    calls = []
    for number, (run, count) in enumerate(runs):
        if len(run) > 1 or not run[0].has_type(kind):
            calls.append((number, (_recut, sink, run, kind, count)))
    rewritten = dict(workers.run(calls))
    return [chunk for number, (run, _) in enumerate(runs) for chunk in rewritten.get(number, run)]


def _recut(sink: ChunkSink, run: list[Staged], kind: Type, count: int) -> list[Staged]:
    size = sum(part.entry.decoded for part in run) // count + 1
    with storage_errors(sink.staging.place):
        return sink.recut(run, kind, size if count > 1 else max(size, 2 * sink.chunk_bytes))
