"""WebDataset's tar files. The members of a sample share their path up to the first dot of the file's name."""

from __future__ import annotations

import io
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyloader.convert.json_lines import parse_json
from pyloader.convert.source import Advance, Options, Report, Sample, SampleSource, decoding, is_stray
from pyloader.convert.text import decompressed
from pyloader.errors import CorruptDataError
from pyloader.origins.formats import IMAGE_SUFFIXES
from pyloader.schema.images import open_image

KEY = "__key__"
_INTEGERS, _TEXT, _JSON = (
    ("cls", "cls2", "class", "count", "index", "inx", "id"),
    ("txt", "text", "transcript"),
    ("json", "jsn"),
)
_PICKLED, _TORCH = ("pkl", "pickle", "pyd"), ("pth", "pt")


class _Whole(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise ValueError(f"it is cut short or damaged ({error})") from None


class Tars(SampleSource):
    takes = ("allow_pickle", "text")

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        self.survey()

    def samples(self, advance: Advance, *, surveying: bool) -> Iterator[Sample]:
        for path in self.paths:
            sample: dict[str, Any] = {}
            ended = set()
            for name, key, field, content in self._members(path, advance, surveying):
                if sample and key != sample[KEY]:
                    ended.add(sample[KEY])
                    yield f"{path}, sample {sample[KEY]!r}", sample
                    sample = {}
                if key in ended:
                    raise CorruptDataError(
                        f"{path}: the sample {key!r} is split: its member {name!r} is not next to the others. Pack the "
                        "archive in order, as tar --sort=name does"
                    )
                if field in sample:
                    raise CorruptDataError(f"{path}: the member {name!r} comes twice")
                sample |= {KEY: key, field: self._decode(field, content, f"{path}, member {name!r}", surveying)}
            if sample:
                yield f"{path}, sample {sample[KEY]!r}", sample

    def _members(self, path: Path, advance: Advance, surveying: bool) -> Iterator[tuple[str, str, str, bytes]]:
        with (
            decoding(path),
            decompressed(path, advance) as file,
            tarfile.open(fileobj=file, mode="r|", tarinfo=_Whole) as tar,
        ):
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                name = member.name.removeprefix("./")
                folder, base = posixpath.split(name)
                stem, _, field = base.partition(".")
                if member.isdir():
                    continue
                if not field or is_stray(base) or "__MACOSX" in folder:
                    None if surveying else self.report.skip("stray file", f"{name} in {path}")
                elif not member.isfile():
                    raise CorruptDataError(
                        f"{path}: {name!r} is a link. Pack it with tar --dereference --hard-dereference"
                    )
                else:
                    content = tar.extractfile(member)
                    assert content
                    yield name, posixpath.join(folder, stem), field, content.read()

    def _decode(self, field: str, content: bytes, place: str, surveying: bool) -> Any:
        suffix = field.rpartition(".")[2].lower()
        with decoding(place):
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
            if suffix in _TORCH:
                return torch.load(io.BytesIO(content), "cpu", weights_only=False)
            return self.unpickle(content, place) if suffix in _PICKLED else content
