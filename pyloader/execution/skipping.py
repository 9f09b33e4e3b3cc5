"""The rows that gave way to fillers under on_error="skip"."""

from __future__ import annotations

from pyloader.errors import CorruptDataError

SkippedRows = list[tuple[int, str]]  # One batch's: each index, and why.


class Skipped(int):
    """A sample's index, with the `reason` why it was skipped."""

    reason = ""

    @property
    def index(self) -> int:
        return int(self)

    def __repr__(self) -> str:
        return f"Skipped({self.reason!r})"


def note_skipped(skipped: list[Skipped], rows: SkippedRows, max_errors: int) -> None:
    """A sample counts once, in however many epochs it comes."""
    known: set[int] = set(skipped)
    for index, reason in rows:
        if index not in known:
            known.add(index)
            if len(skipped) == max_errors:
                raise CorruptDataError(
                    f"more samples are bad than max_errors={max_errors} allows. The last is {reason}"
                )
            skipped.append(Skipped(index))
            skipped[-1].reason = reason
