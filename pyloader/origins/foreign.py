"""What the readers of other programs' tables share: one schema for all their parts, and parts in the engine's terms."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyloader import _core
from pyloader.base.arrow import pa
from pyloader.errors import CorruptDataError, PyloaderError, SchemaError, StorageError, UsageError
from pyloader.schema.arrow import arrow_type
from pyloader.schema.conform import LinkedImage, conform, is_readable
from pyloader.schema.infer import join, settle
from pyloader.schema.layout import lay_out
from pyloader.schema.misfit import Misfit
from pyloader.schema.reader import SampleReader
from pyloader.schema.serial import to_json
from pyloader.schema.survey import Feature, feature_name, features_of, survey_field
from pyloader.schema.types import Nothing, Schema, Struct, Type, required

_SAMPLED_ROWS, _SAMPLED_BYTES = 256, 4 << 20


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns pyarrow's errors into ours."""
    try:
        yield
    except (PyloaderError, MemoryError):
        raise
    except LinkedImage as error:
        raise SchemaError(f"{name} holds only the path of the image {error.args[0]!r}, and not its bytes") from None
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:
            raise StorageError(f"cannot read {name}: {error}") from None
        raise CorruptDataError(f"{name} is damaged: {error}") from None


def validate(name: str, samples: pa.Array) -> None:
    with reading(name):
        samples.validate(full=True)


def chosen_columns(schema: pa.Schema, columns: Sequence[str] | None, name: str) -> list[str]:
    """The top-level columns that hold these dotted paths."""
    names = schema.names
    if columns is not None:
        if unknown := [c for c in columns if not any(c == n or c.startswith(f"{n}.") for n in names)]:
            raise UsageError(f"columns names {unknown[0]!r}, which is not a field. The fields are: {', '.join(names)}")
        names = [n for n in names if any(c == n or c.startswith(f"{n}.") for c in columns)]
    if not names or len(set(names)) < len(names):
        raise SchemaError(f"{name} needs at least one column, and no two of one name. It has {names}")
    return list(names)


def survey_table(table: pa.Table, features: Mapping[str, Feature] | None = None) -> Struct:
    features = features_of(table.schema) if features is None else features
    fields = zip(table.schema, table.columns, strict=True)
    return Struct({field.name: survey_field(column, field, features.get(field.name)) for field, column in fields})


def common_schema(parts: Sequence[tuple[str, Type]]) -> Schema:
    """Parts may differ in which values are null, and in nothing else."""
    kind: Type = Nothing()
    for name, part in parts:
        try:
            joined = settle(join(kind, part))
            if not _differs_by_nulls(part, joined) or not _differs_by_nulls(kind, joined):
                raise Misfit(kind, part)
        except Misfit as misfit:
            expected, found, _ = misfit.args
            place = f", field {misfit.field!r}" if misfit.path else ""
            raise SchemaError(
                f"{name}{place}: expected {expected}, as in {parts[0][0]}, and found {found}. Open them apart, or "
                "store them as one with pyloader.Writer"
            ) from None
        kind = joined
    return Schema(kind)


def _differs_by_nulls(own: Type, wide: Type) -> bool:
    own, wide = required(own), required(wide)
    if isinstance(own, Struct) and isinstance(wide, Struct):
        return all(_differs_by_nulls(member, wide.fields[key]) for key, member in own.fields.items())
    if type(own) is type(wide) and own.children():
        return all(map(_differs_by_nulls, own.children(), wide.children()))
    return isinstance(own, Nothing) or own == wide


def batches_of(table: pa.Table, kind: Type, *, links: bool = False) -> list[pa.Array]:
    """The samples of each record batch that has any."""
    assert isinstance(kind, Struct)
    table, names = table.select(list(kind.fields)), list(kind.fields)
    changed = [n for n, field in enumerate(table.schema) if not is_readable(field.type, kind.fields[field.name])]
    batches = []
    for batch in filter(len, table.to_batches()):
        columns = batch.columns
        for number in changed:
            columns[number] = conform(columns[number], kind.fields[names[number]], links=links)
        batches.append(pa.StructArray.from_arrays(columns, names))
    return batches


def class_names(features: Mapping[str, Feature], schema: Schema) -> dict[str, Any]:
    """A dataset's metadata."""
    names = {
        key: list(feature["names"])
        for key, feature in features.items()
        if key in schema.keys() and feature_name(feature) == "ClassLabel" and isinstance(feature.get("names"), list)  # noqa: SIM118
    }
    return {"classes": names} if names else {}


def sampled_identity(source: _core.Source, kind: Type, rows: int) -> str:
    """A digest of evenly spread rows. It does not depend on how they are stored."""
    node, digest = lay_out(kind), hashlib.sha256(json.dumps([to_json(kind), rows]).encode())
    reader, builder = SampleReader(source, node), _core.Builder(_core.CompiledSchema(node))
    count = min(rows, _SAMPLED_ROWS)
    # In bit-reversed order, so that the first few are spread too.
    for number in sorted(range(count), key=lambda n: f"{n:08b}"[::-1]):
        with contextlib.suppress(CorruptDataError):  # The loop reports it, or skips it.
            if builder.append(reader.read([number * (rows - 1) // max(1, count - 1)])[0]) > _SAMPLED_BYTES:
                break
    for _, *buffers in builder.finish():
        for buffer in buffers:
            digest.update(buffer.data)
    return digest.hexdigest()[:32]


def widest(samples: pa.Array, kind: Type) -> pa.Array:
    """With 64-bit offsets throughout, as in our own chunks."""
    target = arrow_type(lay_out(kind))
    return samples if samples.type == target else samples.cast(target)
