"""The file formats that are opened or converted, and the names by which their files are known."""

from __future__ import annotations

import os

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*PARQUET_SUFFIXES, ".arrow", ".arrows", ".feather", ".ipc")
IMAGE_SUFFIXES = tuple(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif tif tiff webp avif jp2 ppm pgm pbm pnm qoi ico pcx tga".split()  # noqa: SIM905
)
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")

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
