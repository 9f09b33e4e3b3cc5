"""What a new loop means for the iterator of the last one. It is known or declared, and never guessed."""

from __future__ import annotations

import enum
import inspect
import io
from typing import Any

from torch.utils.data import DataLoader

from pyloader import _core
from pyloader._util.torch_internals import DataLoaderIterator
from pyloader.errors import UsageError


class Reuse(enum.Enum):
    NONE = enum.auto()  # Nobody else holds it, so it ends with its loop.
    GOES_ON = enum.auto()  # If `iter(source)` gives it again, it goes on where it was.
    REWINDS = enum.auto()  # If so, it has started over.
    UNKNOWN = enum.auto()


def never_rewinds(source: Any) -> bool:
    """Whether it is an iterator whose `__iter__` is known to do nothing."""
    method = getattr(type(source), "__iter__", None)
    return _core.has_builtin_iter(source) or method in (DataLoaderIterator.__iter__, io.IOBase.__iter__)


def check_rewinds(source: Any, rewinds: bool | None) -> None:
    if rewinds is None:
        return
    if not isinstance(rewinds, bool):
        raise UsageError(f"rewinds must be True, False or None, not {rewinds!r}")
    method = getattr(type(source), "__iter__", None)
    makes_new = not inspect.isfunction(method) or inspect.isgeneratorfunction(method)
    if makes_new and not hasattr(type(source), "__next__"):
        raise _cannot_apply(source)
    if rewinds and never_rewinds(source):
        raise UsageError(f"rewinds=True cannot apply: a new loop never rewinds a {type(source).__name__}")


def reuse_of(source: Any, iterator: Any, rewinds: bool | None, *, alone: bool) -> Reuse:
    """For the result of `iter(source)`. `alone` says that nothing else refers to it."""
    if rewinds is not None:
        if alone:
            raise _cannot_apply(source)
        return Reuse.REWINDS if rewinds else Reuse.GOES_ON
    if alone:
        return Reuse.NONE
    if isinstance(source, DataLoader) and iterator is getattr(source, "_iterator", None):  # Its workers persist.
        return Reuse.REWINDS
    # A source that keeps a file, or an iterator of torch's, can rewind it.
    if never_rewinds(source) or _core.has_builtin_iter(iterator):
        return Reuse.GOES_ON
    return Reuse.REWINDS if isinstance(source, DataLoader) else Reuse.UNKNOWN


def _cannot_apply(source: Any) -> UsageError:
    return UsageError(
        f"rewinds is for a source that gives every loop the same iterator, and this {type(source).__name__} does not"
    )
