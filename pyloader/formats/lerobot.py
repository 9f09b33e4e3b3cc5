"""Recognises a LeRobot folder, finds the files of its rows, and checks them against its metadata."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from pyloader._util.arrow import pa, pc, pq
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.formats import foreign_tables
from pyloader.formats.base import Format
from pyloader.formats.lerobot_metadata import INFO, Metadata
from pyloader.formats.listing import Folder, Listing
from pyloader.formats.npy import NpyFormat
from pyloader.formats.options import OpenOptions
from pyloader.formats.registry import format_of
from pyloader.formats.tables import TablesFormat
from pyloader.formats.webdataset import WebDatasetFormat
from pyloader.storage.manifest import MANIFEST_NAME
from pyloader.storage.remote.urls import is_url, local_path

EPISODE, TIME = "episode_index", "timestamp"


class LeRobotFormat(Format):
    """It is not in the registry: `datasets/robot_frames.py` opens it."""

    name = "lerobot"


def folder_of(source: Any, options: OpenOptions) -> str | None:
    """The source's path if it is a local LeRobot folder, and nothing says to read it in another way."""
    if not isinstance(source, str | os.PathLike) or is_url(source):
        return None
    if options.partitioning or options.in_paths or options.classes is not None:
        return None
    folder, info = local_path(source), None
    with contextlib.suppress(OSError, ValueError):
        info = (folder / INFO).is_file() and json.loads((folder / INFO).read_bytes())
    if not isinstance(info, dict) or "codebase_version" not in info:
        return None
    if options.split and os.path.isdir(folder / options.split):
        return None
    return None if _has_data_on_top(Folder(str(folder)).list("top")) else str(folder)


def _has_data_on_top(listing: Listing) -> bool:
    names = (entry.name for entry in listing.visible if "/" not in entry.name)
    return any(name == MANIFEST_NAME or format_of(name, [TablesFormat, NpyFormat, WebDatasetFormat]) for name in names)


def check_url(listing: Listing, split: str | None) -> None:
    """Refuses a LeRobot folder at a URL. Where its tables would be read without it, as on the Hub, it warns."""
    has_parts = all(map(listing.starting_with, (INFO, "meta/episodes", "data/")))
    if has_parts and not _has_data_on_top(listing):
        advice = f"{listing.name} is a LeRobot dataset, whose videos and tasks are not read at a URL. Download it first"
        if split is None and not listing.is_on_hub:
            raise UsageError(f"{advice}. For its other columns, open {listing.name}/data/*/*.parquet")
        warnings.warn(advice, stacklevel=1)


def data_files(meta: Metadata) -> list[str]:
    """Those that are there. LeRobot reads all of a v3 dataset's, whichever its episodes name."""
    paths = dict.fromkeys(meta.episodes[number].data_file for number in sorted(meta.episodes))
    others = Path(meta.folder).glob("data/*/[!.]*.parquet") if meta.is_v3 else ()
    return [path for path in paths | dict.fromkeys(sorted(map(str, others))) if os.path.isfile(path)]


def files_read(folder: str) -> Listing:
    meta, top = Metadata(folder), Folder(folder)
    videos = {span.file for episode in meta.episodes.values() for span in episode.spans.values()}
    paths = [*meta.files, *data_files(meta), *filter(os.path.isfile, sorted(videos))]
    return Listing(folder, [top.entry(os.path.relpath(path, folder)) for path in paths], top)


def check_split(meta: Metadata, split: str | None) -> None:
    splits = meta.info.get("splits")
    if split is not None and splits != {split: f"0:{len(meta.episodes)}"}:
        raise UsageError(
            f"split={split!r} is not all of {meta.folder}, whose splits are the episodes {splits}. "
            f"Open it whole, and filter by {EPISODE}"
        )


def checked_episodes(meta: Metadata, paths: Sequence[str]) -> list[int]:
    """The episodes that these files have. Each must be whole, and all that they are said to have must be there."""
    if not paths:
        raise DatasetNotFoundError(f"{meta.folder} has the data file of none of its {len(meta.episodes)} episodes")
    rows, files = collections.Counter[int](), dict[int, str]()
    for path in paths:
        counts = _count(path, [EPISODE, *(f"{field}_index" for field in meta.texts)])
        for field, texts in meta.texts.items():
            for index in counts[f"{field}_index"].keys() - texts.keys():
                raise CorruptDataError(f"{path} has the {field}_index {index}, which the metadata does not list")
        rows.update(counts[EPISODE])
        files |= dict.fromkeys(counts[EPISODE], path)
    for number in rows.keys() - meta.episodes.keys():
        raise CorruptDataError(f"{files[number]} has rows of episode {number}, which the metadata does not list")
    present = set(paths)
    for number, episode in meta.episodes.items():
        if rows[number] != episode.length and (rows[number] or episode.data_file in present):
            raise CorruptDataError(
                f"{files.get(number, episode.data_file)}: episode {number} has {rows[number]} rows, and the metadata "
                f"gives it a length of {episode.length}"
            )
    if absent := [one.data_file for number, one in meta.episodes.items() if one.length and number not in rows]:
        warnings.warn(
            f"only {len(rows)} of {len(meta.episodes)} episodes are read, since {absent[0]} is missing", stacklevel=1
        )
    return sorted(rows)


def _count(path: str, columns: list[str]) -> dict[str, collections.Counter[int]]:
    """How often each value is in each of these columns."""
    counts = {name: collections.Counter[int]() for name in columns}
    with foreign_tables.reading(path), without_forks(), pa.OSFile(os.fsencode(path)) as source:
        file = pq.ParquetFile(source)
        types = {field.name: field.type for field in file.schema_arrow}
        for name, allowed in ({TIME: ("float", "double")} | dict.fromkeys(columns, ("int", "uint"))).items():
            if not str(types.get(name)).startswith(allowed):
                raise CorruptDataError(f"{path} has no column {name} of the type {allowed[0]}")
        for batch in file.iter_batches(columns=columns, use_threads=False):
            for name in columns:
                counts[name].update({one["values"]: one["counts"] for one in pc.value_counts(batch[name]).to_pylist()})
    return counts


def warn_of_missing_videos(meta: Metadata, numbers: Collection[int], cameras: Collection[str]) -> None:
    """A data file of v3 may have episodes whose videos were not downloaded."""
    files = {number: [meta.episodes[number].spans[name].file for name in cameras] for number in numbers}
    missing = {path for path in set().union(*files.values()) if not os.path.isfile(path)}
    if lacking := [number for number in numbers if not missing.isdisjoint(files[number])]:
        advice = f'.filter(~pc.field("{EPISODE}").isin({_spelled(lacking)}))'
        warnings.warn(
            f"{min(missing)} is missing, and the frames of {len(lacking)} of {len(numbers)} episodes are bad samples. "
            f"Leave them out with {advice if len(lacking) < len(numbers) else 'columns that do not name that camera'}",
            stacklevel=1,
        )


def _spelled(numbers: Iterable[int]) -> str:
    """A list in Python of these rising numbers, with long runs as ranges."""
    runs: list[range] = []
    for number in numbers:
        runs.append(range(runs.pop().start if runs and runs[-1].stop == number else number, number + 1))
    return f"[{', '.join(f'*{run}' if len(run) > 3 else ', '.join(map(str, run)) for run in runs)}]"
