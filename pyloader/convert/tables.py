"""Parquet and Arrow files."""

from __future__ import annotations

from pathlib import Path

from pyloader.origins import foreign
from pyloader.origins.find import find_origin
from pyloader.origins.options import Options as Opening
from pyloader.origins.row_groups import RowGroups
from pyloader.origins.tables import Tables
from pyloader.readers.partitions import partition_keys
from pyloader.readers.source import Options, Report, Source
from pyloader.schema.arrow import to_batch
from pyloader.write.writer import Writer


class ArrowTables(Source):
    takes = ("columns",)

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        origin = find_origin(paths, Opening(columns=tuple(options.columns) or None, partitioning="hive"))
        assert isinstance(origin, RowGroups | Tables)
        self._origin, self.metadata, self.schema = origin, origin.metadata, origin.schema.root
        report.notes += [
            f"the column {key!r} comes from the names of folders"
            for key in partition_keys(paths)
            if key in list(origin.schema)
        ]

    def write(self, writer: Writer) -> None:
        with self.report.bar("writing", sum(self._origin.chunk_rows), " rows") as advance:
            for name, samples in self._origin.stream():
                with foreign.reading(name):
                    samples.validate(full=True)
                    samples = foreign.widest(samples, self._origin.schema.root)
                    batch = to_batch(samples, self.schema)
                writer.write_batch(batch)
                advance(len(samples))
