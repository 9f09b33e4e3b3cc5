"""S3 and Google Cloud Storage through pyarrow, and every other scheme through fsspec."""

from __future__ import annotations

import configparser
import contextlib
import datetime
import io
import os
import posixpath
import secrets
import urllib.parse
from collections.abc import Mapping
from typing import Any

from pyloader._util.arrow import pa
from pyloader.errors import UsageError
from pyloader.storage.remote.backend import Backend, Readable, Stat, status_of
from pyloader.storage.remote.urls import Address

# The names that s3fs and boto3 have for pyarrow's options.
_S3_NAMES = {
    "key": "access_key",
    "aws_access_key_id": "access_key",
    "secret": "secret_key",
    "aws_secret_access_key": "secret_key",
    "token": "session_token",
    "aws_session_token": "session_token",
    "anon": "anonymous",
    "endpoint": "endpoint_override",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
}
_CONNECTIONS, _OPEN_FILES = 64, 8192
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "the bucket is located in")


class ArrowBackend(Backend):
    def __init__(self, address: Address, options: Mapping[str, Any], timeout: float) -> None:
        import pyarrow.fs

        self._root, self._fs_module = address.path, pyarrow.fs
        self._open_files: dict[str, Any] = {}
        settings = {**dict(urllib.parse.parse_qsl(address.query)), **options}
        if address.scheme.startswith("s3"):
            kind, settings = pyarrow.fs.S3FileSystem, _s3_settings(pyarrow.fs, address, settings, timeout)
        else:
            kind = pyarrow.fs.GcsFileSystem
            settings = {"retry_time_limit": datetime.timedelta(seconds=1), **_with_scheme(settings)}
        if address.user == "anonymous":
            settings["anonymous"] = True
        try:
            self._fs, self._settings, self._timeout = _for_many_threads(kind, settings), settings, timeout
        except (TypeError, ValueError) as error:
            raise UsageError(f"storage_options do not fit pyarrow.fs.{kind.__name__}: {error}") from None

    def open(self, name: str, expected: int = 0) -> tuple[Readable, int | None]:
        file = self._fs.open_input_file(self._path(name))
        return file, file.size()

    def open_checked_range(self, name: str, start: int, count: int) -> Readable:
        """Opening a file costs a request for its size, so files stay open. They hold no connection."""
        if (file := self._open_files.get(path := self._path(name))) is None:
            if len(self._open_files) >= _OPEN_FILES:
                self._open_files.clear()
            file = self._open_files[path] = self._fs.open_input_file(path)
        part: Readable = file.get_stream(start, count) if start < file.size() else io.BytesIO()
        return part

    def stat(self, name: str) -> Stat:
        self._open_files.pop(self._path(name), None)  # It may have been replaced.
        with self._fs.open_input_file(self._path(name)) as file:
            return Stat(file.size(), file.metadata().get("ETag", b"").decode() or None)

    def recover(self, error: Exception) -> bool:
        """S3 names a bucket's region in a header, which pyarrow does not pass on."""
        misdirected = status_of(error) in (301, 307) or any(words in str(error) for words in _WRONG_REGION)
        if not misdirected or not (before := self._settings.get("region")):
            return False
        bucket, host = self._root.partition("/")[0], self._settings.get("endpoint_override")
        if host:
            from pyloader.storage.remote.http import request

            answer = request("HEAD", f"{self._settings.get('scheme') or 'https'}://{host}/{bucket}", {}, self._timeout)
            answer.drain_conn()
            region = answer.headers.get("x-amz-bucket-region")
        else:
            region = self._fs_module.resolve_s3_region(bucket)
        if region and region != before:
            self._fs = _for_many_threads(self._fs_module.S3FileSystem, {**self._settings, "region": region})
            self._open_files.clear()
        return bool(region and region != before)

    def names(self, *, below: bool = False) -> list[str]:
        found = self._fs.get_file_info(self._fs_module.FileSelector(self._root, allow_not_found=True, recursive=below))
        self._sizes = {info.path[len(self._root) + 1 :]: info.size for info in found if info.is_file}
        return list(self._sizes)

    def write(self, name: str, content: memoryview) -> None:
        with self._fs.open_output_stream(self._path(name), compression=None) as stream:
            stream.write(content)

    def delete(self, name: str) -> None:
        self._fs.delete_file(self._path(name))


