"""One pass of any sampler, which can be saved and taken up again.

A pass is resumed by running the sampler again, with the generators as it had found them, and a checksum proves that it
gave the same indices. A sampler that we do not know may depend on anything, so the rest of its pass is saved whole.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pyloader._util import generators
from pyloader._util.generators import Generators, States
from pyloader.errors import StateError
from pyloader.sampling.sampler_chain import SamplerChain, length_of

_MOST_SAVED_INDICES = 1 << 22
_LONGEST_TAPE = 64
_EPOCH = "epoch"  # On the tape, beside the generators' names.


class Delivered(NamedTuple):
    """The numbers of the batches that have been handed over, which need not be in order."""

    below: int = 0  # All below this,
    above: frozenset[int] = frozenset()  # and these.

    @property
    def total(self) -> int:
        return self.below + len(self.above)

    def has(self, number: int) -> bool:
        return number < self.below or number in self.above

    def and_also(self, number: int) -> Delivered:
        below, above = self.below, self.above | {number}
        while below in above:
            below, above = below + 1, above - {below}
        return Delivered(below, above)


class SamplerPass:
    """It numbers the batches as it draws them. Each change can be repeated after an interrupt."""

    def __init__(self, chain: SamplerChain, held: Generators) -> None:
        self._chain, self._held, self._generators = chain, held, generators.GLOBAL | held
        self._epoch, self._first_state = chain.epoch, chain.own_state()
        # A sampler with a state of its own is left to go at its own pace, since it may adapt to the training.
        self._replays, self._may_drain = chain.replays, chain.is_sized and not chain.is_stateful
        self.batches: dict[int, Any] = {}
        self.exhausted = self._interrupted = self._has_raised = False
        self._numbered: Iterator[tuple[int, Any]] = iter(())
        self.drawn = self._forgotten = self._opens = self._digest = self._batch_size = 0
        self._left_in = self._epoch  # The sampler's epoch when it last ran.
        # For a step: the generators that it used, as it found them, and the epoch if the user had just set that.
        self._tape: dict[int, States] = {}
        self._left: States = {}  # As the sampler last left them.
        # While only a state has looked for the end: each held generator that this moved, before and after, as text.
        self._ending: dict[str, list[str]] = {}
        self._saved: tuple[int, Any] = -1, None

    def open(self) -> None:
        """torch does this twice for new workers, and a sampler may draw random numbers each time."""
        self._opens += 1
        with self._watched(-self._opens):
            self._numbered = enumerate(self._chain.outermost)

    def forget(self, handed: Delivered) -> None:
        for number in range(self._forgotten, handed.below):
            self.batches.pop(number, None)
        self._forgotten = handed.below

    def draw(self) -> bool:
        """Whether there was another."""
        if self.exhausted:
            if self._ending:
                generators.restore(self._held, self.states_at_end())
                self._ending = {}
            return False
        if self.drawn in self.batches or (self.drawn and (self._replays or self._may_drain)):
            return self._draw()
        self._note_epoch()
        if len(self._tape) < _LONGEST_TAPE:
            with self._watched(self.drawn):
                return self._draw()
        found = self._draw()
        self._left_in = self._chain.epoch
        return found

    def _note_epoch(self) -> None:
        """Lightning sets it after it has called `iter`, and an endless sampler is given one for each of its rounds."""
        epoch = self._chain.epoch
        if epoch == self._left_in or self.drawn in self.batches:
            return
        if self.drawn:
            if self._chain.is_sized or self._chain.is_stateful:
                return
            self._tape.setdefault(-1, {}).setdefault(_EPOCH, self._epoch)
            self._tape.setdefault(self.drawn, {})[_EPOCH] = epoch
        self._epoch, self._left_in, self._saved = epoch, epoch, (-1, None)

    def _draw(self) -> bool:
        number, step = self.drawn, itertools.islice(self._numbered, 1)
        try:
            if number not in self.batches:
                self.batches.update(step)  # In one call, which no interrupt splits.
        except KeyboardInterrupt:
            self._interrupted |= number not in self.batches
            raise
        except BaseException:
            self._has_raised = True
            raise
        if number not in self.batches:
            if self._interrupted and number != self._length:
                raise RuntimeError("an interrupt has ended the sampler in the middle of its pass. Start a new loop")
            self.exhausted = True
            return False
        batch = self.batches[number]
        if type(batch) is list:  # Some samplers refill the list that they yield.
            self.batches[number] = batch.copy()
        self._batch_size = self._batch_size or (len(batch) if isinstance(batch, list) else 1)
        text = repr(batch.tolist() if hasattr(batch, "tolist") else batch)
        self._digest, self.drawn = zlib.crc32(text.encode(errors="replace"), self._digest), number + 1
        return True

    @contextlib.contextmanager
    def _watched(self, step: int) -> Iterator[None]:
        before = generators.states_of(self._generators)
        epoch = {key: value for key, value in self._tape.get(step, {}).items() if key == _EPOCH}
        self._tape[step], self._saved = before | epoch, (-1, None)  # All of them, in case an interrupt comes.
        yield
        self._left_in = self._chain.epoch
        used = {name: now for name, now in generators.states_of(self._generators).items() if now != before[name]}
        self._tape[step] = {name: before[name] for name in used if before[name] != self._left.get(name)} | epoch
        if not self._tape[step]:
            del self._tape[step]
        self._left |= used

    @functools.cached_property
    def _length(self) -> int | None:
        """Asked for only when it must be, since some samplers run a whole pass to find it."""
        before = generators.states_of(self._generators)
        try:
            return length_of(self._chain.outermost)
        finally:
            generators.restore(self._generators, before)

    @property
    def _can_save_rest(self) -> bool:
        if not self._may_drain or self._length is None:
            return False
        return (self._length - self.drawn) * max(1, self._batch_size) <= _MOST_SAVED_INDICES

    def is_over(self, handed: Delivered) -> bool:
        """Trainers stop at the length, and never ask for more."""
        if not self.exhausted and handed.total == self.drawn == self._length:
            self._look_past_the_length()
        return self.exhausted and handed.total == self.drawn

    def _look_past_the_length(self) -> None:
        """A sampler may draw random numbers as it ends, as torch's does. That counts only once the loop gets there."""
        before = generators.states_of(self._held)
        if self._draw():
            return
        after = generators.states_of(self._held)
        moved = [name for name in after if after[name] != before[name]]
        self._ending = {name: [generators.to_text(before[name]), generators.to_text(after[name])] for name in moved}
        generators.restore(self._held, before)

    def states_at_end(self) -> States:
        """What the held generators would change to, if the loop reached the sampler's end now."""
        now = generators.states_of(self._held)
        untouched = {
            name: generators.from_text(after)
            for name, (before, after) in self._ending.items()
            if generators.to_text(now.get(name)) == before
        }
        if len(untouched) == len(self._ending) or not self._replays:
            return untouched
        # Others have drawn from them since, so the pass is run again, to end it from where they are.
        again = SamplerPass(self._chain, self._held)
        again._tape = self._tape | {self.drawn: now}
        try:
            again._replay({"opens": self._opens, "drawn": self.drawn, "exhausted": True}, Delivered(self.drawn))
            return generators.states_of(self._held)
        finally:
            generators.restore(self._held, now)

    def _draw_for_state(self) -> None:
        if self.drawn in self.batches or not (self._replays or self.drawn or self.exhausted):
            self.draw()
        if self._replays or self.exhausted or not self._can_save_rest:
            return
        with self._watched(self.drawn):
            while self.drawn < (self._length or 0) and self._draw():
                pass
            if self.drawn == self._length and not self.exhausted:
                self._look_past_the_length()

    def state(self, handed: Delivered) -> dict[str, Any]:
        self._note_epoch()
        if not (self._interrupted or self._has_raised):  # Else it may have lost its place, and a resume runs it again.
            self._draw_for_state()
        if self._saved[0] != self.drawn:  # `prefetch` asks at every step.
            kept = {} if self._replays else self.batches
            self._saved = self.drawn, {"tape": generators.to_text(self._tape), "batches": _stored(kept)}
        counts = {
            "opens": self._opens,
            "drawn": self.drawn,
            "handed": handed.below,
            "also_handed": sorted(handed.above),
        }
        start = {"epoch": self._epoch, "first_state": self._first_state}
        end = {"exhausted": self.exhausted, "ending": dict(self._ending)}
        return {**counts, **start, **self._saved[1], "digest": self._digest, **end}

    def resume(self, state: Mapping[str, Any], last_state: Any, same_rank: bool) -> Delivered:
        """The sampler is as it was at the start of the pass. `last_state` is its own, as it was saved."""
        handed = Delivered(state["handed"], frozenset(state["also_handed"]))
        self._forgotten = handed.below
        self._tape = {int(step): states for step, states in generators.from_text(state["tape"]).items()}
        saved = {number: batch for number, batch in _loaded(state["batches"]).items() if not handed.has(number)}
        if same_rank and state["exhausted"] and not self._replays:
            self._go_on_from(state, saved, last_state)
        elif self._replay(state, handed) != (state["drawn"], state["digest"]) and same_rank:
            if self._replays or not self._chain.is_stateful:
                raise StateError(
                    f"the sampler does not give the {state['drawn']} batches that it gave before this state was saved. "
                    "The sampler, its seed, the batch size and the dataset must be as they were; and a sampler with no "
                    "length must draw from a generator that it holds, or have state_dict and load_state_dict"
                )
            self._go_on_from(state, saved, last_state)
        self._ending = dict(state.get("ending", {}))
        return handed

    def _replay(self, state: Mapping[str, Any], handed: Delivered) -> tuple[int, int]:
        outside = generators.states_of(generators.GLOBAL)
        try:
            while self._opens < state["opens"]:
                self._opens += 1
                self._wind_to(-self._opens)
                self._numbered = enumerate(self._chain.outermost)
            for step in range(state["drawn"] + state["exhausted"]):
                if step in self._tape:
                    self._wind_to(step)
                if not self._draw():
                    break
                if handed.has(step):
                    del self.batches[step]
        finally:
            generators.restore(generators.GLOBAL, outside)
        self._chain.set_epoch(self._tape.get(self.drawn, {}).get(_EPOCH))
        self._left_in = self._chain.epoch
        return self.drawn, self._digest

    def _wind_to(self, step: int) -> None:
        taped = self._tape.get(step, {})
        generators.restore(self._generators, taped)
        self._chain.set_epoch(taped.get(_EPOCH))

    def _go_on_from(self, state: Mapping[str, Any], batches: dict[int, Any], last_state: Any) -> None:
        self._chain.load_own_state(last_state)
        self._opens, self.drawn, self._digest = state["opens"], state["drawn"], state["digest"]
        self.batches, self.exhausted = batches, state["exhausted"]
        if not self.exhausted:
            self._numbered = enumerate(self._chain.outermost, self.drawn)


def check_pass(state: Mapping[str, Any]) -> None:
    """Raises ValueError, TypeError or KeyError if it is not what `SamplerPass.state` gives."""
    generators.from_text(state["tape"])
    _loaded(state["batches"])
    if missing := {"epoch", "first_state", "digest", "exhausted", "also_handed"} - state.keys():
        raise KeyError(min(missing))
    if not (0 <= state["handed"] <= state["drawn"] and 0 < state["opens"] <= 2):
        raise ValueError("its counts do not fit together")


def _stored(batches: dict[int, Any]) -> Any:
    """Plain indices become text. Any others stay the objects that they are."""

    def is_index(value: Any) -> bool:
        return type(value) is str or (type(value) is not bool and isinstance(value, numbers.Integral))

    def plain(index: Any) -> Any:
        return index if type(index) is str else int(index)

    pairs = list(batches.items())
    if not all(all(map(is_index, batch)) if type(batch) is list else is_index(batch) for _, batch in pairs):
        return tuple(pairs)
    return generators.to_text([(n, list(map(plain, one)) if type(one) is list else plain(one)) for n, one in pairs])


def _loaded(stored: Any) -> dict[int, Any]:
    return dict(generators.from_text(stored) if isinstance(stored, str) else stored)
