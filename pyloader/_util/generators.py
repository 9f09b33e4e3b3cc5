"""Finds the random generators that the user's code draws from, and seeds, saves and restores them."""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
import inspect
import json
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pyloader._util.tree import attributes

Generators = dict[str, Any]  # By attribute path, the same in every process. Seeds and saved states depend on the paths.
States = dict[str, Any]

GLOBAL: Generators = {
    "random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.get_state.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_LEAF_TYPES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, types.ModuleType, type)
_ENTRY_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
# The search must not go through a dataset's index of samples: that takes long, and copies a forked worker's memory.
_MAX_SEARCHED_LENGTH = 256
_MAX_OBJECTS = 100_000


def held_by(roots: Mapping[str, Any], *, skip: Any = None, in_code: bool = True) -> Generators:
    """Finds the generators in attributes and containers, and with `in_code` in closures and globals. Runs no code."""
    found: Generators = {}
    seen = {id(value): value for value in (skip, *GLOBAL.values())}
    queue = collections.deque(roots.items())
    in_modules: collections.deque[tuple[str, Any]] = collections.deque()  # Searched last, so direct paths win.
    while (queue or in_modules) and len(seen) < _MAX_OBJECTS:
        path, value = (queue or in_modules).popleft()
        is_function = type(value) is types.FunctionType
        if id(value) in seen or (is_function and not in_code):
            continue
        seen[id(value)] = value
        if _can_seed(value):
            found[path] = value
            continue
        with contextlib.suppress(Exception):  # An empty cell, or an object that refuses to be looked at.
            if is_function:
                in_modules += _with_paths(path, _module_members(value))
            queue += _with_paths(path, _members(value, seen))
    return found


def _with_paths(path: str, members: Iterator[tuple[object, Any]]) -> Iterator[tuple[str, Any]]:
    # isinstance would make a lazy proxy load its object.
    return ((f"{path}.{key}", member) for key, member in members if not issubclass(type(member), _LEAF_TYPES))


def _can_seed(value: Any) -> bool:
    kind = type(value)
    if kind is torch.Generator:
        return bool(value.device.type == "cpu")
    return issubclass(kind, GENERATOR_TYPES) and kind is not random.SystemRandom


def _members(value: Any, seen: dict[int, Any]) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _function_members(value, seen)
        return
    if kind is types.CellType:
        yield "cell", value.cell_contents
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (("self", value.__self__), ("function", getattr(value, "__func__", None)))
    elif issubclass(kind, functools.partial):
        yield from (("function", value.func), ("arguments", value.args), ("keywords", value.keywords))
    elif issubclass(kind, dict) and _is_searched(dict.values(value)):
        yield from ((key if type(key) is str else n, item) for n, (key, item) in enumerate(dict.items(value)))
    elif issubclass(kind, list | tuple) and _is_searched(value):
        yield from enumerate(value)
    if kind.__module__ != "builtins":
        yield from attributes(value).items()
        if id(kind) not in seen:
            seen[id(kind)] = kind
            yield from _class_members(kind)


def _is_searched(members: Any) -> bool:
    if len(members) <= _MAX_SEARCHED_LENGTH:
        return True
    first = next(iter(members))
    return callable(first) or issubclass(type(first), (torch.utils.data.Dataset, *GENERATOR_TYPES))


def _function_members(function: types.FunctionType, seen: dict[int, Any]) -> Iterator[tuple[object, Any]]:
    namespace = function.__globals__
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((name, namespace.get(name)) for name in _names_used(function.__code__))
    if id(namespace) not in seen:
        seen[id(namespace)] = namespace
        yield from ((name, value) for name, value in namespace.copy().items() if _can_seed(value))


def _module_members(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    """What a function may use as `module.member`, in the user's own modules. Libraries would take long to search."""
    names = dict.fromkeys(_names_used(function.__code__))
    modules = [(name, function.__globals__.get(name)) for name in names]
    seen = set()
    for path, module in modules:
        if type(module) is types.ModuleType and id(module) not in seen and _is_user_module(vars(module)):
            seen.add(id(module))
            members = [(f"{path}.{name}", vars(module)[name]) for name in names if name in vars(module)]
            modules += members
            yield from members


def _is_user_module(namespace: dict[str, Any]) -> bool:
    package, file = namespace["__name__"].partition(".")[0], namespace.get("__file__") or ""
    return not (package in sys.stdlib_module_names or package == "pyloader" or "-packages/" in file)


@functools.lru_cache(maxsize=1024)
def _reachable_methods(kind: type) -> list[str]:
    """The members of a class that may be reached when it is used as a dataset, a sampler or a function."""
    names = [name for name in _ENTRY_METHODS if inspect.getattr_static(kind, name, None)]
    for name in names:
        for base in kind.__mro__:
            if type(method := _unwrapped(vars(base).get(name))) is types.FunctionType:
                used = dict.fromkeys(_names_used(method.__code__))
                names += (n for n in used if n not in names and any(n in vars(one) for one in kind.__mro__))
    return names


def _class_members(kind: type) -> Iterator[tuple[object, Any]]:
    for name in _reachable_methods(kind):
        yield from ((f"{name}:{n}", _unwrapped(vars(base).get(name))) for n, base in enumerate(kind.__mro__))


def _unwrapped(member: Any) -> Any:
    return member.__func__ if type(member) in (staticmethod, classmethod) else member


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_used(constant)


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        generator.seed(value if isinstance(generator, random.Random) else divmod(value, 2**32))


def seeder(generator: Any) -> Callable[[int], object]:
    """A faster `seed` for this generator, to call for each sample. Its seeds must be 64 well-mixed bits."""
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    if isinstance(generator, random.Random):
        return generator.seed
    if isinstance(generator, np.random.RandomState):
        return lambda value: generator.seed(value >> 32)
    if type(bits := generator.bit_generator) is not np.random.PCG64:
        return functools.partial(seed, generator)

    def seed_pcg(value: int) -> None:
        words: Any = {"state": value << 64 | value, "inc": value << 1 | 1}
        bits.state = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}

    return seed_pcg


def states_of(generators: Generators) -> States:
    """Each generator's state, in a form that `==` can compare and JSON can store."""
    return {name: _state(generator) for name, generator in generators.items()}


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_new_api = isinstance(generator, np.random.Generator)
    return _without_arrays(generator.bit_generator.state if is_new_api else generator.get_state(legacy=False))


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(member) for key, member in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def restore(generators: Generators, states: States) -> None:
    """Sets each generator that has an entry in `states`, and leaves the others alone."""
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        elif isinstance(generator, random.Random):
            generator.setstate(tuple(tuple(part) if isinstance(part, list) else part for part in state))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def seeded_alike(generator: Any, state: Any) -> bool:
    """Whether a saved state is known to stem from this generator's seed. Only torch's generators remember theirs."""
    if not isinstance(generator, torch.Generator):
        return False
    saved = torch.Generator()
    restore({"saved": saved}, {"saved": state})
    return saved.initial_seed() == generator.initial_seed()


def to_text(value: Any) -> str:
    """Compresses a JSON value into one string, since checkpoint formats take dicts and lists apart."""
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)).decode()


def from_text(text: str) -> Any:
    try:
        return json.loads(zlib.decompress(base64.b64decode(text)))
    except zlib.error as error:
        raise ValueError(error) from None
