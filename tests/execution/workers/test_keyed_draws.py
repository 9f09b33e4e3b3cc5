"""In a `Loader`, a sample's random draws depend on the seed, the epoch and the sample alone."""

import functools
import itertools
import random
import types
import zlib

import numpy as np
import PIL.Image
import pytest
import torch

import pyloader
from pyloader import Loader
from pyloader._util.generators import held_by
from pyloader.transforms import RandomResizedCrop

from order_specification import derive
from own_code import Batched, Calls, draws
from support import write

SIZE = 23
NOISE = np.random.default_rng()


def by_sample(make, clusters):
    """Two epochs' values, from ranks and workers that change at each resume."""
    found, state = [], None
    for ranks, workers, batch_size, steps in clusters:
        for rank in range(ranks):
            options = {"rank": rank, "world_size": ranks, "num_workers": workers, "device": "cpu"}
            loader = make(batch_size, shuffle=True, seed=4, index_key="index", mask_key="real", **options)
            if state:
                loader.load_state_dict(state)
            epoch = loader.epoch
            for batch in itertools.islice(loader, steps):
                rows = zip(batch["index"].tolist(), batch["x"].flatten(1).tolist(), batch["real"], strict=True)
                found += [((epoch, index), row) for index, row, real in rows if real]
        state = loader.state_dict()
    assert len(found) == 2 * SIZE
    return dict(found)


def check(make):
    unbroken = by_sample(make, [(1, 1, 5, None)] * 2)
    assert by_sample(make, [(2, 2, 3, 2), (3, 1, 2, None), (1, 3, 4, 1), (2, 1, 7, None)]) == unbroken
    return unbroken


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        v2 = pytest.importorskip("torchvision.transforms.v2")
        albumentations = pytest.importorskip("albumentations")
        self.pixels = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
        self.theirs = v2.Compose([v2.RandomResizedCrop(16), v2.ColorJitter(0.4, 0.4), v2.PILToTensor()])
        one_of = albumentations.OneOf(
            [albumentations.GaussNoise(p=1), albumentations.RandomBrightnessContrast(p=1)], p=1
        )
        self.others = albumentations.Compose([albumentations.RandomCrop(30, 30), albumentations.Rotate(p=1), one_of])

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        pixels = self.others(image=np.roll(self.pixels, random.randrange(40), 0))["image"]
        return {"x": self.theirs(PIL.Image.fromarray(pixels))}


@pytest.mark.slow
def test_torchvision_albumentations_and_random():
    found = check(lambda *arguments, **options: Loader(Augmented(), *arguments, **options))
    assert len(set(map(tuple, found.values()))) == 2 * SIZE


class Holder:
    shared = random.Random()

    def __init__(self):
        self.deep = {"a": [functools.partial(torch.rand, 1, generator=torch.Generator())]}
        self.old, self.philox, self.bound = (
            np.random.RandomState(),
            np.random.Generator(np.random.Philox()),
            random.Random().random,
        )
        self.deep["a"][0].keywords["generator"].seed()

    def helper(self):
        return self.shared.random(), NOISE.random()

    def __call__(self, _):
        held = [self.deep["a"][0]().item(), self.old.rand(), self.philox.random(), self.bound(), *self.helper()]
        return torch.tensor(
            [*draws(0)["draws"], *held, pyloader.rng().random(), pyloader.rng().random()], dtype=torch.float64
        )


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8))
    return write(tmp_path_factory.mktemp("stored"), ({"x": i, "image": image} for i in range(SIZE)), compression="lz4")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["dataset", "random_split", "map", "transforms"])
