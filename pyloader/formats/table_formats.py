"""Recognises the tables of Delta Lake and its like, whose folders also hold rows that were removed."""

from __future__ import annotations

import fnmatch
import glob
import posixpath
from collections.abc import Sequence

from pyloader.errors import UsageError
from pyloader.formats.listing import Listing

_LIBRARY = "Read it with its own library into an Arrow table, or list its live files, and give that to Dataset"
# For each: a pattern for its log, its name, and what to do.
_LOGS = (
    ("_delta_log", "a Delta table", "Use Dataset(deltalake.DeltaTable({!r}).to_pyarrow_table())"),
    ("metadata/*.metadata.json", "an Iceberg table", _LIBRARY),
    (".hoodie", "a Hudi table", _LIBRARY),
    ("snapshot/LATEST", "a Paimon table", _LIBRARY),
    ("_spark_metadata", "the output of a Spark stream", _LIBRARY),
)


def refuse_logged_tables(files: Listing, others: Sequence[str] = ()) -> None:
    """Raises if any folder above these files has such a log. At a URL, the log is looked for among `others`."""
    folders: set[str] = set()
    for path in files.paths:
        while (path := posixpath.dirname(path)) and path not in folders:
            folders.add(path)
    for log, what, advice in _LOGS:
        if files.is_remote:
            logs = fnmatch.filter(others, f"*/{log}") + fnmatch.filter(others, f"*/{log}/*")
            found = folders.intersection(path.partition(f"/{log.partition('*')[0]}")[0] for path in logs)
        else:
            found = {folder for folder in folders if any(glob.iglob(log, root_dir=folder))}
        for table in found:
            raise UsageError(
                f"{table} is {what}. Only its log tells which of its files count, so reading them all would bring "
                f"back rows that were removed. {advice.format(table)}"
            )
