"""Collates samples as torch's `default_collate` does."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pyloader._util import native, torch_internals
from pyloader._util.torch_internals import collate as torchs

_TORCHS_OWN_RULES = {
    torch.Tensor: torchs.collate_tensor_fn,
    np.ndarray: torchs.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): torchs.collate_numpy_scalar_fn,
    float: torchs.collate_float_fn,
    int: torchs.collate_int_fn,
    str: torchs.collate_str_fn,
    bytes: torchs.collate_str_fn,
}


def has_torchs_rules() -> bool:
    """Whether `default_collate` has only its built-in rules. Users may register more."""
    return torchs.default_collate_fn_map == _TORCHS_OWN_RULES


def collate(samples: Any) -> Any:
    """Small, plain samples are joined natively, unless the user has changed torch's rules."""
    if type(samples) is list and has_torchs_rules():
        batch = native.transfer().collate(samples)
        if batch is not None:
            return batch
    with torch_internals.on_the_host():
        return torchs.default_collate(samples)
