"""What torch keeps for each thread: the current device and stream."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pyloader._util import native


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
