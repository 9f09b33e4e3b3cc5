"""Wrote the folders beside it, with mosaicml-streaming 0.13, whose pins keep it out of the test environment."""

import decimal
from pathlib import Path

import numpy as np
import PIL.Image

COLUMNS = {
    "id": ("int", int),
    "name": ("str", lambda i: "é" * i),
    "blob": ("bytes", bytes),
    "half": ("float16", np.float16),
    "small": ("uint8", np.uint8),
    "fixed": ("ndarray:int32:2,3", lambda i: np.full((2, 3), i, np.int32)),
    "typed": ("ndarray:uint16", lambda i: np.arange(1 + 60 * i, dtype=np.uint16)),
    "free": ("ndarray", lambda i: np.full((1, i + 1), 0.5, np.float32)),
    "cost": ("str_decimal", lambda i: decimal.Decimal(i) / 4),
    "meta": ("json", lambda i: {"n": i, "late": "x"} if i == 5 else {"n": i}),
    **{form: (form, lambda i: PIL.Image.new("L", (8, 8), 40 * i)) for form in ("pil", "png", "jpeg")},
    "views": ("list[png]", lambda i: [PIL.Image.new("L", (1, 1), i)] * (i % 3)),
}
COMPRESSIONS = (None, "zstd:7", "gz", "bz2", "br", "snappy")

if __name__ == "__main__":
    from streaming import MDSWriter

    here, encodings = Path(__file__).parent, {name: encoding for name, (encoding, _) in COLUMNS.items()}
    with MDSWriter(out=str(here / "types"), columns=encodings, size_limit=4000, hashes=["sha1"]) as writer:
        for i in range(6):
            writer.write({name: make(i) for name, (_, make) in COLUMNS.items()})
    for compression in COMPRESSIONS[1:]:
        with MDSWriter(out=str(here / compression[:4]), columns={"id": "int"}, compression=compression) as writer:
            for i in range(6):
                writer.write({"id": i})
    with MDSWriter(out=str(here / "pickled"), columns={"value": "pkl"}) as writer:
        writer.write({"value": [1, 2]})
