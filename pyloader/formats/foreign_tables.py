"""What the readers of other programs' tables share: one schema for all their parts, and parts in the engine's terms."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyloader import _core
from pyloader._util.arrow import pa
from pyloader.errors import CorruptDataError, PyloaderError, SchemaError, StorageError, UsageError
from pyloader.schema.arrow import arrow_type
from pyloader.schema.arrow_conversion import LinkedFile, has_codes, is_readable, to_readable
from pyloader.schema.arrow_inference import Feature, features_of, infer_column_type
from pyloader.schema.codecs import JSON_CODEC
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.features import as_metadata, class_names, common_names, undecodable
from pyloader.schema.infer import join, settle
from pyloader.schema.layout import lay_out
from pyloader.schema.media import Media
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.operations import Place, map_leaves
from pyloader.schema.projection import as_source, copier
from pyloader.schema.reader import SampleReader
from pyloader.schema.serialization import to_json
from pyloader.schema.types import Encoded, Nothing, Number, Schema, Struct, Text, Type, required

_SAMPLED_ROWS, _SAMPLED_BYTES = 256, 4 << 20


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns pyarrow's errors into ours."""
    try:
        yield
    except (PyloaderError, MemoryError):
        raise
    except LinkedFile as error:
        raise SchemaError(
            f"{name} holds only the path of the file {error.args[0]!r}, and not its bytes. Local paths are followed "
            "in a Hugging Face dataset, as in Dataset(datasets.Dataset.from_parquet(path))"
        ) from None
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:
            raise StorageError(f"cannot read {name}: {error}") from None
        raise CorruptDataError(f"{name} is damaged: {error}") from None


def validate(name: str, samples: pa.Array) -> None:
    with reading(name):
        samples.validate(full=True)


def paths_holding(path: str) -> Iterator[str]:
    """For "a.b", these are "a" and "a.b"."""
    return itertools.accumulate(path.split("."), "{}.{}".format)


def fields_holding(columns: Sequence[str], fields: list[str], name: str) -> list[str]:
    """Those top-level fields of a source that hold these dotted paths. An unknown path is refused."""
    known, wanted = set(fields), set[str]()
    for column in columns:
        holding = known.intersection(paths_holding(column))
        if not holding:
            listed = ", ".join(fields[:50])
            raise UsageError(f"columns names {column!r}, which is not a field of {name}. The fields are: {listed}")
        wanted |= holding
    return [field for field in fields if field in wanted]


def chosen_columns(schema: pa.Schema, columns: Sequence[str] | None, name: str) -> list[str]:
    """The columns of a table that hold these dotted paths, or all its columns."""
    names = schema.names if columns is None else fields_holding(columns, schema.names, name)
    if not names or len(set(names)) < len(names):
        raise SchemaError(f"{name} needs at least one column, and no two of one name. It has {names}")
    return list(names)


def survey_table(table: pa.Table, features: Mapping[str, Feature] | None = None) -> Struct:
    features = features_of(table.schema) if features is None else features
    fields = zip(table.schema, table.columns, strict=True)
    return Struct({field.name: infer_column_type(column, field, features.get(field.name)) for field, column in fields})


def common_schema(parts: Sequence[tuple[str, Type]]) -> Schema:
    """The schema that fits all these parts. They may differ in their nulls, and in the width of their numbers."""
    kind: Type = Nothing()
    for name, part in parts:
        try:
            joined = settle(join(kind, part))
            if not _widens(part, joined) or not _widens(kind, joined):
                raise TypeMismatch(kind, part)
        except TypeMismatch as mismatch:
            expected, found, _ = mismatch.args
            place = f", field {mismatch.field!r}" if mismatch.path else ""
            raise SchemaError(
                f"{name}{place}: expected {expected}, as in {parts[0][0]}, and found {found}. Open them apart, or "
                "store them as one with pyloader.Writer"
            ) from None
        kind = joined
    return Schema(kind)


