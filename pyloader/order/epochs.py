"""Epochs, the position reached in them, and the state that saves both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyloader import _core
from pyloader._arguments import integer
from pyloader.errors import FormatVersionError, StateError, UsageError
from pyloader.order.ranks import Ranks

STATE_VERSION = 1
MAX_SEED = 2**64 - 1


@dataclass
class Pass:
    """One loop's steps. The loop counts the batches that it hands over in `done`."""

    schedule: _core.Schedule
    epoch: int
    done: int = 0


class Epochs:
    """The sample at each position depends on the seed and the epoch alone, so the whole state is a few integers."""

    def __init__(
        self,
        size: int,
        identity: str,
        batch_size: int,
        *,
        order: str,
        seed: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
        pad_last: bool = False,
    ) -> None:
        if drop_last and pad_last:
            raise UsageError("pad_last fills the short last batch that drop_last drops: pass only one of them")
        self.batch_size = integer("batch_size", batch_size, 1, 2**31)
        self.seed = integer("seed", seed, 0, MAX_SEED)
        self.drop_last, self.pad_last = bool(drop_last), bool(pad_last)
        self.ranks = Ranks(rank, world_size)
        self._size, self._identity, self._order = size, identity, order
        self._move_to(0, 0)

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._start = epoch, position  # Where the next loop starts, if none has begun since.
        self._stay = False  # Whether the user asked for this epoch by name, even if nothing is left of it.
        self._pass: Pass | None = None

    @property
    def _position(self) -> int:
        return self._pass.schedule.position_after(self._pass.done) if self._pass else self._start

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._epoch + (self._position == self._size > 0 and not self._stay)

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next loop. A loaded position survives if it lies in that epoch."""
        epoch = integer("epoch", epoch)
        if epoch != self._epoch or (self._pass and self._position == self._size):
            self._move_to(epoch, 0)
        self._stay = self._pass is None

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return self._schedule(_core.StoredOrder(self._size), 0).steps

    def begin(self) -> Pass:
        """Starts a loop. From here on the state follows it, and no earlier one."""
        epoch = self.epoch
        start = self._start if epoch == self._epoch and self._pass is None else 0
        current = Pass(self._schedule(self._epoch_order(epoch), start), epoch)
        self._move_to(epoch, start)
        self._pass = current
        return current

    def _epoch_order(self, epoch: int) -> _core.Order:
        if self._order == "stored":
            return _core.StoredOrder(self._size)
        return _core.FullShuffle(self._size, _core.derive(self.seed, epoch))

    def _schedule(self, order: _core.Order, start: int) -> _core.Schedule:
        return _core.Schedule(order, start, self.batch_size, *self.ranks.resolve(), self.drop_last, self.pad_last)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "dataset": self._identity,
            "size": self._size,
            "order": self._order,
            "lanes": 0,
            "seed": self.seed,
            "epoch": self._epoch,
            "position": self._position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the state's seed too, since its position means nothing under another."""
        _check_form(state, self.state_dict())
        if state["size"] != self._size or state["dataset"] != self._identity:
            raise StateError(
                f"this state is of other data: it was saved on {state['size']} samples with identity "
                f"{state['dataset']!r}, and these are {self._size} samples with identity {self._identity!r}"
            )
        if state["order"] != self._order:
            raise StateError(f"this state was saved under the order {state['order']!r}, not {self._order!r}")
        self.seed = state["seed"]
        self._move_to(state["epoch"], state["position"])

    def __getstate__(self) -> dict[str, Any]:
        """A copy's next loop is the one that the original would run next."""
        if self._pass is None:
            return vars(self)
        return {**vars(self), "_pass": None, "_start": self._size if self._position == self._size else 0}


def _check_form(state: Mapping[str, Any], model: dict[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise StateError(f"a state is the dict that state_dict() returned, not {type(state).__name__}")
    if type(state.get("version")) is int and state["version"] > STATE_VERSION:
        raise FormatVersionError(
            f"this state has version {state['version']}, and this release reads up to {STATE_VERSION}. Upgrade pyloader"
        )
    for key, example in model.items():
        if type(state.get(key)) is not type(example):
            raise StateError(f"this state is not one of ours, or is damaged: its {key!r} is {state.get(key)!r}")
    limits = {"version": STATE_VERSION, "seed": MAX_SEED, "epoch": 2**63 - 1, "position": state["size"]}
    for key, highest in limits.items():
        if not (key == "version") <= state[key] <= highest:
            raise StateError(f"this state is damaged: its {key!r} is {state[key]}")
