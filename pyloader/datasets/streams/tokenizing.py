"""Turns a group's texts into tokens, with one call of the tokenizer."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from pyloader._util.checksums import checksum
from pyloader.datasets.streams.steps import Item, Step, StepContext
from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.storage.manifest import digest

TOKENS = "input_ids"
_PROBE = " Two  Words, don't\n\t1234567 Ünïcode ﬁ 漢字 🙂"  # Its tokens show how text is normalised and split.


class Tokenize(Step):
    where = "native"

    def __init__(self, tokenizer: Any, column: str) -> None:
        self._column, self._fast = column, _own_copy(tokenizer)
        self._tokenizer = self._fast or tokenizer
        if not self._fast and not (callable(tokenizer) and hasattr(tokenizer, "get_vocab")):
            raise UsageError(
                "tokenize takes a tokenizers.Tokenizer, a tokenizer of transformers or the path of a tokenizer.json, "
                f"not {type(tokenizer).__name__}. Use any other in a map that gives {TOKENS!r}"
            )
        self.where = "native" if self._fast else "python"
        self._splits_special = getattr(self._fast, "encode_special_tokens", False)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not self._fast:
            return list(self._tokenizer(texts, add_special_tokens=False, verbose=False)[TOKENS])
        return [encoding.ids for encoding in self._fast.encode_batch_fast(texts, add_special_tokens=False)]

    @functools.cached_property
    def _digest(self) -> str:
        """Not of its JSON, which changes with the library's releases. A batch would start threads before a fork."""
        probe: Any = None
        with contextlib.suppress(Exception):  # A small vocabulary may have no token for the unknown.
            probe = self._tokenizer.encode(_PROBE, add_special_tokens=False)
        tokens = sorted(vocabulary := self._tokenizer.get_vocab())
        return digest(["\n".join(tokens), checksum([*map(vocabulary.get, tokens)]), getattr(probe, "ids", probe)])

    def definition(self) -> Any:
        return ["tokenize", self._column, self._digest]

    def apply(self, items: list[Item], context: StepContext) -> list[Item]:
        items = [item for item in items if self._has_text(item, context)]
        try:
            tokens = self._encode([item.sample[self._column] for item in items]) if items else []
        except Exception:  # Singly, the error names its line.
            results = context.call_each(lambda sample: self._encode([sample[self._column]])[0], items)
            items, tokens = [item for item, _ in results], [ids for _, ids in results]
        others = ({name: value for name, value in item.sample.items() if name != self._column} for item in items)
        return [
            item._replace(sample={**own, TOKENS: ids}) for item, own, ids in zip(items, others, tokens, strict=True)
        ]

    def _has_text(self, item: Item, context: StepContext) -> bool:
        if (text := context.field(item, self._column)) is None:
            return False
        try:
            return str.isascii(text) or bool(text.encode())
        except (TypeError, UnicodeError):
            found = "half of a surrogate pair" if isinstance(text, str) else f"a {type(text).__name__}"
            context.bad(item.record, CorruptDataError(f"{item.place}: {self._column!r} has {found}, which is not text"))
            return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._fast:  # Its pickle leaves this out.
            self._fast.encode_special_tokens = self._splits_special

    def __repr__(self) -> str:
        return f"tokenize({self._column!r})"


def _own_copy(given: Any) -> Any:
    """A `tokenizers.Tokenizer` that neither truncates nor pads, whatever becomes of the user's. Or None."""
    inner = getattr(given, "backend_tokenizer", given)
    is_path = isinstance(given, str | os.PathLike)
    if not is_path and not hasattr(inner, "encode_batch_fast"):
        return None
    if is_path and not os.path.isfile(given):
        raise DatasetNotFoundError(f"{given} is no file. Name a tokenizer.json, or load the tokenizer yourself")
    from tokenizers import Tokenizer

    try:
        own = Tokenizer.from_file(os.fspath(given)) if is_path else Tokenizer.from_str(inner.to_str())
    except Exception as error:
        raise UsageError(f"{given if is_path else 'this tokenizer'} cannot be loaded: {error}") from None
    if getattr(own.model, "dropout", None):
        raise UsageError("this tokenizer has dropout, so a resumed job would get other rows. Set its dropout to None")
    own.no_truncation()
    own.no_padding()
    own.encode_special_tokens = getattr(given, "split_special_tokens", getattr(inner, "encode_special_tokens", False))
    return own
