"""Datasets on the Hugging Face Hub, at one commit. Its API allows few calls, so only opening makes any.

huggingface_hub finds the token and each file's URL. The requests are ours: its listing has no timeout and obeys any
wait that a server asks for, and its API calls also contact the default endpoint when another is named.
"""

from __future__ import annotations

import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from pyloader.errors import StorageError
from pyloader.storage.remote.backend import Stat, status_of
from pyloader.storage.remote.http import MOST_REDIRECTS, Body, WebBackend
from pyloader.storage.remote.urls import HUB_PATH, Address

_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="next"')


def _is_set(variable: str) -> bool:
    """huggingface_hub reads its variables only as it is imported, and a program may set them later."""
    return os.environ.get(variable, "").upper() in constants.ENV_VARS_TRUE_VALUES


class HubBackend(WebBackend):
    def __init__(self, address: Address, options: Mapping[str, Any], timeout: float, commit: str | None) -> None:
        found = HUB_PATH.fullmatch(address.path)
        assert found
        if _is_set("HF_HUB_OFFLINE"):
            raise StorageError(
                f"cannot read {address}, since HF_HUB_OFFLINE is set. Unset it, or open a local copy of the files"
            )
        self._repository, self._folder = found["repository"], found["path"] or ""
        self._revision = commit or urllib.parse.unquote(found["revision"] or "main")
        self._endpoint = (options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        given = options.get("token")
        token = None if given is None and _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") else get_token_to_send(given)
        super().__init__(address, {"headers": {"Authorization": f"Bearer {token}"} if token else {}}, timeout)
        self._listed: dict[str, Stat] = {}
        self._signed: dict[str, str] = {}  # Where the Hub has sent us for each file. That is not counted, and expires.

    def _url(self, name: str) -> str:
        path = "/".join(filter(None, (self._folder, name)))
        return hf_hub_url(self._repository, path, repo_type="dataset", revision=self._revision, endpoint=self._endpoint)

    def _api_url(self, call: str) -> str:
        return f"{self._endpoint}/api/datasets/{self._repository}/{call}/{urllib.parse.quote(self._revision, safe='')}"

    def _trusts(self, url: str) -> bool:
        return url.startswith(f"{self._endpoint}/")

    def _get(self, name: str, ranges: dict[str, str], *, large: bool = False) -> Body:
        if signed := self._signed.get(name):
            try:
                return self._follow(signed, ranges, large=large)
            except OSError as error:
                if status_of(error) not in (400, 401, 403, 404, 410):
                    raise
        self._signed[name] = signed = self._resolve(self._url(name))
        return self._follow(signed, ranges, large=large)

    def _resolve(self, url: str) -> str:
        """Where the Hub sends us for a file. It is asked with no range, since it binds its signature to that."""
        for _ in range(MOST_REDIRECTS):
            if not self._trusts(url) or "/resolve/" not in url.partition("?")[0]:
                break
            answer = self._request(url, {})
            if isinstance(answer, Body):
                answer.close()
                break
            url = answer
        return url

    def _ask(self, url: str) -> tuple[Any, str | None]:
        """The answer, and the URL of its next page."""
        with self._follow(url, {}) as body:
            following = _NEXT_PAGE.search(body.response.headers.get("Link", ""))
            return json.loads(body.response.read()), following[1] if following else None

    def revision(self) -> dict[str, Any]:
        """What the Hub knows of the revision: its commit as `sha`, and its card as `cardData`."""
        found, _ = self._ask(self._api_url("revision"))
        if not isinstance(found, dict) or not isinstance(found.get("sha"), str):
            raise StorageError(f"the Hub has not named the commit of {self._root}")
        return found

    def page_of_names(self, page: str | None, *, below: bool) -> tuple[list[str], str | None]:
        tree = f"{self._api_url('tree')}/{urllib.parse.quote(self._folder)}".rstrip("/")
        entries, following = self._ask(page or f"{tree}?recursive={below}")
        names = []
        for entry in (entry for entry in entries if entry["type"] == "file"):
            name = entry["path"][len(self._folder) :].lstrip("/")
            names.append(name)
            self._listed[name] = Stat(entry["size"], (entry.get("lfs") or entry).get("oid") or self._revision)
        return names, following

    def stat(self, name: str) -> Stat:
        if name not in self._listed:
            self._listed[name] = Stat(super().stat(name).size, self._revision)
        return self._listed[name]
