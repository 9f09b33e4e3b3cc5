"""Gives each sample, and each task of `optimize`, random streams of its own."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pyloader import _core
from pyloader._util import generators

_LABEL = 1 << 40  # Separates the keys derived here from those of the native transforms. See docs/format.md.


class _Current(threading.local):
    key: int | None = None
    generator: np.random.Generator | None = None


_current = _Current()


def rng() -> np.random.Generator:
    """The generator of the sample that is being made. It depends on the seed, the epoch and the sample alone.

    In a `collate_fn`, `__getitems__` or batch transform, it is the batch's. Outside a loader, and in a `DataLoader`
    without `keyed=True`, it is a new one, seeded from numpy's global generator.

    A worker also seeds the generators that your dataset or functions hold, such as Albumentations'. It looks for them
    once, after `worker_init_fn`, in attributes, containers, closures and the globals that your code names, and stops
    after 100,000 objects. It misses a generator that is made later, one that is reached only through a library's
    module, and one in a list of more than 256 plain values.
    """
    if _current.key is None:
        return np.random.default_rng(np.random.randint(2**63))
    if _current.generator is None:
        _current.generator = np.random.default_rng(_core.derive(_current.key, _LABEL))
    return _current.generator


def key_rng(key: int | None) -> None:
    """Sets the key that seeds `rng()` on this thread. None means that no sample is being made."""
    _current.key, _current.generator = key, None


def sample_key() -> int:
    """The random key of the sample that a `Loader` is making on this thread."""
    assert _current.key is not None
    return _current.key


def batch_key(keys: Sequence[int]) -> int:
    return _core.derive(_core.derive(keys[0], keys[-1]), _LABEL + len(keys))


def keying_all(roots: Mapping[str, Any]) -> Callable[[int], None]:
    """Returns a `key_rng` that also seeds the global generators and those that `roots` hold. Only for workers."""
    found = generators.GLOBAL | generators.held_by(roots)
    labels = {path: 2 * _LABEL + zlib.crc32(path.encode(errors="replace")) for path in found}
    seeders = [(generators.seeder(found[path]), label) for path, label in labels.items()]
    derive = _core.derive

    def key_all(key: int) -> None:
        _current.key, _current.generator = key, None
        for seed, label in seeders:
            seed(derive(key, label))

    return key_all


class Streams:
    """Reseeds the global generators, and those that `function` holds, for each task. Else workers would repeat draws.

    The seeds are drawn from those generators, so the user's seeding counts. Pickle this together with the function.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._held = list(generators.held_by({"function": function}).values())
        self._seeds = [_draw_seed(generator) for generator in self._generators()]

    def _generators(self) -> list[Any]:
        return [*generators.GLOBAL.values(), *self._held]

    def start(self, task: int) -> None:
        for generator, seed in zip(self._generators(), self._seeds, strict=True):
            generators.seed(generator, _core.derive(seed, task))


def _draw_seed(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return int(generator.random() * 2**53)
