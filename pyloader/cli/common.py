"""What the commands share."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any, TextIO


def escaped(text: str) -> str:
    """Data may hold control codes, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)


def say(line: str = "", file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(escaped(line).encode(encoding, "backslashreplace").decode(encoding), file=file)


def size_in_words(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options",
        metavar="JSON",
        type=_json_object,
        help='for a URL, as in {"endpoint_url": "..."}. Keep keys in the environment: others can see commands',
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(
            "this is not a JSON object"
        ) from None  # Without the text, which may hold keys.
