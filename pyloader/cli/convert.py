"""Store CSV, JSON Lines, Parquet, .npy, an image folder, WebDataset, litdata or MDS as a dataset."""

from __future__ import annotations

import argparse
import dataclasses
import sys
import tempfile
from typing import Any

from pyloader._util.arguments import byte_count, integer
from pyloader.cli.common import add_merge, add_storage_options, say
from pyloader.datasets.dataset import Dataset
from pyloader.errors import UsageError
from pyloader.formats.conversion import Options, Report, Source
from pyloader.storage.remote.urls import is_url, local_path
from pyloader.storage.writer import Writer
from pyloader.writing.convert import FORMATS, open_source
from pyloader.writing.save import save


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a file, a folder, or a pattern in quotes")
    add("output", metavar="OUTPUT", help="a folder or a URL")
    add("--format", choices=FORMATS, help="by default, it goes by the names of the files")
    add("--mode", choices=("create", "append", "overwrite"), default="create")
    add("--chunk-bytes", default="64MB", metavar="SIZE")
    add("--compression", choices=("zstd", "lz4"))
    add("--shuffle", action="store_true", help="store the samples in a shuffled order, as suits remote data")
    add("--on-error", choices=("raise", "skip"), help="with skip, bad samples are left out and counted")
    add("--quiet", action="store_true", help="show no progress bar")
    add_storage_options(parser)
    add = parser.add_argument_group("for some formats").add_argument
    add("--encoding", help="of a text file, as in cp1251")
    add("--separator", help="between the cells of a CSV file: one character, or tab")
    add("--header-line", type=int, metavar="N", help="the line with the names of the columns, or 0 if there is none")
    add(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help="the decimal mark, . or ,. The other then groups thousands",
    )
    add("--no-quotes", action="store_true", help="quotes in a CSV file are plain text")
    add(
        "--missing",
        action="append",
        default=[],
        metavar="TEXT",
        help="a cell that stands for a missing value, as in NA",
    )
    add("--text", action="append", default=[], metavar="FIELD", help="store this field as text")
    add("--columns", nargs="+", default=[], metavar="NAME", help="the only columns to take from Parquet or Arrow files")
    add("--records", metavar="KEY", help="the key of a JSON object that holds the list of samples, as in data.rows")
    add("--allow-pickle", action="store_true", help="read pickled fields, which runs code from the source")
    add_merge(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.separator in ("tab", r"\t"):
        arguments.separator = "\t"
    if arguments.separator is not None and (len(arguments.separator) != 1 or arguments.separator in '"\r\n'):
        raise UsageError("--separator takes one character, or the word tab")
    integer("--header-line", arguments.header_line or 0)
    chunk_bytes = byte_count("--chunk-bytes", arguments.chunk_bytes)
    arguments.merge, arguments.on_error = dict(arguments.merge), "skip" if arguments.on_error == "skip" else None
    options = Options(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)})
    report = Report(progress=not arguments.quiet)
    source = open_source(arguments.source, arguments.format, options, report)
    settings = {name: getattr(arguments, name) for name in ("compression", "mode", "storage_options")}
    settings["chunk_bytes"] = chunk_bytes
    if options.shuffle and "shuffle" not in source.takes:
        _shuffled(source, arguments.output, settings)
    else:
        schema = None if arguments.mode == "append" else source.schema  # An append need only fit.
        with Writer(arguments.output, schema=schema, metadata=source.metadata, **settings) as writer:
            source.write(writer)
    for line in report.lines():
        say(f"note: {line}", sys.stderr)
    say(repr(Dataset(arguments.output, storage_options=arguments.storage_options)))
    return 0


def _shuffled(source: Source, output: str, settings: dict[str, Any]) -> None:
    """Through a temporary dataset: beside the output, or for a URL among the temporary files."""
    beside = None if is_url(output) else local_path(output).parent
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".pyloader-", dir=beside) as folder:
        with Writer(folder, schema=source.schema, metadata=source.metadata, durable=False) as writer:
            source.write(writer)
        save(Dataset(folder), output, shuffle=True, **settings)
