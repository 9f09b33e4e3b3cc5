"""Counts the rows of any nested batch, and slices it by rows."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from pyloader._util.arguments import integer, join_path, paths
from pyloader._util.ragged import Ragged
from pyloader._util.tree import Tree, is_container, lies_in
from pyloader.errors import UsageError
from pyloader.execution.transfer.custom_to import has_own_to

Slicer = Callable[[int, int], Any]
Sizes = set[int] | None  # The numbers of rows that a value could have. None if it fits any.


def _is_array(value: Any) -> bool:
    return isinstance(value, Ragged) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _is_sequence(value: Any) -> bool:
    """Whether it is a list or plain tuple, which may be a set of fields, or may have one entry for each row."""
    return isinstance(value, list) or type(value) is tuple


def _is_constant_tuple(value: Any) -> bool:
    return type(value) is tuple and all(isinstance(item, int | float | None) for item in value)


class _RowCounter:
    """Finds how many rows a batch has. The options are those of `split_batch`."""

    def __init__(
        self,
        batch: Any,
        shared: Iterable[str | int] = (),
        dims: Mapping[Any, int] | None = None,
        per_sample: Iterable[str | int] = (),
        counts: Mapping[Any, Any] | None = None,
    ) -> None:
        self._shared, self._per_sample = paths(shared), paths(per_sample)
        self._dims = {str(path): integer(f"dims[{path!r}]", dim, -64, 63) for path, dim in (dims or {}).items()}
        self._offsets = {str(path): _offsets(batch, str(path), given) for path, given in (counts or {}).items()}
        self._declared = {*self._shared, *self._per_sample, *self._dims, *self._offsets}
        self._seen: set[str] = set()
        self.count, self._reference, self.agreed = self._find_count(batch)

    def _is_one_field(self, path: str, value: Any) -> bool:
        """Whether this value is one field, whatever the number of rows."""
        self._seen.add(path)
        if path in self._shared or path in self._per_sample or isinstance(value, torch.Size | PackedSequence):
            return True
        return _is_sequence(value) and _nearest(self._offsets, path) is not None

    def _is_undecided(self, path: str, value: Any) -> bool:
        """Whether only the number of rows can tell if this is a set of fields or has one entry a row."""
        declared_as_fields = path in self._dims or any(name.startswith(path + ".") for name in self._declared)
        holds_arrays = _is_sequence(value) and any(_is_array(item) or is_container(item) for item in value)
        return bool(path) and _is_sequence(value) and not (declared_as_fields and holds_arrays)

    def _members(self, root: str, value: Any) -> Iterable[tuple[str, Any]]:
        def is_leaf(inner: str, member: Any) -> bool:
            path = join_path(root, inner)
            return bool(inner) and (self._is_one_field(path, member) or self._is_undecided(path, member))

        tree = Tree(value, is_leaf)
        return ((join_path(root, inner), leaf) for inner, leaf in zip(tree.paths, tree.leaves, strict=True))

    def _sizes(self, path: str, value: Any) -> Sizes:
        if lies_in(path, self._shared) or isinstance(value, torch.Size | PackedSequence):
            return None
        if (offsets := _nearest(self._offsets, path)) is not None:
            return {len(offsets) - 1}
        if path in self._per_sample:
            return {self._entries(path, value)}
        if _is_array(value):
            return {self._length(path, value)}
        if not _is_sequence(value) or not value or _is_constant_tuple(value):
            return None
        return {len(value)} | (self._sizes_as_fields(path, value) or set())

    def _sizes_as_fields(self, path: str, value: Any) -> Sizes:
        known = [sizes for member in self._members(path, value) if (sizes := self._sizes(*member)) is not None]
        return set.intersection(*known) if known else None

    def _find_count(self, batch: Any) -> tuple[int, str, bool]:
        """Returns the number of rows, the path of a field that has that many, and whether all fields agree."""
        fields = {path: sizes for path, value in self._members("", batch) if (sizes := self._sizes(path, value))}
        if not fields:
            raise UsageError("this batch has no tensor, array or list with rows. A top-level list is a set of fields")
        common = set.intersection(*fields.values())
        if len(common) > 1:
            raise _ambiguous(next(iter(fields)))
        # If the fields disagree, go by most of them, so that the error names the odd one.
        votes = collections.Counter(size for sizes in fields.values() for size in sorted(sizes))
        count = min(common) if common else votes.most_common(1)[0][0]
        return count, next(path for path, sizes in fields.items() if count in sizes), bool(common)

    def _entries(self, path: str, value: Any) -> int:
        if not _is_sequence(value) and not _is_array(value):
            raise UsageError(f"per_sample names {path!r}, which is a {type(value).__name__} and not a list")
        return len(value)

    def _length(self, path: str, value: Any) -> int:
        dim = _nearest(self._dims, path) or 0
        uneven = isinstance(value, Ragged) or getattr(value, "is_nested", False)
        if dim and (uneven or not -value.ndim <= dim < value.ndim):
            raise UsageError(f"dims gives {path!r} the axis {dim}, along which it cannot be cut")
        if isinstance(value, torch.Tensor):
            if value.layout not in (torch.strided, torch.jagged, torch.sparse_coo):
                raise UsageError(
                    f"{path!r} has the layout {value.layout}, which cannot be cut. Use sparse_coo, or name it in shared"
                )
            return value.size(dim)
        return len(value) if uneven else int(value.shape[dim])


class Rows(_RowCounter):
    """Slices a batch by rows. It works out once how each field is cut."""

    def __init__(self, batch: Any, *, trim: Mapping[Any, Any] | None = None, **options: Any) -> None:
        super().__init__(batch, **options)
        self._tree = Tree(batch, self._is_field)
        if unknown := self._declared - self._seen:
            known = ", ".join(path for path in self._tree.paths[:50] if path)
            raise UsageError(f"{min(unknown)!r} is not a field of this batch. Its fields are: {known}")
        self._slicers = list(map(self._slicer_for, self._tree.paths, self._tree.leaves))
        if trim is not None and not isinstance(trim, Mapping):
            raise UsageError(
                'trim maps a mask to the fields that are padded like it, as in {"attention_mask": ["input_ids"]}'
            )
        self._trims = [_Trim(self._tree, self.count, str(mask), fields) for mask, fields in (trim or {}).items()]

    def piece(self, start: int, stop: int) -> Any:
        leaves = [slicer(start, stop) for slicer in self._slicers]
        for trim in self._trims:
            trim.apply(leaves, start, stop)
        return self._tree.rebuild(leaves)

    def _is_field(self, path: str, value: Any) -> bool:
        if self._is_one_field(path, value):
            return True
        if not self._is_undecided(path, value):
            return False
        inside = self._sizes_as_fields(path, value)
        if len(value) != self.count:
            return inside is None or (self.count not in inside and len(inside) != 1 and isinstance(value, list))
        if self.count > 1 and (self.count in (inside or ()) or _is_constant_tuple(value)):
            raise _ambiguous(path)
        return True

    def _slicer_for(self, path: str, value: Any) -> Slicer:
        if path in self._shared or isinstance(value, torch.Size):
            return lambda *_: value
        offsets = _nearest(self._offsets, path)
        is_list_of_rows = _is_sequence(value) and (offsets is not None or self._sizes(path, value) is not None)
        listed = path in self._per_sample or is_list_of_rows
        if not listed and not _is_array(value):
            if isinstance(value, PackedSequence) or (has_own_to(value) and not isinstance(value, torch.Tensor)):
                raise UsageError(
                    f"{path!r} is a {type(value).__name__}, which cannot be cut by rows. "
                    "If it is the same for all rows, name it in shared"
                )
            return lambda *_: value
        size = self._entries(path, value) if listed else self._length(path, value)
        dim = 0 if listed else _nearest(self._dims, path) or 0
        if offsets is not None and (len(offsets) - 1, offsets[-1]) != (self.count, size):
            raise UsageError(
                f"counts gives {len(offsets) - 1} rows {offsets[-1]} items of {path!r}, "
                f"but there are {self.count} rows and {size} items"
            )
        if offsets is None and size != self.count:
            raise UsageError(
                f"{path!r} has {size} rows, but {self._reference!r} has {self.count}. Name it in shared if it belongs "
                "to no row, in dims if its rows lie along another axis, "
                "or in counts if each row owns several of its entries"
            )
        if offsets is None:
            return lambda start, stop: _slice(value, dim, start, stop)
        return lambda start, stop: _slice(value, dim, offsets[start], offsets[stop])


def count_rows(batch: Any) -> int:
    """Accepts a field that could be cut in two ways, since both give the same count. `Rows` explains a mismatch."""
    counter = _RowCounter(batch)
    return counter.count if counter.agreed else Rows(batch).count


def _ambiguous(path: str) -> UsageError:
    return UsageError(
        f"{path!r} is ambiguous. Name it in per_sample if it has one entry a row, in dims (with axis 0) if each of its "
        "entries has all the rows, or in shared if it belongs to no row"
    )


def _nearest(options: Mapping[str, Any], path: str) -> Any:
    """The option that was given for this path, or for the closest container around it."""
    return options.get(max((name for name in options if lies_in(path, [name])), key=len, default="\0"))


def _offsets(batch: Any, path: str, counts: Any) -> list[int]:
    """Where each row's items begin and end. `counts` is numbers, the path of a field of them, or a function."""
    try:
        if isinstance(counts, str):
            tree = Tree(batch, lambda inner, _: inner == counts)
            counts = tree.leaves[tree.paths.index(counts)]
        elif callable(counts):
            counts = counts(batch)
        numbers = list(map(operator.index, counts.tolist() if hasattr(counts, "tolist") else counts))
    except (TypeError, ValueError) as error:
        raise UsageError(f"counts[{path!r}] must give one whole number for each row: {error}") from error
    if any(number < 0 for number in numbers):
        raise UsageError(f"counts[{path!r}] has a negative number")
    return [0, *itertools.accumulate(numbers)]


