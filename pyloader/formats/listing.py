"""Lists the files that a path, a URL, a pattern or a list of them names. It knows no format."""

from __future__ import annotations

import bisect
import errno
import functools
import glob
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pyloader.errors import DatasetNotFoundError, StorageError, UsageError
from pyloader.formats.patterns import expand_braces, extension_of, in_natural_order, matches, may_match_below
from pyloader.storage.remote.store import Store
from pyloader.storage.remote.urls import is_url, local_path

StorageOptions = Mapping[str, Any] | None

REQUESTS_AT_ONCE = 32  # To a store, when the files of a listing are opened.
_HIDDEN = re.compile(r"(?:^|/)(?:\.|_(?![^/]*=[^/]*/))")  # But for a partition, such as _day=1.
_STRAYS = ("__macosx", "thumbs.db", "desktop.ini", "lost+found")
_NO_DATA = re.compile(
    r"""
    (?P<documentation>.*\.(md|rst|cff|bib)
        | ((readme|licen[cs]e)([-_]\w+)? | copying | notice | citation | changelog | notes)(\.(txt|html|pdf))?)
    | (?P<checksums>.*\.(crc|md5|sha\d*)(sum)?(\.txt)? | (md5|sha\d*|check)sums?(\.txt)?)
    | (?P<code>.*\.(py|pyc|ipynb|r|rmd|jl|sh|bat|ps1) | requirements\.txt | (make|docker)file)
    | (?P<bookkeeping>.*\.(log|lock|ya?ml|toml) | .*_\$folder\$
        | (dataset_(infos?|dict) | config | schema | sizes | (\w+_)?stats | tokenizer\w*)\.json)
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Entry(NamedTuple):
    """A file, or a local subfolder that the listing has not entered."""

    path: str  # In full. A URL is written without its credentials.
    name: str  # Its path below the listing's root, which is also its name in `store`.
    store: Store | None = None  # None if it is local.
    is_folder: bool = False
    example: str = ""  # If it was not entered since it holds media: the name of one such file below it.

    @property
    def no_data(self) -> str:
        """Why it is known to be no data. A folder is that only if it is hidden: notes/ may hold anything."""
        return no_data(self.name + "/" * self.is_folder)


@dataclass(frozen=True)
class Listing:
    """The entries of a source. That of a folder leaves nothing out, so that each file can be accounted for."""

    name: str  # What errors call the source.
    entries: Sequence[Entry]
    folder: Folder | None = None  # None if the user has named the files.
    by_stars: bool = False  # Whether a pattern has found them, so that the user has not seen each name.
    repeats: Sequence[Entry] = ()  # What was left out as another path to one of the entries.

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def paths(self) -> list[str]:
        return [entry.path for entry in self.entries]

    @property
    def is_remote(self) -> bool:
        return any(entry.store for entry in self.entries[:1])

    @property
    def is_on_hub(self) -> bool:
        return any(entry.store and entry.store.commit for entry in self.entries[:1])

    def folders_above(self) -> set[str]:
        """The paths of all folders that the entries lie below."""
        folders: set[str] = set()
        for path in self.paths:
            while (path := os.path.dirname(path)) and path not in folders:
                folders.add(path)
        return folders

    def in_stores(self) -> list[tuple[Store, str]]:
        """The store of each remote file, and its name there."""
        return [(entry.store, entry.name) for entry in self.entries if entry.store]

    @functools.cached_property
    def visible(self) -> list[Entry]:
        """The entries with no name on their path that starts with a dot or an underscore, as _SUCCESS does."""
        return [entry for entry in self.entries if not _HIDDEN.search(entry.name)]

    @functools.cached_property
    def _by_name(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: entry.name)

    def starting_with(self, start: str) -> list[Entry]:
        """The entries whose names start so, found without a look at the others."""

        def head(entry: Entry) -> str:
            return entry.name[: len(start)]

        entries = self._by_name
        return entries[bisect.bisect_left(entries, start, key=head) : bisect.bisect_right(entries, start, key=head)]

    def only(self, entries: Iterable[Entry]) -> Listing:
        """A listing of these entries, in natural order."""
        by_name = {entry.name: entry for entry in entries}
        return replace(self, entries=[by_name[name] for name in in_natural_order(by_name)])

    def without_repeats(self) -> Listing:
        """Keeps one path to each file that links lead to: its own, if that is listed.

        Links in several places to one file elsewhere all stay. A download cache stores equal files so.
        """
        if self.is_remote:
            return self
        real = functools.cache(os.path.realpath)
        places = {
            entry: os.path.join(real(os.path.dirname(entry.path)), os.path.basename(entry.path))
            for entry in self.entries
        }
        listed, kept = set(places.values()), dict[str, Entry]()
        for entry, place in places.items():
            if os.path.islink(place) and real(place) in listed:
                place = real(place)
            if place not in kept or place == os.path.join(real(entry.path.removesuffix(entry.name)), entry.name):
                kept[place] = entry
        once = set(kept.values())
        repeats = [entry for entry in self.entries if entry not in once]
        return replace(self, entries=[entry for entry in self.entries if entry in once], repeats=repeats)

    def whole_folder(self) -> Listing:
        """A listing whose only entry is the folder itself."""
        assert self.folder
        return replace(self, entries=[Entry(self.folder.path, ".", is_folder=True)])

    def require_files(self) -> None:
        """Raises unless all local entries are regular files. A store tells that when a file is read."""
        for path in [] if self.is_remote else self.paths:
            if os.path.isdir(path) and self.by_stars:
                raise UsageError(
                    f"{path} is a folder, and would be left out. End the pattern in /**/*{extension_of(path)}"
                )
            if os.path.isdir(path):
                raise UsageError(f"{path} is a folder, and a list holds files. To join datasets, use mix or concat")
            if not os.path.isfile(path):
                raise DatasetNotFoundError(f"{path} does not exist, or is not a regular file{_where_it_leads(path)}")


@dataclass(frozen=True)
class Folder:
    """A local folder, or a URL. A store does not tell a file from a folder until one is read."""

    path: str
    store: Store | None = None
    card: Any = None  # The data of a dataset's card on the Hugging Face Hub, or in a clone.
    other_splits: tuple[str, ...] = ()  # If `split` has picked it: the paths of the folders beside it that are splits.

    def entry(self, name: str, *, is_folder: bool = False) -> Entry:
        path = self.store.where(name) if self.store else os.path.join(self.path, name)
        return Entry(path, name, self.store, is_folder)

    def subfolder(self, name: str) -> Folder:
        path = self.entry(name).path
        return Folder(path, self.store and self.store.at(path))

    def list(self, depth: Literal["top", "all"]) -> Listing:
        """Lists the folder itself, or all that lies below it but for hidden local folders."""
        if not self.store:
            return self.list_local(lambda name: depth == "all")
        try:
            return Listing(self.path, [self.entry(name) for name in self.store.names(below=depth == "all")], self)
        except DatasetNotFoundError:
            return Listing(self.path, [], self)

    def list_local(self, enters: Callable[[str], bool]) -> Listing:
        """Lists a local folder, and those below it that `enters` takes by their names and that are not hidden."""
        found = self.walk(lambda name: not is_stray(name.rpartition("/")[2]) and enters(name))
        return Listing(self.path, [*itertools.chain.from_iterable(found)], self)

    def walk(self, enters: Callable[[str], bool]) -> Iterator[Sequence[Entry]]:
        """The entries of each local folder that is entered, in sorted order. It follows links, unless they lead up."""
        waiting: Any = [("", [os.path.realpath(self.path)])]  # Each folder, with the real paths on the way to it.
        while waiting:
            prefix, way = waiting.pop()
            entries, entered = [], []
            for item in _scan(os.path.join(self.path, prefix)):
                name, is_link = prefix + item.name, item.is_symlink()
                is_folder = os.path.isdir(item) if is_link else item.is_dir()
                may_be_folder = is_link and not extension_of(item.name) and not os.path.exists(item)
                if not (is_folder or may_be_folder) or not enters(name):
                    entries.append(Entry(item.path, name, None, is_folder))
                    continue
                real = os.path.realpath(item) if is_link else os.path.join(way[-1], item.name)
                if not any(f"{above}/".startswith(os.path.join(real, "")) for above in way):
                    entered.append((f"{name}/", [*way, real]))
            waiting += reversed(entered)
            yield entries


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda item: item.name)
    except OSError as error:
        folder = folder.rstrip("/")
        raise StorageError(f"cannot list {folder}: {error.strerror}{_where_it_leads(folder)}") from None


def _where_it_leads(path: str) -> str:
    return f". It is a link to {os.readlink(path)}" if os.path.islink(path) else ""


def find(source: Any, storage_options: StorageOptions = None) -> Folder | Listing:
    """The folder that a source names, which is listed only when asked; or else the files that it names."""
    if isinstance(source, list | tuple):
        name = f"{len(source)} files"
        if odd := [one for one in source if not isinstance(one, str | os.PathLike)]:
            raise UsageError(f"a list holds files, not a {type(odd[0]).__name__}. To join datasets, use mix or concat")
        if all(map(is_url, source)):
            return _remote_files(name, source, storage_options)
        if any(map(is_url, source)):
            raise UsageError("a list of files holds paths or URLs, and not both")
        return _local_files(name, [str(local_path(path)) for path in source])
    return _find_at_url(source, storage_options) if is_url(source) else _find_at_path(str(local_path(source)))


def _find_at_path(path: str) -> Folder | Listing:
    try:
        return Folder(path) if stat.S_ISDIR(os.stat(path).st_mode) else _local_files(path, [path])
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):  # As a pattern gives.
            raise StorageError(f"cannot read {path}: {error.strerror}") from None
    matched = _matched(path)  # Braces may be part of a name.
    parts = [matched]
    if not matched and (patterns := expand_braces(path)) != [path]:
        # What braces name must be there, so it is listed even if it is missing.
        parts = [_matched(pattern) or Listing(path, [Entry(pattern, "")]) for pattern in patterns]
    files = _local_files(path, [one for part in parts for one in part.paths])
    repeats = [entry for part in parts for entry in part.repeats]
    return replace(files, by_stars=any(part.by_stars for part in parts), repeats=repeats)


def _matched(pattern: str) -> Listing:
    """The files that an absolute pattern fits. As far as it is a folder's path, as run[1] may be, it is no pattern."""
    if os.path.lexists(pattern):
        return Listing(pattern, [Entry(pattern, "")])
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    rest = pattern[len(root) :].lstrip("/")
    if not glob.has_magic(rest):
        return Listing(pattern, [])

    def enters(name: str) -> bool:
        return name != "lost+found" and may_match_below(name, rest)

    def fits(entry: Entry) -> bool:  # Spark gives folders the names of files. They are refused, and not lost.
        return matches(entry.name, rest) and (not entry.is_folder or bool(extension_of(rest)))

    found = filter(fits, itertools.chain.from_iterable(Folder(root).walk(enters)))
    return Listing(pattern, [], by_stars=True).only(found).without_repeats()


def _local_files(name: str, paths: Sequence[str]) -> Listing:
    root = os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else ""
    return Listing(name, [Entry(path, os.path.relpath(path, root)) for path in paths])


def _find_at_url(url: str, storage_options: StorageOptions) -> Folder | Listing:
    store = Store(url, storage_options)
    if expand_braces(store.address.path) != [store.address.path]:
        path, mark, query = url.partition("?")
        return _remote_files(str(store), [one + mark + query for one in expand_braces(path)], storage_options)
    card, parts = store.pin({}), store.address.path.split("/")
    first_star = next((number for number, part in enumerate(parts) if "*" in part), None)
    if first_star is None:
        return Folder(str(store), store, card)
    root, pattern = f"{store.address.scheme}://{'/'.join(parts[:first_star])}", "/".join(parts[first_star:])
    below = Folder(root, store.at(root)).list("all" if "/" in pattern or pattern == "**" else "top")
    return Listing(str(store), [], by_stars=True).only(one for one in below.entries if matches(one.name, pattern))


def _remote_files(name: str, urls: Sequence[str], storage_options: StorageOptions) -> Listing:
    """Files in one folder share a connection, and those of one repository on the Hub share a commit."""
    stores: dict[str, Store] = {}
    commits: dict[str, str] = {}
    entries = []
    for url in urls:
        path, mark, query = url.partition("?")
        folder, _, file = path.rpartition("/") if path.count("/") > 2 and "::" not in url else (path, "", "")
        key = folder + mark + query
        if key not in stores:
            stores[key] = Store(key, storage_options)
            stores[key].pin(commits)
        entries.append(Entry(stores[key].where(file), file, stores[key]))
    return Listing(name, entries)


def no_data(name: str) -> str:
    """Why a file is known to be no data, by its path below the source. It is empty if the file may be data."""
    if _HIDDEN.search(name) or any(map(is_stray, name.split("/"))):
        return "hidden"
    found = _NO_DATA.fullmatch(name.rpartition("/")[2])
    return found.lastgroup or "" if found else ""


def is_stray(name: str) -> bool:
    """Whether a file or folder of this name was left by an operating system or an editor."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _STRAYS
