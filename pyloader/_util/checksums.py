"""A checksum of a sample that is the same in every process."""

from __future__ import annotations

import contextlib
import os
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyloader import _core


def checksum(value: Any, crc: int = 0) -> int:
    """It covers text, bytes and integers, also in lists and 1-D arrays. Computed floats may differ between machines."""
    if isinstance(value, str | os.PathLike):
        return checksum(str(value).encode(errors="surrogatepass"), crc)
    if isinstance(value, bytes | bytearray):
        return checksum(_core.crc32c(value), crc)  # Unlike zlib, it keeps the GIL.
    if isinstance(value, int | np.integer):
        return zlib.crc32(b"%d," % value, crc)
    if isinstance(value, Mapping):  # In any order of its keys.
        return sum(checksum(member, checksum(key, crc)) for key, member in value.items()) % 2**32
    if isinstance(value, torch.Tensor) and value.ndim == 1 and not value.is_floating_point():
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray):
        return checksum(value.tobytes(), crc) if value.ndim == 1 and value.dtype.kind in "iub" else crc
    if not isinstance(value, list | tuple):
        return crc
    if value and type(value[0]) is int:
        with contextlib.suppress(struct.error):
            return checksum(struct.pack(f"<{len(value)}q", *value), crc)
    for member in value:
        crc = checksum(member, crc)
    return crc
