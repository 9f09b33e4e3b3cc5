"""WebDataset's tars, for tests."""

import io
import tarfile

import numpy as np
import PIL.Image


def picture(number, kind="PNG"):
    pixels = np.random.default_rng(number).integers(0, 256, (6 + number % 3, 8, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))


def shards(folder, count=3, rows=10, label=lambda n: n % 10, members=None):
    members = members or (lambda n: {"png": picture(n), "cls": b"%d" % label(n)}.items())
    folder.mkdir(exist_ok=True)
    for shard in range(count):
        numbers = range(shard * rows, (shard + 1) * rows)
        write_tar(folder / f"{shard:03}.tar", {f"{n:04}.{end}": data for n in numbers for end, data in members(n)})
    return folder


def plain(samples):
    """With pictures and arrays as lists, so that they compare."""
    kinds = (PIL.Image.Image, np.ndarray)
    return [{k: np.array(v).tolist() if isinstance(v, kinds) else v for k, v in one.items()} for one in samples]
