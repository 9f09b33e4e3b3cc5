"""What both kinds of `pack` share: the columns, and the rows that are made of them."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyloader import _core
from pyloader._util.arguments import integer
from pyloader.datasets import columns
from pyloader.datasets.impl import DatasetImpl
from pyloader.datasets.views import FixedRows
from pyloader.errors import SchemaError, UsageError
from pyloader.schema.dtypes import DType
from pyloader.schema.features import ClassNames
from pyloader.schema.layout import Node, lay_out
from pyloader.schema.projection import stored_fields
from pyloader.schema.types import Array, List, Schema, Type
from pyloader.transforms.tensors import as_element, can_cast

_MASKS = ("mask", "masks")


class Pack(FixedRows):
    """What `pack` returns. Its views have the rows that indexing gives, under any order."""

    def __init__(self, dataset: FixedRows, impl: PackedImpl) -> None:
        super().__init__(impl)
        self.dataset = dataset
        self.columns, self.length, self.separator, self.pad = list(impl.columns), impl.length, impl.separator, impl.pad


class PackedImpl(DatasetImpl):
    """Rows that are made of documents. `separator` and `pad` are None, a number, or a dict with one for each column."""

    def __init__(self, dataset: DatasetImpl, names: Sequence[str], length: int, separator: Any, pad: Any) -> None:
        self.dataset, self.inputs = dataset, [dataset]
        self.columns, self.length = list(names), integer("length", length, 1, 2**31 - 1)
        self._beside = self.columns[1:]
        self._named = self.columns if self._beside else self.columns[0]
        self._row_bytes = (8 + 4 * len(self.columns)) * self.length
        added: dict[str, Any] = {"position_ids": Array("int64", (self.length,)), "seq_lens": List(int)}
        added |= {} if pad is None else {"padding": int}
        found = {name: (path, items) for name, path, items in _documents(dataset.schema.root)}
        self._dtypes: dict[str, DType] = {}
        for number, name in enumerate(names):
            dtype = found[name][1].dtype if name in found else None
            if not dtype or name in added or name in self._dtypes or not (dtype.kind in "iu" or number):
                raise UsageError(
                    f"pack needs a column of lists or 1-D arrays of integers, and beside it any of numbers, each once "
                    f"and named other than {' or '.join(added)}. {name!r} is not one, and this dataset has: "
                    f"{', '.join(found) or 'none'}"
                )
            self._dtypes[name] = dtype
        self._paths, self._items, dtypes = {name: found[name][0] for name in names}, found[names[0]][1], self._dtypes
        self.separator = _constants("separator", separator, dtypes)
        self.pad = _constants("pad", {**dict.fromkeys(names, 0), **pad} if isinstance(pad, Mapping) else pad, dtypes)
        self.schema = Schema({name: Array(dtype.name, (self.length,)) for name, dtype in dtypes.items()} | added)
        self._packed = self.schema.root

    @property
    def metadata(self) -> dict[str, Any]:
        return {}

    def class_names(self, columns: Sequence[str] | None) -> ClassNames:
        return {}

    def narrowed(self, kind: Type) -> DatasetImpl:
        return self

    def _document_sizes(self) -> NDArray[np.int64]:
        """Each document's tokens, with its separator."""
        sizes = columns.lengths(self.dataset, self.columns[0])
        if self._beside:
            compare = functools.partial(columns.first_unequal, self.dataset, self._beside, sizes)
            if len(unequal := columns.remembered(self.dataset, ["unequal", self.columns], compare)):
                row, number, length = unequal
                raise SchemaError(
                    f"sample {row} of {self.dataset} has {sizes[row]} entries in {self.columns[0]!r} and {length} "
                    f"in {self._beside[number]!r}, and pack needs columns of equal lengths"
                )
        return sizes + (self.separator is not None)

    def _for_each_column(self, number: Any, *, in_masks: int) -> dict[str, Any]:
        """One number is a token's id, which has no meaning in a column such as `completion_mask`."""
        return {name: in_masks if n and name.endswith(_MASKS) else number for n, name in enumerate(self.columns)}

    def packing(self) -> _core.Packing:
        def element(given: Any, name: str) -> bytes:
            value = given[name] if isinstance(given, dict) else given
            return b"" if value is None else as_element(value, self._dtypes[name], "the constant")

        separator = self.separator
        if separator is not None and not isinstance(separator, dict):
            separator = self._for_each_column(separator, in_masks=int(bool(separator)))
        fields = [(path, element(separator, name), element(self.pad, name)) for name, path in self._paths.items()]
        stored, row = (_core.CompiledSchema(lay_out(kind)) for kind in (self.dataset.schema.root, self._packed))
        return _core.Packing(stored, fields, row, self.length)

    def __repr__(self) -> str:
        whole = "" if self.pad is None else ", split=False"
        return f"pack({self.dataset}, {self._named!r}, {self.length}, separator={self.separator}{whole})"


def _documents(kind: Type) -> Iterator[tuple[str, list[int], Node]]:
    """The columns that can be packed: each one's name, path and items."""
    for field in stored_fields(kind):
        node = lay_out(field.type)
        items, rank = node.elements, int(node.elements is node)
        if items.dtype and can_cast(items.dtype) and len(items.shape) == rank and not (node.optional or items.optional):
            yield field.name, field.path, items


def _constants(option: str, given: Any, dtypes: dict[str, DType]) -> Any:
    """Checks a separator or a pad, and gives it as plain numbers. One number stands for all columns."""

    def checked(name: str, value: Any) -> Any:
        what, dtype = f"{option} for {name!r}" if len(dtypes) > 1 else option, dtypes[name]
        if dtype.kind in "iu":
            return integer(what, value, np.iinfo(dtype.carrier).min, np.iinfo(dtype.carrier).max)
        if not isinstance(value, numbers.Real | np.bool_) or (dtype.kind == "b" and value not in (0, 1)):
            raise UsageError(f"{what} must be a {dtype.name}, not {value!r}. A dict gives each column its own")
        return float(value)

    if given is None:
        return None
    if not isinstance(given, Mapping):
        return [checked(name, given) for name in dtypes][0]  # noqa: RUF015  (All are checked.)
    given = {str(name): value for name, value in given.items()}
    if given.keys() != dtypes.keys():
        raise UsageError(f"{option} needs a number for each of {list(dtypes)}, and has {list(given)}")
    values = {name: checked(name, given[name]) for name in dtypes}
    return values if len(values) > 1 else values.popitem()[1]