def _widens(own: Type, wide: Type) -> bool:
    own, wide = required(own), required(wide)
    if isinstance(own, Struct) and isinstance(wide, Struct):
        return all(_widens(member, wide.fields[key]) for key, member in own.fields.items())
    if type(own) is type(wide) and own.children():
        return all(map(_widens, own.children(), wide.children()))
    if isinstance(own, Number) and isinstance(wide, Number) and own.dtype != "uint64":
        return (DTYPES[own.dtype].kind == "f") == (DTYPES[wide.dtype].kind == "f")
    return isinstance(own, Nothing) or own == wide


def batches_of(table: pa.Table, kind: Type, *, links: bool = False) -> list[pa.Array]:
    """The samples of each record batch that has any."""
    assert isinstance(kind, Struct)
    table, names = table.select(list(kind.fields)), list(kind.fields)
    types = [(field.type, kind.fields[field.name]) for field in table.schema]
    changed = [n for n, (stored, wanted) in enumerate(types) if has_codes(stored) or not is_readable(stored, wanted)]
    batches = []
    for batch in filter(len, table.to_batches()):
        columns = batch.columns
        for number in changed:
            columns[number] = to_readable(columns[number], kind.fields[names[number]], links=links)
        batches.append(pa.StructArray.from_arrays(columns, names))
    return batches


def common_metadata(parts: Sequence[tuple[str, Mapping[str, Feature]]], schema: Schema) -> dict[str, Any]:
    """The class names and features that the parts share. Each part is given as its name and its features."""
    if reason := undecodable(parts[0][1], schema):
        warnings.warn(f"{parts[0][0]}: {reason}, so they are given as they are stored", stacklevel=1)
    names = common_names((name, class_names(features, schema)) for name, features in parts)
    return as_metadata(names, collections.ChainMap(*(dict(features) for _, features in parts)))


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    """What writing to a file changes. Its inode is left out, since some mounts do not keep it."""
    return status.st_size, status.st_mtime_ns


def checksum_of(path: str) -> int:
    file = _core.MappedFile(os.fsencode(path))
    checksum = _core.crc32c(file)
    file.check()
    return checksum


def changed(name: str) -> CorruptDataError:
    return CorruptDataError(f"{name} was changed or replaced after the dataset was opened. Open it again")


def _undecoded(_: Place, leaf: Type) -> Type:
    """The type without what only says how its values are decoded."""
    if isinstance(leaf, Media):
        return leaf.with_upright(False)
    return Text() if leaf == Encoded(JSON_CODEC) else leaf


def sampled(source: _core.Source, kind: Type, rows: int) -> tuple[str, int]:
    """A digest of evenly spread rows, and their mean size. Neither depends on how they are stored."""
    # Nor on how they are decoded, which stored resume states do not cover.
    described = json.dumps([to_json(map_leaves(kind, _undecoded)), rows])
    node, digest = lay_out(kind), hashlib.sha256(described.encode())
    reader, builder = SampleReader(source, node), _core.Builder(_core.CompiledSchema(node))
    count = min(rows, _SAMPLED_ROWS)
    # In bit-reversed order, so that the first few are spread too.
    for number in sorted(range(count), key=lambda n: f"{n:08b}"[::-1]):
        with contextlib.suppress(CorruptDataError):  # The loop reports it, or skips it.
            if builder.append(reader.read([number * (rows - 1) // max(1, count - 1)])[0]) > _SAMPLED_BYTES:
                break
    columns, size = builder.finish(), 0
    for _, *buffers in columns:
        for buffer in buffers:
            digest.update(buffer.data)
            size += buffer.nbytes
    return digest.hexdigest()[:32], size // max(1, columns[0][0])


def widest(samples: pa.Array, kind: Type) -> pa.Array:
    """The samples as our own chunks hold them: with 64-bit offsets throughout, and no dictionary codes."""
    if has_codes(samples.type):
        return copier(kind, kind)(as_source(samples, kind), np.arange(len(samples), dtype=np.uint64))
    target = arrow_type(lay_out(kind))
    return samples if samples.type == target else samples.cast(target)
