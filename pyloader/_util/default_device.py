"""Keeps new tensors on the host."""

from __future__ import annotations

import contextlib

import torch

from pyloader._util.torch_internals import has_function_mode


def on_the_host() -> contextlib.AbstractContextManager[object]:
    """A context that undoes `torch.set_default_device`. It does nothing unless needed, as it slows torch's calls."""
    if has_function_mode() and torch.get_default_device().type != "cpu":
        return torch.device("cpu")
    return contextlib.nullcontext()
