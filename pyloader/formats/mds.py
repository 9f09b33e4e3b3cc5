"""Folders of MosaicML Streaming's MDS format."""

from __future__ import annotations

import bz2
import contextlib
import decimal
import functools
import hashlib
import itertools
import json
import pickle
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image

from pyloader._util.arrow import pa
from pyloader.errors import CorruptDataError, SchemaError
from pyloader.formats import splits
from pyloader.formats.base import Advance, Format, Samples, decoding
from pyloader.formats.json_text import parse_json
from pyloader.formats.listing import Listing
from pyloader.media.image_files import open_image

INDEX_NAME = "index.json"
_CODECS = {"zstd": "zstd", "gz": "gzip", "br": "brotli", "snappy": "snappy"}
# An array's header gives its dtype as the bits of an element, plus one of these.
_DTYPES = {bits + n: f"{kind}{bits}" for bits in (8, 16, 32, 64) for n, kind in enumerate(("uint", "int", "float"))}
del _DTYPES[10]

Decode = Callable[[bytes], Any]


class ShardedFormat(Format):
    """A folder of shards that an index.json lists."""

    index_keys: ClassVar[tuple[str, ...]]  # Those that tell its index from another format's.
    reads_folders = True
    takes = ("allow_pickle", "text")
    unit = " samples"

    @classmethod
    def claim_folder(cls, listing: Listing) -> Listing | None:
        """Claims a folder with such an index; or its subfolders of one split, as writers in parallel leave them."""
        if cls._first_index_fits(listing.whole_folder()):
            return listing.whole_folder()
        parts = listing.only(entry for entry in listing.entries if not entry.no_data)
        if (
            all(entry.is_folder for entry in parts.entries)
            and len({splits.label_of(one.name) for one in parts.entries}) == 1
        ):
            with contextlib.suppress(CorruptDataError):  # It is another program's file of that name.
                return parts if cls._first_index_fits(parts) else None
        return None

    @classmethod
    def _first_index_fits(cls, folders: Listing) -> bool:
        for index in filter(Path.is_file, (Path(path, INDEX_NAME) for path in folders.paths)):
            with decoding(index):
                content = json.loads(index.read_bytes())
                return all(key in content for key in cls.index_keys)
        return False


def index_in(folder: Path) -> Path:
    if not (folder / INDEX_NAME).is_file():
        raise CorruptDataError(f"{folder} has no {INDEX_NAME}, unlike the folders beside it. It may be unfinished")
    return folder / INDEX_NAME


def inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"it names the file {name!r}, which is outside its folder")
    return folder / name


def _cut(data: bytes, start: int, sizes: list[int]) -> list[bytes]:
    ends = list(itertools.accumulate(sizes, initial=start))
    if ends[-1] != len(data):
        raise ValueError("its parts do not add up to its size")
    return [data[begin:end] for begin, end in itertools.pairwise(ends)]


def counted_parts(data: bytes) -> list[bytes]:
    """Splits data that holds a count, that many sizes, and then the parts."""
    (count,) = struct.unpack_from("<I", data)
    return _cut(data, 4 + 4 * count, np.frombuffer(data, "<u4", count, 4).tolist())


def _pixels(data: bytes) -> PIL.Image.Image:
    width, height, letters = struct.unpack_from("<3I", data)
    if width * height > 8 * len(data):
        raise ValueError("it is too short for its size")
    return PIL.Image.frombytes(data[12 : 12 + letters].decode(), (width, height), data[12 + letters :])


def _array(dtype: str, shape: str, data: bytes) -> Any:
    """Decodes an array. Its header holds the dtype and the shape, unless the column's encoding does."""
    start = 0
    if not dtype:
        dtype, start = _DTYPES[data[0]], 1
    sizes: Any = shape.split(",")
    if not shape:
        rank, width = data[start] >> 2, 1 << (data[start] & 3)
        sizes, start = np.frombuffer(data, f"<u{width}", rank, start + 1), start + 1 + rank * width
    return np.frombuffer(data, dtype, offset=start).reshape(list(map(int, sizes)))


_PLAIN: dict[str, Decode] = {
    "bytes": bytes,
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: decimal.Decimal(data.decode()),
    "json": lambda data: parse_json(data.decode(), "its JSON"),
    "pil": _pixels,
    "jpeg": open_image,
    "png": open_image,
    **dict.fromkeys(("jpeg_array", "jpegarray"), lambda data: list(map(open_image, counted_parts(data)))),
}


