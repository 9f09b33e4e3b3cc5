"""Digests of a function and of its inputs, which are the same in every process that runs the same script.

A pickle would not do. It holds file names and line numbers, the order of sets, and which values are shared, while it
holds only the name of a function that can be imported.
"""

from __future__ import annotations

import ast
import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import itertools
import marshal
import os
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyloader._util.generators import GENERATOR_TYPES
from pyloader.datasets.native import NativeDataset

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN = 2  # The last version of marshal that does not record which values are shared.
_DEEPEST = 50
_LARGEST_MAP, _SAMPLES = 64 << 20, 1024  # To read all of a larger mapped file could take as long as the work.
_CLASS_MEMBERS = (types.FunctionType, staticmethod, classmethod, property)
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def of_function(function: Any) -> str:
    """Of its code, and of all that it reads from its closure and its globals. Of libraries, only names count."""
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    package = (inner.__module__ or "").partition(".")[0] if isinstance(inner, types.FunctionType) else ""
    own = "" if package in sys.stdlib_module_names else package
    return hashlib.sha256(_Encoder(own, with_classes=True).encode(function)).hexdigest()[:16]


def of_value(value: Any) -> str:
    return hashlib.sha256(_Encoder().encode(value)).hexdigest()[:16]


def of_input(number: int, value: Any) -> int:
    """These are added up, so that their sum does not depend on how the inputs are cut into tasks."""
    encoded = marshal.dumps(value, _PLAIN) if type(value) in _ATOMS else _Encoder().encode(value)
    return int.from_bytes(hashlib.sha256(b"%d %b" % (number, encoded)).digest()[:16], "little")


class _Encoder:
    def __init__(self, package: str = "", *, with_classes: bool = False) -> None:
        """`package` counts as the user's even if it is installed. Without `with_classes`, a class is its name."""
        self._package, self._with_classes = package, with_classes
        self._known: dict[int, tuple[Any, bytes]] = {}  # The value stays alive, so that its id is not used again.
        self._depth = 0

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _ATOMS or (kind in (list, tuple) and _ATOMS.issuperset(map(type, value))):
            return marshal.dumps(value, _PLAIN)
        if kind is dict and _ATOMS.issuperset(map(type, value.values())) and {str}.issuperset(map(type, value)):
            return b"{" + marshal.dumps(list(value.items()), _PLAIN)
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"
            self._depth += 1
            try:
                digest = _digest(self._pieces(value) if self._depth < _DEEPEST else [pickle.dumps(value, 4)])
            except Exception:  # It cannot be pickled, as a lock, an open file or a connection cannot.
                digest = _digest([_description(value).encode(errors="replace")])
            self._depth -= 1
            self._known[id(value)] = value, b"#" + digest
        return self._known[id(value)][1]

    def _pieces(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind.__name__.encode()
        if kind in (list, tuple):
            yield from map(self.encode, value)
        elif kind in (set, frozenset):
            yield from sorted(map(self.encode, value))
        elif kind in (dict, types.MappingProxyType):
            yield from map(self.encode, itertools.chain.from_iterable(value.items()))
        elif issubclass(kind, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            yield repr((value.dtype, value.shape)).encode()
            if isinstance(value, np.memmap) and value.nbytes > _LARGEST_MAP:
                value = value.flat[:: value.size // _SAMPLES + 1]
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        elif issubclass(kind, torch.Tensor):
            yield repr((value.dtype, value.shape)).encode()
            yield value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        elif kind is memoryview:
            yield value.tobytes()
        elif not issubclass(kind, (*GENERATOR_TYPES, type(os.environ))):  # Each rank and run has its own.
            yield from map(self.encode, self._parts(value))

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            return self._of_function(value)
        if kind is types.CodeType:
            return _of_code(value)
        if issubclass(kind, type):
            return self._of_class(value)
        if issubclass(kind, types.ModuleType):
            return [value.__name__]
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if kind is functools.cached_property:
            return [value.func]
        if issubclass(kind, NativeDataset):
            subclassed = not kind.__module__.startswith("pyloader.")
            own = {name: one for name, one in vars(value).items() if subclassed and not name.startswith("_")}
            return [kind, value.identity, own]
        return self._of_object(value)

    def _of_object(self, value: Any) -> Iterable[Any]:
        """What a pickle would make it from."""
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced, getattr(value, "__wrapped__", None)]
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(value, set | frozenset):
            return [type(value), set(value), state]
        return [type(value), make, arguments, state, list(items or ()), dict(pairs or ())]

    def _is_own(self, module: object, file: object) -> bool:
        package = str(module).partition(".")[0]
        if package == "pyloader" or package in sys.builtin_module_names:
            return False
        return package == self._package or not isinstance(file, str) or not _is_installed(file)

    def _of_class(self, kind: type) -> Iterable[Any]:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if not (self._with_classes and self._is_own(kind.__module__, file)):
            return [kind.__qualname__]
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, _CLASS_MEMBERS) or not (name.startswith("__") or name == "_abc_impl")
        }
        return [kind.__bases__, members]

    def _of_function(self, function: types.FunctionType) -> Iterator[Any]:
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                cells[name] = cell.cell_contents
        if not self._is_own(function.__globals__.get("__name__"), code.co_filename):
            # A library's wrapper holds the user's function, and caches too.
            yield from (function.__module__, function.__qualname__, vars(function).get("__wrapped__", cells))
            yield vars(function).get("registry")  # That of functools.singledispatch.
            return
        yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
        for operation, name, attributes in _names_read(code):
            if operation == "IMPORT_NAME":
                yield self._sources_of(name)
            elif name in (space := cells if operation == "LOAD_DEREF" else function.__globals__):
                yield self._member(space[name], attributes)

    def _member(self, value: Any, attributes: Iterable[str]) -> Any:
        """Of `options.folder`, the other options do not count: they may hold a rank, or the number of epochs."""
        for name in attributes:
            members = getattr(value, "__dict__", {})
            if isinstance(value, types.ModuleType) and not self._is_own(value.__name__, members.get("__file__")):
                break
            if isinstance(value, type) or name not in members:
                break
            value = members[name]
        return value

    def _sources_of(self, module: str) -> dict[str, bytes]:
        """The text of a module that a function imports as it runs, and of the user's modules that this imports."""
        sources: dict[str, bytes] = {}
        waiting = [module]
        while waiting:
            name = waiting.pop()
            if name not in sources and (source := self._source_of(name)) is not None:
                sources[name] = source
                with contextlib.suppress(SyntaxError, ValueError):  # It may be an extension module.
                    waiting += _imported_names(source, name)
        return sources

    def _source_of(self, module: str) -> bytes | None:
        """It is found without importing anything: a module may be imported late because that is costly or unsafe."""
        spec, parts = None, module.split(".")
        for count in range(1, len(parts) + 1):
            folders = list(spec.submodule_search_locations or ()) if spec else sys.path
            spec = importlib.machinery.PathFinder.find_spec(parts[count - 1], folders)
            if count == 1 and spec is None:  # An editable install has a finder of its own.
                with contextlib.suppress(ImportError, ValueError):
                    spec = importlib.util.find_spec(parts[0])
            if spec is None:
                return None
        if spec and spec.has_location and spec.origin and self._is_own(module, spec.origin):
            return Path(spec.origin).read_bytes()
        return None


