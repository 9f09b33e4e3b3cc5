"""The file formats that are opened or converted, and the names by which their files are known."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*PARQUET_SUFFIXES, ".arrow", ".arrows", ".feather", ".ipc")
IMAGE_SUFFIXES = tuple(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif tif tiff webp avif jp2 ppm pgm pbm pnm qoi ico pcx tga".split()  # noqa: SIM905
)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_OUR_CHUNK = re.compile(r"(?:^|/)chunk-[0-9a-f]{6,}-[0-9a-f]{12,}\.arrow$")
_HIDDEN = re.compile(r"(?:^|/)(?:\.|_(?![^/]*=[^/]*/))")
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
    name = stem if last in COMPRESSED_SUFFIXES else stem + last
    return next((form for form, ends in suffixes.items() if name.endswith(ends)), None)


def in_natural_order(names: Iterable[str]) -> list[str]:
    """So that part-2 comes before part-10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(24), name), name))


def data_names(names: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    """Those of these paths that are not hidden; or none, if they are chunks of ours that lack their manifest."""
    found = [name for name in names if name.lower().endswith(suffixes) and not _HIDDEN.search(name)]
    return [] if any(map(_OUR_CHUNK.search, found)) else in_natural_order(found)


def has_images(folders: Iterable[Path]) -> bool:
    """In or below them. It stops at the first."""
    walks = (os.walk(folder) for folder in folders)
    return any(name.lower().endswith(IMAGE_SUFFIXES) for walk in walks for _, _, files in walk for name in files)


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
