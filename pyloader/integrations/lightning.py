"""The callback that keeps our loaders in step with Lightning's count of batches, and its logged values exact."""

from __future__ import annotations

import functools
import json
import math
from typing import Any
from unittest import mock

import torch
from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from pyloader._util.ragged import Ragged
from pyloader._util.torch_internals import tree_iter, tree_leaves
from pyloader._util.weak_set import WeakSet
from pyloader.errors import StateError, UsageError
from pyloader.integrations.double_sharding import hides_unsharded_loader
from pyloader.loaders.data_loader import DataLoader
from pyloader.loaders.data_loader_state import MIDDLE
from pyloader.loaders.loader import Loader
from pyloader.loaders.prefetch import batch_source
from pyloader.sampling.epoch_sampler import BY_BUDGET
from pyloader.sampling.sampler_chain import SamplerChain

try:
    from lightning.pytorch import Callback
except ImportError:
    from pytorch_lightning import Callback


class ExactResume(Callback):  # type: ignore[misc]
    """Puts each loader where an unbroken run has it, and keeps the values of `self.log` exact over the ranks.

    Lightning adds it to every `Trainer` by itself. It does nothing in a job that has none of our loaders.

    Lightning counts an epoch's batches itself. So if the global batch has changed, only a checkpoint from the end of an
    epoch is accepted.

    A step that an exception cut short is repeated, and an epoch that `max_steps` cut short is finished. Each validation
    starts at its loader's first batch. With `pad_last=True`, apply the mask to what you log, and pass the count of real
    rows as `batch_size`.

    A `pyloader.DataLoader` gets Lightning's `DistributedSampler` as torch's does, unless it is inside `prefetch`. A
    sampler of your own must hold its generator, since Lightning does not save the global ones.
    """

    def __init__(self) -> None:
        self._has_trained = False
        self._states: list[Any] = []  # The loaders', in the checkpoint that is being resumed.
        self._global_batches: list[int] = []  # From that checkpoint too.
        self._was_seeded = False  # Whether its loaders had our generators.
        self._generators: dict[int, torch.Generator] = {}  # By a DataLoader's place among the training loaders.
        self._borrowers: WeakSet[Any] = WeakSet()  # The samplers and loaders that have one, until the fit ends.
        self._is_uneven = False  # Whether a Budget is finishing an epoch that it began without this callback.
        self._logs: _ExactLogs | None = None  # Of the latest evaluation.
        self._filler_steps: list[int | None] = []  # For each of its loaders.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Hooks the requests for loaders, since Lightning asks for a length only once, when it gets one."""
        self._has_trained = False
        if stage == "fit":
            self._generators = {}
        for source in trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source:
            source.dataloader = functools.partial(self._request, trainer, source)

    def _request(self, trainer: Any, source: Any) -> Any:
        given = type(source).dataloader(source)
        self._adopt(trainer, source, given)
        return given

    def _adopt(self, trainer: Any, source: Any, given: Any) -> None:
        """Gives a loop's loaders constant lengths. The entry point calls this for a hook that imports pyloader."""
        iterables = given.flattened if hasattr(given, "flattened") else tree_leaves(given)
        for loader in _among(iterables):
            if source is trainer.fit_loop._data_source:
                loader.sampler.require_length("Lightning")
                loader.sampler.handles_fillers = True  # To train on a sample twice does no harm.
                _ExactLogs(trainer.fit_loop.epoch_loop._results, trainer.world_size)
            loader.sampler.even_out()
        if source is trainer.fit_loop._data_source and trainer.world_size == 1:
            self._lend_generators(iterables)

    def _lend_generators(self, iterables: list[Any]) -> None:
        """Gives a generator to each `DataLoader` that shuffles with the global one, which Lightning does not save."""
        if not self._was_seeded and any(isinstance(one, dict) and one.get("phase") == MIDDLE for one in self._states):
            return  # That epoch must be finished as it began.
        for place, loader in enumerate(map(batch_source, iterables)):
            if borrowers := _without_generator(loader):
                if place not in self._generators:  # A loader that is made anew for each epoch goes on with the same.
                    self._generators[place] = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
                for one in borrowers:
                    one.generator = self._generators[place]
                    self._borrowers.add(one)

    def teardown(self, *_: Any, **__: Any) -> None:
        for one in self._borrowers:
            one.generator = None
        self._borrowers = WeakSet()

    on_exception = teardown

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Saves each state as of the last trained batch. Lightning may have taken one ahead, or cut a step short."""
        if global_batches := [loader.sampler.global_batch for loader in _loaders(trainer)]:
            checkpoint["callbacks"][self.state_key] = {"global_batches": global_batches}
        if self._generators:
            checkpoint["callbacks"].setdefault(self.state_key, {})["seeded"] = True
        states, count = _states_in(checkpoint), trainer.fit_loop.epoch_loop.batch_progress
        trained = count.current.processed
        for number, loader in enumerate(_stateful(trainer) if states else ()):
            if isinstance(loader, DataLoader) and loader._epoch_state:
                is_over = count.is_last_batch and trained == count.current.ready
                states[number] = loader._epoch_state.followed().state(trained, is_over=is_over)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._states = _states_in(checkpoint)
        own = checkpoint.get("callbacks", {}).get(self.state_key, {})
        self._global_batches, self._was_seeded = own.get("global_batches", []), own.get("seeded", False)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        fit, states, self._states = trainer.fit_loop, self._states, []
        _refuse_unsharded(trainer, fit._combined_loader.flattened)
        were_loaded = not fit._combined_loader_states_to_load
        if loaders := _loaders(trainer):
            _check_sharding(trainer, loaders)
            if trainer.ckpt_path:
                self._resume(trainer, loaders, states)
                were_loaded &= not _has_uneven_budget(states)
        saved = [pair for pair in zip(_stateful(trainer), states, strict=False) if isinstance(pair[0], DataLoader)]
        epochs = fit.epoch_progress.current
        if epochs.processed == epochs.started and any(state["phase"] == MIDDLE for _, state in saved):
            _reopen_epoch(trainer)
        # An iterable that starts a new epoch needs nothing, and Lightning has taken its first batch already.
        saved = [
            (one, state)
            for one, state in saved
            if state["phase"] == MIDDLE or not isinstance(one.dataset, IterableDataset)
        ]
        if saved and not were_loaded:
            for loader, state in saved:
                loader.load_state_dict(state)
            fit._combined_loader_states_to_load = []
            iter(fit._data_fetcher)

    def _resume(self, trainer: Any, loaders: list[Loader], states: list[Any]) -> None:
        fit, count = trainer.fit_loop, trainer.fit_loop.epoch_loop.batch_progress
        epoch, trained = fit.epoch_progress.current.processed, count.current.processed
        is_over = count.is_last_batch and trained == count.current.ready
        # Lightning has not loaded these if estimated_stepping_batches had the loaders set up early, or after max_steps.
        waiting, fit._combined_loader_states_to_load = fit._combined_loader_states_to_load, []
        if trained and not is_over:
            fit._combined_loader._load_state_dicts(waiting)
            self._check_global_batches(loaders, trained)
            if states:
                epoch = _unfinished_epoch(trainer, max(loaders, key=len), trained)
        else:
            for one, state in zip(_stateful(trainer), waiting, strict=False):
                if isinstance(one, Loader) and "hints" in state:  # Without them, streams are replayed from their start.
                    one.load_state_dict(state)
            for loader in loaders:
                loader.sampler.seek(0, 0)  # Lightning sets the epoch.
        if _has_uneven_budget(states):
            self._even_out(trainer)
        if is_over and trainer.num_training_batches != math.inf:
            # It tells a finished epoch by comparing its count with the length, which may have changed.
            more = trainer.num_training_batches - count.current.processed
            for name, value in vars(count.current).items():
                setattr(count.current, name, value + more)
        cycles = fit._combined_loader._mode == "max_size_cycle"
        for loader in () if is_over else loaders:
            passes, steps = divmod(trained, len(loader)) if cycles else (0, min(trained, len(loader)))
            loader.sampler.seek(epoch + passes, steps, alias=epoch)

    def _check_global_batches(self, loaders: list[Loader], trained: int) -> None:
        if len(self._global_batches) != len(loaders):  # It was saved without this callback.
            return
        for loader, before in zip(loaders, self._global_batches, strict=True):
            now = loader.sampler.global_batch
            if before != now and loader.budget:
                raise StateError(
                    f"this checkpoint is {trained} steps into an epoch, on {before} ranks, and there are now {now}. "
                    "Lightning would go on from that count of steps. Keep the ranks, or resume at an epoch's end"
                )
            if before != now:
                raise StateError(
                    f"this checkpoint is {trained} batches of {before} samples into an epoch, and the global batch is "
                    f"now {now}. Lightning would go on from that count of batches, and lose samples or stop early. "
                    "Keep batch_size times the number of ranks as it was, or resume at an epoch's end"
                )

    def _even_out(self, trainer: Any) -> None:
        """Evens out each Budget that is not in the middle of an epoch, and has Lightning ask for the lengths again."""
        self._is_uneven = False
        for loader in _loaders(trainer):
            try:
                loader.sampler.even_out()
            except StateError:
                self._is_uneven = True
        fit = trainer.fit_loop
        combined, fit._combined_loader = fit._combined_loader, None
        with mock.patch.object(fit._data_source, "dataloader", lambda: combined):
            fit.setup_data()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        for loader in _loaders(trainer):
            if self._has_trained:  # A short one may have cycled into this epoch, and would keep a place in it.
                loader.sampler.seek(loader.epoch, 0)
            else:
                _hold_start(loader)
        if self._has_trained and self._is_uneven:
            self._even_out(trainer)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._has_trained = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._logs:
            self._logs.is_filler = False
        loop = trainer._evaluation_loop
        iterables = loop._combined_loader.flattened
        _refuse_unsharded(trainer, iterables)
        for loader in _among(iterables):
            if loader._resolved.streams:  # Each of their epochs has other rows, and the results could not be compared.
                loader.sampler.seek(0, 0)
            _hold_start(loader)
        self._logs = _ExactLogs(loop._results, trainer.world_size) if _among(iterables) else None
        # In any other mode, a step has a batch of each.
        apart = len(iterables) == 1 or loop._combined_loader._mode == "sequential"
        self._filler_steps = [_filler_step(one) if apart else None for one in iterables]

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._logs:
            self._logs.is_filler = batch_idx == self._filler_steps[dataloader_idx]

    on_test_start, on_test_batch_start = on_validation_start, on_validation_batch_start


class _ExactLogs:
    """Makes the values of `self.log` exact when the ranks' batches differ in size, or are fillers.

    It replaces two methods of the collection in which one of Lightning's loops keeps what is logged.
    """

    def __init__(self, results: Any, world_size: int) -> None:
        self._results, self._world_size = results, world_size
        self.is_filler = False  # Whether the latest batch has no row of this rank's own.
        results.update_metrics, results._extract_batch_size = self._update, self._batch_size

    def _batch_size(self, metric: Any, given: int | None, meta: Any) -> Any:
        """Lightning would take the length of a `Ragged`'s first row for the batch's size."""
        results = self._results
        if given is None and results.batch_size is None and meta.on_epoch:
            first = next((leaf for leaf in tree_iter(results.batch) if isinstance(leaf, torch.Tensor | Ragged)), None)
            if isinstance(first, Ragged):
                results.batch_size = len(first)
        return type(results)._extract_batch_size(results, metric, given, meta)

    def _update(self, key: str, value: Any, batch_size: int) -> None:
        results, metric = self._results, self._results[key]
        update = type(results).update_metrics
        if self.is_filler and results.batch is not None and metric.is_tensor and metric.meta.on_epoch:
            before = metric.value
            update(results, key, value, 0)  # It cannot be skipped, since the ranks may meet in it.
            metric.value = before
        else:  # Lightning truncates the mean of the ranks' weights. These leave no remainder.
            update(results, key, value, batch_size * self._world_size if metric.meta.sync.should else batch_size)


def _among(iterables: list[Any]) -> list[Loader]:
    """The `Loader`s, also those inside a `prefetch` that passes their batches on one by one."""
    return [one for one in map(batch_source, iterables) if isinstance(one, Loader)]


def _loaders(trainer: Any) -> list[Loader]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else _among(combined.flattened)


def _without_generator(loader: Any) -> list[Any]:
    """A `DataLoader`'s random samplers that have no generator. With them the loader, which seeds its workers."""
    samplers = SamplerChain(loader).samplers if isinstance(loader, DataLoader) else []
    kinds = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
    unseeded = [one for one in samplers if isinstance(one, kinds) and getattr(one, "generator", False) is None]
    return [*unseeded, loader] if unseeded and loader.generator is None else unseeded


