"""What a user asks of `Dataset`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pyloader.errors import UsageError


@dataclass(frozen=True)
class Options:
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
    columns_are_a_hint: bool = False  # As from a loader, which picks its fields from any dataset.
    indexes_anew: bool = False

    def allow(self, what: str, *names: str) -> None:
        allowed = {
            *names,
            "verify",
            "memory_bytes",
            "columns_are_a_hint",
            "indexes_anew",
            *["columns"] * self.columns_are_a_hint,
        }
        for option in fields(self):
            if option.name not in allowed and getattr(self, option.name) != option.default:
                raise UsageError(f"{option.name} cannot apply to {what}")

    @property
    def only_columns(self) -> Sequence[str] | None:
        """For data of which others cost nothing."""
        return None if self.columns_are_a_hint else self.columns
