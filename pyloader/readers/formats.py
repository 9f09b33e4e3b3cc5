"""The file formats that are opened or converted, and the names by which their files are known."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Sequence

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*PARQUET_SUFFIXES, ".arrow", ".arrows", ".feather", ".ipc")
IMAGE_SUFFIXES = tuple(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif tif tiff webp avif jp2 ppm pgm pbm pnm qoi ico pcx tga".split()  # noqa: SIM905
)
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
SPLIT = re.compile(r"(?<![a-z])(?:train|training|test|testing|val|valid|validation|dev)(?![a-z])")

SUFFIXES = {
    "csv": (".csv", ".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson"),
    "parquet": TABLE_SUFFIXES,
    "npy": (".npy",),
    "webdataset": (".tar", ".tgz"),
    "images": IMAGE_SUFFIXES,
}
# In a folder, these are mostly notes on the data.
LESSER_SUFFIXES: dict[str, tuple[str, ...]] = {"jsonl": (".json",), "csv": (".txt",)}


def format_of(name: str, suffixes: dict[str, tuple[str, ...]] = SUFFIXES) -> str | None:
    stem, last = os.path.splitext(name.lower())
    name = stem if last in _COMPRESSED_SUFFIXES else stem + last
    return next((form for form, ends in suffixes.items() if name.endswith(ends)), None)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """So that part-2 comes before part-10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), name), name))


def warn_of_splits(paths: Sequence[str]) -> None:
    """For files that are about to be joined."""
    rooted = [f"/{path}" for path in paths]
    above = os.path.commonpath(rooted)
    words = [set(SPLIT.findall(os.path.relpath(path, above).lower())) for path in rooted]
    shared = set.intersection(*words)
    examples = {word: path for found, path in zip(words[::-1], paths[::-1], strict=True) for word in found - shared}
    if len(set(examples.values())) > 1:
        named = ", ".join(f"{word} ({examples[word]})" for word in sorted(examples))
        warnings.warn(f"these files are joined, and seem to be of different splits: {named}", stacklevel=1)
