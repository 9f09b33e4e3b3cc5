"""Applies `columns` and `transforms` to samples that Python makes, and so have no schema."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from pyloader._util.arguments import join_path
from pyloader._util.tree import Tree, lies_in
from pyloader.errors import UsageError
from pyloader.plan.planner import plan_sample_fields
from pyloader.plan.request import Request
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.transforms.slices import one_sample


class SampleSteps:
    """Runs the fields' plans: `of_sample` before the collation, `join` after it, and then `after_transfer`."""

    def __init__(self, request: Request, *, mapped: bool, collates: bool) -> None:
        """`mapped` says that `map` makes the samples. `collates` is false if a `collate_fn` collates them."""
        columns, transforms = request.columns, request.transforms
        self.transforms, self._columns = transforms, None if columns is None else set(columns)
        self._leading = {
            path for column in columns or () for path in itertools.accumulate(column.split("."), "{}.{}".format)
        }
        plans = plan_sample_fields(transforms, request.bucket_sizes, mapped=mapped, collates=collates)
        self.places = {name: plan.steps for name, plan in plans.items()}
        self._fields = {name: plan.python for name, plan in plans.items() if plan.python}
        self._added_keys = {name: plan.added_keys for name, plan in plans.items()}
        self._on_device = {name: plan.device for name, plan in plans.items() if plan.device}
        # The values of these are kept out of the samples' collation.
        self._apart = [name for name, one in self._fields.items() if one.as_list or one.cast or one.pad]
        names = [*self._apart, *self._on_device]
        if names and not collates:
            raise UsageError(
                f"with a collate_fn, only functions can be among the transforms of {names[0]!r}: others cannot apply"
            )

    def __bool__(self) -> bool:
        """Whether `of_sample` has anything to do."""
        return self._columns is not None or bool(self._fields)

    def of_sample(self, sample: Any, index: Any) -> tuple[Any, dict[str, Any]]:
        """The sample, with 0 in the place of each value that is joined apart; and those values."""
        if self._columns is not None:
            sample = _select(sample, self._columns, self._leading)
        if not self._fields:
            return sample, {}
        tree, places = _find(sample, list(self._fields))
        apart = {}
        with one_sample():
            for name, place in places.items():
                tree.leaves[place] = self._fields[name].of_row(tree.leaves[place], index)
                if name in self._apart:
                    apart[name], tree.leaves[place] = tree.leaves[place], 0
        return tree.rebuild(tree.leaves), apart

    def join(
        self, batch: Any, apart: Sequence[dict[str, Any]], indices: Sequence[Any], collate: Callable[[list[Any]], Any]
    ) -> Any:
        """Puts the fields that were kept apart into the collated batch."""
        if not self._apart:
            return batch
        tree, places = _find(batch, self._apart)
        added = []
        for name, place in places.items():
            tree.leaves[place] = self._fields[name].join([row[name] for row in apart], indices, collate)
            if keys := self._added_keys[name]:
                tree.leaves[place], *values = tree.leaves[place]
                added += [(name, key, value) for key, value in zip(keys, values, strict=True)]
        batch = tree.rebuild(tree.leaves)
        for name, key, value in added:
            parent = name.rpartition(".")[0]
            around, place_of = _find(batch, [parent]) if parent else (None, {})
            add_key(around.leaves[place_of[parent]] if around else batch, key, value)
        return batch

    def after_transfer(self, batch: Any) -> Any:
        if not self._on_device:
            return batch
        tree, places = _find(batch, list(self._on_device))
        for name, place in places.items():
            tree.leaves[place] = self._on_device[name](tree.leaves[place])
        return tree.rebuild(tree.leaves)


def add_key(batch: Any, key: str, value: Any) -> None:
    if not isinstance(batch, MutableMapping) or key in batch:
        raise UsageError(f"index_key and mask_key add a new key to a dict, and cannot add {key!r} to this batch")
    batch[key] = value


def _find(value: Any, names: list[str]) -> tuple[Tree, dict[str, int]]:
    """Takes a sample or batch apart as far as these fields, and says which leaves they are."""
    if names == [BARE_COLUMN] and not (isinstance(value, Mapping) and BARE_COLUMN in value):
        return Tree(value, lambda *_: True), {BARE_COLUMN: 0}
    tree = Tree(value, lambda path, _: bool(path) and not any(name.startswith(path + ".") for name in names))
    if missing := [name for name in names if name not in tree.paths]:
        known = ", ".join(path for path in tree.paths[:50] if path) or BARE_COLUMN
        raise UsageError(f"transforms names {missing[0]!r}, which is not a field of a sample. The fields are: {known}")
    return tree, {name: tree.paths.index(name) for name in names}


def _select(sample: Any, columns: set[str], leading: set[str]) -> Any:
    """`leading` has the columns, and the paths of all that they lie in."""
    found: set[str] = set()

    def keep(value: Any, path: str) -> Any:
        if path in columns:
            found.add(path)
            return value
        numbered = enumerate(value) if isinstance(value, tuple | list) else ()
        members = value.items() if isinstance(value, Mapping) else numbered
        named = ((key, join_path(path, key), member) for key, member in members)
        kept = {key: keep(member, name) for key, name, member in named if name in leading}
        return kept if isinstance(value, Mapping) else tuple(kept.values())

    selected = keep(sample, "")
    if missing := [column for column in columns - found if not lies_in(column, found)]:
        raise UsageError(f"columns names {min(missing)!r}, which a sample lacks")
    return selected
