"""Epochs, the position reached in them, and the state that saves both."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from pyloader import _core
from pyloader._util.arguments import integer, one_of
from pyloader.errors import FormatVersionError, StateError, UsageError
from pyloader.sampling import mix_state
from pyloader.sampling.mix_state import Source
from pyloader.sampling.rank_agreement import Agreement, SharedLoop
from pyloader.sampling.ranks import Ranks, has_process_group

STATE_VERSION = 1
MAX_SEED = 2**64 - 1
# It ends the state's order, so that no loader can take a budget's position for its own, even if it drops unknown keys.
BY_BUDGET = " by budget"
_MOST_LOOKS = 100  # At one loaded position. A program that takes more is training on them.
_LANE_COUNTS = [2**power for power in range(13)]


@dataclass(frozen=True)
class DatasetInfo:
    """What is being put in order."""

    size: int
    identity: str = ""  # Empty for other people's datasets, of which we know only the size.
    recipe: Callable[..., _core.Recipe] | None = None  # None for plain indices.
    chunks: int = 1
    prefers_windows: bool = False
    redraws: bool = False  # Whether each epoch holds other samples.
    sources: tuple[Source, ...] = ()  # Those of a named mix, whose recipe takes the first item of each.
    row_bytes: float = 0
    advice: str = ""  # Ends the error for a state of other data: how the data that it was saved on may be had.


@dataclass(eq=False)
class EpochPass:
    """One loop's steps. The loop counts the batches that it hands over in `done`."""

    schedule: _core.Schedule
    epoch: int
    start: int
    done: int = 0
    running: bool = False  # The loop sets it inside a `try`, and clears it with no call that an interrupt could end.
    moves: int = 0  # How often the user had set the position when it began.
    outer: EpochPass | None = None  # The loop that was running then.
    loaded: bool = False  # Whether it starts at a position that the user has loaded.
    looks: int = 0  # The loops just before it that took one batch each.
    waiting: Sized = ()  # The batches that it has handed to a DataLoader's workers, and the user has yet to get.
    exhausted: bool = False  # Whether it was asked for a batch after its last.
    shared: SharedLoop | None = None

    @property
    def position(self) -> int:
        return self.schedule.position_after(self.done)

    @property
    def taken(self) -> int:
        """The batches that have reached the user."""
        return max(0, self.done - len(self.waiting))

    def reached(self) -> int:
        return self.schedule.position_after(self.taken) if self.taken else self.start