def _for_many_threads(kind: Any, settings: Mapping[str, Any]) -> Any:
    """A file system of pyarrow's. It gets as many connections as pyarrow has threads for I/O at that moment."""
    before = pa.io_thread_count()
    try:
        pa.set_io_thread_count(max(before, _CONNECTIONS))
        return kind(**settings)
    finally:
        pa.set_io_thread_count(before)


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _profile_region() -> str | None:
    """The region in AWS's config file. Left to find it, pyarrow may ask the network."""
    name = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"
    config = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    with contextlib.suppress(configparser.Error, UnicodeError):  # The lines that are sound still count.
        config.read(os.path.expanduser(_variable("AWS_CONFIG_FILE") or "~/.aws/config"), "utf-8-sig")
    return config.get(f"profile {name}", "region", fallback=None) or config.get(name, "region", fallback=None)


def _s3_settings(fs: Any, address: Address, options: dict[str, Any], timeout: float) -> dict[str, Any]:
    options |= options.pop("client_kwargs", {})
    settings = {
        "endpoint_override": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION") or _profile_region(),
        "request_timeout": timeout,
        "connect_timeout": timeout,
        "retry_strategy": fs.AwsStandardS3RetryStrategy(max_attempts=1),
    }
    if "allow_delayed_open" in (fs.S3FileSystem.__doc__ or ""):
        settings["allow_delayed_open"] = True  # A small object then takes one request, not three.
    if address.password:
        settings |= {"access_key": address.user, "secret_key": address.password}
    if "use_ssl" in options:
        settings["scheme"] = "https" if options.pop("use_ssl") else "http"
    settings |= {_S3_NAMES.get(name, name): value for name, value in options.items()}
    if not settings["region"]:
        bucket = address.path.partition("/")[0]
        settings["region"] = "us-east-1" if settings["endpoint_override"] else fs.resolve_s3_region(bucket)
    return _with_scheme(settings)


def _with_scheme(settings: dict[str, Any]) -> dict[str, Any]:
    scheme, mark, host = (settings.get("endpoint_override") or "").partition("://")
    return {**settings, "scheme": scheme, "endpoint_override": host.rstrip("/")} if mark else settings


class FsspecBackend(Backend):
    def __init__(self, address: Address, options: Mapping[str, Any], folder: str | None = None) -> None:
        """A local `folder` stands for the address's path, since a URL cannot spell every name."""
        try:
            import fsspec

            self._fs, root = fsspec.core.url_to_fs(address.whole, **options)
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(f"fsspec cannot open {address}: {error}") from None
        self._root = folder or root.rstrip("/")

    def open(self, name: str, expected: int = 0) -> tuple[Readable, int | None]:
        size = self.stat(name).size
        file = self._fs.open(self._path(name), "rb")
        # memory:// gives all its readers the same file, and so one position. The copy shares its bytes.
        return io.BytesIO(file.getvalue()) if isinstance(file, io.BytesIO) else file, size

    def stat(self, name: str) -> Stat:
        self._fs.invalidate_cache()  # A listing that it remembers may hold the size of a manifest since replaced.
        info = self._fs.info(self._path(name))
        if info["type"] in ("directory", "other"):
            raise FileNotFoundError(name)
        times = [str(info[key]) for key in ("mtime", "last_modified", "created") if info.get(key)]
        return Stat(info["size"], None, times[0] if times else None)

    def names(self, *, below: bool = False) -> list[str]:
        self._fs.invalidate_cache()
        if not self._fs.exists(self._root):
            return []
        if not below:
            found = self._fs.ls(self._root, detail=True)
            return [posixpath.basename(info["name"]) for info in found if info["type"] == "file"]
        found = self._fs.find(self._root, withdirs=True, detail=True)
        kinds = {path.rstrip("/"): info.get("type") for path, info in found.items()}
        folders = {self._root, *(path for path, kind in kinds.items() if kind == "directory")}
        for empty in folders - {path.rpartition("/")[0] for path in kinds}:  # `find` omits what it cannot list.
            if any(path.rstrip("/") != empty for path in self._fs.ls(empty, detail=False)):
                raise ConnectionError(f"the listing lacks what is in {empty}")
        return [posixpath.relpath(f"/{path}", f"/{self._root}") for path in kinds if path not in folders]

    def write(self, name: str, content: memoryview) -> None:
        self._fs.makedirs(self._root, exist_ok=True)
        # Some of these stores show a file while it is written. Nothing reads a chunk before a manifest lists it.
        draft = name if name.endswith(".arrow") else f"{name}.{secrets.token_hex(4)}"
        self._fs.pipe_file(self._path(draft), bytes(content))
        if draft != name:
            self._fs.mv(self._path(draft), self._path(name))

    def delete(self, name: str) -> None:
        self._fs.rm_file(self._path(name))
