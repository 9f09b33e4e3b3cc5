"""What the folder meta of a LeRobot dataset says: its episodes, their files, its cameras and its tasks."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pyloader._util.arrow import pa, pq
from pyloader._util.forks import without_forks
from pyloader.errors import CorruptDataError, FormatVersionError, PyloaderError
from pyloader.formats import foreign_tables
from pyloader.formats.templates import Template

INFO = "meta/info.json"


class Span(NamedTuple):
    """Where an episode lies in a camera's videos, in seconds from the start of that file."""

    file: str
    start: float = 0
    end: float = math.inf


class Episode(NamedTuple):
    length: int
    data_file: str
    spans: dict[str, Span]  # For each camera.


class Metadata:
    """It keeps a few values for each episode, and none for a frame.

    Attributes:
        sizes: The width and height of each camera, whether its frames are in videos or in the rows.
        videos: The cameras whose frames are in videos.
        texts: For `task`, and for `subtask` if there are any, the text of each index.
        files: Those that it was read from.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.files = folder, list[str]()
        with self._reading(INFO) as path:
            self.info = info = json.loads(path.read_bytes())
            version = str(info["codebase_version"])
            if not version.startswith(("v2.", "v3.")):
                raise FormatVersionError(f"{path} is of LeRobot's format {version}. Convert it to v2.1 or v3 there")
            self.is_v3, self.fps = version.startswith("v3."), float(info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"its fps is {self.fps}")
            features = info["features"]
            self.sizes = {name: _size_of(one) for name, one in features.items() if one["dtype"] in ("video", "image")}
            self.videos = [name for name in self.sizes if features[name]["dtype"] == "video"]
            self._chunk_size = max(1, int(info.get("chunks_size", 1000)))
            self._data = _parse(info, "data_path")
            self._video = _parse(info, "video_path") if self.videos else self._data
        self.episodes: dict[int, Episode] = {}
        self.texts: dict[str, dict[int, str]] = {}
        self._read_v3() if self.is_v3 else self._read_v2()

    @contextlib.contextmanager
    def _reading(self, name: str | Path) -> Iterator[Path]:
        self.files.append(path := os.path.join(self.folder, name))
        with foreign_tables.reading(path):
            try:
                yield Path(path)
            except (LookupError, TypeError, AttributeError, OverflowError) as error:
                raise CorruptDataError(f"{path} is not as LeRobot writes it: {error!r}") from None

    def _read_v2(self) -> None:
        with self._reading("meta/episodes.jsonl") as path:
            for row in _json_lines(path):
                number = row["episode_index"]
                values = {"episode_index": number, "episode_chunk": number // self._chunk_size}
                spans = {name: Span(self._path(self._video, video_key=name, **values)) for name in self.videos}
                self._add(row, self._path(self._data, **values), spans)
        with self._reading("meta/tasks.jsonl") as path:
            self.texts["task"] = {int(row["task_index"]): str(row["task"]) for row in _json_lines(path)}

    def _read_v3(self) -> None:
        path_of = functools.cache(self._path)  # Many episodes share a file.

        def file_of(row: Mapping[str, Any], template: Template, prefix: str, **values: str) -> str:
            numbers = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
            return path_of(template, **numbers, **values)

        def span_of(row: Mapping[str, Any], name: str) -> Span:
            start, end = (float(row[f"videos/{name}/{side}_timestamp"]) for side in ("from", "to"))
            return Span(file_of(row, self._video, f"videos/{name}", video_key=name), start, end)

        for file in sorted(Path(self.folder).glob("meta/episodes/*/*.parquet")):
            with self._reading(file) as path:
                for row in _table(path).to_pylist():
                    self._add(row, file_of(row, self._data, "data"), {name: span_of(row, name) for name in self.videos})
        for field in ("task", "subtask"):
            name = f"meta/{field}s.parquet"
            if field == "task" or ("subtask_index" in self.info["features"] and Path(self.folder, name).exists()):
                with self._reading(name) as path:
                    table = _table(path)  # The texts are a DataFrame's index, which may have no name.
                    texts = table[field if field in table.column_names else "__index_level_0__"].to_pylist()
                    self.texts[field] = dict(zip(table[f"{field}_index"].to_pylist(), map(str, texts), strict=True))

    def _add(self, row: Mapping[str, Any], data_file: str, spans: dict[str, Span]) -> None:
        if (number := int(row["episode_index"])) in self.episodes or not 0 <= number < 2**63:
            raise ValueError(f"episode {number} is listed twice, or is out of range")
        self.episodes[number] = Episode(int(row["length"]), data_file, spans)

    def _path(self, template: Template, **values: object) -> str:
        """Links are not looked at, since a download cache is made of them."""
        parts = (one.before + str(values[one.column]).zfill(one.digits) for one in template.placeholders)
        name = os.path.normpath("".join(parts) + template.end)
        if name.split("/")[0] in ("", "..") or "\0" in name:
            raise CorruptDataError(f"{self.files[0]} gives the path {name!r}, which leads out of its folder")
        return os.path.join(self.folder, name)


def _parse(info: Mapping[str, Any], key: str) -> Template:
    try:
        return Template.parse(key, info[key])
    except PyloaderError:
        raise ValueError(f"its {key} is {info[key]!r}") from None


def _size_of(feature: Mapping[str, Any]) -> tuple[int, int]:
    """Some datasets list the channels first, with or without saying so in `names`."""
    video = feature.get("info") or {}
    if "video.width" in video:
        return int(video["video.width"]), int(video["video.height"])
    shape = feature["shape"]
    height, width = shape[1:] if shape[0] <= 4 < shape[-1] else shape[:2]
    return int(width), int(height)


def _json_lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from map(json.loads, filter(bytes.strip, file))


def _table(path: Path) -> pa.Table:
    """Without the statistics, which are most of it."""
    with without_forks(), pa.OSFile(os.fsencode(path)) as source:
        file = pq.ParquetFile(source)
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")], use_threads=False)
