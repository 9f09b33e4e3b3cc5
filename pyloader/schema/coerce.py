"""Converts a value, without loss, to the form that the native builder takes for its type, or raises `TypeMismatch`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyloader.schema.codecs import Stored, codec_for, codec_named
from pyloader.schema.dtypes import DTYPES, DType, find_dtype
from pyloader.schema.infer import join, type_of
from pyloader.schema.media import Media
from pyloader.schema.mismatch import TypeMismatch, key_mismatch, short_repr
from pyloader.schema.types import (
    Array,
    Bytes,
    Dict,
    Encoded,
    FreeDict,
    List,
    Number,
    Struct,
    Text,
    Tuple,
    Type,
    is_utf8,
)

# The kinds of number that each kind of field takes, provided that no value changes.
_TAKES = {"b": "b", "i": "iu", "u": "iu", "f": "iuf", "c": "iufc"}


def coerce(kind: Type, value: Any) -> Any:
    match kind:
        case Number() if not isinstance(value, list | tuple) and not getattr(value, "shape", ()):
            return _elements(kind, DTYPES[kind.dtype], value).tobytes()
        case Array():
            return _fit_shape(kind, _elements(kind, DTYPES[kind.dtype], value), value)
        case Text() if isinstance(value, str):
            if not is_utf8(value):
                advice = "Store it as bytes: os.fsencode(value)"
                raise TypeMismatch("str", f"{short_repr(value)} with a lone surrogate", advice)
            return value
        case Bytes() if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        case Media() | Encoded() if isinstance(value, Stored):
            return value
        case Media():
            return kind.encode(value)
        case Encoded():
            return _encode(kind, value)
        case List() if isinstance(value, list | tuple | range):
            return list(value)
        case List() if isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0:
            if isinstance(kind.item, Number) and value.ndim == 1 and value.dtype != object:
                return _elements(kind, DTYPES[kind.item.dtype], value)
            return list(value)
        case Dict() if isinstance(value, Mapping):
            return dict(value)
        case Struct() if isinstance(value, Mapping):
            if kind.fields.keys() != set(value):
                raise key_mismatch(list(kind.fields), list(value))
            return dict(value)
        case Tuple() if isinstance(value, tuple | list) and len(value) == len(kind.items):
            return tuple(value)
    raise _mismatch(kind, value)


def coerce_inferred(kind: Type, value: Any) -> Any:
    """As `coerce`, for a type that is still being inferred. It also refuses any value that would widen the type."""
    match kind:
        case Struct():
            fits = not isinstance(value, FreeDict) and not codec_for(type(value))
        case Tuple():
            fits = isinstance(value, tuple) and not codec_for(type(value))
        case Dict() if isinstance(value, FreeDict):
            fits = True
        case Array() if type(value) is torch.Tensor and not kind.blank and value.dtype is DTYPES[kind.dtype].torch:
            fits = not value.is_nested and (shape_fits(kind, value.shape) or join(kind, type_of(value)) == kind)
        case _:
            fits = join(kind, type_of(value)) == kind
    if not fits:
        raise _mismatch(kind, value)
    return coerce(kind, value)


def _encode(kind: Encoded, value: Any) -> bytes:
    codec = codec_named(kind.codec)
    if not isinstance(value, codec.kind) or (codec_for(type(value)) or codec) is not codec:
        raise _mismatch(kind, value)
    try:
        data = codec.encode(value)
    except Exception as error:
        raise TypeMismatch(kind, short_repr(value), f"Its codec failed with {error!r}") from error
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeMismatch(kind, short_repr(value), f"Its codec must return bytes, not {type(data).__name__}")
    return bytes(data)


def _mismatch(kind: Type, value: Any) -> TypeMismatch:
    return TypeMismatch(kind, short_repr(value), f"Declare the field as Optional({kind})" if value is None else "")


def shape_fits(kind: Array, shape: tuple[int, ...]) -> bool:
    if kind.shape is None or kind.shape == shape:
        return True
    sizes = zip(kind.shape, shape, strict=False)
    return len(shape) == len(kind.shape) and all(wanted in (None, found) for wanted, found in sizes)


def _fit_shape(kind: Array, array: NDArray[Any], value: Any) -> NDArray[Any]:
    if array.shape == (0,) and kind.shape and len(kind.shape) > 1:
        array = array.reshape(0, *(size or 0 for size in kind.shape[1:]))
    if not shape_fits(kind, array.shape):
        found = short_repr(value) if hasattr(value, "shape") else f"values of shape {array.shape}"
        raise TypeMismatch(kind, found, "Reshape it, or declare a dimension that varies as None")
    return array


def _elements(kind: Type, dtype: DType, value: Any) -> NDArray[Any]:
    """The value as a contiguous array of the dtype's carrier."""
    if isinstance(value, torch.Tensor):
        own = find_dtype(value.dtype)
        if own is None or value.is_nested or value.layout != torch.strided or value.is_meta:
            raise _mismatch(kind, value)
        array = _tensor_elements(value, own) if own is dtype or own.kind != "x" else _widened(kind, value)
        if own is dtype:
            return np.asarray(array, order="C")
    elif isinstance(value, np.ma.MaskedArray):
        raise TypeMismatch(kind, "a masked array", "Store its .data and its .mask as two fields")
    elif isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(value)
    elif isinstance(value, list | tuple | range):
        array = _from_sequence(kind, value)
    else:
        raise _mismatch(kind, value)
    return np.asarray(_cast(kind, dtype, array, value), order="C")


