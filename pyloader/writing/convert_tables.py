"""Parquet and Arrow files."""

from __future__ import annotations

from pathlib import Path

from pyloader.formats import foreign_tables
from pyloader.formats.arrow import Tables
from pyloader.formats.conversion import Options, Report, Source
from pyloader.formats.find import open_source
from pyloader.formats.options import Options as Opening
from pyloader.formats.partitions import partition_keys
from pyloader.formats.row_groups import RowGroups
from pyloader.schema.arrow import to_batch
from pyloader.storage.writer import Writer


class ArrowTables(Source):
    takes = ("columns",)

    def __init__(self, paths: list[Path], options: Options, report: Report) -> None:
        super().__init__(paths, options, report)
        provider = open_source(paths, Opening(columns=tuple(options.columns) or None, partitioning="hive"))
        assert isinstance(provider, RowGroups | Tables)
        self._provider, self.metadata, self.schema = provider, provider.metadata, provider.schema.root
        report.notes += [
            f"the column {key!r} comes from the names of folders"
            for key in partition_keys(paths)
            if key in list(provider.schema)
        ]

    def write(self, writer: Writer) -> None:
        with self.report.bar("writing", sum(self._provider.chunk_rows), " rows") as advance:
            for name, samples in self._provider.stream():
                with foreign_tables.reading(name):
                    samples.validate(full=True)
                    samples = foreign_tables.widest(samples, self._provider.schema.root)
                    batch = to_batch(samples, self.schema)
                writer.write_batch(batch)
                advance(len(samples))
