"""Where the paths of a template lead: to local files, or to URLs, and with which credentials."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyloader import _core
from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.formats.listing import Folder
from pyloader.formats.templates import Template
from pyloader.storage.remote.store import Store
from pyloader.storage.remote.urls import Address, is_url, local_path

_LARGEST_FILE = 1 << 32
_WEB, _BUCKETS = ("http", "https"), ("s3", "gs")


class FileRoot:
    """The folder that a template's literal start names, given the source's folder.

    Attributes:
        below: The template of the full paths of files in that folder. A URL has no credentials in it.
        paths: That of the engine's links. If a local template starts with a value, that may be absolute, or a URL.
        keys: That of the files' names, which do not depend on where the data lies.
    """

    def __init__(self, template: Template, source: Folder | None, storage_options: Mapping[str, Any] | None) -> None:
        """`source` is None if the source's files lie in several folders."""
        self._options, root = storage_options, template.root
        self._buckets: dict[str, Store] = {}
        if is_url(root) and (root.endswith("://") or any("?" in one.before for one in template.placeholders)):
            raise UsageError(
                f"the template of {template.field!r} may fill in a URL's path, and not its host or query. Put whole "
                'URLs in a column, and name that alone, as in "{url}"'
            )
        is_absolute = root.startswith(("/", "~", "file://")) or is_url(root)
        if source is None and not is_absolute:
            raise UsageError(
                f"the template of {template.field!r} is relative to the source's folder, and its files lie in several. "
                "Give the folder that holds them all, or an absolute template; or open them apart, and use concat"
            )
        if is_url(root):
            end, mark, query = template.end.partition("?")
            template = replace(template, end=end)
            self.folder = self._at_url(root + mark + query, source.store if source else None)
        elif source and source.store:
            self.folder = _below(source.store, root, is_absolute, template.field)
        else:
            self.folder = Folder(str(local_path(root) if is_absolute or not source else local_path(source.path) / root))
        self.keys = template.with_root("") if is_absolute else template
        self.below = template.with_root(os.path.join(self.folder.path, ""))
        self.paths = self.below if root or self.folder.store else template
        self.may_download = bool(self.folder.store) or not root

    def _at_url(self, url: str, own: Store | None) -> Folder:
        is_foreign = own and _origin(own.address) != _origin(Address(url))
        store = Store(url, None if is_foreign else self._options)
        store.pin({})
        return Folder(str(store), store)

    def links(self) -> _core.Links:
        return _core.links_to_files(b"" if self.folder.store else os.fsencode(self.folder.path), self._download)

    def _download(self, path: bytes) -> bytes:
        """The engine's threads call it for each file at a URL."""
        store, name = self._locate(os.fsdecode(path))
        # A web store takes its names as parts of a URL, in which a percent sign starts a code.
        escaped = name.replace("%", "%25") if store.address.scheme in _WEB else name
        try:
            return store.read(escaped, bytes, _LARGEST_FILE)
        except DatasetNotFoundError:
            raise CorruptDataError(f"{store.where(name)} is missing (404)") from None

    def _locate(self, url: str) -> tuple[Store, str]:
        if store := self.folder.store:
            name = url[len(self.folder.path) + 1 :]
            if name.startswith("/") or "://" in name or ".." in name.replace("\\", "/").split("/"):
                raise CorruptDataError(f"the path {name.partition('?')[0]!r} leads out of {store}")
            return store, posixpath.normpath(name)
        scheme, _, rest = url.partition("://")
        if scheme.lower() in _WEB:
            return Store(url, self._options), ""
        if scheme not in _BUCKETS:
            raise CorruptDataError(f"{url.partition('?')[0]} is no path, nor a URL with http, https, s3 or gs")
        bucket, _, name = rest.partition("/")
        place = f"{scheme}://{bucket}"
        if place not in self._buckets:
            self._buckets[place] = Store(place, self._options)
        return self._buckets[place], name


def _origin(address: Address) -> tuple[str, str]:
    """Who gets a store's credentials. All buckets of one kind share an endpoint."""
    return address.scheme, "" if address.scheme in _BUCKETS else address.path.partition("/")[0]


def _below(store: Store, root: str, is_absolute: bool, field: str) -> Folder:
    """The folder that a relative path leads to from a store's, with the same credentials."""
    host, _, path = store.address.path.partition("/")
    path = posixpath.normpath(posixpath.join(path, root))
    if is_absolute or path.split("/")[0] == "..":
        raise UsageError(
            f"the source is at a URL, so the template of {field!r} must be a URL, or be relative to {store}. "
            "To read local files, download the manifest"
        )
    inner = store.at(f"{store.address.scheme}://{host}/{'' if path == '.' else path}")
    return Folder(str(inner), inner)
