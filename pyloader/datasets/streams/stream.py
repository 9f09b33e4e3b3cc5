"""`stream`, and what users do with one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pyloader import _core
from pyloader._util import randomness
from pyloader._util.arguments import paths
from pyloader.datasets.streams.lane import Lanes, Reading
from pyloader.datasets.streams.packing import PackStep
from pyloader.datasets.streams.steps import Filter, Map, Step
from pyloader.datasets.streams.tokenizing import Tokenize
from pyloader.errors import UsageError, add_note
from pyloader.formats.shards.base import Shards
from pyloader.formats.shards.opening import open_shards
from pyloader.sampling.hints import Hint
from pyloader.storage.cancellation import never
from pyloader.storage.manifest import digest


def stream(
    source: Any,
    read: Callable[[Any], Iterable[Any]] | None = None,
    *,
    columns: Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Stream:
    """The samples of shards that are read as they come. Nothing is scanned, counted or stored first.

    Each lane shuffles groups of 128 KB of text, so a shard whose lines are sorted is mixed only with other shards. If
    there are fewer shards than lanes, several lanes take lines from one shard; with a few very large compressed files,
    lower `lanes`.

    Lanes get equal bytes and give equally many rows, so a lane whose bytes make fewer rows starts its next pass sooner.
    With few shards, one corpus' worth of rows can then miss a third of the documents: if only some shards are
    compressed, if they differ much in what a filter keeps, or if `read` takes shards of different sizes that are not
    local files.

    A stream cannot jump ahead, so `set_epoch` may skip a million rows at most. If an epoch's length is no multiple of
    `lanes`, each epoch starts as slowly as a resume, since the ranks get other lanes.

    A state takes about 3 KB. It is refused if the shards' names or sizes, the `columns`, the tokenizer, the packing or
    the epoch's length differ. If a function has changed, the resumed loop raises when it gets other rows. Lists of
    numbers come as a `Ragged`, and packed integers as `int64`.

    Args:
        source: A file, a folder, a pattern or a list of files, local or at a URL. They are JSON Lines or text lines,
            which may be compressed, or Parquet. With `read`, it may be a list of anything.
        read: Takes one shard, and yields its samples: the same ones in the same order, each time. They must be
            picklable. Several calls run at once, on any threads, so they may share no open file. To have damage skipped
            under `on_error="skip"`, raise `CorruptDataError` for it.
        columns: The only columns to keep. Of Parquet, the others are not read.
        storage_options: Credentials and settings for a URL.
    """
    return Stream(open_shards(source, read, None if columns is None else list(paths(columns)), storage_options), ())


class Streamed:
    """A stream, or a mix that has one."""


class Stream(Streamed):
    """What `stream` returns. Each method gives a new one. A loop over it gives its samples in file order."""

    def __init__(self, shards: Shards, steps: Sequence[Step | PackStep]) -> None:
        self.shards, self.steps = shards, steps

    def map(self, fn: Callable[[Any], Any]) -> Stream:
        """Its samples are `fn` of these. Take random draws from `pyloader.rng()`."""
        return self.with_step(Map(fn))

    def filter(self, fn: Callable[[Any], Any]) -> Stream:
        """Only the samples for which `fn` is true."""
        return self.with_step(Filter(fn))

    def tokenize(self, tokenizer: Any, column: str = "text") -> Stream:
        """Replaces `column` by `input_ids`, a list of tokens. It adds no special tokens, and never truncates or pads.

        Args:
            tokenizer: A `tokenizers.Tokenizer`, a tokenizer of transformers, or the path of a `tokenizer.json`.
            column: The field that has the text.
        """
        if self.steps and isinstance(self.steps[-1], Tokenize):
            raise UsageError("a second tokenize would replace the first one's input_ids. Rename those in a map first")
        return self.with_step(Tokenize(tokenizer, column))

    def with_step(self, step: Step | PackStep) -> Stream:
        if isinstance(step, PackStep) and self.packing:
            raise UsageError("this stream is packed already")
        return Stream(self.shards, (*self.steps, step))

    @property
    def packing(self) -> PackStep | None:
        return next((step for step in self.steps if isinstance(step, PackStep)), None)

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the shards' names and sizes, the tokenizer and the packing. A resume state is matched to it."""
        return digest(["stream", self.shards.identity, *filter(None, (step.definition() for step in self.steps))])[:32]

    def __iter__(self) -> Iterator[Any]:
        lanes = Lanes(Reading(self.shards, self.steps, _core.derive(0, 0)), _call_keyed, never)
        hint: Hint | None = lanes.reading.origin
        while hint:
            run = lanes.run(0, hint)
            yield from run.rows
            hint = run.following

    def __repr__(self) -> str:
        return ".".join([f"stream({self.shards.name!r})", *map(repr, self.steps)])


def _call_keyed(place: str, key: int, function: Callable[[Any], Any], sample: Any) -> Any:
    try:
        randomness.key_rng(key)
        return function(sample)
    except Exception as error:
        add_note(error, f"This was raised for {place}.")
        raise
    finally:
        randomness.key_rng(None)
