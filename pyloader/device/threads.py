"""What torch keeps for each thread: the current device and stream, and where new tensors go."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch

from pyloader.base import native


def as_this_thread(device: torch.device) -> Callable[[], None]:
    """A function that readies a thread of ours for the user's code, on the caller's current stream of `device`.

    For the CPU, that is the caller's current device, if it has started one.
    """
    accelerator = torch.accelerator.current_accelerator()
    if device.type != "cpu":
        stream = torch.accelerator.current_stream(device)
    elif accelerator and torch.get_device_module(accelerator).is_initialized():
        stream = torch.accelerator.current_stream()
    else:
        return lambda: None
    return functools.partial(native.transfer().enter_thread, stream)


def on_the_host() -> contextlib.AbstractContextManager[object]:
    """Undoes `torch.set_default_device`. It is entered only if it must be, since it slows every call of torch."""
    if torch._C._is_torch_function_mode_enabled() and torch.get_default_device().type != "cpu":
        return torch.device("cpu")
    return contextlib.nullcontext()
