"""Saves and resumes one pass of a `DataLoader`'s sampler, which may be any sampler.

A pass is resumed by running the sampler again, with the random generators set as they were, and a checksum proves that
it gave the same indices. An unknown sampler may depend on anything, so the rest of its indices are saved whole.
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

_MAX_SAVED_INDICES = 1 << 22
_MAX_LOGGED_STEPS = 64
_EPOCH = "epoch"  # A key in the log of random states, beside the generators' names.


class Delivered(NamedTuple):
    """The numbers of the batches that have been handed over, which need not be in order."""

    below: int = 0  # Every batch below this number has been handed over.
    above: frozenset[int] = frozenset()  # So have these later ones.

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
    """Draws a sampler's batches, and numbers them. Each method can be called again after an interrupt."""

    def __init__(self, chain: SamplerChain, held: Generators) -> None:
        self._chain, self._held, self._generators = chain, held, generators.GLOBAL | held
        self._epoch, self._first_state = chain.epoch, chain.own_state()
        # A sampler with a state of its own is never run ahead to its end, since it may adapt to the training.
        self._replays, self._may_run_ahead = chain.replays, chain.is_sized and not chain.is_stateful
        self.batches: dict[int, Any] = {}  # Drawn and not yet forgotten, by number.
        self.exhausted = self._interrupted = self._has_raised = False
        self._numbered: Iterator[tuple[int, Any]] = iter(())
        self.drawn = self._forgotten = self._opens = self._checksum = self._batch_size = 0
        self._last_epoch = self._epoch  # The sampler's epoch when it last ran.
        # By step: the states, before that step, of the generators that it used, and the epoch if the user had just set
        # one. Steps -1 and -2 are the calls of `open`. A state saves this log as "tape".
        self._rng_log: dict[int, States] = {}
        self._last_states: States = {}  # The generators' states when the sampler last used them.
        # After `_probe_end`, until the loop gets there: each held generator that it moved, before and after, as text.
        self._end_states: dict[str, list[str]] = {}
        self._encoded: tuple[int, Any] = -1, None  # A value of `drawn`, and the costly part of the state at it.

    def open(self) -> None:
        """Calls `iter` on the sampler, which may draw random numbers. torch calls it twice when it starts workers."""
        self._opens += 1
        with self._logging_rng(-self._opens):
            self._numbered = enumerate(self._chain.outermost)

    def forget(self, handed: Delivered) -> None:
        for number in range(self._forgotten, handed.below):
            self.batches.pop(number, None)
        self._forgotten = handed.below

    def draw(self) -> bool:
        """Draws the next batch into `batches`. Returns False if the sampler has ended."""
        if self.exhausted:
            if self._end_states:
                generators.restore(self._held, self.states_at_end())
                self._end_states = {}
            return False
        if self.drawn in self.batches or (self.drawn and (self._replays or self._may_run_ahead)):
            return self._draw()
        self._note_epoch()
        if len(self._rng_log) < _MAX_LOGGED_STEPS:
            with self._logging_rng(self.drawn):
                return self._draw()
        found = self._draw()
        self._last_epoch = self._chain.epoch
        return found

    def _note_epoch(self) -> None:
        """Records a change of epoch. Lightning sets it after `iter`, and an endless sampler gets one for each round."""
        epoch = self._chain.epoch
        if epoch == self._last_epoch or self.drawn in self.batches:
            return
        if self.drawn:
            if self._chain.is_sized or self._chain.is_stateful:
                return
            self._rng_log.setdefault(-1, {}).setdefault(_EPOCH, self._epoch)
            self._rng_log.setdefault(self.drawn, {})[_EPOCH] = epoch
        self._epoch, self._last_epoch, self._encoded = epoch, epoch, (-1, None)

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
        self._checksum, self.drawn = zlib.crc32(text.encode(errors="replace"), self._checksum), number + 1
        return True

    @contextlib.contextmanager
    def _logging_rng(self, step: int) -> Iterator[None]:
        """Logs the generators that the block draws from, unless they are still as the sampler last left them."""
        before = generators.states_of(self._generators)
        epoch = {key: value for key, value in self._rng_log.get(step, {}).items() if key == _EPOCH}
        self._rng_log[step], self._encoded = before | epoch, (-1, None)  # Logs all, in case of an interrupt.
        yield
        self._last_epoch = self._chain.epoch
        used = {name: now for name, now in generators.states_of(self._generators).items() if now != before[name]}
        moved = {name: before[name] for name in used if before[name] != self._last_states.get(name)}
        self._rng_log[step] = moved | epoch
        if not self._rng_log[step]:
            del self._rng_log[step]
        self._last_states |= used

    @functools.cached_property
    def _length(self) -> int | None:
        """The sampler's `len`. It is found only when needed, since some samplers run a whole pass for it."""
        before = generators.states_of(self._generators)
        try:
            return length_of(self._chain.outermost)
        finally:
            generators.restore(self._generators, before)

    def is_over(self, handed: Delivered) -> bool:
        """Whether all batches were handed over. Trainers stop at `len`, so the sampler may not have ended yet."""
        if not self.exhausted and handed.total == self.drawn == self._length:
            self._probe_end()
        return self.exhausted and handed.total == self.drawn

    def _probe_end(self) -> None:
        """Draws past `len`. If the sampler uses random numbers as it ends, as torch's does, that is undone for now."""
        before = generators.states_of(self._held)
        if self._draw():
            return
        after = generators.states_of(self._held)
        moved = [name for name in after if after[name] != before[name]]
        self._end_states = {name: [generators.to_text(before[name]), generators.to_text(after[name])] for name in moved}
        generators.restore(self._held, before)

    def states_at_end(self) -> States:
        """What the held generators would change to, if the loop reached the sampler's end now."""
        now = generators.states_of(self._held)
        untouched = {
            name: generators.from_text(after)
            for name, (before, after) in self._end_states.items()
            if generators.to_text(now.get(name)) == before
        }
        if len(untouched) == len(self._end_states) or not self._replays:
            return untouched
        # Other code has drawn from those generators since, so replay the pass, and end it from their present states.
        again = SamplerPass(self._chain, self._held)
        again._rng_log = self._rng_log | {self.drawn: now}
        try:
            again._replay({"opens": self._opens, "drawn": self.drawn, "exhausted": True}, Delivered(self.drawn))
            return generators.states_of(self._held)
        finally:
            generators.restore(self._held, now)

    def _draw_for_state(self) -> None:
        if self.drawn in self.batches or not (self._replays or self.drawn or self.exhausted):
            self.draw()
        if self._replays or self.exhausted or not self._may_run_ahead or self._length is None:
            return
        if (self._length - self.drawn) * max(1, self._batch_size) > _MAX_SAVED_INDICES:
            return
        with self._logging_rng(self.drawn):
            while self.drawn < self._length and self._draw():
                pass
            if self.drawn == self._length and not self.exhausted:
                self._probe_end()

    def state(self, handed: Delivered) -> dict[str, Any]:
        self._note_epoch()
        if not (self._interrupted or self._has_raised):  # Else the sampler may have lost its place; a resume replays.
            self._draw_for_state()
        if self._encoded[0] != self.drawn:  # `prefetch` asks at every step.
            kept = {} if self._replays else self.batches
            self._encoded = self.drawn, {"tape": generators.to_text(self._rng_log), "batches": _encode_batches(kept)}
        counts = {"opens": self._opens, "drawn": self.drawn}
        delivered = {"handed": handed.below, "also_handed": sorted(handed.above)}
        start = {"epoch": self._epoch, "first_state": self._first_state}
        end = {"exhausted": self.exhausted, "ending": dict(self._end_states)}
        return {**counts, **delivered, **start, **self._encoded[1], "digest": self._checksum, **end}

    def resume(self, state: Mapping[str, Any], last_state: Any, same_rank: bool) -> Delivered:
        """The sampler must be as at the start of the pass. `last_state` is its own `state_dict` from the save."""
        handed = Delivered(state["handed"], frozenset(state["also_handed"]))
        self._forgotten = handed.below
        self._rng_log = {int(step): states for step, states in generators.from_text(state["tape"]).items()}
        saved = {number: batch for number, batch in _decode_batches(state["batches"]).items() if not handed.has(number)}
        if same_rank and state["exhausted"] and not self._replays:
            self._resume_from_saved(state, saved, last_state)
        elif self._replay(state, handed) != (state["drawn"], state["digest"]) and same_rank:
            if self._replays or not self._chain.is_stateful:
                raise StateError(
                    f"the sampler does not give the {state['drawn']} batches that it gave before this state was saved. "
                    "The sampler, its seed, the batch size and the dataset must be as they were; and a sampler with no "
                    "length must draw from a generator that it holds, or have state_dict and load_state_dict"
                )
            self._resume_from_saved(state, saved, last_state)
        self._end_states = dict(state.get("ending", {}))
        return handed

    def _replay(self, state: Mapping[str, Any], handed: Delivered) -> tuple[int, int]:
        outside = generators.states_of(generators.GLOBAL)
        try:
            while self._opens < state["opens"]:
                self._opens += 1
                self._restore_logged(-self._opens)
                self._numbered = enumerate(self._chain.outermost)
            for step in range(state["drawn"] + state["exhausted"]):
                if step in self._rng_log:
                    self._restore_logged(step)
                if not self._draw():
                    break
                if handed.has(step):
                    del self.batches[step]
        finally:
            generators.restore(generators.GLOBAL, outside)
        self._chain.set_epoch(self._rng_log.get(self.drawn, {}).get(_EPOCH))
        self._last_epoch = self._chain.epoch
        return self.drawn, self._checksum

    def _restore_logged(self, step: int) -> None:
        logged = self._rng_log.get(step, {})
        generators.restore(self._generators, logged)
        self._chain.set_epoch(logged.get(_EPOCH))

    def _resume_from_saved(self, state: Mapping[str, Any], batches: dict[int, Any], last_state: Any) -> None:
        self._chain.load_own_state(last_state)
        self._opens, self.drawn, self._checksum = state["opens"], state["drawn"], state["digest"]
        self.batches, self.exhausted = batches, state["exhausted"]
        if not self.exhausted:
            self._numbered = enumerate(self._chain.outermost, self.drawn)


