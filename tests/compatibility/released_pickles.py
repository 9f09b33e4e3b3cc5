"""The objects in released.pickle, and how the release of format 1 wrote that. Never write it again."""

import pathlib
import pickle
import runpy

import torch

import pyloader
from pyloader import transforms

FILE = pathlib.Path(__file__).with_name("released.pickle")
format_1 = runpy.run_path(str(FILE.with_name("format_1.py")))


def objects():
    plain, zstd = (pyloader.Dataset(format_1["FOLDER"] / name) for name in ("plain", "zstd"))
    loaders = format_1["loaders"](5, seed=7, check_ranks=False)
    steps = {"tokens": transforms.Pad(0, mask_key="mask"), "id": abs}
    return {
        "datasets": [plain, zstd, pyloader.mix([zstd, zstd], [1, 3], length=30), pyloader.pack(zstd, "tokens", 4)],
        "loaders": list(loaders.values()),
        "steps": pyloader.Loader(zstd, 5, transforms=steps, device="cpu", check_ranks=False),
        "workers": pyloader.Loader(zstd, 5, num_workers=1, device="cpu", check_ranks=False),
        "prefetcher": pyloader.prefetch(range(5), "cpu", batch_size=2),
        "ragged": pyloader.Ragged(torch.arange(5), torch.tensor([0, 2, 2, 5])),
    }


class Pickler(pickle.Pickler):
    """Leaves out where the checkout is."""

    def persistent_id(self, value):
        if isinstance(value, str | pathlib.Path) and str(value).startswith(str(FILE.parent)):
            return isinstance(value, str), str(pathlib.Path(value).relative_to(FILE.parent))
        return None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, place):
        is_text, name = place
        return str(FILE.parent / name) if is_text else FILE.parent / name


if __name__ == "__main__":
    with FILE.open("wb") as file:
        Pickler(file).dump(objects())
    torch.save(objects()["ragged"], FILE.with_name("released-ragged.pt"))
