"""Where a `DataLoader` is in an epoch, and the state that saves that."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from pyloader import _core
from pyloader.base import generators
from pyloader.errors import FormatVersionError, StateError
from pyloader.order.sampler_kinds import SamplerChain
from pyloader.order.sampler_pass import SamplerPass, Window, check_pass
from pyloader.run.pooled import Report

_VERSION = 1
_TYPES = {"size": int, "rank": int, "world_size": int, "workers": int, "passes": int, "turn": int, "ended": list}
_TYPES |= {"phase": str, "generators": str, "streams": list, "pass": dict}
_PHASES = _MIDDLE, _LAST_BATCH, _BETWEEN = "middle", "last batch", "between epochs"


class Place:
    """A loop only leaves its last report in its queue's `note`, which takes one step. `settle` then applies that."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        dataset, self.workers = loader.dataset, loader.num_workers
        self.is_stream = isinstance(dataset, IterableDataset)
        self.chain = SamplerChain(None if self.is_stream else loader._index_sampler)
        self._size = -1 if self.is_stream or not isinstance(dataset, Sized) else len(dataset)
        self._stream_length = len(loader) if self.is_stream and loader._IterableDataset_len_called is not None else None
        roots = {"generator": loader.generator, "sampler": self.chain.outermost}
        # Workers have copies of the dataset's generators, and a stream saves its own.
        is_elsewhere = self.workers or self.is_stream
        self._held = generators.held_by(roots | {"dataset": dataset}, skip=dataset if is_elsewhere else None)
        self.window: Window = Window()
        self.queue: _core.Queue | None = None
        self.seed: int | None = None  # The workers'. It is drawn whenever they start.
        self.passes = 0  # How many have gone before under that seed.
        self.streams: dict[int, Any] = {}  # For each worker: its generators' states or its dataset's, pickled.
        self.turn, self.ended = 0, set[int]()
        self.finished = True
        self._first_epoch, self._batches, self._settled = self.chain.epoch, 0, None

    def begin(self) -> None:
        self.finished = False
        if not self.is_stream:
            self.window = SamplerPass(self.chain, self._held)

    def settle(self, *, errors: bool = True) -> None:
        """A batch that failed counts once the loop goes on past it."""
        report = self.queue.note if self.queue else None
        if report is None or report is self._settled or (report.error and not errors):
            return
        self._apply(report)
        self._settled, self._batches = (
            report,
            self._batches + bool(not self.is_stream or (report.note and report.note.has_batch)),
        )

    def _apply(self, report: Report) -> None:
        self.window.hand_over(report.number)
        self.turn = report.worker + 1
        if report.generator_states:
            self.streams[report.worker] = report.generator_states
        elif self.is_stream and report.note:
            self.streams[report.worker] = report.note.state
            if report.note.ended:
                self.ended.add(report.worker)

    @property
    def has_ended(self) -> bool:
        return self.is_stream and len(self.ended) == max(1, self.workers)

    @property
    def batches(self) -> int:
        return self._batches

    def state(self) -> dict[str, Any]:
        self.settle(errors=False)
        window, phase = self.window, _BETWEEN
        if not self.finished:
            is_over = window.is_over() if isinstance(window, SamplerPass) else self._batches == self._stream_length
            phase = _LAST_BATCH if is_over or self.has_ended else _MIDDLE
        rank, world_size = self.chain.ranks
        saved_pass = window.state() if isinstance(window, SamplerPass) and phase == _MIDDLE else {}
        return {
            "version": _VERSION,
            "size": self._size,
            "rank": rank,
            "world_size": world_size,
            "workers": self.workers,
            "phase": phase,
            "seed": self.seed,
            "passes": self.passes,
            "batches": self._batches,
            "turn": self.turn,
            "ended": sorted(self.ended),
            "streams": [self._stream_state(worker, phase) for worker in range(max(1, self.workers))],
            "pass": saved_pass,
            "epoch": self.chain.epoch,
            "epoch_is_done": phase == _LAST_BATCH and self.chain.epoch == self._first_epoch,
            "sampler": self.chain.own_state(),
            "generators": generators.to_text(generators.states_of(self._held)),
        }

    def _stream_state(self, worker: int, phase: str) -> Any:
        pickled = self.streams.get(worker)
        if pickled is None or (self.is_stream and phase != _MIDDLE):
            return None
        if isinstance(pickled, str):
            raise StateError(f"the state_dict of the dataset in worker {worker} failed: {pickled}")
        return [pickle.loads(pickled)] if self.is_stream else generators.to_text(pickle.loads(pickled))

    def check(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise StateError(f"a state is the dict that state_dict() returned, not {type(state).__name__}")
        if type(state.get("version")) is int and state["version"] > _VERSION:
            raise FormatVersionError(
                f"this state has version {state['version']}, and this release reads up to {_VERSION}. Upgrade pyloader"
            )
        for key in self.state():
            if key not in state or not isinstance(state[key], _TYPES.get(key, object)):
                raise StateError(
                    f"this state is not a pyloader.DataLoader's, or is damaged: its {key!r} is {state.get(key)!r}"
                )
        try:
            generators.from_text(state["generators"])
            if _PHASES.index(state["phase"]) == 0 and not self.is_stream:
                check_pass(state["pass"])
        except (ValueError, TypeError, KeyError) as error:
            raise StateError(f"this state is damaged, or is of another kind of dataset: {error!r}") from None
        if state["phase"] != _MIDDLE:
            return
        rank, world_size = self.chain.ranks
        needs = {"size": self._size, "world_size": world_size} | ({"workers": self.workers} if self.is_stream else {})
        for key, now in needs.items():
            if state[key] != now:
                raise StateError(
                    f"this state is from the middle of an epoch with the {key} {state[key]}, and that is now {now}. "
                    "A DataLoader resumes on the same data and ranks; a Loader resumes on any number of ranks"
                )
        if state["rank"] != rank and not self.chain.shards:
            warnings.warn(
                f"rank {rank} is given the state of rank {state['rank']}, and goes on as that one would. Unless the "
                "sampler or dataset divides the samples among the ranks by itself, save a state for each rank",
                stacklevel=3,
            )

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Sets the sampler, when a state is loaded. The user may then pick another epoch, which starts afresh."""
        if state["pass"]:
            self.chain.load_own_state(state["pass"]["first_state"])
            self.chain.set_epoch(state["pass"]["epoch"])
        else:
            self.chain.load_own_state(state["sampler"])
            if state["epoch"] is not None:
                self.chain.set_epoch(state["epoch"] + state["epoch_is_done"])

    def resume(self, state: Mapping[str, Any], *, keyed: bool, persistent: bool) -> bool:
        """Returns whether the epoch goes on. Else a new one begins, with the generators as they were."""
        rank = self.chain.ranks[0]
        same_rank = state["rank"] == rank
        saved_epoch = state["pass"]["epoch"] if state["pass"] else state["epoch"]
        is_that_epoch = self.chain.epoch == saved_epoch
        goes_on: bool = state["phase"] == _MIDDLE and is_that_epoch
        if state["seed"] is not None and (goes_on or persistent):
            self.seed = state["seed"] if same_rank or keyed else _core.derive(state["seed"], rank) >> 2
            self.passes = state["passes"] + (not goes_on)
            if self.is_stream and goes_on:
                self.streams = {n: pickle.dumps(one[0]) for n, one in enumerate(state["streams"]) if one}
            elif not self.is_stream and same_rank and state["workers"] == self.workers:
                texts = enumerate(state["streams"])
                self.streams = {n: pickle.dumps(generators.from_text(text)) for n, text in texts if text}
        if goes_on:
            self.turn, self.ended, self._batches = state["turn"], set(state["ended"]), state["batches"]
            if isinstance(self.window, SamplerPass):
                self.window.resume(state["pass"], state["sampler"], same_rank=same_rank)
        elif (
            isinstance(self.window, SamplerPass)
            and state["epoch_is_done"]
            and is_that_epoch
            and saved_epoch is not None
        ):
            self.window.exhausted = goes_on = True  # The user has asked for that epoch by name.
            self.seed = state["seed"]
        if same_rank:
            generators.restore(self._held, generators.from_text(state["generators"]))
        return goes_on