def _hold_start(loader: Loader) -> None:
    """Makes the start of its epoch a loaded position, which no hook uses up by looking at batches."""
    loader.set_epoch(loader.epoch)
    if loader.sampler.starts_epoch:
        loader.sampler.seek(loader.epoch, 0)


def _filler_step(iterable: Any) -> int | None:
    """The step of the next loop at which this rank gets only fillers. It can only be the last."""
    for loader in _among([iterable]):
        schedule = loader.sampler.next_schedule()
        if schedule.steps and not schedule.deal(schedule.steps - 1)[2]:
            return schedule.steps - 1
    return None


def _refuse_unsharded(trainer: Any, iterables: list[Any]) -> None:
    shards = trainer.world_size > 1 and trainer._accelerator_connector.use_distributed_sampler
    if shards and any(map(hides_unsharded_loader, iterables)):
        raise UsageError(
            "Lightning cannot shard a DataLoader inside prefetch, so every rank would get all the samples. Give it "
            "a DistributedSampler, or pass the DataLoader itself. If it has only this rank's share already, pass "
            "Trainer(use_distributed_sampler=False)"
        )


def _check_sharding(trainer: Any, loaders: list[Loader]) -> None:
    shares = trainer.distributed_sampler_kwargs or {}
    if shares.get("num_replicas", trainer.world_size) < trainer.world_size:
        for loader in loaders:
            loader.sampler.ranks.require_data_parallel(shares["rank"], shares["num_replicas"])


