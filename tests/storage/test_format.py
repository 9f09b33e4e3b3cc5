"""Reads a dataset with nothing but docs/format.md and other people's libraries."""

import hashlib
import json
import struct

import google_crc32c
import numpy as np

from support import write


def test_checksums_and_index_are_as_specified(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 2**31, (100, 1000), dtype=np.int32)
    write(tmp_path, ({"tokens": row, "ids": [1, 2]} for row in tokens))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    checksum = manifest.pop("checksum")
    assert checksum == hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    (entry,) = manifest["chunks"]
    data = (tmp_path / entry["name"]).read_bytes()
    body, tail = data[: entry["index"]], data[entry["index"] :]
    assert (entry["rows"], entry["bytes"], entry["elements"]) == (100, len(data), {"ids": 200})
    assert entry["checksum"] == google_crc32c.value(tail)

    assert struct.unpack_from("<8sQQ", tail) == (b"PYLOADER", 14, 4)
    rows, *_, offset, size = struct.unpack_from("<7Q", tail, 24 + 56)
    assert (rows, body[offset : offset + size]) == (100, tokens.tobytes())
    blocks = [google_crc32c.value(body[start : start + 2**14]) for start in range(0, len(body), 2**14)]
    assert list(struct.unpack_from(f"<{len(blocks)}I", tail, 24 + 4 * 56)) == blocks


def test_identity_follows_content(tmp_path):
    one, same, other = (
        write(tmp_path / name, data) for name, data in zip("abc", ([1, 2], [1, 2], [2, 1]), strict=True)
    )
    assert one.identity == same.identity != other.identity
