"""What `optimize` records of a call, so that mode="resume" goes on only with the same one."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pyloader.datasets.native import impl_of, is_native
from pyloader.errors import CorruptDataError, UsageError
from pyloader.schema.serialization import to_json
from pyloader.storage.commit import Transaction
from pyloader.storage.destination import Destination
from pyloader.storage.manifest import Manifest
from pyloader.storage.staging import Staging
from pyloader.writing import fingerprints
from pyloader.writing.optimize_task import Done, Task, refuse_other_inputs

_JOB_NAME = "job.json"


class Call:
    """One call of `optimize`.

    A function that runs in this process may change what it holds, as by filling a cache. So the versions that are
    recorded are those before and after the work.
    """

    def __init__(
        self, fn: Callable[[Any], Any], version: Any, inputs: Any, total: int | None, to: Destination, *, forks: bool
    ) -> None:
        self._forks = forks
        self._fn, self._version, self._total, self._to = fn, version, total, to
        self._function = self._current_version()
        self._job: dict[str, Any] = {}
        # These inputs tell what they hold without being read.
        stored = is_native(inputs) and all(leaf.provider.stamp is not None for leaf in impl_of(inputs).leaves())
        self._whole = fingerprints.of_value(inputs) if stored or isinstance(inputs, range) else None

    def _current_version(self) -> str | int:
        if self._version is None:
            return fingerprints.of_function(self._fn)
        return self._version if type(self._version) in (str, int) else fingerprints.of_value(self._version)

    def _versions(self) -> list[str | int]:
        known = self._job.get("versions", [self._function])
        return list(dict.fromkeys([*known, self._function if self._forks else self._current_version()]))

    def open_work(self, transaction: Transaction, mode: str) -> Staging | None:
        """The place for this job's tasks: the interrupted job's, or a new one. None if nothing is left to do."""
        staging, old, to = transaction.staging, transaction.old and transaction.old.identity, self._to
        schema = to.schema and to_json(to.schema.root)
        options = {"chunk_bytes": to.chunk_bytes, "compression": to.compression, "schema": schema}
        try:
            job = json.loads(staging.read_note(_JOB_NAME) or b"") if mode == "resume" else None
        except ValueError:
            job = None
        if job and job["old"] == old:
            if changed := [name for name, value in options.items() if job[name] != value]:
                raise UsageError(f"the interrupted call had {changed[0]}={job[changed[0]]!r}: resume it with the same")
            mode, transaction.base = job["mode"], transaction.old if job["mode"] == "append" else None
            if "versions" in job:  # Else it has finished no task, and starts anew.
                self._check_function(job["versions"], transaction.place, mode)
                if None not in (job["inputs"], self._total) and job["inputs"] != self._total:
                    refuse_other_inputs(transaction.place, f"it had {job['inputs']}, and these are {self._total}")
                self._job = job
                return staging.for_job(Path(job["work"]).name)
        elif mode == "resume" and old:
            return None
        self._write_job(staging, **options, mode=mode, old=old, work=f"job-{secrets.token_hex(6)}", inputs=self._total)
        return staging.for_job(self._job["work"])

    def note_progress(self, staging: Staging) -> None:
        """Ties the job to this function, once that has made something."""
        if "versions" not in self._job:
            self._write_job(staging, versions=[self._function])

    def note_interruption(self, staging: Staging) -> None:
        if (known := self._job.get("versions")) and (versions := self._versions()) != known:
            self._write_job(staging, versions=versions)

    def _write_job(self, staging: Staging, **entries: Any) -> None:
        self._job |= entries
        staging.write_note(_JOB_NAME, json.dumps(self._job).encode(), lasting=True)

    def record(self, tasks: Sequence[Done]) -> dict[str, Any]:
        """What the manifest's `made_by` keeps of this call."""
        return {
            "versions": self._versions(),
            "inputs": sum(task.inputs for task in tasks),
            "digest": f"{sum(task.digest for task in tasks):x}",
            "whole": self._whole,
            "skipped": [pair for task in tasks for pair in task.skipped],
        }

    def check_finished(self, made: Manifest, place: str, tasks: Iterable[Task], *, skips: bool) -> None:
        """Raises unless this call would have made that dataset. One without a record passes."""
        if not (record := made.made_by):
            return
        _check_form(record, place)
        self._check_function(record["versions"], place, "overwrite")
        if self._to.schema and made.rows and self._to.schema != made.schema:
            _refuse(f"the data in {place} has {made.schema}, and this call asks for {self._to.schema}", "overwrite")
        if record["skipped"] and not skips:
            _refuse(f'the data in {place} lacks {len(record["skipped"])} inputs, by on_error="skip"', "overwrite")
        if self._whole and self._whole == record["whole"]:
            return
        count, digest = self._total or 0, 0
        if self._total in (None, record["inputs"]):
            for task in tasks:
                count = task.numbers.stop
                digest += task.digest()
                if count > record["inputs"]:
                    refuse_other_inputs(place, f"it had {record['inputs']}, and these are more")
        if count != record["inputs"]:
            refuse_other_inputs(place, f"it had {record['inputs']}, and these are {count}")
        if f"{digest:x}" != record["digest"]:
            refuse_other_inputs(place, "their values or their order differ")

    def _check_function(self, versions: list[str | int], place: str, mode: str) -> None:
        if self._function in versions:
            return
        if self._version is None:
            cause = "another function, or by one that read other values from its closure or its globals"
        else:
            cause = f"another function than version={self._version!r}"
        advice = f"If this one gives the same samples, pass version={versions[0]!r}"
        _refuse(f"the data in {place} was made by {cause}. {advice}", mode)


def _refuse(cause: str, mode: str) -> NoReturn:
    anew = "append" if mode == "append" else "overwrite"
    raise UsageError(f'{cause}. To make the data anew, call optimize once with mode="{anew}"')


def _check_form(record: dict[str, Any], place: str) -> None:
    kinds = {"versions": list, "inputs": int, "digest": str, "whole": object, "skipped": list}
    sound = all(name in record and isinstance(record[name], kind) for name, kind in kinds.items())
    pairs = sound and all(type(one) is list and list(map(type, one)) == [int, str] for one in record["skipped"])
    if not (pairs and record["versions"]):
        raise CorruptDataError(f"the manifest of {place} is damaged: its 'made_by' is not what optimize writes")