def _tensor_elements(tensor: torch.Tensor, dtype: DType) -> NDArray[Any]:
    if dtype.kind == "x":
        tensor = tensor.detach().resolve_conj().resolve_neg().view(getattr(torch, dtype.carrier.name))
    return tensor.numpy(force=True)


def _widened(kind: Type, tensor: torch.Tensor) -> NDArray[Any]:
    try:
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy(force=True)
    except RuntimeError:
        raise _mismatch(kind, tensor) from None


def _from_sequence(kind: Type, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        raise TypeMismatch(kind, short_repr(values), "An array's rows must be numbers, and all of one length") from None
    # numpy makes floats of a list that has both large integers and others, and rounds them.
    if array.dtype.kind in "fc" and array.size and np.any(np.abs(array) >= 2**53):
        items = np.asarray(values, dtype=object)
        if all(type(item) is int and 0 <= item < 2**64 for item in items.flat):
            return items.astype(np.uint64)
        pairs = zip(items.flat, array.flat, strict=True)
        if any(isinstance(item, int) and item != rounded.item() for item, rounded in pairs):
            raise TypeMismatch(kind, short_repr(values), "It mixes floats with integers that a float cannot hold")
    return array


def _cast(kind: Type, dtype: DType, array: NDArray[Any], value: Any) -> NDArray[Any]:
    if array.size == 0:
        return np.empty(array.shape, dtype.carrier)
    if dtype.kind == "x":
        raise TypeMismatch(kind, short_repr(value), f"Pass a tensor of torch.{dtype.name}")
    if array.dtype == dtype.carrier:
        return array
    if array.dtype.kind == "O" and isinstance(value, int):
        raise TypeMismatch(kind, f"{short_repr(value)}, which overflows it", "Store so large a number as str or bytes")
    if array.dtype.kind not in _TAKES[dtype.kind]:
        raise _mismatch(kind, value)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype.carrier)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            advice = f"{dtype.name} holds {limits.min} to {limits.max}: declare a type with a range that fits"
            raise TypeMismatch(kind, f"{short_repr(value)}, which overflows it", advice)
        return array.astype(dtype.carrier)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cast = array.astype(dtype.carrier)
        back = cast.astype(array.dtype)
        # Casting back wraps or saturates at an integer type's end, and so can restore a number that was rounded.
        overflowed = array.dtype.kind in "iu" and float(cast.real.max()) > np.iinfo(array.dtype).max
    if overflowed or not np.array_equal(back, array, equal_nan=array.dtype.kind in "fc"):
        advice = f"If rounding is what you want, convert it to {dtype.name} first; else declare a wider type"
        raise TypeMismatch(kind, f"{short_repr(value)}, which {dtype.name} cannot hold exactly", advice)
    return cast