def _has_uneven_budget(states: list[Any]) -> bool:
    ours = (state for state in states if isinstance(state, dict) and str(state.get("order")).endswith(BY_BUDGET))
    return any(not json.loads(state["budget"])["batches"] for state in ours)


def _stateful(trainer: Any) -> list[Any]:
    """The loaders whose states Lightning saves."""
    loaders = trainer.fit_loop._combined_loader.flattened
    return [loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]


def _states_in(checkpoint: dict[str, Any]) -> list[Any]:
    saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return saved.get("combined_loader", [])  # type: ignore[no-any-return]


def _reopen_epoch(trainer: Any) -> None:
    """Goes back into an epoch that max_steps or should_stop cut short, which Lightning counts as done."""
    progress = trainer.fit_loop.epoch_progress
    for tracker in (progress.current, progress.total):
        tracker.processed, tracker.completed = tracker.processed - 1, min(tracker.completed, tracker.processed - 1)
    trainer.fit_loop.restarting = True


def _unfinished_epoch(trainer: Any, longest: Loader, trained: int) -> int:
    progress = trainer.fit_loop.epoch_progress
    epoch, reached = int(progress.current.processed), longest.state_dict()["epoch"]
    if reached == epoch - 1:
        _reopen_epoch(trainer)
        return epoch - 1
    if reached != epoch and len(longest) > trained:
        raise StateError(
            f"this checkpoint is {trained} batches into Lightning's epoch {epoch}, and the Loader was in its epoch "
            f"{reached}. Leave set_epoch to Lightning"
        )
    return epoch
