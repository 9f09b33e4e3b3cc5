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
_LONGEST_JUMP = 10**6
_USE_REPEAT = "Give the Loader pyloader.repeat(stream, rows), whose epochs have that many rows"


class StreamSampler(EpochSampler):
    """For a mix that has streams."""

    def __init__(self, info: DatasetInfo, batch_size: int, *, order: str, **options: Any) -> None:
        if order in ("full", "windowed"):
            raise UsageError(f'order="{order}" cannot apply to a stream, which is always shuffled in lanes')
        super().__init__(info, batch_size, order=order, **options)
        self.hints = hints.Hints(info.identity)
        self.loads = 0  # How many states it has loaded.
        self._furthest = 0  # The rows of all epochs up to the last that a loop or a state has come to.

    @property
    def stream_lanes(self) -> int:
        """A state that was carried over from a mix of datasets may have brought an order with no lanes."""
        return 1 if self.order == "stored" else self.lanes or self._info.most_lanes()

    def _rows_before(self, epoch: int, position: int) -> int:
        return epoch * self._info.size + position

    def _check_loop(self, loop: EpochPass) -> None:
        super()._check_loop(loop)
        start = self._rows_before(loop.epoch, loop.start)
        if self._carried_over or not self.has_length:
            self._furthest = start
        if start - self._furthest > _LONGEST_JUMP:
            raise UsageError(
                f"epoch {loop.epoch} would start {start - self._furthest} rows further on, and a stream must make "
                "every row that it leaves out. Give repeat or mix the length that an epoch really runs: its steps "
                "times the global batch. To resume, use load_state_dict"
            )

    def before_batch(self, loop: EpochPass) -> None:
        super().before_batch(loop)
        reached = self._rows_before(loop.epoch, loop.schedule.position_after(loop.done + 1))
        self._furthest = max(self._furthest, reached)

    def begin(self) -> EpochPass:
        loop, (rank, world_size) = super().begin(), self.ranks.resolve()
        if world_size > max(1, self.lanes):
            remedy = "Raise lanes" if self.lanes else "That suits a short validation. To train, pass shuffle=True"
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
        moment = self._tracker.epoch, self._tracker.position
        self.hints.reset(found, (-1, 0) if self._carried_over else moment)  # `set_epoch` may number those anew.
        self.loads, self._furthest = self.loads + 1, self._rows_before(*moment)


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

    def end_with_no_step(self) -> None:
        self.steps, self._start = 0, END

    def position_after(self, steps: int, /) -> int:
        return self._positions[steps] if steps else self._start

    def deal(self, step: int, /) -> tuple[list[int], list[int], int]:
        """As a schedule's, with the rows numbered as they come."""
        real = self._last_rows if step + 1 == self.steps else self._batch_size
        indices = [step * self._batch_size + row % real for row in range(self._batch_size if self._pads else real)]
        return indices, [0] * len(indices), real
