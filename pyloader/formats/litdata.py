"""Folders written by litdata. Its format changes from release to release, so its own reader decodes the chunks."""

from __future__ import annotations

import inspect
import json
import shutil
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pyloader.errors import SchemaError, UsageError
from pyloader.formats.base import Advance, Samples, decoding
from pyloader.formats.mds import INDEX_NAME, ShardedFormat, counted_parts, index_in, inside
from pyloader.formats.text_files import decompressed
from pyloader.media.image_files import open_image

# Kept as the files that they are, and not decoded.
_AS_FILES: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("jpeg", "image"), open_image),
    "jpeg_array": lambda data: list(map(open_image, counted_parts(data))),
    **dict.fromkeys(("video", "audio", "nifti", "mesh", "pdf", "tifffile", "file"), bytes),
}
_WITHOUT_CODE = {
    *("str", "text", "bool", "int", "float", "bytes", "pil", "json"),
    *("numpy", "no_header_numpy", "tensor", "no_header_tensor"),
    *_AS_FILES,
}
_PLAIN_CONTAINERS = (None, "builtins.dict", "builtins.list", "builtins.tuple", "collections.OrderedDict")


class LitdataFormat(ShardedFormat):
    name = "litdata"
    index_keys = ("chunks", "config")

    def prepare(self) -> None:
        self.total, self._has_json = 0, False
        self._indexes = [(folder, self._checked_index(index_in(folder))) for folder in self.paths]
        if self.options.text or self._has_json:
            self.survey()

    def _checked_index(self, path: Path) -> Any:
        with decoding(path):
            index = json.loads(path.read_bytes())
            config = index["config"]
            self.total += sum(int(chunk["chunk_size"]) for chunk in index["chunks"])
            loader, formats = config.get("item_loader") or "PyTreeLoader", config["data_format"] or []
            if config.get("encryption") or loader not in ("PyTreeLoader", "TokensLoader"):
                raise SchemaError(
                    f"{path} is encrypted, or needs the item loader {loader}. Read it with litdata, into a Writer"
                )
            for form in formats:
                name, _, subtype = form.partition(":")  # litdata prefers a serializer that the subtype names.
                if name not in _WITHOUT_CODE or subtype in ("pickle", "graph"):
                    self.require_pickle(f"a field of {path} ({form})")
            if config.get("data_spec"):
                self._check_containers(json.loads(config["data_spec"])[1], path)
        self._has_json |= "json" in formats
        return index

    def _check_containers(self, spec: dict[str, Any], path: Path) -> None:
        """Treats any but plain containers as pickles, since litdata imports the modules that the data names."""
        if spec["type"] not in _PLAIN_CONTAINERS:
            self.require_pickle(f"the container {spec['type']} in {path}")
        for child in spec["children_spec"]:
            self._check_containers(child, path)

    def samples(self, advance: Advance, *, surveying: bool) -> Samples:
        try:
            from litdata.streaming import Cache, serializers
        except ImportError as error:
            raise UsageError(f"reading litdata's format needs that library: pip install litdata ({error})") from None

        def serializer(decode: Callable[[bytes], Any]) -> Any:
            methods = {"deserialize": lambda _, data: decode(bytes(data)), "can_serialize": lambda *_: False}
            return type("AsFile", (serializers.BytesSerializer,), methods)()

        options: dict[str, Any] = {"serializers": {name: serializer(decode) for name, decode in _AS_FILES.items()}}
        if "allow_pickle" in inspect.signature(Cache).parameters:  # Before it had this, it always allowed them.
            options["allow_pickle"] = self.options.allow_pickle
        for folder, index, chunk in ((*part, chunk) for part in self._indexes for chunk in part[1]["chunks"]):
            # litdata decompresses beside its chunks, so it gets a scratch folder, with one chunk at a time.
            with tempfile.TemporaryDirectory() as scratch:
                with decoding(folder / INDEX_NAME):
                    path = inside(folder, chunk["filename"])
                with decoding(path):
                    if not path.is_file():
                        raise ValueError("it is missing")
                    shutil.copyfile(path, Path(scratch, path.name))  # It refuses a link out of its folder.
                    alone = {**index, "chunks": [{**chunk, "filename": path.name}]}
                    Path(scratch, INDEX_NAME).write_text(json.dumps(alone))
                    read = (
                        self._documents(path, index["config"]["data_format"][0])
                        if index["config"].get("item_loader") == "TokensLoader"
                        else Cache(scratch, chunk_bytes=1, **options).__getitem__
                    )
                for number in range(chunk["chunk_size"]):
                    with decoding(place := f"{path}, sample {number}"):
                        sample = read(number)
                    yield place, sample
                    advance(1)

    def _documents(self, path: Path, form: str) -> Callable[[int], Any]:
        """litdata reads tokens only in blocks. The chunk still has the offsets of the documents."""
        from litdata.streaming import serializers

        data = path.read_bytes()
        if data.startswith(b"\x28\xb5\x2f\xfd"):
            with decompressed(path) as file:
                data = file.read()
        decoder = serializers.NoHeaderTensorSerializer() if "tensor" in form else serializers.NoHeaderNumpySerializer()
        decoder.setup(form)
        ends = np.frombuffer(data, "<u4", struct.unpack_from("<I", data)[0] + 1, 4)
        if ends[-1] != len(data):
            raise ValueError("its offsets do not add up to its size")
        return lambda number: decoder.deserialize(bytearray(data[ends[number] : ends[number + 1]]))
