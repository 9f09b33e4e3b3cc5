"""Recognises the tables of Delta Lake and its like, whose folders also hold rows that are no longer part of them."""

from __future__ import annotations

import fnmatch
import glob
import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from pyloader.errors import UsageError
from pyloader.formats.base import decoding
from pyloader.formats.listing import Entry, Folder, Listing

_LIBRARY = "Read it with its own library into an Arrow table, or list its live files, and give that to Dataset"
# For each: a pattern for its log, its name, and what to do.
_LOGS = (
    ("_delta_log", "a Delta table", "Use Dataset(deltalake.DeltaTable({!r}).to_pyarrow_table())"),
    ("metadata/*.metadata.json", "an Iceberg table", _LIBRARY),
    (".hoodie", "a Hudi table", _LIBRARY),
    ("snapshot/LATEST", "a Paimon table", _LIBRARY),
    ("_spark_metadata", "the output of a Spark stream", _LIBRARY),
)
_TRANSACTION = re.compile(r"-tid-(\d+)-")
_MAP_RESULT = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_MOST_LOG_BYTES = 1 << 28


def refuse_logged_tables(files: Listing, others: Sequence[str] = ()) -> None:
    """Raises if any folder above these files has such a log. At a URL, the log is looked for among `others`."""
    folders = files.folders_above()
    for log, what, advice in _LOGS:
        if files.is_remote:
            logs = fnmatch.filter(others, f"*/{log}") + fnmatch.filter(others, f"*/{log}/*")
            found = folders.intersection(path.partition(f"/{log.partition('*')[0]}")[0] for path in logs)
        else:
            found = {folder for folder in folders if any(glob.iglob(log, root_dir=folder))}
        for table in sorted(found):
            raise UsageError(
                f"{table} is {what}. Only its log tells which of its files count, so reading them all would bring "
                f"back rows that were removed. {advice.format(table)}"
            )
    _refuse_replaced(files)
    results = [path for path in files.paths if _MAP_RESULT.fullmatch(posixpath.basename(path))]
    if 0 < len(results) < len(files):
        raise UsageError(
            f"{results[0]} is a cached result of Hugging Face's map, and would repeat rows. Open the folder of "
            "save_to_disk, or list the files that you mean"
        )


def _refuse_replaced(files: Listing) -> None:
    """Databricks leaves the files of failed and of overwritten transactions in place, and notes that beside them."""
    by_folder: dict[str, list[Entry]] = {}
    for entry in files.entries:
        if _TRANSACTION.search(posixpath.basename(entry.name)):
            by_folder.setdefault(posixpath.dirname(entry.path), []).append(entry)
    for path, own in by_folder.items():
        store = own[0].store.at(path) if own[0].store else None
        beside = {entry.name for entry in Folder(path, store).list("top").entries}
        removed = set()
        for name in fnmatch.filter(beside, "_committed_*"):
            with decoding(f"{path}/{name}"):
                log = store.read(name, bytes, _MOST_LOG_BYTES) if store else Path(path, name).read_bytes()
                removed.update(json.loads(log).get("removed", ()))
        for name in (posixpath.basename(entry.name) for entry in own):
            number = _TRANSACTION.findall(name)[0]
            if name in removed or (f"_started_{number}" in beside and f"_committed_{number}" not in beside):
                raise UsageError(
                    f"{path}/{name} is left from a write of Databricks that failed or was overwritten. Run VACUUM on "
                    "the folder, or list its live files"
                )
