"""The samplers of a `Loader` that reads streams. Their state is a position, as any other's, and the lanes' hints."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, cast

from pyloader import _core
from pyloader.errors import UsageError
from pyloader.sampling import hints
from pyloader.sampling.epoch_sampler import EpochPass, EpochSampler
from pyloader.sampling.shuffling import DatasetInfo
from pyloader.sampling.state_checks import same_states

END = 2**56  # The position after a plain stream's last row, and its size in a state.
_REMEMBERED_STEPS = 1 << 17  # More than can be made ahead.
_USE_REPEAT = "Give the Loader pyloader.repeat(stream, rows), whose epochs have that many rows"


class StreamSampler(EpochSampler):
    """For a mix that has streams."""

    def __init__(self, info: DatasetInfo, batch_size: int, *, order: str, **options: Any) -> None:
        if order in ("full", "windowed"):
            raise UsageError(f'order="{order}" cannot apply to a stream, which is always shuffled in lanes')
        super().__init__(info, batch_size, order=order, **options)
        self.hints = hints.Hints(info.identity)
        self.loads = 0  # How many states it has loaded.

    @property
    def stream_lanes(self) -> int:
        """A state that was carried over from a mix of datasets may have brought an order with no lanes."""
        return 1 if self.order == "stored" else self.lanes or self._info.most_lanes()

    def begin(self) -> EpochPass:
        loop, (rank, world_size) = super().begin(), self.ranks.resolve()
        if world_size > max(1, self.lanes):
            remedy = "Raise lanes" if self.lanes else "For training, start with shuffle=True, which has 64 lanes"
            warnings.warn(
                f"{world_size} ranks share {max(1, self.lanes)} lanes, so several of them read and tokenise the same "
                f"samples of a stream. {remedy}",
                stacklevel=1,
            )
        settings = f"{self.seed}/{self.order}/{self.lanes}/{hash(tuple(source.first for source in self._sources))}"
        self.hints.begin((loop.epoch, loop.start), settings, rank, world_size)
        return loop

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"hints": hints.encode(self.hints.at((state["epoch"], state["position"])))}

    def load_state_dict(self, state: Any, *, carry_over: bool = False) -> None:
        states: Sequence[Mapping[str, Any]] = same_states(state)
        found = hints.latest_of(pair for one in states for pair in hints.decode(one))
        super().load_state_dict(state, carry_over=carry_over)
        self.hints.reset(found)
        self.loads += 1


class NoLength(UsageError, TypeError):
    """`list` and progress bars take a `TypeError` to mean that there is none."""


class PlainStreamSampler(StreamSampler):
    """For one pass over a stream. Position `p` is a turn of lane `p mod L`, and has no row if that lane has ended."""

    has_length = False

    def _check_fillers(self) -> None:
        if (world_size := self.ranks.resolve()[1]) > 1:
            raise UsageError(
                f"a stream has no length, so {world_size} ranks would take different numbers of steps. {_USE_REPEAT}. "
                "To read all of it on one rank, pass rank=0, world_size=1"
            )

    def require_length(self, trainer: str) -> NoReturn:
        raise UsageError(f"{trainer} resumes by the length of an epoch, and a stream has none. {_USE_REPEAT}")

    def _epoch_steps(self) -> NoReturn:
        raise NoLength(f"a stream has no length. {_USE_REPEAT}")

    def _schedule(self, epoch: int, start: int) -> _core.Schedule:
        return cast(_core.Schedule, OpenSchedule(start, self.batch_size, self.pad_last))

    def begin(self) -> EpochPass:
        self.hints.keep_only(str(self.epoch))
        return super().begin()


class OpenSchedule:
    """The steps of a plain stream, which are known only once they have been made."""

    def __init__(self, start: int, batch_size: int, pads: bool) -> None:
        self.steps, self._made = 0 if start == END else END, 0
        self._batch_size, self._last_rows, self._pads = batch_size, batch_size, pads
        self._start, self._positions = start, dict[int, int]()

    def add_step(self, rows: int, position: int) -> None:
        self._made += 1
        self._positions[self._made] = position
        self._positions.pop(self._made - _REMEMBERED_STEPS, None)
        if position == END:
            self.steps, self._last_rows = self._made, rows

    def position_after(self, steps: int, /) -> int:
        return self._positions[steps] if steps else self._start

    def deal(self, step: int, /) -> tuple[list[int], list[int], int]:
        """As a schedule's, with the rows numbered as they come."""
        real = self._last_rows if step + 1 == self.steps else self._batch_size
        indices = [step * self._batch_size + row % real for row in range(self._batch_size if self._pads else real)]
        return indices, [0] * len(indices), real
