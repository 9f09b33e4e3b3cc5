"""What a `Loader` is asked to put in a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyloader.plan.parsing import Sizes, parse_transforms
from pyloader.schema.types import Array
from pyloader.transforms.recordings import FileStep


@dataclass(frozen=True)
class Request:
    columns: Sequence[str] | None
    keep_on_host: Sequence[str]
    index_key: str | None
    mask_key: str | None
    transforms: Mapping[str, Sequence[Any]]
    max_skipped: int | None  # None if a bad row is an error.
    bucket_sizes: Sizes = ()
    # `resolve` finds the rest in the data.
    time_types: Mapping[str, str | None] = field(default_factory=dict)  # numpy's dtype for the times that have steps.
    npy_types: Mapping[str, Array] = field(default_factory=dict)  # For the .npy files that are read in parts.
    source_sizes: Sequence[int] = ()  # The indices of each source of a mix, if `__source__` is wanted.

    @property
    def decoded_files(self) -> list[str]:
        """The fields whose first step decodes video or audio."""
        parsed = parse_transforms(self.transforms, self.bucket_sizes)
        return [name for name, one in parsed.items() if one.steps and isinstance(one.steps[0], FileStep)]
