"""Lightning's entry point, which adds `pyloader.integrations.lightning.ExactResume` to a job that uses pyloader.

Every `Trainer` in the environment imports this module. So it lies outside the package, whose import loads native code,
and it imports the package only after the job itself has.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    base = importlib.import_module(package).Callback
    # Lightning finds a callback's part of a checkpoint by this name.
    return type("ExactResume", (_Placeholder, base), {"_package": package})()


class _Placeholder:
    """Puts the real callback in its own place, unless the trainer has one."""

    _package: str
    _checkpoint: dict[str, Any] | None = None  # The parts that the real callback reads.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not hasattr(trainer.fit_loop, "_combined_loader_states_to_load"):  # Before 2.2, it saves no loader's state.
            return
        if "pyloader" in sys.modules:
            self._replace(trainer)
            return
        # The hook that makes a loader may be the first to import pyloader.
        loops = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
        for loop in loops:
            vars(loop._data_source).setdefault("dataloader", functools.partial(self._watch, trainer, loop._data_source))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        own = {name: state for name, state in checkpoint.get("callbacks", {}).items() if name == "ExactResume"}
        self._checkpoint = {"loops": checkpoint.get("loops", {}), "callbacks": own}

    def _watch(self, trainer: Any, source: Any) -> Any:
        given = type(source).dataloader(source)
        callback = self._replace(trainer) if "pyloader" in sys.modules else None
        if callback:
            callback.on_load_checkpoint(trainer, trainer.lightning_module, self._checkpoint or {})
            callback._adopt(trainer, source, given)
        return given

    def _replace(self, trainer: Any) -> Any:
        from pyloader.integrations.lightning import ExactResume

        if self not in trainer.callbacks or any(isinstance(one, ExactResume) for one in trainer.callbacks):
            return None
        callback = trainer.callbacks[trainer.callbacks.index(self)] = ExactResume()
        callback.setup(trainer, trainer.lightning_module, trainer.state.fn)
        return callback

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self._package,)
