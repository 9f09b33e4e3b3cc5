"""Parquet and Arrow files."""

from __future__ import annotations

from pathlib import Path

from pyloader.convert.source import Options, Report, Source
from pyloader.origins import find, foreign
from pyloader.origins.row_groups import RowGroups
from pyloader.origins.tables import Tables
from pyloader.schema.arrow import to_batch
from pyloader.write.writer import Writer


class ArrowTables(Source):
    takes = ("columns",)

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        origin = find.find_origin(paths, find.Options(columns=tuple(options.columns) or None))
        assert isinstance(origin, RowGroups | Tables)
        self._origin, self.schema, self.metadata = origin, origin.schema.root, origin.metadata

    def write(self, writer: Writer) -> None:
        with self.report.bar("writing", sum(self._origin.chunk_rows), " rows") as advance:
            for name, samples in self._origin.stream():
                with foreign.reading(name):
                    samples.validate(full=True)
                    batch = to_batch(foreign.widest(samples, self.schema), self.schema)
                writer.write_batch(batch)
                advance(len(samples))
