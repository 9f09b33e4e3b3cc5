"""Our own format: a folder or a URL with a manifest. `chunk_files` reads its chunks."""

from __future__ import annotations

import re
from pathlib import Path

from pyloader.errors import DatasetNotFoundError
from pyloader.formats.base import Format
from pyloader.formats.chunk_files import CompressedFolder, MappedFolder, Remote
from pyloader.formats.listing import Folder, Listing
from pyloader.formats.options import URL_OPTIONS, OpenOptions
from pyloader.formats.provider import ChunkProvider
from pyloader.storage.manifest import read_manifest
from pyloader.storage.remote.chunks import fetch_manifest

_CHUNK = re.compile(r"(?:^|/)chunk-[0-9a-f]{6,}-[0-9a-f]{12,}\.arrow$")


class NativeFormat(Format):
    name = "pyloader"
    converts = False

    @classmethod
    def open_without_listing(cls, folder: Folder, options: OpenOptions) -> ChunkProvider | None:
        path, verify, access = Path(folder.path), options.verify, options.access
        try:
            manifest = fetch_manifest(folder.store) if folder.store else read_manifest(path)
        except DatasetNotFoundError:
            return None
        if folder.store:
            options.allow("a dataset in our own format", *URL_OPTIONS, "access")
            return Remote(
                folder.store, manifest, verify, access, options.memory_bytes, options.cache_dir, options.cache_bytes
            )
        options.allow("a local dataset in our own format", "access")
        if manifest.compressed:
            return CompressedFolder(path, manifest, verify, access, options.memory_bytes)
        return MappedFolder(path, manifest, verify, access)


def has_chunks(listing: Listing) -> bool:
    """Whether a local folder has our chunks. They are Arrow files, but only a manifest says which were published."""
    return not listing.is_remote and any(_CHUNK.search(entry.name) for entry in listing.visible)
