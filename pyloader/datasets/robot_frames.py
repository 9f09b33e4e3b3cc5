"""Opens a LeRobot folder as its frames: the rows of its tables, with links to their tasks and their cameras' frames."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pyloader import _core
from pyloader._util import native
from pyloader.datasets.impl import StoredImpl
from pyloader.datasets.manifests import Opened
from pyloader.datasets.reshaped import PathField
from pyloader.formats import lerobot
from pyloader.formats.foreign_tables import fields_holding
from pyloader.formats.lerobot import EPISODE, TIME
from pyloader.formats.lerobot_metadata import Metadata, Span
from pyloader.formats.listing import Folder, Listing
from pyloader.formats.options import OpenOptions
from pyloader.formats.tables import TablesFormat
from pyloader.formats.templates import Template
from pyloader.media.image import Image
from pyloader.schema.types import Text, Type, members

_TOLERANCE = 0.25  # Of the time between two frames. Times are rounded to 32 bits, and starts are sums of such.


@dataclass(frozen=True)
class _Frames:
    spans: Mapping[int, Span]
    size: tuple[int, int]
    fps: float

    @property
    def row_bytes(self) -> int:
        return 3 * self.size[0] * self.size[1]

    def links(self) -> _core.Links:
        files: dict[str, int] = {}
        episodes = [(n, files.setdefault(one.file, len(files)), one.start, one.end) for n, one in self.spans.items()]
        paths = list(map(os.fsencode, files))
        return _core.links_to_frames(native.ffmpeg().library, paths, episodes, self.size, _TOLERANCE / self.fps)


@dataclass(frozen=True)
class _Texts:
    texts: Mapping[int, str]
    row_bytes = 0

    def links(self) -> _core.Links:
        return _core.links_to_texts({str(index): text for index, text in self.texts.items()})


def open_frames(folder: str, options: OpenOptions) -> Opened:
    """The dataset of its tables, the fields that can be shown, and those that are made."""
    options.allow("a LeRobot folder", "split")
    meta = Metadata(folder)
    lerobot.check_split(meta, options.split)
    paths = lerobot.data_files(meta)
    numbers = lerobot.checked_episodes(meta, paths)

    made: dict[str, PathField] = {}
    for name in meta.videos:
        frames = _Frames({n: meta.episodes[n].spans[name] for n in numbers}, meta.sizes[name], meta.fps)
        made[name] = PathField(
            Template.parse(name, f"{{{EPISODE}}}/{{{TIME}}}"), Image(frames.size, "RGB"), values=frames
        )
    for name, texts in meta.texts.items():
        made[name] = PathField(Template.parse(name, f"{{{name}_index}}"), Text(), values=_Texts(texts))
    columns = None
    if options.columns is not None:
        wanted = fields_holding(options.columns, list(meta.info["features"] | made), folder)
        made = {name: one for name, one in made.items() if name in wanted}
        columns = [name for name in wanted if name not in made]
        columns += [column for one in made.values() for column in one.template.columns]
    lerobot.warn_of_missing_videos(meta, numbers, [name for name in meta.videos if name in made])

    files = Listing(folder, [Folder(folder).entry(os.path.relpath(path, folder)) for path in paths])
    provider = TablesFormat.open(files, replace(options, columns=columns or None, split=None))
    provider.metadata = {**provider.metadata, **meta.info}
    inner = StoredImpl(provider)
    fields: dict[str, Type] = dict(members(inner.schema.root) or {})
    for name, size in meta.sizes.items():
        if isinstance(fields.get(name), Image):
            fields[name] = Image(size, "RGB")
    return inner, fields | {name: one.type for name, one in made.items()}, made
