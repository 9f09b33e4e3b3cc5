"""Save an index beside a folder of media or tars, so that no machine needs to scan them."""

from __future__ import annotations

import argparse

from pyloader.cli.common import add_merge, add_storage_options, say
from pyloader.errors import UsageError
from pyloader.formats.index import save_beside
from pyloader.formats.indexed import Indexed
from pyloader.formats.opening import open_source
from pyloader.formats.options import OpenOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder, a URL, or a pattern in quotes, as Dataset will get it"
    )
    parser.add_argument("--classes", nargs="*", metavar="NAME", help="those of a folder, if Dataset gets them")
    parser.add_argument("--only", choices=("video", "audio"), help="in a folder of several kinds of media")
    add_merge(parser)
    add_storage_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = OpenOptions(
        storage_options=arguments.storage_options,
        merge=dict(arguments.merge) or None,
        classes=arguments.classes,
        typed=[arguments.only] if arguments.only else (),
        indexes_anew=True,
    )
    if not isinstance(provider := open_source(arguments.source, options), Indexed):
        raise UsageError(f"{provider.name} is read without an index")
    say(f"{sum(provider.chunk_rows):,} samples: {save_beside(provider.data, provider.index)}")
    return 0
