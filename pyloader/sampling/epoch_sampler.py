"""The sampler behind `Loader` and `ElasticSampler`: it makes each loop's schedule, and saves and loads the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pyloader import _core
from pyloader._util.arguments import integer, one_of
from pyloader.errors import StateError, UsageError
from pyloader.sampling import mix_state
from pyloader.sampling.epoch_position import EpochPass, LoopStart, PositionTracker, check_peeks
from pyloader.sampling.rank_agreement import RankAgreement
from pyloader.sampling.ranks import Ranks, has_process_group
from pyloader.sampling.shuffling import LANED, MAX_SEED, DatasetInfo, choose_order
from pyloader.sampling.state_checks import BY_BUDGET, STATE_VERSION, check_data, same_states, saved_budget

__all__ = ["BY_BUDGET", "MAX_SEED", "DatasetInfo", "EpochPass", "EpochSampler"]


class EpochSampler:
    """Deals each epoch's samples to the ranks, in batches of a fixed size.

    The sample at each position depends on the seed and the epoch alone, so the whole state is a few integers.
    A loop calls `begin`, `before_batch` for each batch, `after_batches` if it runs out, and always `end`.
    """

    has_length = True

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
        self._tracker = PositionTracker(info.size, after_break if shuffle or after_break else "restart")
        if drop_last and pad_last:
            raise UsageError("pad_last fills the short last batch that drop_last drops: pass only one of them")
        self.batch_size = integer("batch_size", batch_size, 1, 2**31)
        self.seed = integer("seed", seed, 0, MAX_SEED)
        self.drop_last, self.pad_last = bool(drop_last), bool(pad_last)
        self.ranks = Ranks(rank, world_size)
        self.handles_fillers = False  # Whether the user or an adapter keeps repeated samples out of the results.
        self._info = info
        self._sources: Sequence[mix_state.Source] = info.sources
        self._carried_over: Sequence[mix_state.Source] = ()  # Where `carry_over` left the sources, until a loop begins.
        self.order, self.lanes = choose_order(info, bool(shuffle), order, lanes)
        # A loaded state may bring its own order and lanes, unless the user has chosen them.
        self._order_is_auto, self._lanes_are_auto = shuffle and order == "auto", lanes is None
        self._idle_hints: dict[str, Any] = {}  # Of streams that were taken out of this mix, in case they come back.
        self._agreement = RankAgreement() if check_ranks else None

    @property
    def latest_loop(self) -> EpochPass | None:
        return self._tracker.loop

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._tracker.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next loop, and starts it anew. A loaded position survives if it lies in that epoch."""
        epoch = integer("epoch", epoch)
        if self._carried_over:  # A new phase of training may number its epochs anew.
            self._sources = mix_state.continue_from(self._carried_over, self._info.sources, epoch)
        self._tracker.set_epoch(epoch)

    def seek(self, epoch: int, steps: int, *, alias: int | None = None) -> None:
        """Makes the next loop start after this many steps of an epoch, even if `set_epoch(alias)` is called first."""
        self._tracker.move_to(integer("epoch", epoch), 0)
        position = self.next_schedule().position_after(integer("steps", steps))
        self._tracker.move_to(epoch, position, loaded=True)
        self._tracker.alias = None if alias is None else (alias, LoopStart(epoch, position))

    def next_schedule(self) -> _core.Schedule:
        return self._next_pass().schedule

    @property
    def steps_left(self) -> int:
        """How many steps the next loop will have."""
        return self.next_schedule().steps

    @property
    def starts_epoch(self) -> bool:
        """Whether the next loop starts at the beginning of an epoch."""
        return not self._tracker.next_start().position

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks.resolve()[1]

    @property
    def usual_rows(self) -> int:
        """The number of rows in a typical batch."""
        return self.batch_size

    def require_length(self, trainer: str) -> None:
        """Raises if epochs have no known length, by which that trainer would find its place."""

    def even_out(self) -> None:
        """Gives all epochs the same `len`. With a fixed batch size they already have it."""

    def __len__(self) -> int:
        """The number of steps in a whole epoch."""
        self._check_fillers()
        return self._epoch_steps()

    def _epoch_steps(self) -> int:
        whole, rest = divmod(self._info.size, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def _check_fillers(self) -> None:
        """Refuses unmarked fillers (repeats that keep a rank from being empty) if unshuffled, as in an evaluation."""
        world_size = self.ranks.resolve()[1]
        if self.order != "stored" or world_size == 1 or self.handles_fillers or self.pad_last or self.drop_last:
            return
        epoch, start, _, _ = self._tracker.next_start()
        if self._needs_fillers(epoch, start, world_size):
            raise UsageError(
                f"the last step of these {self._info.size - start} samples has too few for {world_size} "
                "ranks, so some would get a repeat, and nothing would mark it. Pass mask_key to mark repeats, or "
                "drop_last=True to leave that step out, or pad_last=True to accept them"
            )

    def _needs_fillers(self, epoch: int, start: int, world_size: int) -> bool:
        """With a batch size above 1, a short last step borrows samples from the step before it, if there is one."""
        left = self._info.size - start
        return 0 < left < world_size or (self.batch_size == 1 and left % world_size > 0)

    def _next_pass(self) -> EpochPass:
        start = self._tracker.next_start()
        return EpochPass(self._schedule(start.epoch, start.position), *start, self._tracker.generation)

    def _recipe(self) -> _core.Recipe:
        info = self._info
        firsts = [[source.first for source in self._sources[: len(info.sources)]]] if info.sources else []
        return info.recipe(self.order == "striped", *firsts) if info.recipe else _core.chunks_recipe([info.size], 0)

    def _shuffle_options(self, epoch: int) -> dict[str, Any]:
        return {"shuffle": self.order != "stored", "lanes": self.lanes, "seed": self.seed, "epoch": epoch}

    def _schedule(self, epoch: int, start: int) -> _core.Schedule:
        rank, world_size = self.ranks.resolve()
        return _core.Schedule(
            self._recipe(),
            **self._shuffle_options(epoch),
            start=start,
            batch_size=self.batch_size,
            rank=rank,
            world_size=world_size,
            drop_last=self.drop_last,
            pad_last=self.pad_last,
        )

    def begin(self) -> EpochPass:
        """Starts a loop. From now on, the state has that loop's position."""
        self._check_fillers()
        loop, world_size, last = self._next_pass(), self.ranks.resolve()[1], self._tracker.loop
        self._check_loop(loop)
        outer = last if last and last.running else None
        if self._agreement and world_size > 1 and has_process_group():
            settings = {**self._state(), "epoch": loop.epoch, "position": loop.start}
            settings |= {name: getattr(self, name) for name in ("batch_size", "drop_last", "pad_last")}
            continues = bool(last and not outer and last.taken > 1 and loop.start and not loop.loaded)
            loop.shared = self._agreement.begin({**settings, "world_size": world_size}, continues=continues)
        self._carried_over = ()
        self._tracker.begin(loop, outer)
        return loop

    def _check_loop(self, loop: EpochPass) -> None:
        if not loop.schedule.steps and not loop.start:
            size = self._info.size
            raise UsageError(
                f"an epoch has no batch, since drop_last drops all {size} samples: they do not fill one step on "
                f"{self.ranks.resolve()[1]} rank(s). Lower the batch size, or leave drop_last out"
                if size
                else "an epoch has no batch, since this data has no samples"
            )
        if loop.loaded and self._tracker.after_break is None:
            check_peeks(loop.peeks, ', or pass after_break="continue"')

    def before_batch(self, loop: EpochPass) -> None:
        if loop.shared:
            loop.shared.before_batch(loop.done + 1, loop.schedule.steps, loop.reached)
        self._tracker.follow(loop)

    def after_batches(self, loop: EpochPass) -> None:
        loop.exhausted = True
        if loop.shared:
            loop.shared.after_batches()

    def end(self, loop: EpochPass) -> None:
        self._tracker.end(loop)
        if loop.shared:
            loop.shared.leave()

    def rewind_loop(self, loop: EpochPass, done: int, waiting: int) -> None:
        """Undoes a prefetching thread's reading ahead: `loop` has `done` batches, `waiting` of them with workers."""
        loop.done, loop.waiting, loop.exhausted = done, range(waiting), False
        if loop.shared and self._agreement and loop.taken < loop.schedule.steps:
            # Each rank's thread has read a different way ahead, and what the ranks do next must not depend on that.
            if self._next_pass().start != loop.start:
                self._agreement.reset()
            elif loop.schedule.steps > 2:
                loop.shared.finished = False
                loop.shared.before_batch(2, loop.schedule.steps, loop.reached)

    @property
    def _group(self) -> int:
        """How many lanes go to a rank together."""
        return 1

    def chunks_at_a_time(self) -> int:
        """How many chunks of one source this rank reads side by side, plus room for the chunks that follow them."""
        world_size, groups = self.ranks.resolve()[1], self.lanes // self._group
        share = -(-groups // world_size) + 2 * groups // (world_size * self.batch_size) + 2
        return min(groups, share) * self._group + 2

    def state_dict(self) -> dict[str, Any]:
        self._tracker.check_one_loop()
        return self._state() | self._idle_hints

    def _state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "dataset": self._info.identity,
            "size": self._info.size,
            "order": self.order,
            "lanes": self.lanes,
            "seed": self.seed,
            "epoch": self._tracker.epoch,
            "position": self._tracker.position,
            **({"sources": mix_state.encode(self._sources)} if self._sources else {}),
            **self._batching_state(),
        }

    def _batching_state(self) -> dict[str, Any]:
        """Further entries of the state, for a subclass whose position depends on how batches are cut."""
        return {}

    def _load_batching_state(self, saved: Mapping[str, Any] | None, mid_epoch: bool) -> None:
        """Loads `saved`, the state's budget. It runs after all other checks, and must change nothing if it raises."""
        if saved and mid_epoch:
            raise StateError(
                "this state was saved in the middle of an epoch, under a Budget or Buckets, so its position would lose "
                "and repeat samples with a batch size. Finish that epoch as it began; a batch size can follow an "
                "epoch's end"
            )

    def load_state_dict(self, state: Any, *, carry_over: bool = False) -> None:
        """Makes the next loop resume. The state's seed replaces ours, since its position depends on that seed."""
        state = same_states(state)[0]
        budget, order, lanes = saved_budget(state), state["order"].removesuffix(BY_BUDGET), state["lanes"]
        data_changed = check_data(state, self._info, carry_over=carry_over)
        orders = {self.order}
        if self._order_is_auto and self._info.recipe:
            orders |= {"full", *LANED}
        if order not in orders or (not self._lanes_are_auto and lanes != self.lanes):
            raise StateError(
                f"this state was saved under the order {order!r} with {lanes} lanes, and this is "
                f"{self.order!r} with {self.lanes}. Its position means nothing under another order"
            )
        epoch, position, named = state["epoch"], state["position"], self._info.sources
        sources, carried_over = mix_state.decode(state) if named else [], []
        if data_changed:
            carried_over = mix_state.stop_at(sources, lanes, epoch, budget.get("reach", 0) if budget else position)
            epoch, position = epoch + (position == state["size"]), 0
            sources = mix_state.continue_from(carried_over, named, epoch, self._info.advice)
        elif [source[:3] for source in sources if source.quota is not None] != [source[:3] for source in named]:
            raise StateError("this state is damaged: its 'sources' are not those of its mix")
        self._load_batching_state(budget, 0 < position < self._info.size)
        self.order, self.lanes, self.seed = order, lanes, state["seed"]
        self._idle_hints = {"hints": state["hints"]} if "hints" in state else {}
        if self._agreement:
            self._agreement.reset()
        self._sources, self._carried_over = sorted(sources, key=lambda source: source.quota is None), carried_over
        self._tracker.move_to(epoch, position, loaded=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tracker": self._tracker.detached_copy()}
