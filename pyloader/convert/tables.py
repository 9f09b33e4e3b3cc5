"""Parquet and Arrow files."""

from __future__ import annotations

from pathlib import Path

from pyloader.errors import UsageError
from pyloader.origins import find, foreign
from pyloader.origins.row_groups import RowGroups
from pyloader.origins.tables import Tables
from pyloader.readers.partitions import Partitions, partition_keys
from pyloader.readers.source import Options, Report, Source
from pyloader.schema.arrow import to_batch
from pyloader.write.writer import Writer


class ArrowTables(Source):
    takes = ("columns",)

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        try:
            origin = find.find_origin(paths, find.Options(columns=tuple(options.columns) or None))
        except UsageError:  # Some of the columns may be the folders'.
            if not (stored := [name for name in options.columns if name not in partition_keys(paths)]):
                raise
            origin = find.find_origin(paths, find.Options(columns=stored))
        assert isinstance(origin, RowGroups | Tables)
        self._origin, self.metadata = origin, origin.metadata
        self._partitions = Partitions(paths, origin.schema.root, report.notes, options.columns)
        self.schema = self._partitions.type

    def write(self, writer: Writer) -> None:
        with self.report.bar("writing", sum(self._origin.chunk_rows), " rows") as advance:
            for name, samples in self._origin.stream():
                with foreign.reading(name):
                    samples.validate(full=True)
                    samples = foreign.widest(samples, self._origin.schema.root)
                    batch = to_batch(self._partitions.extend(samples, name), self.schema)
                writer.write_batch(batch)
                advance(len(samples))
