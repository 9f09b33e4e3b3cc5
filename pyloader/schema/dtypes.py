"""The element types of numbers and arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_SHARED = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
_TORCH_ONLY = {
    "bfloat16": 2,
    "complex32": 4,
    "bcomplex32": 4,
    "bits16": 2,
    **{f"float8_{form}": 1 for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
}


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: str  # numpy's letter, or "x" for a type that only torch has.
    code: int  # Its place in `TORCH_DTYPES`. Never stored.
    carrier: np.dtype[Any]  # The same type in numpy, else the unsigned integer of its size.
    torch: torch.dtype | None  # None if this release of torch lacks it.

    @property
    def size(self) -> int:
        return self.carrier.itemsize


def _table() -> dict[str, DType]:
    table: dict[str, DType] = {}
    for name in (*_SHARED, *_TORCH_ONLY):
        carrier = np.dtype(name if name in _SHARED else f"u{_TORCH_ONLY[name]}")
        kind = carrier.kind if name in _SHARED else "x"
        table[name] = DType(name, kind, len(table), carrier, getattr(torch, name, None))
    return table


DTYPES = _table()
TORCH_DTYPES = [dtype.torch or getattr(torch, dtype.carrier.name) for dtype in DTYPES.values()]

_BY_TORCH = {dtype.torch: dtype for dtype in DTYPES.values()}
_BY_NUMPY = {(dtype.kind, dtype.size): dtype for dtype in DTYPES.values() if dtype.kind != "x"}


def find_dtype(spec: Any) -> DType | None:
    """The dtype that a name, a numpy dtype or a torch dtype stands for. None for those that tensors cannot hold."""
    if isinstance(spec, torch.dtype):
        return _BY_TORCH.get(spec)
    if isinstance(spec, str) and spec in DTYPES:
        return DTYPES[spec]
    try:
        found = np.dtype(spec) if spec is not None else None
    except (TypeError, ValueError, SyntaxError):
        return None
    return None if found is None else _BY_NUMPY.get((found.kind, found.itemsize))
