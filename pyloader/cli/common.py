"""What the commands share."""

from __future__ import annotations

import argparse
import ast
import json
import sys
from typing import Any, TextIO

from pyloader import transforms
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import impl_of
from pyloader.datasets.reshaped import Reshaped
from pyloader.errors import UsageError
from pyloader.media.audio import Audio
from pyloader.media.image import Image
from pyloader.media.recording import Recording
from pyloader.media.video import Video
from pyloader.schema.media import Media, media_of_file
from pyloader.schema.projection import stored_fields
from pyloader.schema.types import Bytes, Optional, Type, required

_TYPES = {"image": Image(), "video": Video(), "audio": Audio(), "text": str, "bytes": bytes}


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
    about = 'for a URL, as in {"endpoint_url": "..."}. Keep keys in the environment: others can see commands'
    parser.add_argument("--storage-options", metavar="JSON", type=_json_object, help=about)


def add_merge(parser: argparse.ArgumentParser) -> None:
    def merged(text: str) -> tuple[str, list[str]]:
        name, ends = text.split("=")
        return name, ends.split(",")

    about = (
        "make one field of tars' members with these extensions, as in image=jpg,png; or of .npy files of these names"
    )
    parser.add_argument("--merge", action="append", default=[], type=merged, metavar="FIELD=EXTENSIONS", help=about)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):  # The message leaves out the text, which may hold keys.
        raise argparse.ArgumentTypeError("this is not a JSON object") from None


def add_dataset(parser: argparse.ArgumentParser, instead: str = "") -> None:
    about = "a folder, a URL, or other files that Dataset opens" + f"; {instead}" * bool(instead)
    parser.add_argument("dataset", metavar="DATASET", nargs="?" if instead else None, help=about)
    add_storage_options(parser)
    add = parser.add_argument_group("as the arguments of Dataset").add_argument
    add("--split", metavar="NAME", help="the split to open, as in train")
    add("--partitioning", choices=("hive",), help="read folders such as day=1 too, and give them as columns")
    add("--classes", nargs="*", metavar="NAME", help="the classes of a folder, in the order of their labels")
    repeated: dict[str, Any] = {"action": "append", "default": [], "type": _pair}
    add("--files", **repeated, metavar="FIELD=TEMPLATE", help="as in 'image=images/{id}.jpg'; once for each field")
    add(
        "--types",
        **repeated,
        metavar="FIELD=TYPE",
        help=f"one of {', '.join(_TYPES)}; or image:MODE, as in mask=image:P",
    )
    add_merge(parser)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("this needs the name of a field, and then =")
    return name, value


def _type_named(text: str) -> Any:
    if text.startswith("image:"):
        return Image(mode=text.removeprefix("image:"))
    if text.lower() not in _TYPES:
        raise UsageError(f"--types takes {', '.join(_TYPES)} or image:MODE, not {text!r}")
    return _TYPES[text.lower()]


def open_dataset(arguments: argparse.Namespace) -> Dataset:
    return Dataset(
        arguments.dataset,
        storage_options=arguments.storage_options,
        split=arguments.split,
        partitioning=arguments.partitioning,
        classes=arguments.classes,
        files=dict(arguments.files) or None,
        types={field: _type_named(text) for field, text in arguments.types} or None,
        merge=dict(arguments.merge),
    )


def add_transforms(parser: argparse.ArgumentParser) -> None:
    about = 'for images or clips, as in "RandomResizedCrop(224), RandomHorizontalFlip()"'
    parser.add_argument("--transforms", metavar="LIST", help=about)
    parser.add_argument("--field", metavar="NAME", help="the field of media, by default the first")


def _parse_transforms(text: str | None) -> list[Any]:
    """The text is parsed, and never run."""
    names = transforms.__all__
    try:
        steps = ast.parse(f"[{(text or '').strip(' []')}]", mode="eval").body
        return [
            {name: getattr(transforms, name) for name in names}[call.func.id](
                *map(ast.literal_eval, call.args), **{word.arg: ast.literal_eval(word.value) for word in call.keywords}
            )
            for call in steps.elts  # type: ignore[attr-defined]
        ]
    except UsageError:
        raise
    except (SyntaxError, AttributeError, KeyError, ValueError, TypeError) as error:
        raise UsageError(f"--transforms takes calls of {', '.join(names)}, with plain arguments ({error})") from None


def media_fields(dataset: Dataset) -> dict[str, Type]:
    """The fields of media. Bytes count as video or audio if the names of their files or of a tar's members say so."""
    provider, found = impl_of(dataset).leaves()[0].provider, {}
    for name, kind, _ in stored_fields(dataset.schema.root):
        if isinstance(required(kind), Bytes):
            files = provider.first_files(name) if isinstance(provider, Reshaped) else []
            media, *others = set(map(media_of_file, files or [f".{name}"]))
            if media and issubclass(media, Recording) and not others:
                kind = Optional(media()) if isinstance(kind, Optional) else media()
        if isinstance(required(kind), Media):
            found[name] = kind
    return found


def media_steps(dataset: Dataset, arguments: argparse.Namespace, *kinds: type[Media]) -> tuple[str, Type, list[Any]]:
    """The field that --field names, or else the first of the first kind; its type; and the steps of --transforms."""
    fields = media_fields(dataset)
    found = [name for kind in kinds for name in fields if isinstance(fields[name], kind)]
    if not found or arguments.field not in (None, *found):
        wanted, known = " or ".join(kind.type_name for kind in kinds), ", ".join(found) or "none"
        raise UsageError(f"this needs a field that always holds an {wanted}, and the dataset has: {known}")
    field = arguments.field or found[0]
    return field, fields[field], _parse_transforms(arguments.transforms)
