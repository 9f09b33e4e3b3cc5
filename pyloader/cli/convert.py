"""Store CSV, JSON Lines, Parquet, .npy, a folder of media, WebDataset, litdata or MDS as a dataset.

The source must be local. Nothing is published unless all of it converts, and each guess that could matter is printed as
a note. Memory follows `--chunk-bytes`, and not the size of the source. litdata needs its own package. `--shuffle` takes
twice the dataset's size in temporary files.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys

from pyloader._util.arguments import byte_count, integer
from pyloader.cli.common import add_merge, add_storage_options, say
from pyloader.datasets.dataset import Dataset
from pyloader.errors import UsageError
from pyloader.formats.base import ConversionReport
from pyloader.formats.options import ConvertOptions
from pyloader.writing.convert import convert, convertible_formats


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a file, a folder, or a pattern in quotes")
    add("output", metavar="OUTPUT", help="a folder or a URL")
    add("--format", choices=convertible_formats(), help="by default, it goes by the names of the files")
    add("--mode", choices=("create", "append", "overwrite"), default="create", help="as for Writer")
    add("--chunk-bytes", default="64MB", metavar="SIZE", help="the size of a chunk file, before compression")
    add("--compression", choices=("zstd", "lz4"), help="by default none")
    add("--shuffle", action="store_true", help="store the samples in a random order")
    add(
        "--on-error",
        choices=("raise", "skip"),
        help="by default raise; with skip, bad samples are left out and counted",
    )
    add("--quiet", action="store_true", help="show no progress bar")
    add_storage_options(parser)
    add = parser.add_argument_group("for some formats").add_argument
    add("--encoding", help="of a text file, as in cp1251")
    add("--separator", help="between the cells of a CSV file: one character, or tab")
    add("--header-line", type=int, metavar="N", help="the line with the names of the columns, or 0 if there is none")
    add("--extra-rows", choices=("skip", "keep"), help="for rows that seem to hold units, totals or padding")
    add(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help="the decimal mark, . or ,. The other then groups thousands",
    )
    add("--no-quotes", action="store_true", help="quotes in a CSV file are plain text")
    add(
        "--quotes",
        action="store_true",
        help="quotes in a CSV file enclose cells, even across lines that look like rows",
    )
    add(
        "--missing",
        action="append",
        default=[],
        metavar="TEXT",
        help="a cell that stands for a missing value, as in NA",
    )
    add("--text", action="append", default=[], metavar="FIELD", help="store this field as text")
    add("--columns", nargs="+", default=[], metavar="NAME", help="the only columns to take from Parquet or Arrow files")
    add(
        "--classes",
        nargs="*",
        metavar="NAME",
        help="those of a folder, in the order of their labels; with no names, it has none",
    )
    add("--records", metavar="KEY", help="the key of a JSON object that holds the list of samples, as in data.rows")
    add("--allow-pickle", action="store_true", help="read pickled fields, which runs code from the source")
    add_merge(parser)
    parser.set_defaults(in_paths=())


def run(arguments: argparse.Namespace) -> int:
    if arguments.separator in ("tab", r"\t"):
        arguments.separator = "\t"
    if arguments.separator is not None and (len(arguments.separator) != 1 or arguments.separator in '"\r\n'):
        raise UsageError("--separator takes one character, or the word tab")
    integer("--header-line", arguments.header_line or 0)
    chunk_bytes = byte_count("--chunk-bytes", arguments.chunk_bytes)
    arguments.merge, arguments.on_error = dict(arguments.merge), "skip" if arguments.on_error == "skip" else None
    options = ConvertOptions(
        **{field.name: getattr(arguments, field.name) for field in dataclasses.fields(ConvertOptions)}
    )
    report = ConversionReport(progress=not arguments.quiet)
    settings = {name: getattr(arguments, name) for name in ("compression", "mode", "storage_options")}
    convert(arguments.source, arguments.output, arguments.format, options, report, chunk_bytes=chunk_bytes, **settings)
    for line in report.lines():
        say(f"note: {line}", sys.stderr)
    say(repr(Dataset(arguments.output, storage_options=arguments.storage_options)))
    return 0
