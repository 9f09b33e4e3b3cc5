"""Datasets on the Hugging Face Hub, at one commit. Its API allows few calls, so only opening makes any."""

from __future__ import annotations

import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyloader.errors import StorageError
from pyloader.storage.remote.backend import Stat, status_of
from pyloader.storage.remote.http import Body, WebBackend
from pyloader.storage.remote.urls import HUB_PATH, Address

_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="next"')


def _token(given: Any) -> str | None:
    """Where huggingface_hub looks for one."""
    if isinstance(given, str) or given is False:
        return given or None
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    file = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
    return (os.environ.get("HF_TOKEN") or (file.read_text() if os.path.isfile(file) else "")).strip() or None


class HubBackend(WebBackend):
    def __init__(self, address: Address, options: Mapping[str, Any], timeout: float, commit: str | None) -> None:
        found = HUB_PATH.fullmatch(address.path)
        assert found
        self._repository, self._folder = found["repository"], found["path"] or ""
        self._revision = urllib.parse.quote(commit or urllib.parse.unquote(found["revision"] or "main"), safe="")
        self._endpoint = (options.get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip(
            "/"
        )
        token = _token(options.get("token"))
        super().__init__(address, {"headers": {"Authorization": f"Bearer {token}"} if token else {}}, timeout)
        self._listed: dict[str, Stat] = {}
        self._signed: dict[str, str] = {}  # Where the Hub has sent us for each file. That is not counted, and expires.

    def _url(self, name: str) -> str:
        path = urllib.parse.quote("/".join(filter(None, (self._folder, name))))
        return f"{self._endpoint}/datasets/{self._repository}/resolve/{self._revision}/{path}"

    def _trusts(self, url: str) -> bool:
        return url.startswith(f"{self._endpoint}/")

    def _get(self, name: str, ranges: dict[str, str], *, large: bool = False) -> Body:
        if signed := self._signed.get(name):
            try:
                return self._follow(signed, ranges, trusted=self._trusts(signed), large=large)
            except OSError as error:
                if status_of(error) not in (400, 401, 403, 404, 410):
                    raise
        body = super()._get(name, ranges, large=large)
        self._signed[name] = body.url
        return body

    def _ask(self, url: str) -> tuple[Any, str | None]:
        """The answer, and the URL of its next page."""
        with self._follow(url, {}, trusted=self._trusts(url)) as body:
            following = _NEXT_PAGE.search(body.response.headers.get("Link", ""))
            return json.loads(body.response.read()), following[1] if following else None

    def revision(self) -> dict[str, Any]:
        """Its `sha`, and its card's data."""
        found, _ = self._ask(f"{self._endpoint}/api/datasets/{self._repository}/revision/{self._revision}")
        if not isinstance(found, dict) or not isinstance(found.get("sha"), str):
            raise StorageError(f"the Hub has not named the commit of {self._address}")
        return found

    def names(self, *, below: bool = False) -> list[str]:
        tree = f"{self._endpoint}/api/datasets/{self._repository}/tree/{self._revision}"
        url: str | None = f"{tree}/{urllib.parse.quote(self._folder)}".rstrip("/") + f"?recursive={below}"
        names = []
        while url:
            entries, url = self._ask(url)
            for entry in (entry for entry in entries if entry["type"] == "file"):
                names.append(name := entry["path"][len(self._folder) :].lstrip("/"))
                self._listed[name] = Stat(entry["size"], (entry.get("lfs") or entry).get("oid") or self._revision)
        return names

    def stat(self, name: str) -> Stat:
        if name not in self._listed:
            self._listed[name] = Stat(super().stat(name).size, self._revision)
        return self._listed[name]
