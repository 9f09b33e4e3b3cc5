"""WebDataset's tar files. The members of a sample share their path up to the first dot of the file's name."""

from __future__ import annotations

import collections
import gzip
import io
import itertools
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pyloader.errors import CorruptDataError
from pyloader.readers.formats import IMAGE_SUFFIXES
from pyloader.readers.json_lines import parse_json
from pyloader.readers.source import Advance, Options, Report, Sample, SampleSource, decoding, is_stray
from pyloader.readers.text import decompressed
from pyloader.schema.images import open_image

KEY = "__key__"
_INTEGERS, _TEXT, _JSON = (
    ("cls", "cls2", "class", "count", "index", "inx", "id"),
    ("txt", "text", "transcript"),
    ("json", "jsn"),
)
_PICKLED, _TORCH = ("pkl", "pickle", "pyd"), ("pth", "pt")
_LEFT_AS_BYTES = ("ten", "tb", "mp", "msg", "cbor")  # WebDataset decodes these with code that we do not have.
_LARGEST_MEMBER = 1 << 30
_METADATA = re.compile(r"__[^/]*__($|/)")


class _Archive(tarfile.TarFile):
    """It reads on past an end marker, as after `cat`."""

    ends = 0  # The blocks of zeros so far.
    after_end = has_rest = False


class _Whole(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive, or skips it."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            member = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            archive.ends, archive.after_end = archive.ends + 1, True
            raise
        except tarfile.HeaderError as error:
            if not archive.after_end:
                raise ValueError(f"it is cut short or damaged ({error})") from None
            archive.has_rest |= not isinstance(error, tarfile.EmptyHeaderError)  # type: ignore[attr-defined]
            raise
        archive.after_end = False
        return member


class _Member(NamedTuple):
    name: str
    key: str
    field: str
    content: bytes
    archive: int  # It differs between the archives of one file.


class Tars(SampleSource):
    takes = ("allow_pickle", "text")

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        self._spellings: dict[str, set[str]] = collections.defaultdict(set)  # By the field's name in lower case.
        self._told_apart: set[str] = set()  # One sample has two spellings of these.
        self._folded: set[str] = set()
        self.survey()
        self._folded = {name for name, found in self._spellings.items() if len(found) > 1} - self._told_apart
        if self._folded:
            self.survey()

    def samples(self, advance: Advance, *, surveying: bool) -> Iterator[Sample]:
        for path in self.paths:
            earlier: dict[str, frozenset[str]] = {}  # The fields of each key's latest sample.
            kinds: dict[frozenset[str], frozenset[str]] = {}
            members = self._members(path, advance, surveying)
            for (_, key), group in itertools.groupby(members, lambda member: (member.archive, member.key)):
                sample: dict[str, Any] = {KEY: key}
                for name, _, field, content, _ in group:
                    self._spellings[field.lower()].add(field)
                    field = field.lower() if field.lower() in self._folded else field
                    if field in sample:
                        raise CorruptDataError(f"{path}: the member {name!r} comes twice")
                    sample[field] = self._decode(field, content, f"{path}, member {name!r}", surveying)
                lower = [field.lower() for field in sample if field != KEY]
                fields = kinds.setdefault(frozenset(lower), frozenset(lower))
                if len(fields) < len(lower):
                    self._told_apart.update(field for field in fields if lower.count(field) > 1)
                if key in earlier and fields.isdisjoint(earlier[key]):  # Else it is another sample of that name.
                    raise CorruptDataError(
                        f"{path}: the sample {key!r} is split: its member {name!r} is not next to the others. Pack the "
                        "archive in order, as tar --sort=name does"
                    )
                earlier[key] = fields
                yield f"{path}, sample {key!r}", sample

    def _members(self, path: Path, advance: Advance, surveying: bool) -> Iterator[_Member]:
        with (
            decoding(path),
            decompressed(path, advance) as file,
            _Archive.open(fileobj=file, mode="r|", tarinfo=_Whole, ignore_zeros=True) as tar,
        ):
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                name = member.name.removeprefix("./")
                folder, base = posixpath.split(name)
                stem, _, field = base.partition(".")
                if member.isdir():
                    continue
                if not field or is_stray(base) or "__MACOSX" in folder or _METADATA.match(name):
                    None if surveying else self.report.skip("stray file", f"{name} in {path}")
                elif not member.isfile():
                    raise CorruptDataError(
                        f"{path}: {name!r} is a link. Pack it with tar --dereference --hard-dereference"
                    )
                else:
                    content = tar.extractfile(member)
                    assert content
                    yield _Member(name, posixpath.join(folder, stem), field, content.read(), tar.ends)
            if tar.has_rest:
                self.report.notes.append(f"{path} has bytes after an end marker that are no archive. They are skipped")

    def _decode(self, field: str, content: bytes, place: str, surveying: bool) -> Any:
        suffix = field.lower().removesuffix(".gz").rpartition(".")[2]
        with decoding(place):
            if field.lower() == "gz" or field.lower().endswith(".gz"):
                content = _unzipped(content)
            if (
                suffix in _LEFT_AS_BYTES
                and surveying
                and (note := f"the field {field!r} is stored as bytes") not in self.report.notes
            ):
                self.report.notes.append(note)
            if suffix in _TEXT or field in self.options.text:
                return content.decode("utf-8-sig")
            if suffix in _JSON:
                return parse_json(content.decode("utf-8-sig"), place)
            if suffix in _INTEGERS:
                if not content.strip().lstrip(b"-").isdigit():
                    raise ValueError(f"{content[:20]!r} is not an integer. To store it as text, pass --text {field}")
                return int(content)
            if suffix in (*_PICKLED, *_TORCH):
                self.require_pickle(place)
            if surveying:
                return b""
            if f".{suffix}" in IMAGE_SUFFIXES:
                return open_image(content)
            if suffix == "npy":
                return np.load(io.BytesIO(content), allow_pickle=self.options.allow_pickle)
            if suffix == "npz":
                return dict(np.load(io.BytesIO(content), allow_pickle=self.options.allow_pickle))
            if suffix in _TORCH:
                return torch.load(io.BytesIO(content), "cpu", weights_only=False)
            return self.unpickle(content, place) if suffix in _PICKLED else content


def _unzipped(content: bytes) -> bytes:
    whole = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        while whole.write(file.read(1 << 20)):
            if whole.tell() > _LARGEST_MEMBER:
                raise ValueError(f"it decompresses to more than {_LARGEST_MEMBER} bytes")
    return whole.getvalue()
