"""Gives each task of `optimize` random streams of its own. A forked or unpickled copy would repeat its original's."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pyloader import _core
from pyloader.base.tree import attributes

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Streams:
    """Draws a seed from each global generator, and from each that `function` holds, so that seeding those counts.

    It must be pickled together with the function.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._held = list({id(value): value for value in _held_by(function) if _can_seed(value)}.values())
        self._seeds = [_draw(generator) for generator in self._generators()]

    def _generators(self) -> list[Any]:
        return [random, np.random, torch.default_generator, *self._held]

    def start(self, task: int) -> None:
        for generator, seed in zip(self._generators(), self._seeds, strict=True):
            _seed(generator, _core.derive(seed, task))


def _held_by(function: Any) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values(), *_held_by(function.func))
    elif inspect.ismethod(function):
        yield from (*attributes(function.__self__).values(), *_held_by(function.__func__))
    elif inspect.isfunction(function):
        yield from (*(function.__defaults__ or ()), *function.__globals__.values())
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents
    else:
        yield from attributes(function).values()


def _can_seed(value: Any) -> bool:
    # Not isinstance, which would wake lazy proxies among a module's globals.
    kind = type(value)
    return (
        issubclass(kind, _GENERATORS)
        and kind is not random.SystemRandom
        and (kind is not torch.Generator or value.device.type == "cpu")
    )


def _draw(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return int(generator.random() * 2**53)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif generator is random or isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.seed(divmod(seed, 2**32))
