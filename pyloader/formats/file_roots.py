"""Where the paths of a template lead: to local files, or to URLs, and with which credentials."""

from __future__ import annotations

import os
import posixpath
import urllib.parse
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from pyloader import _core
from pyloader.errors import CorruptDataError, DatasetNotFoundError, UsageError
from pyloader.formats.listing import Folder, StorageOptions
from pyloader.formats.templates import Template
from pyloader.storage.remote.store import Store
from pyloader.storage.remote.urls import Address, is_url, local_path

_LARGEST_FILE = 1 << 32
_WEB, _BUCKETS = ("http", "https"), ("s3", "gs")
_FOR_ANY_HOST = {"timeout", "attempts"}  # The storage options that are never sent.


class FileRoot:
    """The folder that a template's literal start names, given the source's folder.

    Attributes:
        below: The template of the full paths of files in that folder. A URL has no credentials in it.
        paths: That of the engine's links. If a local template starts with a value, that may be absolute, or a URL.
        keys: That of the files' names, which depend neither on where the data lies nor on how the folder is spelled.
        keys_folder: What those names are relative to.
        trusted: The origins to which a local template's values may take the credentials in `storage_options`.
    """

    def __init__(self, template: Template, source: Folder | None, storage_options: StorageOptions) -> None:
        """`source` is None if the source's files lie in several folders, and has no path for a table in memory."""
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
            place = self._at_url(root + mark + query, source.store if source else None)
        elif source and source.store:
            place = _below(source.store, root, is_absolute, template.field)
        else:
            place = Folder(str(local_path(root) if is_absolute or not source else local_path(source.path) / root))
        # Links are followed now, so that a repointed one cannot pair these rows with other files.
        self.folder = place if place.store else Folder(os.path.realpath(place.path))
        inside = _way_down(source, place) if source and source.path else None
        self.keys = template.with_root(inside or "")
        self.keys_folder = os.path.realpath(source.path if source and inside else place.path)
        self.below = template.with_root(os.path.join(self.folder.path, ""))
        self.paths = self.below if root or self.folder.store else template
        self.takes_urls = not root and not self.folder.store
        self.trusted: Collection[str] = ()

    def _at_url(self, url: str, own: Store | None) -> Folder:
        if own and origin_of(str(own)) != origin_of(url):
            self._options = None
        store = Store(url, self._options)
        store.pin({})
        return Folder(str(store), store)

    @property
    def has_credentials(self) -> bool:
        return bool(set(self._options or ()) - _FOR_ANY_HOST)

    def has(self, name: str) -> bool:
        """Whether there is a file at this path below the folder."""
        if not self.folder.store:
            return os.path.exists(os.path.join(self.folder.path, name))
        try:
            store, name = self._below_store(self.folder.store, name)
            store.stat(_escaped(store, name))
        except (CorruptDataError, DatasetNotFoundError):
            return False
        return True

    def links(self) -> _core.Links:
        return _core.links_to_files(b"" if self.folder.store else os.fsencode(self.folder.path), self._download)

    def _download(self, path: bytes) -> bytes:
        """The engine's threads call it for each file at a URL."""
        url, own = os.fsdecode(path), self.folder.store
        store, name = self._below_store(own, url[len(self.folder.path) + 1 :]) if own else self._anywhere(url)
        try:
            return store.read(_escaped(store, name), bytes, _LARGEST_FILE)
        except DatasetNotFoundError:
            raise CorruptDataError(f"{store.where(name)} is missing (404)") from None

    def _below_store(self, store: Store, value: str) -> tuple[Store, str]:
        """A value may be a path below the store's folder, or the whole URL of a file there."""
        address = Address(value) if is_url(value) else None
        name = str(address).removeprefix(f"{store}/") if address else value
        name = (urllib.parse.unquote(name) if address and address.scheme in _WEB else name).replace("\\", "/")
        if name.startswith("/") or "://" in name or ".." in name.split("/"):
            raise CorruptDataError(f"the path {str(address or value)!r} leads out of {store}")
        return (Store(value, self._options), "") if address and address.query else (store, posixpath.normpath(name))

    def _anywhere(self, url: str) -> tuple[Store, str]:
        scheme, _, rest = url.partition("://")
        if scheme.lower() not in _WEB and scheme not in _BUCKETS:
            raise CorruptDataError(f"{Address(url)} is no path, nor a URL with http, https, s3 or gs")
        if self.has_credentials and origin_of(url) not in self.trusted:
            raise CorruptDataError(f"{Address(url)} is not at a host that storage_options are for")
        if scheme not in _BUCKETS:
            return Store(url.partition("#")[0], self._options), ""
        bucket, _, name = rest.partition("/")
        place = f"{scheme}://{bucket}"
        if place not in self._buckets:
            self._buckets[place] = Store(place, self._options)
        return self._buckets[place], name


def origin_of(url: str) -> str:
    """Who gets a store's credentials. All buckets of one kind share an endpoint."""
    address = Address(url)
    return f"{address.scheme}://{'' if address.scheme in _BUCKETS else address.path.partition('/')[0].lower()}"


def trust(roots: Sequence[FileRoot], named: set[str]) -> None:
    """Lets credentials go to the origins that values name, if templates name those too, or if there is only one."""
    written = {origin_of(root.folder.path) for root in roots if root.folder.store}
    if named - written and len(named | written) > 1:
        raise UsageError(
            f"the rows name URLs at several hosts ({', '.join(sorted(named | written)[:5])}), and each would be sent "
            "your storage_options. Pass only timeout and attempts; or open each host's rows apart, and use concat"
        )
    for root in roots:
        root.trusted = named


def _escaped(store: Store, name: str) -> str:
    """A web store takes its names as parts of a URL, in which a percent sign starts a code."""
    return name.replace("%", "%25") if store.address.scheme in _WEB else name


def _way_down(source: Folder, place: Folder) -> str | None:
    """The folders from the source's to this one, each with its slash. None if it lies elsewhere."""
    if place.store:
        path = posixpath.normpath(place.path) + "/"
        start = posixpath.normpath(source.path) + "/"
        return path.removeprefix(start) if path.startswith(start) else None
    real, parts = os.path.realpath(source.path), Path(os.path.normpath(place.path)).parts
    depths = (depth for depth in range(1, len(parts) + 1) if os.path.realpath(Path(*parts[:depth])) == real)
    depth = next(depths, None)
    return None if depth is None else "".join(f"{part}/" for part in parts[depth:])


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