class EpochSampler:
    """The sample at each position depends on the seed and the epoch alone, so the whole state is a few integers."""

    _carried: Sequence[Source] = ()  # The places that were carried over, until a loop has begun there.

    def __init__(
        self,
        info: DatasetInfo,
        batch_size: int,
        *,
        shuffle: bool,
        order: str = "auto",
        lanes: int | None = None,
        seed: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
        pad_last: bool = False,
        check_ranks: bool = True,
        after_break: str | None = None,
    ) -> None:
        one_of("after_break", after_break, (None, "restart", "continue"))
        self._after_break = after_break if shuffle or after_break else "restart"
        if drop_last and pad_last:
            raise UsageError("pad_last fills the short last batch that drop_last drops: pass only one of them")
        self.batch_size = integer("batch_size", batch_size, 1, 2**31)
        self.seed = integer("seed", seed, 0, MAX_SEED)
        self.drop_last, self.pad_last = bool(drop_last), bool(pad_last)
        self.ranks = Ranks(rank, world_size)
        self.handles_fillers = False  # Whether the user or an adapter keeps fillers out of the results.
        self._info = info
        self._sources: Sequence[Source] = info.sources
        self.order, self.lanes = _choose_order(info, bool(shuffle), order, lanes)
        self._order_is_free, self._lanes_are_free = shuffle and order == "auto" and lanes is None, lanes is None
        self._agreement = Agreement() if check_ranks else None
        self._moves = 0
        self._promised: tuple[int, int, int] | None = None
        self._move_to(0, 0)

    def _move_to(self, epoch: int, position: int, *, loaded: bool = False) -> None:
        self._epoch, self._start = epoch, position  # Where the next loop starts, if none has begun since.
        self._loaded = loaded
        self._stay = False  # Whether the user asked for this epoch by name, even if nothing is left of it.
        self._anew = False  # Whether they have done so since the latest loop began.
        self._pass: EpochPass | None = None  # The loop that the state follows.
        self._inner: EpochPass | None = None  # The latest that began inside another.
        self._moves += 1

    @property
    def latest_loop(self) -> EpochPass | None:
        return self._pass

    @property
    def _position(self) -> int:
        return self._pass.position if self._pass else self._start

    @property
    def _ended(self) -> bool:
        left = self._pass
        if left and self._after_break is None and left.loaded and left.start and left.done == 1:
            return left.schedule.steps == 1 and (left.running or left.exhausted)  # Else that was a look.
        return self._position == self._info.size > 0

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._epoch + (self._ended and not self._stay)

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next loop, and starts it anew. A loaded position survives if it lies in that epoch."""
        epoch, promised, self._promised = integer("epoch", epoch), self._promised, None
        if self._carried:  # A new phase may number its epochs anew.
            self._sources = mix_state.going_on(self._info.sources, self._carried, epoch)
        if promised and promised[0] == epoch:
            self._move_to(*promised[1:], loaded=True)
        elif epoch != self._epoch or (self._pass and self._ended):
            self._move_to(epoch, 0)
        elif not (self._pass or self._loaded or self._after_break == "continue"):  # This is a copy.
            self._start = 0
        self._stay, self._anew, self._inner = self._pass is None, True, None

    def seek(self, epoch: int, steps: int, *, alias: int | None = None) -> None:
        """Makes the next loop go on after this many steps of an epoch.

        If the next call of `set_epoch` names `alias`, it leads to this place too.
        """
        self._move_to(integer("epoch", epoch), 0)
        self._move_to(epoch, self.next_schedule().position_after(integer("steps", steps)), loaded=True)
        self._promised = None if alias is None else (alias, self._epoch, self._start)

    def next_schedule(self) -> _core.Schedule:
        return self._next_pass().schedule

    @property
    def steps_left(self) -> int:
        """The steps of the next loop."""
        return self.next_schedule().steps

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks.resolve()[1]

    @property
    def usual_rows(self) -> int:
        """Those of a batch."""
        return self.batch_size

    def even_out(self) -> None:
        """Gives all epochs one `len`, as they have with a batch size."""

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        self._check_fillers()
        return self._epoch_steps()

    def _epoch_steps(self) -> int:
        whole, rest = divmod(self._info.size, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def _check_fillers(self) -> None:
        """An unshuffled loop is taken for an evaluation, in which a repeated sample gives a wrong figure."""
        world_size = self.ranks.resolve()[1]
        if self.order != "stored" or world_size == 1 or self.handles_fillers or self.pad_last or self.drop_last:
            return
        epoch, start, _, _ = self._next_place()
        if self._needs_fillers(epoch, start, world_size):
            raise UsageError(
                f"the last step of these {self._info.size - start} samples has too few for {world_size} "
                "ranks, so some would get a repeat, and nothing would mark it. Pass mask_key to mark repeats, or "
                "drop_last=True to leave that step out, or pad_last=True to accept them"
            )

    def _needs_fillers(self, epoch: int, start: int, world_size: int) -> bool:
        """Larger batches lend samples to the last step, if there is a step before it."""
        left = self._info.size - start
        return 0 < left < world_size or (self.batch_size == 1 and left % world_size > 0)

    def _next_pass(self) -> EpochPass:
        epoch, start, loaded, looks = self._next_place()
        return EpochPass(self._schedule(epoch, start), epoch, start, moves=self._moves, loaded=loaded, looks=looks)

    def _next_place(self) -> tuple[int, int, bool, int]:
        """The next loop's epoch and start, whether the user has loaded those, and the looks before it."""
        if self.epoch != self._epoch:
            return self.epoch, 0, self._loaded and self._pass is None, 0
        return self._epoch, *(self._start_after(self._pass) if self._pass else (self._start, self._loaded, 0))

    def _start_after(self, left: EpochPass) -> tuple[int, bool, int]:
        """The same, for a loop in the epoch of `left`."""
        if self._after_break == "continue":
            return left.position, False, 0
        if left.running and left.taken > 1 and self._after_break is None:
            # Nothing was left. Loops inside another go on from each other, so that none repeats the same few samples.
            inner = self._inner
            if inner is None or inner.done == inner.schedule.steps:
                return 0, False, 0
            left = inner
        is_look = left.taken <= 1
        if is_look and left.loaded:
            return left.start, True, left.looks + left.taken
        if self._after_break == "restart" or self._anew:
            return 0, False, 0
        return left.start if is_look and not left.looks else left.reached(), False, is_look * (left.looks + left.taken)

    def _recipe(self) -> _core.Recipe:
        info = self._info
        firsts = [[source.first for source in self._sources[: len(info.sources)]]] if info.sources else []
        return info.recipe(*firsts) if info.recipe else _core.chunks_recipe([info.size], 0)

    def _shuffling(self, epoch: int) -> dict[str, Any]:
        return {"shuffle": self.order != "stored", "lanes": self.lanes, "seed": self.seed, "epoch": epoch}

    def _schedule(self, epoch: int, start: int) -> _core.Schedule:
        rank, world_size = self.ranks.resolve()
        return _core.Schedule(
            self._recipe(),
            **self._shuffling(epoch),
            start=start,
            batch_size=self.batch_size,
            rank=rank,
            world_size=world_size,
            drop_last=self.drop_last,
            pad_last=self.pad_last,
        )

    def begin(self) -> EpochPass:
        """Starts a loop, which the state then follows."""
        self._check_fillers()
        current, world_size, left = self._next_pass(), self.ranks.resolve()[1], self._pass
        self._check_loop(current)
        inside = left if left and left.running else None
        if self._agreement and world_size > 1 and has_process_group():
            facts = {**EpochSampler.state_dict(self), "epoch": current.epoch, "position": current.start}
            facts |= {name: getattr(self, name) for name in ("batch_size", "drop_last", "pad_last")}
            continues = bool(left and not inside and left.taken > 1 and current.start and not current.loaded)
            current.shared = self._agreement.begin({**facts, "world_size": world_size}, continues=continues)
        self._carried, self._anew, current.outer = (), False, inside
        self._inner = current if inside and inside.epoch == current.epoch else None
        self._follow(current)
        return current

    def _check_loop(self, coming: EpochPass) -> None:
        if not coming.schedule.steps and not coming.start:
            size = self._info.size
            raise UsageError(
                f"an epoch has no batch, since drop_last drops all {size} samples: they do not fill one step on "
                f"{self.ranks.resolve()[1]} rank(s). Lower the batch size, or leave drop_last out"
                if size
                else "an epoch has no batch, since this data has no samples"
            )
        if coming.loaded and coming.looks >= _MOST_LOOKS and self._after_break is None:
            raise UsageError(
                f"{coming.looks} loops in a row have each taken the same one batch, since a look does not use up a "
                'loaded position. Keep one iterator and call next on it, or pass after_break="continue"'
            )

    def before_batch(self, loop: EpochPass) -> None:
        if loop.shared:
            loop.shared.before_batch(loop.done + 1, loop.schedule.steps, loop.reached)
        self._follow(loop)

    def _follow(self, loop: EpochPass) -> None:
        """A loop that began before the user last set the position is ignored."""
        if loop is not self._pass and loop.moves == self._moves:
            self._pass, self._epoch, self._start, self._stay = loop, loop.epoch, loop.start, False

    def after_batches(self, loop: EpochPass) -> None:
        loop.exhausted = True
        if loop.shared:
            loop.shared.after_batches()

    def end(self, loop: EpochPass) -> None:
        """After a short look from inside another loop, the state is that one's again."""
        outer, loop.outer = loop.outer, None
        if outer and outer.running and loop is self._pass and loop.epoch == outer.epoch:
            finished = loop.done == loop.schedule.steps
            if loop.done <= 1 or (not finished and loop.position <= outer.position):
                self._follow(outer)
        if loop.shared:
            loop.shared.leave()

    def chunks_at_a_time(self) -> int:
        """How many chunks of one source this rank reads side by side, with room for those that take their place."""
        world_size = self.ranks.resolve()[1]
        share = -(-self.lanes // world_size) + 2 * self.lanes // (world_size * self.batch_size) + 2
        return min(self.lanes, share) + 2

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "dataset": self._info.identity,
            "size": self._info.size,
            "order": self.order,
            "lanes": self.lanes,
            "seed": self.seed,
            "epoch": self._epoch,
            "position": self._position,
            **({"sources": mix_state.encode(self._sources)} if self._sources else {}),
            **self._batching(),
        }

    def _batching(self) -> dict[str, Any]:
        """What else a position depends on."""
        return {}

    def _take_batching(self, saved: Mapping[str, Any] | None, midway: bool) -> None:
        """Raises, or else is the first thing to change. `saved` describes the state's budget."""
        if saved and midway:
            raise StateError(
                "this state was saved in the middle of an epoch, under a Budget, so its position would lose and repeat "
                "samples with a batch size. Finish that epoch as it began; a batch size can follow an epoch's end"
            )

    def load_state_dict(self, state: Mapping[str, Any], *, carry_over: bool = False) -> None:
        """Takes the state's seed too, since its position means nothing under another."""
        _check_form(state)
        budget, state = _budget_in(state), {**state, "order": state["order"].removesuffix(BY_BUDGET)}
        size, identity, named = self._info.size, self._info.identity, self._info.sources
        if carry_over and not (named and "sources" in state):
            raise StateError(
                f"carry_over goes by the names of a mix's sources, and {'the state' if named else 'this data'} has "
                'none. Name them from the start, as in mix({"web": web, "code": code}, {"web": 0.7, "code": 0.3})'
            )
        changed = state["size"] != size or (identity and state["dataset"] not in ("", identity))
        if changed and not carry_over:
            raise StateError(
                f"this state is of other data: it was saved on {state['size']} samples with identity "
                f"{state['dataset']!r}, and these are {size} samples with identity {identity!r}"
                + ". To go on with other weights or sources, pass carry_over=True" * bool(named and "sources" in state)
                + self._info.advice
            )
        orders = {self.order}
        if self._order_is_free and self._info.recipe:
            orders |= {"full", "windowed"}
        if state["order"] not in orders or (not self._lanes_are_free and state["lanes"] != self.lanes):
            raise StateError(
                f"this state was saved under the order {state['order']!r} with {state['lanes']} lanes, and this is "
                f"{self.order!r} with {self.lanes}. Its position means nothing under another order"
            )
        sources, carried = mix_state.decode(state) if named else [], []
        epoch, position = state["epoch"], state["position"]
        if changed:
            carried = mix_state.places(sources, state["lanes"], epoch, budget.get("reach", 0) if budget else position)
            epoch, position = epoch + (position == state["size"]), 0
            sources = mix_state.going_on(named, carried, epoch, self._info.advice)
        elif [source[:3] for source in sources if source.quota is not None] != [source[:3] for source in named]:
            raise StateError("this state is damaged: its 'sources' are not those of its mix")
        self._take_batching(budget, 0 < position < size)
        self.order, self.lanes, self.seed = state["order"], state["lanes"], state["seed"]
        if self._agreement:
            self._agreement.forget()
        self._sources, self._carried = sorted(sources, key=lambda source: source.quota is None), carried
        self._move_to(epoch, position, loaded=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy's next loop is the one that the original would run next."""
        if self._pass is None:
            return vars(self)
        start, loaded, _ = (self._position, False, 0) if self._ended else self._start_after(self._pass)
        return {**vars(self), "_pass": None, "_inner": None, "_start": start, "_loaded": loaded}


def _choose_order(info: DatasetInfo, shuffle: bool, order: str, lanes: int | None) -> tuple[str, int]:
    one_of("order", order, ("auto", "full", "windowed"))
    if not shuffle:
        if order != "auto" or lanes is not None:
            raise UsageError("order and lanes say how to shuffle: pass shuffle=True with them")
        return "stored", 0
    if order == "full" and lanes is not None:
        raise UsageError('lanes belong to order="windowed", and cannot apply to "full"')
    if order == "full" or (order == "auto" and lanes is None and not info.prefers_windows):
        return "full", 0
    if info.recipe is None:
        raise UsageError("the windowed order goes by chunks, and this dataset has none")
    if lanes is not None and integer("lanes", lanes) not in _LANE_COUNTS:
        raise UsageError(f"lanes must be a power of two up to {_LANE_COUNTS[-1]}, not {lanes}")
    return "windowed", int(lanes or (16 if info.chunks < 128 else 32))


def _check_form(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise StateError(f"a state is the dict that state_dict() returned, not {type(state).__name__}")
    if type(state.get("version")) is int and state["version"] > STATE_VERSION:
        raise FormatVersionError(
            f"this state has version {state['version']}, and this release reads up to {STATE_VERSION}. Upgrade pyloader"
        )
    for key in ("version", "dataset", "size", "order", "lanes", "seed", "epoch", "position"):
        if type(state.get(key)) is not (str if key in ("dataset", "order") else int):
            raise StateError(f"this state is not one of ours, or is damaged: its {key!r} is {state.get(key)!r}")
    allowed = {
        "version": [STATE_VERSION],
        "lanes": _LANE_COUNTS if state["order"].startswith("windowed") else [0],
        "seed": range(MAX_SEED + 1),
        "epoch": range(2**63),
        "position": range(state["size"] + 1),
    }
    for key, values in allowed.items():
        if state[key] not in values:
            raise StateError(f"this state is damaged: its {key!r} is {state[key]}")


def _budget_in(state: Mapping[str, Any]) -> dict[str, Any] | None:
    if not state["order"].endswith(BY_BUDGET):
        return None
    try:
        saved = dict(json.loads(state["budget"]))
        lowest = {"max_rows": 1, "window": 1, "sorted": 1, "sizes": 0, "batches": 0}
        lowest |= {"reach": 0} if "sources" in state else {}
        sound = all(type(saved[key]) is int and least <= saved[key] < 2**32 for key, least in lowest.items())
        if sound and type(saved["total"]) is float and saved.get("reach", 0) <= state["size"]:
            return saved
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    raise StateError(
        f"this state was saved under a Budget, and its 'budget' is lost or damaged: {repr(state.get('budget'))[:200]}"
    )
