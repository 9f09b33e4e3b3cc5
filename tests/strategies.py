"""Random types, and random values of them."""

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from pyloader import Array, Dict, List, Optional
from pyloader.schema.types import Bytes, Number, Struct, Text, Tuple, as_type

DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64", "complex64"]
names = st.text(max_size=4)
shapes = st.none() | st.lists(st.none() | st.integers(0, 3), max_size=3)

leaves = st.one_of(
    st.sampled_from([int, float, bool, complex, str, bytes]),
    st.sampled_from(DTYPES).map(np.dtype),
    st.builds(Array, st.sampled_from(DTYPES), shapes, tensor=st.booleans()),
)


def _containers(inner):
    return st.one_of(
        inner.map(as_type).map(List),
        inner.map(Optional),
        st.builds(Dict, st.sampled_from([str, int]), inner),
        st.dictionaries(names, inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
    )


_any = st.recursive(leaves, _containers, max_leaves=6)
types = (_any | st.dictionaries(names, _any, min_size=1, max_size=4)).map(as_type)


@st.composite
def _arrays(draw, kind):
    shape = kind.shape if kind.shape is not None else [None] * draw(st.integers(0, 3))
    shape = [draw(st.integers(0, 4)) if size is None else size for size in shape]
    array = draw(hnp.arrays(kind.dtype, tuple(shape)))
    return torch.from_numpy(array) if kind.tensor else array


def values(kind):
    match kind:
        case Number():
            scalars = hnp.from_dtype(np.dtype(kind.dtype))
            return scalars.map(lambda scalar: scalar.item()) if kind.python else scalars
        case Text():
            return st.text(max_size=8)
        case Bytes():
            return st.binary(max_size=8)
        case Array():
            return _arrays(kind)
        case List():
            return st.lists(values(kind.item), max_size=3)
        case Optional():
            return st.none() | values(kind.item)
        case Dict():
            return st.dictionaries(values(kind.key), values(kind.value), max_size=3).map(Dict)
        case Struct():
            return st.fixed_dictionaries({name: values(field) for name, field in kind.fields.items()})
        case Tuple():
            return st.tuples(*map(values, kind.items))


def plain(value):
    """A sample as it reads back: `Dict(...)` is only a mark for the writer."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


@st.composite
def datasets(draw):
    kind = draw(types)
    return kind, draw(st.lists(values(kind), min_size=1, max_size=12))