def test_every_generator_is_keyed(stored, route):
    def make(*arguments, **options):
        holder = Holder()
        if route == "transforms":
            return Loader(stored, *arguments, columns=["x"], transforms={"x": holder}, **options)
        dataset = stored.map(lambda _: {"x": holder(0)}) if route == "map" else Calls(SIZE, lambda _: {"x": holder(0)})
        dataset = torch.utils.data.Subset(dataset, range(SIZE)) if route == "random_split" else dataset
        return Loader(dataset, *arguments, **options)

    numbers = np.array(list(check(make).values()))
    assert len(np.unique(numbers)) == numbers.size and abs(numbers.mean() - 0.5) < 0.05
    assert np.abs(np.corrcoef(numbers.T) - np.eye(11)).max() < 0.6
    before = torch.get_rng_state()
    without = np.array(list(by_sample(make, [(1, 0, 5, None)] * 2).values()))
    assert np.array_equal(without[:, -2:], numbers[:, -2:]) and not torch.equal(torch.get_rng_state(), before)


def test_native_steps_draw_the_same_in_workers(stored):
    def pixels(**options):
        loader = Loader(stored, 5, shuffle=True, transforms={"image": [RandomResizedCrop(8), torch.neg]}, **options)
        return torch.cat([batch["image"] for _ in range(2) for batch in loader])

    assert torch.equal(pixels(num_workers=2, persistent_workers=True), pixels())
    assert len(pixels().unique(dim=0)) > SIZE


def test_what_takes_a_whole_batch_is_keyed_to_the_batch():
    def numbers(workers, skip=0):
        dataset = Batched(SIZE, lambda _: random.random())
        options = {"collate_fn": lambda rows: (rows, random.random()), "num_workers": workers, "device": "cpu"}
        loader = Loader(dataset, 5, batch_transforms=[lambda batch: (*batch, pyloader.rng().random())], **options)
        loader.load_state_dict({**loader.state_dict(), "position": 5 * skip})
        return list(loader)

    found = numbers(1)
    assert (
        found == numbers(2) and found[2:] == numbers(2, skip=2) and [rows[0][1] for rows, *_ in found] == [5] * 4 + [3]
    )
    assert len({number for rows, *more in found for number in (rows[0][0], *more)}) == 15


def test_outside_a_loader_rng_is_a_new_generator():
    list(Loader(Calls(2, lambda _: pyloader.rng().random()), 1, depth=0))
    assert pyloader.rng() is not pyloader.rng() and pyloader.rng().random() != pyloader.rng().random()


def test_the_search_for_generators_runs_no_code_and_leaves_long_lists_alone():
    class Touchy:
        def __getattr__(self, name):
            raise SystemExit

    generator, loop = random.Random(), []
    loop += [loop, Touchy(), {"index": [(n, random.Random()) for n in range(300)]}, {"found": generator}]
    assert held_by({"root": loop}) == {"root.3.found": generator}
    assert len(held_by({"root": [Calls(1, random.Random().random) for _ in range(300)]})) == 300


def test_a_generator_in_a_module_of_the_users_is_keyed(monkeypatch):
    source = "import random\nGENERATOR, _own = random.Random(0), random.Random(1)\ndef jitter(): return _own.random()"
    exec(source, vars(module := types.ModuleType("jitters")))
    monkeypatch.setitem(globals(), "jitters", module)

    def load(_):
        return jitters.GENERATOR.random(), jitters.jitter()  # noqa: F821

    def numbers(workers):
        loader = Loader(Calls(4, load), 2, num_workers=workers, device="cpu")
        return torch.cat([torch.cat(batch) for _ in range(2) for batch in loader]).tolist()

    assert numbers(1) == numbers(2) and len(set(numbers(2))) == 16


def test_the_keys_are_as_the_format_page_says():
    """A job that resumes under a later release must see the same draws."""
    dataset = Calls(3, lambda _: (pyloader.rng().random(), random.random(), np.random.rand(), torch.rand(())))
    (batch,) = Loader(dataset, 3, seed=7, num_workers=1, device="cpu")
    key = derive(derive(derive(7, 0), 2**32), 2)
    seeds = {name: derive(key, 2**41 + zlib.crc32(name.encode())) for name in ("random", "numpy", "torch")}
    assert [column[2].item() for column in batch] == [
        np.random.default_rng(derive(key, 2**40)).random(),
        random.Random(seeds["random"]).random(),
        np.random.RandomState(seeds["numpy"] >> 32).rand(),
        torch.rand((), generator=torch.Generator().manual_seed(seeds["torch"])).item(),
    ]
