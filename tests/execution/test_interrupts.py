"""Ctrl-C at any moment, followed by another loop, gives each item once."""

import itertools
import random
import threading

import pytest
import torch
from interrupts import take_all

from pyloader import Loader, prefetch

from support import ids_of, run_python, write

pytestmark = pytest.mark.filterwarnings("error")


def sweep(make, check, most=250):
    """At every point of a short loop, or at a seeded sample of them. Returns how many that were."""
    take_all(make(), [], -1)  # Imports, and whatever else happens only once.
    points = next(n for n in itertools.count(0, 50) if not take_all(make(), [], n))
    numbers = random.Random(0).sample(range(points), min(points, most))
    for number in numbers:
        place = take_all(batches := make(), seen := [], number)
        assert check(seen, batches), f"after an interrupt at {place}"
    for thread in threading.enumerate():
        if thread.name.startswith("pyloader"):
            thread.join(5)
            assert not thread.is_alive()
    return len(numbers)


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_prefetch(depth, batch_size):
    items = [{"id": torch.tensor([i])} for i in range(7)]

    def make():  # With no thread, an interrupt inside a generator would end it, as in a plain loop.
        return prefetch((item for item in items) if depth else iter(items), "cpu", depth=depth, batch_size=batch_size)

    def check(seen, _):
        return [i for batch in seen for i in batch["id"].flatten().tolist()] == list(range(7))

    assert sweep(make, check) >= 150


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write(tmp_path_factory.mktemp("small"), ({"id": i} for i in range(11)), chunk_bytes=30, compression="lz4")


PATHS = {
    "native": {},
    "functions": {"transforms": {"id": abs}},
    "collate_fn": {"collate_fn": torch.utils.data.default_collate},
}


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("path", PATHS)
def test_loader(small, path, depth):
    def make():
        return Loader(small, 3, shuffle=True, device="cpu", depth=depth, after_break="continue", **PATHS[path])

    loader = make()
    first, second = ids_of(loader), ids_of(loader)

    def check(seen, loader):  # An interrupt after the last batch leaves the second loop a whole epoch.
        return (ids_of(seen), loader.epoch) in ((first, 1), (first + second, 2))

    assert sweep(make, check, 120) == 120


@pytest.mark.slow
@pytest.mark.parametrize("depth", [0, 2])
def test_real_signals(records, depth):
    script = """
        import time, torch, pyloader
        from interrupts import take_under_fire
        from support import ids_of
        folder, depth = sys.argv[1], int(sys.argv[2])
        list(pyloader.prefetch(pyloader.Loader(folder, 500, device="cpu"), "cpu"))

        items = iter([torch.tensor(i) for i in range(20_000)])
        seen, count = take_under_fire(pyloader.prefetch(items, "cpu", depth=depth), lambda s: len(s) >= 20_000, 3e-4, 0)
        assert torch.stack(seen).tolist() == list(range(20_000)) and count > 10, count

        for options in ({}, {"transforms": {"id": abs}}):
            plain, loader = (
                pyloader.Loader(folder, 2, shuffle=True, device="cpu", depth=depth, after_break="continue", **options)
                for _ in range(2)
            )
            seen, count = take_under_fire(loader, lambda _: loader.epoch == 10, 3e-4, 1)
            assert ids_of(seen) == [i for _ in range(10) for i in ids_of(plain)] and count > 10, count
    """
    assert not run_python(script, records._provider.name, depth, timeout=60).stderr


@pytest.mark.slow
def test_while_waiting_for_a_slow_generator():
    script = """
        import time, pyloader
        from interrupts import take_under_fire
        list(pyloader.prefetch([0], "cpu"))
        batches = pyloader.prefetch((time.sleep(0.01) or i for i in range(150)), "cpu")
        seen, count = take_under_fire(batches, lambda seen: len(seen) >= 150, 0.003, 0)
        assert seen == list(range(150)) and list(batches) == [] and count > 30, count
    """
    assert not run_python(script).stderr
