"""Markdown for the manual's generated parts, and for the benchmarks' output."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, aligned: bool = False) -> str:
    """`aligned` pads the columns, for a terminal."""
    head, *body = ([cell.replace("|", r"\|") for cell in row] for row in (header, *rows))
    widths = [max(map(len, column)) * aligned for column in zip(head, *body, strict=True)]
    lines = (head, ["-" * (width if aligned else 3) for width in widths], *body)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
