"""What a user asks of `Dataset`, and of `pyloader convert`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pyloader.errors import UsageError

URL_OPTIONS = ("cache_dir", "cache_bytes", "storage_options")
# A format may leave `columns` to `Dataset`.
_FOR_ALL_DATA = (
    *("verify", "memory_bytes", "columns", "text", "typed", "in_paths"),
    *("columns_are_a_hint", "indexes_anew", "given"),
)


@dataclass(frozen=True)
class OpenOptions:
    """The arguments of `Dataset`, and some that only our own callers set."""

    cache_dir: Path | None = None
    cache_bytes: int | None = None
    storage_options: Mapping[str, Any] | None = None
    columns: Sequence[str] | None = None
    access: str = "auto"
    verify: bool = True
    memory_bytes: int = 512 * 10**6
    split: str | None = None
    partitioning: str | None = None
    merge: Mapping[str, Sequence[str]] | None = None
    classes: Sequence[str] | None = None
    text: Sequence[str] = ()  # The columns that `types` calls text, which CSV and JSON then keep so.
    typed: Sequence[str] = ()  # The fields that `types` names. `video` or `audio` picks among a folder's media.
    in_paths: Sequence[str] = ()  # The columns that templates name.
    columns_are_a_hint: bool = False  # As from a loader, which picks its fields from any dataset.
    indexes_anew: bool = False  # Whether to scan the data even if it has an index.
    given: Mapping[str, Any] | None = None  # The user's arguments that a call in an error's advice must keep.

    def allow(self, what: str, *names: str) -> None:
        """Refuses any option that is set, and is not among these or those that apply to all data."""
        allowed = {*names, *_FOR_ALL_DATA}
        for option in fields(self):
            if option.name not in allowed and getattr(self, option.name) != option.default:
                raise UsageError(f"{option.name} cannot apply to {what}")

    @property
    def only_columns(self) -> Sequence[str] | None:
        """The columns that the user has chosen, for data in which unread columns cost nothing."""
        return None if self.columns_are_a_hint else self.columns


@dataclass(frozen=True)
class ConvertOptions:
    """Each is a flag of `pyloader convert`."""

    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    extra_rows: str | None = None
    decimal: str | None = None
    no_quotes: bool = False
    quotes: bool = False
    missing: Collection[str] = ()
    text: Collection[str] = ()
    in_paths: Collection[str] = ()  # No flag: the columns that templates name, whose spelling matters.
    columns: Collection[str] = ()
    classes: Collection[str] | None = None
    records: str | None = None
    allow_pickle: bool = False
    shuffle: bool = False
    on_error: str | None = None
    merge: Mapping[str, Sequence[str]] = field(default_factory=dict)
