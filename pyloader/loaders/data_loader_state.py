"""Where a `DataLoader` is in an epoch, and the state that saves that."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from pyloader import _core
from pyloader._util import generators
from pyloader._util.torch_internals import reported_length
from pyloader.errors import StateError
from pyloader.execution.executor import BatchReport
from pyloader.sampling.epoch_position import NESTED_LOOP
from pyloader.sampling.sampler_chain import SamplerChain, length_of
from pyloader.sampling.sampler_pass import Delivered, SamplerPass, check_pass
from pyloader.sampling.state_checks import check_version

_VERSION = 1
_PHASES = MIDDLE, _LAST_BATCH, _BETWEEN = "middle", "last batch", "between epochs"
_TYPES: dict[str, Any] = {"phase": str, "generators": str, "streams": list | tuple, "ended": list, "pass": list | tuple}
_TYPES |= dict.fromkeys(("version", "size", "rank", "world_size", "workers", "passes", "batches", "turn"), int)
_TYPES |= {"seed": int | None, "epoch": int | None, "epoch_is_done": bool, "sampler": object}
_RECENT_KEPT = 3  # A trainer may have taken a batch ahead, and failed in the step before it.


class EpochProgress(NamedTuple):
    """How far an epoch has come."""

    delivered: Delivered = Delivered()  # An iterable's turns count too, when they give no batch.
    batches: int = 0
    turn: int = 0  # The worker whose batch is next.
    ended: frozenset[int] = frozenset()  # The workers whose copy of an iterable has.
    streams: Mapping[int, Any] = {}  # For each worker: its generators' states or its dataset's, pickled.
    report: BatchReport | None = None  # The latest.
    samples: int = 0  # Of an iterable.

    def after(self, report: BatchReport, *, is_stream: bool) -> EpochProgress:
        result = report.details if is_stream else None
        stream = result.state if result else report.generator_states
        return EpochProgress(
            self.delivered.and_also(report.number),
            self.batches + (result.has_batch if result else 1),
            report.worker + 1,
            self.ended | {report.worker} if result and result.ended else self.ended,
            {**self.streams, report.worker: stream} if result or stream else self.streams,
            report,
            self.samples + (result.samples if result else 0),
        )


class EpochState:
    """The position in one epoch, which can be saved and resumed.

    A hand-over only stores its report in the queue's `note`, since Ctrl-C cannot split that. `settle` applies it later.
    """

    def __init__(self, loader: DataLoader[Any], *, begins: bool = False) -> None:
        dataset = self._dataset = loader.dataset
        self.workers = loader.num_workers
        self.is_stream, self.finished = isinstance(dataset, IterableDataset), not begins
        self.chain = SamplerChain(loader)
        self._size = -1 if self.is_stream else length_of(dataset) or 0
        self._stream_length = None if reported_length(loader) is None else len(loader)
        self._batch_size = loader.batch_size or 1
        self._stream_samples = 0 if loader.drop_last else reported_length(loader) or 0
        roots = {"generator": loader.generator, "sampler": self.chain.outermost, "dataset": dataset}
        # Workers have their own copies of the dataset's generators, and an iterable saves its own.
        self._held = generators.held_by(roots, skip=dataset if self.workers or self.is_stream else None)
        self._first_epoch = self.chain.epoch
        self.sampler = SamplerPass(self.chain, self._held) if begins and not self.is_stream else None
        self.queue: _core.Queue | None = None
        self.is_open = False  # Whether its iterator could give more batches.
        self.outer: EpochState | None = None  # The loop that was open when this one began.
        self.resumed: Mapping[str, Any] | None = None  # The loaded state that it goes on from, in mid-epoch.
        self.peeks = 0  # How many loops before it have only peeked at that state's next batch.
        self.seed: int | None = None  # The workers'. It is drawn whenever they start.
        self.passes = 0  # How many have gone before under that seed.
        self._recent = [EpochProgress()]  # One for each of the latest counts of batches.

    def follow(self, before: EpochState) -> None:
        """Goes on from the previous epoch of the same persistent workers."""
        self.seed, self.passes = before.seed, before.passes + 1
        self._recent = [EpochProgress(streams={} if self.is_stream else before.settle().streams)]

    def settle(self, *, errors: bool = True) -> EpochProgress:
        """The progress so far. Without `errors`, a batch that has just failed is not counted."""
        report, last = self.queue.note if self.queue else None, self._recent[-1]
        if report is None or report is last.report or (report.error and not errors):
            return last
        progress = last.after(report, is_stream=self.is_stream)
        self._recent = [*(one for one in self._recent if one.batches < progress.batches), progress][-_RECENT_KEPT:]
        if self.sampler:
            self.sampler.forget(self._recent[0].delivered)
        return progress

    def followed(self) -> EpochState:
        """The loop that a saved state describes: after a peek from inside another loop, that other loop."""
        outer = self.outer
        if self.is_open or not (outer and outer.is_open):
            return self
        if self.settle().batches <= 1 and not self.finished:
            return outer
        if outer.settle().batches > 1 and outer.state()["phase"] == MIDDLE:
            raise StateError(NESTED_LOOP)
        return self

    def peeked_at(self) -> Mapping[str, Any] | None:
        """The state that it resumed, if it took one batch at most. Such a peek does not use a loaded state up."""
        saved = self.resumed
        if saved is None or self.settle().batches > saved["batches"] + 1 or self.chain.epoch != self._resumed_epoch:
            return None
        return saved if self.state()["phase"] == MIDDLE else None

    def has_ended(self, progress: EpochProgress) -> bool:
        return len(progress.ended) == max(1, self.workers)

    def state(self, batches: int | None = None, *, is_over: bool = False) -> dict[str, Any]:
        """The state to save: as it was after so many `batches`, if that is recent, and else as it is now.

        `is_over` says that the trainer will ask for no more in this epoch.
        """
        latest = self.settle(errors=False)
        progress = next((one for one in self._recent if one.batches == batches), latest)
        if self.finished and progress is latest:
            phase = _BETWEEN
        elif self.sampler:
            phase = _LAST_BATCH if self.sampler.is_over(progress.delivered) or is_over else MIDDLE
        else:
            # Several workers may each end with a short batch, and then there are more batches than the length says.
            is_complete = progress.batches == self._stream_length and progress.samples >= self._stream_samples
            phase = _LAST_BATCH if self.has_ended(progress) or is_complete or is_over else MIDDLE
        rank, world_size = self.chain.ranks
        saved_pass: dict[str, Any] = {}
        if phase == MIDDLE and self.sampler:
            saved_pass = {**self.sampler.state(progress.delivered), "rank": rank}
        elif phase == MIDDLE:
            saved_pass = {"samples": progress.samples}
        held = generators.states_of(self._held)
        if self.sampler and phase == _LAST_BATCH and not is_over:
            held |= self.sampler.states_at_end()
        # torch.distributed.checkpoint needs the same keys in every state, and takes dicts and lists apart.
        return {
            "version": _VERSION,
            "size": self._size,
            "rank": rank,
            "world_size": world_size,
            "workers": self.workers,
            "phase": phase,
            "seed": self.seed,
            "passes": self.passes,
            "batches": progress.batches,
            "turn": progress.turn,
            "ended": sorted(progress.ended),
            "streams": tuple(
                self._saved(progress.streams.get(worker), phase) for worker in range(max(1, self.workers))
            ),
            "pass": tuple(saved_pass.items()),
            "epoch": self.chain.epoch,
            "epoch_is_done": phase == _LAST_BATCH and self.chain.epoch == self._first_epoch,
            "sampler": self.chain.own_state(),
            "generators": generators.to_text(held),
        }

    def _saved(self, pickled: bytes | str | None, phase: str) -> Any:
        if pickled is None or (self.is_stream and phase != MIDDLE):
            return None
        if isinstance(pickled, str):
            raise StateError(f"the state_dict of the dataset failed: {pickled}")
        return [pickle.loads(pickled)] if self.is_stream else generators.to_text(pickle.loads(pickled))

    def check(self, state: Mapping[str, Any], *, shared: bool) -> None:
        _check_form(state, has_sampler=not self.is_stream)
        rank, world_size = self.chain.ranks
        needs = {"size": self._size, "world_size": world_size} | ({"workers": self.workers} if self.is_stream else {})
        for key, now in needs.items() if state["phase"] == MIDDLE else ():
            if state[key] != now:
                raise StateError(
                    f"this state is from the middle of an epoch with the {key} {state[key]}, and that is now {now}. "
                    "A DataLoader resumes on the same data and ranks; a Loader resumes on any number of ranks"
                )
        if state["rank"] != rank and not (shared or self.chain.shards) and self._may_belong_to_its_rank(state):
            raise StateError(
                f"rank {rank} is given the state of rank {state['rank']}, and would go on as that one does, which can "
                "repeat and lose samples. Save a state for each rank. If your sampler or iterable takes each rank's "
                "share by itself, and its state is the same on all, use DataLoader(..., shared_state=True)"
            )

    def _may_belong_to_its_rank(self, state: Mapping[str, Any]) -> bool:
        if state["phase"] == MIDDLE:
            return not self.chain.is_fixed
        has_unknown_seed = not all(isinstance(one, torch.Generator) for one in self._of_sampler().values())
        return state["sampler"] is not None or has_unknown_seed

    def _of_sampler(self) -> generators.Generators:
        """The generators in the sampler's attributes, but not those of the dataset, which it often refers to."""
        found = generators.held_by({"sampler": self.chain.outermost}, skip=self._dataset, in_code=False)
        own = set(map(id, found.values()))
        return {name: one for name, one in self._held.items() if id(one) in own}

    def _in_step(self, states: generators.States, *, shared: bool) -> generators.Generators:
        """The generators that are the same on all ranks, and so take their states from any."""
        saved = {name: one for name, one in self._held.items() if name in states}
        alike = {name: one for name, one in saved.items() if generators.seeded_alike(one, states[name])}
        return alike | (self._of_sampler() if shared or self.chain.shards else {})

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Sets the sampler, when a state is loaded. The user may then pick another epoch, which starts afresh."""
        if not self.is_stream and (saved_pass := dict(state["pass"])):
            self.chain.load_own_state(saved_pass["first_state"])
            self.chain.set_epoch(saved_pass["epoch"])
        else:
            self.chain.load_own_state(state["sampler"])
            if state["epoch"] is not None:
                self.chain.set_epoch(state["epoch"] + state["epoch_is_done"])

    def resume(self, state: Mapping[str, Any], *, keyed: bool, persistent: bool, shared: bool) -> bool:
        """Applies a state as a loop starts. Returns whether the saved epoch goes on, and not a new one."""
        rank, saved_pass = self.chain.ranks[0], dict(state["pass"])
        same_rank = state["rank"] == saved_pass.get("rank", rank) == rank
        saved_epoch = saved_pass.get("epoch", state["epoch"])
        is_that_epoch = self.chain.epoch in (None, saved_epoch)  # `prepare` saves a dataset's epoch there too.
        goes_on: bool = state["phase"] == MIDDLE and is_that_epoch
        saved = [(worker, one) for worker, one in enumerate(state["streams"]) if one]
        streams: dict[int, bytes] = {}
        if state["seed"] is not None and (goes_on or persistent):
            self.seed = state["seed"] if same_rank or keyed else _core.derive(state["seed"], rank) >> 2
            self.passes = state["passes"] + (not goes_on)
            if self.is_stream:
                streams = {worker: pickle.dumps(one[0]) for worker, one in saved}
            elif same_rank and state["workers"] == self.workers:
                streams = {worker: pickle.dumps(generators.from_text(one)) for worker, one in saved}
        progress = EpochProgress(streams=streams)
        if goes_on:
            self.resumed, self._resumed_epoch = state, self.chain.epoch
            delivered = self.sampler.resume(saved_pass, state["sampler"], same_rank) if self.sampler else Delivered()
            samples = saved_pass.get("samples", state["batches"] * self._batch_size)
            ended = frozenset(state["ended"])
            progress = EpochProgress(delivered, state["batches"], state["turn"], ended, streams, None, samples)
        elif self.sampler and state["epoch_is_done"] and is_that_epoch and self.chain.epoch is not None:
            self.sampler.exhausted = goes_on = True  # The user has asked for that epoch by name.
            self.seed = state["seed"]
        self._recent = [progress]
        states = generators.from_text(state["generators"])
        generators.restore(self._held if same_rank else self._in_step(states, shared=shared), states)
        return goes_on


def _check_form(state: Mapping[str, Any], *, has_sampler: bool) -> None:
    check_version(state, _VERSION)
    for key, kind in _TYPES.items():
        if key not in state or not isinstance(state[key], kind):
            raise StateError(f"this state is not a DataLoader's, or is damaged: its {key!r} is {state.get(key)!r}")
    try:
        generators.from_text(state["generators"])
        if _PHASES.index(state["phase"]) == 0 and has_sampler:
            check_pass(dict(state["pass"]))
    except (ValueError, TypeError, KeyError) as error:
        raise StateError(f"this state is damaged, or is of another kind of dataset: {error!r}") from None