def check_pass(state: Mapping[str, Any]) -> None:
    """Raises ValueError, TypeError or KeyError unless `state` is what `SamplerPass.state` gives."""
    generators.from_text(state["tape"])
    _decode_batches(state["batches"])
    if missing := {"epoch", "first_state", "digest", "exhausted", "also_handed"} - state.keys():
        raise KeyError(min(missing))
    if not (0 <= state["handed"] <= state["drawn"] and 0 < state["opens"] <= 2):
        raise ValueError("its counts do not fit together")


def _encode_batches(batches: dict[int, Any]) -> Any:
    """Encodes batches of integers and strings as one text. Batches of other objects are kept as they are."""

    def is_index(value: Any) -> bool:
        return type(value) is str or (type(value) is not bool and isinstance(value, numbers.Integral))

    def plain(index: Any) -> Any:
        return index if type(index) is str else int(index)

    pairs = list(batches.items())
    if not all(all(map(is_index, batch)) if type(batch) is list else is_index(batch) for _, batch in pairs):
        return tuple(pairs)
    return generators.to_text([(n, list(map(plain, one)) if type(one) is list else plain(one)) for n, one in pairs])


def _decode_batches(stored: Any) -> dict[int, Any]:
    return dict(generators.from_text(stored) if isinstance(stored, str) else stored)
