"""URLs, and the credentials in and beside them."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pyloader.errors import UsageError

# People paste secret keys with their slashes unescaped. A port and a path with an @ in it are not such a key.
_USER = re.compile(r"(?<=://)(?:[^/@:]+:(?!\d+/)[^@]*|[^/]*)@")
HUB_PATH = re.compile(
    r"datasets/(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
_SECRET_VARIABLES = ("HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PUBLIC_OPTIONS = ("region", "region_name", "scheme")
_SHORTEST_SECRET = 4
# The parameters of a query that only grant access: those of S3, Google, CloudFront and Azure, and plain tokens.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eiprtv]|sip|spr|sk[estv]|sk[ot]id|(access_)?token)=.*",
    re.IGNORECASE,
)


def is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place and not place.startswith("file://")


def local_path(place: object) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise UsageError(f"expected a path or a URL, not {type(place).__name__}")
    text = os.fsdecode(place)
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://").removeprefix("localhost"))
    elif re.match(r"(s3|gs|https?):/", text):
        raise UsageError("a URL must be a str with both its slashes: pathlib drops one")
    return Path(text).expanduser().absolute()


class Address:
    """A URL taken apart. `str` gives it without user, password or query."""

    def __init__(self, url: str) -> None:
        found = _USER.search(url)
        user, _, password = found[0][:-1].partition(":") if found else ("", "", "")
        self.whole = url
        self.user, self.password = urllib.parse.unquote(user), urllib.parse.unquote(password)
        public, _, self.query = _USER.sub("", url).partition("?")
        scheme, _, path = public.partition("://")
        self.scheme, self.path = scheme.lower(), path.rstrip("/")
        self._written = [user, password]

    @property
    def selector(self) -> str:
        """The part of the query that may choose the content, as in rev=2. It may be secret, so store only a digest."""
        return "&".join(pair for pair in self.query.split("&") if not _SIGNING.fullmatch(pair))

    def secrets(self, options: Mapping[str, Any]) -> list[str]:
        """All text that a message must not repeat, longest first."""
        values = [pair.partition("=")[2] for pair in self.query.split("&")]
        found = [*self._written, self.user, self.password, self.query, *values, *map(urllib.parse.unquote, values)]
        found += [*_texts(options), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
        return sorted({text for text in found if len(text) >= _SHORTEST_SECRET}, key=len, reverse=True)

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.path}"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split()[1:])  # As in "Bearer ...".
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from () if key in _PUBLIC_OPTIONS else _texts(member)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _texts(member)