class MdsFormat(ShardedFormat):
    name = "mds"
    index_keys = ("shards",)

    def prepare(self) -> None:
        self._shards: list[tuple[Path, dict[str, Any], list[Decode]]] = []  # Each with its index.
        self.total, names, has_json = 0, set(), False
        for index in map(index_in, self.paths):
            with decoding(index):
                for shard in json.loads(index.read_bytes())["shards"]:
                    if shard["format"] != "mds":
                        raise SchemaError(
                            f"{index} lists shards of the format {shard['format']!r}. Convert those files themselves"
                        )
                    decoder = functools.partial(self._decoder, index)
                    self._shards.append(
                        (index, shard, list(map(decoder, shard["column_names"], shard["column_encodings"])))
                    )
                    self.total += int(shard["samples"])
                    names.add(tuple(shard["column_names"]))
                    has_json |= "json" in shard["column_encodings"]
        if len(names) > 1 or self.options.text or has_json:
            self.survey()

    def _decoder(self, index: Path, column: str, encoding: str) -> Decode:
        name, dtype, shape = [*encoding.split(":"), "", ""][:3]
        if encoding == "pkl":
            self.require_pickle(f"the column {column!r} of {index}")
            return pickle.loads
        if name == "ndarray" and dtype in ("", *_DTYPES.values()):
            return functools.partial(_array, dtype, shape)
        if encoding in _DTYPES.values():
            return lambda data: np.frombuffer(data, encoding).reshape(())[()]
        if encoding in ("list[pil]", "list[jpeg]", "list[png]"):
            return lambda data: list(map(_PLAIN[encoding[5:-1]], counted_parts(data[4:])))
        if encoding not in _PLAIN:
            raise SchemaError(f"the column {column!r} of {index} has the unknown encoding {encoding!r}")
        return _PLAIN[encoding]

    def _content(self, index: Path, shard: dict[str, Any]) -> tuple[Path, bytes]:
        with decoding(index):
            raw = shard["raw_data"]
            path = inside(index.parent, raw["basename"])
            packed = shard.get("zip_data") and not path.exists()
            path = inside(index.parent, shard["zip_data"]["basename"]) if packed else path
        with decoding(path):
            if not path.is_file() or raw["bytes"] >= 2**32:
                raise ValueError("it is missing, or larger than the format allows")
            data, codec = path.read_bytes(), shard["compression"].partition(":")[0] if packed else ""
            if codec == "bz2":
                data = bz2.BZ2Decompressor().decompress(data, raw["bytes"])
            elif packed:
                data = pa.decompress(data, raw["bytes"], _CODECS[codec], asbytes=True)
            hashes = {name: value for name, value in raw["hashes"].items() if name in hashlib.algorithms_guaranteed}
            if len(data) != raw["bytes"] or any(hashlib.new(n, data).hexdigest() != v for n, v in hashes.items()):
                raise ValueError(f"its size or hash is not the one in {INDEX_NAME}")
            if struct.unpack_from("<I", data)[0] != shard["samples"]:
                raise ValueError(f"its samples are not as many as {INDEX_NAME} says")
        return path, data

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        for index, shard, decoders in self._shards:
            path, data = self._content(index, shard)
            with decoding(path):
                ends, fixed = np.frombuffer(data, "<u4", shard["samples"] + 1, 4).tolist(), list(shard["column_sizes"])
                columns = list(zip(shard["column_names"], shard["column_encodings"], decoders, fixed, strict=True))
            varying = sum(not size for size in fixed)
            for number, (begin, end) in enumerate(itertools.pairwise(ends)):
                place, record, sample = f"{path}, sample {number}", data[begin:end], {}
                with decoding(place):
                    sizes = iter(struct.unpack_from(f"<{varying}I", record))
                    parts = _cut(record, 4 * varying, [size or next(sizes) for size in fixed])
                for (name, encoding, decode, _), part in zip(columns, parts, strict=True):
                    with decoding(f"{place}, field {name!r}"):
                        sample[name] = b"" if surveying and encoding != "json" else decode(part)
                yield place, sample
                advance(1)
