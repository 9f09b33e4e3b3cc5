"""Lays a type out as columns, for the native engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from pyloader.errors import SchemaError
from pyloader.schema.codecs import Stored, codec_named
from pyloader.schema.coerce import coerce, coerce_inferred
from pyloader.schema.dtypes import DTYPES, DType
from pyloader.schema.infer import EXACT_IN_FLOAT
from pyloader.schema.media import Media
from pyloader.schema.operations import exact_key
from pyloader.schema.types import (
    Array,
    Bytes,
    Dict,
    Encoded,
    FreeDict,
    List,
    Number,
    Optional,
    Struct,
    Text,
    Tuple,
    Type,
)

# "samples" reads values as they were written. "batches" leaves arrays as the engine delivers them, as tensors.
# "stored" reads them in a form that a builder takes back. "inferring" is "stored" for a type that may still widen.
Purpose = Literal["samples", "batches", "stored", "inferring"]


@dataclass(frozen=True)
class Node:
    """One column. csrc/chunk/layout.h describes the kinds."""

    kind: str
    children: tuple[Node, ...] = ()
    keys: tuple[str, ...] = ()  # The children's names, for a struct.
    optional: bool = False
    dtype: DType | None = None
    shape: tuple[int, ...] = ()
    is_media: bool = False
    upright: bool = False  # A media type's. For a row whose source alone has it, `finish` also gets True.
    # Reading: turns what the engine read into the user's value.
    finish: Callable[[Any], Any] | None = None
    # Writing: the engine itself takes values of exactly the type `exact`, and Python ints if `takes_ints`; integers
    # only within `int_range`. It passes all others to `coerce`.
    exact: type | None = None
    takes_ints: bool = False
    int_range: tuple[int, int] | None = None
    coerce: Callable[[Any], Any] | None = None

    @property
    def elements(self) -> Node:
        """The items of a list, or the rows of a ragged array; else this node itself."""
        return self.children[0] if self.kind in ("list", "rows") else self

    @property
    def count(self) -> int:
        """How many columns it has, with itself. The engine numbers them depth first."""
        return 1 + sum(child.count for child in self.children)


def lay_out(kind: Type, purpose: Purpose = "stored") -> Node:
    """The tree of columns that holds values of this type."""
    return _cached(exact_key(kind), kind, purpose)


@functools.lru_cache(maxsize=256)
def _cached(key: Hashable, kind: Type, purpose: Purpose) -> Node:
    """`key` tells apart types that are equal, but are laid out differently."""
    return _lay_out(kind, purpose)


def _lay_out(kind: Type, purpose: Purpose) -> Node:
    if isinstance(kind, Optional):
        return replace(_lay_out(kind.item, purpose), optional=True)
    check = coerce_inferred if purpose == "inferring" else coerce
    return replace(_plain_node(kind, purpose), coerce=functools.partial(check, kind))


def _plain_node(kind: Type, purpose: Purpose) -> Node:
    children = tuple(_lay_out(child, purpose) for child in kind.children())
    match kind:
        case Number():
            return _number(kind, purpose)
        case Array():
            return _array(kind, purpose)
        case Text():
            return Node("text", exact=str)
        case Bytes():
            return Node("bytes", exact=bytes)
        case Media():
            finish = kind.as_stored if purpose in ("stored", "inferring") else kind.decode
            return Node("bytes", finish=finish, is_media=True, upright=bool(kind.upright))
        case Encoded() if purpose in ("stored", "inferring"):
            return Node("bytes", finish=Stored)
        case Encoded(codec=name):
            return Node("bytes", finish=lambda data: codec_named(name).decode(data))
        case List():
            return Node("list", children, exact=list)
        case Dict():
            entries = Node("struct", children, ("key", "value"))
            return Node("map", (entries,), exact=FreeDict if purpose == "inferring" else dict)
        case Struct():
            return Node("struct", children, tuple(kind.fields), exact=dict)
        case Tuple():
            return Node("tuple", children, tuple(map(str, range(len(children)))), exact=tuple)
    return Node("null")


def _number(kind: Number, purpose: Purpose) -> Node:
    dtype, scalar = DTYPES[kind.dtype], kind.scalar_type
    finish: Callable[[Any], Any] | None = None if kind.python else scalar
    if dtype.kind == "c" or dtype.name == "float16":
        finish = lambda raw: scalar(np.frombuffer(raw, dtype.carrier)[0])  # noqa: E731
    node = Node("number", dtype=dtype, finish=finish, exact=scalar)
    if dtype.kind not in "iu":
        return node
    limits = np.iinfo(dtype.carrier)
    bound = EXACT_IN_FLOAT if purpose == "inferring" and not kind.wide else 2**63
    int_range = max(limits.min, -bound), min(limits.max, bound, 2**63 - 1)
    return replace(node, int_range=int_range, takes_ints=purpose != "inferring")


def _array(kind: Array, purpose: Purpose) -> Node:
    dtype = DTYPES[kind.dtype]
    shape = tuple(-1 if size is None else size for size in kind.shape or ())
    if kind.fixed:
        node = Node("array", dtype=dtype, shape=shape)
    elif kind.ragged:
        node = Node("rows", (Node("array", dtype=dtype, shape=shape[1:]),))
    else:
        sizes = Node("list", (Node("number", dtype=DTYPES["int64"]),))
        node = Node("shaped", (sizes, Node("rows", (Node("array", dtype=dtype),))), ("shape", "data"), shape=shape)
    if dtype.kind == "x" and purpose == "batches" and dtype.torch:
        return node
    if dtype.kind == "x" or (kind.tensor and purpose in ("samples", "inferring")):
        return replace(node, finish=functools.partial(_to_tensor, dtype))
    return node if kind.blank else replace(node, exact=np.ndarray)


def _to_tensor(dtype: DType, array: Any) -> torch.Tensor:
    if dtype.torch is None:
        raise SchemaError(f"this data holds {dtype.name}, which torch {torch.__version__} lacks. Upgrade torch")
    tensor = torch.from_numpy(array)
    return tensor.view(dtype.torch) if dtype.kind == "x" else tensor
