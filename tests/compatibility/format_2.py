"""The samples in the folder format-2, and how it was written. That folder is what users have: never write it again."""

import pathlib

import pyloader

FOLDER = pathlib.Path(__file__).with_name("format-2")
SAMPLES = [{"id": i, "text": None if i % 3 else "é" * i, "tokens": [i] * 40 * i} for i in range(27)]

if __name__ == "__main__":
    for compression in ("zstd", "lz4"):
        with pyloader.Writer(FOLDER / compression, compression=compression) as writer:
            for sample in SAMPLES:
                writer.write(sample)
