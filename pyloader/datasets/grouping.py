"""Fields that gather a column from a group of rows: the windows of `windows`, and what `pack` keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pyloader import _core
from pyloader._core import Grouping
from pyloader.schema.layout import lay_out
from pyloader.schema.media import StoredField
from pyloader.schema.projection import check_known, columns_of, stored_fields
from pyloader.schema.types import Type


class Grouped(NamedTuple):
    how: Grouping
    column: str
    groups: int = 0  # The number of the rule that gives each row's group.


def fields_in(kind: Type, column: str, user: str) -> list[StoredField]:
    """The column itself, or if it is a dict or tuple, the fields in it."""
    fields = list(stored_fields(kind))
    found = [field for field in fields if field.name == column]
    if not found and column in columns_of(kind):
        found = [field for field in fields if field.name.startswith(column + ".")]
    if not found:
        check_known(user, [column], [field.name for field in fields])
    return found


def grouped_source(
    own: tuple[_core.Source, Type],
    members: tuple[_core.Source, Type],
    groups: Sequence[_core.Groups],
    grouped: Mapping[str, Grouped],
    kind: Type,
) -> _core.Source:
    """Rows of the type `kind`. The fields that are not `grouped` are those of the same name in `own`."""
    own_paths, member_paths = ({field.name: field.path for field in stored_fields(of)} for _, of in (own, members))
    fields = []
    for name, _, path in stored_fields(kind):
        how, column, number = grouped.get(name) or Grouped(Grouping.own, name)
        fields.append((name, how, (own_paths if how == Grouping.own else member_paths)[column], path, number))
    own_schema, member_schema, schema = (_core.CompiledSchema(lay_out(of)) for of in (own[1], members[1], kind))
    return _core.grouped_fields((own[0], own_schema), (members[0], member_schema), groups, fields, schema)