def _imported_names(source: bytes, module: str) -> Iterator[str]:
    """Some may be no modules. A relative import is tried both from a package and from a module in one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = [module.rsplit(".", up)[0] for up in (node.level - 1, node.level)] if node.level else [""]
            for base in (".".join(filter(None, [parent, node.module])) for parent in parents):
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _digest(pieces: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(b"%d " % len(piece))
        digest.update(piece)
    return digest.digest()


def _description(value: Any) -> str:
    """Without its address. A file that is being written to, as a log is, has no say in the result."""
    with contextlib.suppress(Exception):
        if not (isinstance(value, io.IOBase) and (value.closed or value.writable())):
            return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
    return type(value).__name__


@functools.cache
def _is_installed(file: str) -> bool:
    folders = {"site-packages", "dist-packages"}
    return file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen ")) or bool(folders & set(Path(file).parts))


def _of_code(code: types.CodeType) -> list[Any]:
    """Its instructions, without its name, file, lines or docstring."""
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    constants = [code.co_consts[step.arg or 0] for step in dis.get_instructions(code) if step.opname == "KW_NAMES"]
    steps = [(name, None if name == "KW_NAMES" else argument) for name, argument in steps]
    return [code.co_argcount, code.co_kwonlyargcount, getattr(code, "co_exceptiontable", b""), steps, constants]


def _names_read(code: types.CodeType) -> Iterator[tuple[str, str, list[str]]]:
    """Each global, closed-over or imported name, with the instruction and the attributes that follow it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname in (*_LOADS, "IMPORT_NAME"):
            end = place + 1
            while steps[end].opname in _ATTRIBUTE_LOADS:
                end += 1
            yield step.opname, step.argval, [one.argval for one in steps[place + 1 : end]]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_read(constant)
