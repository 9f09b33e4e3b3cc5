"""Which device batches go to, and how."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from pyloader._util import native
from pyloader._util.arguments import variable
from pyloader.errors import UsageError
from pyloader.schema.dtypes import TORCH_DTYPES

if TYPE_CHECKING:
    from pyloader._transfer import Target as NativeTarget

DeviceLike = torch.device | str | int | None


class Target:
    """A loader's device. It is fixed at first use, since trainers build loaders before they pick a device."""

    def __init__(self, device: DeviceLike) -> None:
        try:
            self._asked = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"{device!r} is not a device here: {error}") from None
        if self._asked:
            _check_present(self._asked)
        self._resolved: torch.device | None = None
        self._native: NativeTarget | None = None

    def resolve(self) -> torch.device:
        found = self._find()
        if self._resolved not in (None, found):
            raise UsageError(
                f"the device was {self._resolved} when this loader was first used, and the current one is now {found}. "
                "Select the device before the first loop, or pass one with its index"
            )
        self._resolved = found
        return found

    def check(self) -> None:
        """Raises if it has changed. It starts no device, which would keep a launcher from forking."""
        if self._resolved:
            self.resolve()

    def _find(self) -> torch.device:
        device = self._asked or torch.accelerator.current_accelerator(check_available=True)
        if device is None or device.type == "cpu":
            return torch.device("cpu")
        if device.index is not None:
            return device
        index = torch.accelerator.current_device_index()
        # Under torchrun, device 0 is also what every rank that selected none has.
        local_rank = variable("LOCAL_RANK") or 0
        if self._asked is None and index == 0 and 0 < local_rank < torch.accelerator.device_count():
            index = local_rank
        return torch.device(device.type, index)

    def native(self) -> NativeTarget:
        device = self.resolve()
        if device.type != "cpu":
            torch.get_device_module(device).init()  # Also refuses a forked child of a process that used the device.
        if self._native is None:
            self._native = native.transfer().Target(device, TORCH_DTYPES)
        return self._native

    def release(self) -> None:
        """Frees the host memory kept for reuse."""
        self._native = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_native": None}


@dataclass(frozen=True)
class TransferOptions:
    """What happens to one loop's batches once they are made."""

    target: Target
    depth: int  # How many are made ahead.
    ahead_bytes: int
    keep_on_host: Sequence[str] = ()
    checks_paths: bool = True  # Whether the first batch must have every path of `keep_on_host`.
    copies: bool = False  # Whether a batch's memory may be refilled once the next is asked for.
    moves: bool = True  # If not, batches are handed over just as they are, and `target` is the CPU.
    pins: bool = False  # Whether they go through torch's `pin_memory` first.

    @property
    def to_device(self) -> bool:
        return self.target.resolve().type != "cpu"


def _check_present(device: torch.device) -> None:
    if device.type == "cpu":
        return
    built_for = torch.accelerator.current_accelerator()
    count = torch.get_device_module(device).device_count() if built_for and built_for.type == device.type else 0
    if (device.index or 0) >= count:
        raise UsageError(f"the device {device} is not there: torch {torch.__version__} sees {count} of that type")
