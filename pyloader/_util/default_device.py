"""Keeps new tensors on the host."""

from __future__ import annotations

import contextlib

import torch


def on_the_host() -> contextlib.AbstractContextManager[object]:
    """A context that undoes `torch.set_default_device`. It does nothing unless needed, as it slows torch's calls."""
    if torch._C._is_torch_function_mode_enabled() and torch.get_default_device().type != "cpu":
        return torch.device("cpu")
    return contextlib.nullcontext()