def _slice(value: Any, dim: int, start: int, stop: int) -> Any:
    if isinstance(value, np.ndarray):
        return value[(slice(None),) * (dim % value.ndim) + (slice(start, stop),)]
    if not isinstance(value, torch.Tensor):
        return value[start:stop]
    if value.layout is torch.jagged:
        return torch.nested.as_nested_tensor(list(value.unbind()[start:stop]), layout=torch.jagged)
    return (value.narrow_copy if value.is_sparse else value.narrow)(dim, start, stop - start)


class _Trim:
    """Trims a mask and its `fields` to a piece's longest row. `fields` has paths, or maps paths to axes."""

    def __init__(self, tree: Tree, rows: int, mask_path: str, fields: Any) -> None:
        axes = fields if isinstance(fields, Mapping) else dict.fromkeys(paths(fields), 1)
        self._axes: dict[int, int] = {}  # The padded axis, by the index of the tree's leaf.
        for path, axis in {mask_path: 1, **{str(path): axis for path, axis in axes.items()}}.items():
            value = tree.leaves[tree.paths.index(path)] if path in tree.paths else None
            if not isinstance(value, torch.Tensor | np.ndarray):
                raise UsageError(f"trim names {path!r}, which is not a tensor or an array of this batch")
            if not self._axes:
                mask, shape = value, tuple(value.shape)
                if len(shape) != 2 or shape[0] != rows:
                    raise UsageError(f"trim needs a mask of the shape ({rows}, width), and {path!r} has {shape}")
            axis = integer(f"the axis of {path!r} in trim", axis, -value.ndim, 63)
            if axis >= value.ndim or value.shape[axis] != shape[1]:
                raise UsageError(
                    f"trim needs {path!r} to be as wide as {mask_path!r}, which is {shape[1]}, along axis {axis}. It "
                    f"has the shape {tuple(value.shape)}; a dict gives each field its own axis"
                )
            self._axes[tree.paths.index(path)] = axis % value.ndim
        self._real = (torch.as_tensor(mask) != 0).cpu().numpy()

    def apply(self, leaves: list[Any], start: int, stop: int) -> None:
        """Narrows the leaves in place, to a width of at least 1. They are made contiguous, as models call `view`."""
        used = np.flatnonzero(self._real[start:stop].any(0))
        span = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(1)
        for number, axis in self._axes.items():
            part = leaves[number][(slice(None),) * axis + (span,)]
            leaves[number] = part.contiguous() if isinstance(part, torch.Tensor) else np.ascontiguousarray(part)
