"""Save an index beside an image folder or tars, so that no machine needs to scan them."""

from __future__ import annotations

import argparse

from pyloader.cli.common import add_merge, add_storage_options, say
from pyloader.errors import UsageError
from pyloader.origins.find import find_origin
from pyloader.origins.index import save_beside
from pyloader.origins.indexed import Indexed
from pyloader.origins.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder, a URL, or a pattern in quotes, as Dataset will get it"
    )
    add_merge(parser)
    add_storage_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = Options(storage_options=arguments.storage_options, merge=dict(arguments.merge) or None, indexes_anew=True)
    if not isinstance(origin := find_origin(arguments.source, options), Indexed):
        raise UsageError(f"{origin.name} is read without an index")
    say(f"{sum(origin.chunk_rows):,} samples: {save_beside(origin.data, origin.index)}")
    return 0
