"""Writes trees of small data files whose rows carry numbers, and runs the calls that a refusal names."""

import io
import re
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards import write_tar

import pyloader


def content(name, number):
    """A file with one row that has this number, in the format that its name shows. With no suffix, that is Parquet."""
    out, suffix = io.BytesIO(), Path(name).suffix
    if suffix in (".parquet", ".parq", ".c000", ""):
        pq.write_table(pa.table({"id": [number]}), out)
    elif suffix == ".npy":
        np.save(out, np.array([number]))
    elif suffix == ".png":
        PIL.Image.new("RGB", (1, 1), (number, 0, 0)).save(out, "PNG")
    elif suffix == ".bin":
        out.write(np.array([number], "uint16").tobytes())
    else:
        out.write({".csv": f"id,x\n{number},a\n", ".jsonl": f'{{"id": {number}}}\n'}.get(suffix, "junk").encode())
    return out.getvalue()


def put(root, name, number=0):
    """Writes a file; or a link, for a name such as "latest -> v1"."""
    name, _, target = name.partition(" -> ")
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    if target:
        path.symlink_to(target)
    elif name.endswith(".tar"):
        write_tar(path, {f"{number}.cls": b"%d" % number})
    else:
        path.write_bytes(content(name, number))


def tree(root, *names):
    """Each file has its place among the names as its number."""
    for number, name in enumerate(names):
        put(root, name, number)
    return root


def numbers(dataset):
    def number(row):
        if not isinstance(row, dict):
            return int(row)
        value = next(row[key] for key in ("id", "cls", "image", "tokens") if key in row)
        return value.getpixel((0, 0))[0] if isinstance(value, PIL.Image.Image) else int(np.ravel(value)[0])

    return [number(row) for row in dataset]


def refused(source, opener=pyloader.Dataset, **options):
    with pytest.raises(pyloader.PyloaderError) as caught:
        opener(source, **options)
    return str(caught.value)


def readings(message, **options):
    """The numbers that each call in a refusal reads, but for those with `files`."""
    found = []
    for name, arguments in re.findall(r"\b(Dataset|token_files)\((.*)\)", message):
        if "files=" not in arguments:
            source, more = eval(f"(lambda source, **more: (source, more))({arguments})")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                more |= {"dtype": "uint16"} if name == "token_files" else options
                found.append(sorted(numbers(getattr(pyloader, name)(source, **more))))
    return sorted(found)
