"""Keeps new tensors on the host."""

from __future__ import annotations

import contextlib

import torch


def on_the_host() -> contextlib.AbstractContextManager[object]:
    """Undoes `torch.set_default_device`. It is entered only if it must be, since it slows every call of torch."""
    if torch._C._is_torch_function_mode_enabled() and torch.get_default_device().type != "cpu":
        return torch.device("cpu")
    return contextlib.nullcontext()
