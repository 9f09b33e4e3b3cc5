"""A checksum of a sample that is the same in every process."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def checksum(value: Any, crc: int = 0) -> int:
    """It covers text, bytes and integers, also in lists and 1-D arrays. Computed floats may differ between machines."""
    if isinstance(value, str | os.PathLike):
        return zlib.crc32(str(value).encode(errors="surrogatepass"), crc)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value, crc)
    if isinstance(value, int | np.integer):
        return zlib.crc32(b"%d," % value, crc)
    if isinstance(value, Mapping):  # In any order of its keys.
        return sum(checksum(member, checksum(key, crc)) for key, member in value.items()) % 2**32
    if isinstance(value, torch.Tensor) and value.ndim == 1 and not value.is_floating_point():
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes(), crc) if value.ndim == 1 and value.dtype.kind in "iub" else crc
    if not isinstance(value, list | tuple):
        return crc
    if value and type(value[0]) is int:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return zlib.crc32(np.fromiter(value, "<i8", len(value)).data, crc)
    for member in value:
        crc = checksum(member, crc)
    return crc
