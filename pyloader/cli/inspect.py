"""Show how a source is read, its schema, its sizes and some of its samples."""

from __future__ import annotations

import argparse
import itertools
import json
import math
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch

from pyloader._util.arguments import integer
from pyloader._util.tree import Tree
from pyloader.cli.account import account_in_words, account_of
from pyloader.cli.common import add_dataset, add_transforms, escaped, image_steps, open_dataset, say, size_in_words
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import impl_of
from pyloader.errors import SchemaError, UsageError
from pyloader.formats.chunk_files import Stored
from pyloader.loaders.loader import Loader
from pyloader.schema.layout import lay_out
from pyloader.schema.reader import SampleReader
from pyloader.schema.serialization import to_json
from pyloader.schema.types import Number, Struct, members
from pyloader.transforms import Decode

_MOST_ITEMS, _MOST_LETTERS, _WIDEST_LINE = 16, 200, 100
_COUNT, _COLUMNS, _SIDE, _CAPTION, _GAP = 32, 8, 160, 14, 4  # Of a contact sheet.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="how many samples to show (3)")
    parser.add_argument("--sheet", metavar="FILE", help="save a contact sheet of up to 32 images, as in sheet.png")
    add_transforms(parser)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.transforms or arguments.field) and not arguments.sheet:
        raise UsageError("--transforms and --field apply only with --sheet")
    count, dataset = integer("--rows", arguments.rows), open_dataset(arguments)
    facts = _facts(dataset) | account_of(arguments)
    if not arguments.json:
        _print_facts(dataset, facts)
    rows = list(map(_shown, _samples(dataset, range(min(count, len(dataset))))))
    if arguments.sheet:
        _save_sheet(dataset, arguments)
    if arguments.json:
        print(json.dumps({**facts, "rows": rows}, indent=2).replace("\x7f", "\\u007f"))
        return 0
    for number, row in enumerate(rows):
        say()
        say(f"sample {number}")
        _print_pairs(row if members(dataset.schema.root) and isinstance(row, dict) else {"value": row}, _one_line)
    return 0


def _facts(dataset: Dataset) -> dict[str, Any]:
    leaves = impl_of(dataset).leaves()
    provider = leaves[-1].provider  # With files or types, the first is a view of it.
    facts: dict[str, Any] = {"source": provider.name, "samples": len(dataset), "chunks": provider.traits.chunks}
    if isinstance(provider, Stored):
        chunks = provider.manifest.chunks
        facts["bytes"] = sum(chunk.bytes for chunk in chunks)
        facts["compression"] = sorted({chunk.compression for chunk in chunks if chunk.compression})
    facts["decoded_bytes"] = round(leaves[0].traits.row_bytes * len(dataset))
    return facts | {"identity": dataset.identity, "schema": to_json(dataset.schema.root), "metadata": dataset.metadata}


def _print_facts(dataset: Dataset, facts: dict[str, Any]) -> None:
    sizes = [f"{size_in_words(facts['bytes'])} stored", *facts["compression"]] if "bytes" in facts else []
    sizes.append(f"{size_in_words(facts['decoded_bytes'])} in memory")
    sizes.append(f"{size_in_words(impl_of(dataset).traits.row_bytes)} a sample")
    lines = {"samples": f"{len(dataset):,}", "chunks": f"{facts['chunks']:,}", "size": ", ".join(sizes)}
    lines |= {"identity": facts["identity"]} | ({"metadata": _one_line(facts["metadata"])} if facts["metadata"] else {})
    say(facts["source"])
    _print_pairs({"read as": account_in_words(facts), **lines}, str)
    if facts["left_out"]:
        say()
        say("left out")
        _print_pairs(facts["left_out"], _some_names)
    say()
    say("schema")
    _print_pairs(members(dataset.schema.root) or {"value": dataset.schema.root}, repr)


def _some_names(left_out: dict[str, Any]) -> str:
    names, count = left_out["first"], left_out["count"]
    more = f" and {count - len(names):,} more" if count > len(names) else ""
    return ", ".join(names) + more


def _print_pairs(pairs: dict[str, Any], show: Any) -> None:
    width = min(30, max(map(len, pairs)))
    for name, value in pairs.items():
        say(f"  {name:<{width}}  {show(value)}")


def _one_line(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDEST_LINE else text[:_WIDEST_LINE] + "..."


def _samples(dataset: Dataset, indices: range) -> list[Any]:
    try:
        return dataset.__getitems__(indices)
    except SchemaError:  # It needs a codec of the user's, so its bytes must do.
        return SampleReader(impl_of(dataset).source, lay_out(dataset.schema.root)).read(indices)


def _shown(value: Any, *, top: bool = True) -> Any:
    """As JSON. Long values are cut, which "..." marks."""
    if isinstance(value, dict):
        pairs = list(value.items() if top else itertools.islice(value.items(), _MOST_LETTERS))
        more = {"...": "..."} if len(pairs) < len(value) else {}
        return {str(key): _shown(member, top=False) for key, member in pairs} | more
    if isinstance(value, list | tuple):
        return [_shown(item, top=False) for item in value[:_MOST_ITEMS]] + ["..."] * (len(value) > _MOST_ITEMS)
    if isinstance(value, np.ndarray | torch.Tensor):
        dtype, first = str(value.dtype).removeprefix("torch."), value.reshape(-1)[: _MOST_ITEMS + 1]
        try:
            values = _shown(first.tolist())
        except RuntimeError:  # torch cannot list every dtype.
            values = ["..."]
        return {"dtype": dtype, "shape": list(value.shape), "values": values}
    if isinstance(value, PIL.Image.Image):
        return {"image": value.format or "pixels", "size": list(value.size), "mode": value.mode}
    if isinstance(value, bytes):
        return {"bytes": len(value), "start": value[:_MOST_ITEMS].hex()}
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return (text := str(value))[:_MOST_LETTERS] + "..." * (len(text) > _MOST_LETTERS)


def _save_sheet(dataset: Dataset, arguments: argparse.Namespace) -> None:
    """Saves a contact sheet: images as a loader delivers them."""
    field, steps = image_steps(dataset, arguments)
    if not len(dataset):
        raise UsageError("an empty dataset has no images for a sheet")
    if not any(isinstance(step, Decode) for step in steps):
        steps.insert(0, Decode("RGB"))
    root = dataset.schema.root
    is_dict = isinstance(root, Struct)
    labelled = isinstance(root, Struct) and isinstance(root.fields.get("label"), Number)
    # From a URL, samples from all over would each cost a chunk.
    options: dict[str, Any] = {"shuffle": True, "lanes": 2 if impl_of(dataset).traits.loaded_bytes else None}
    if is_dict:
        options |= {"columns": [field, *["label"] * labelled], "index_key": "#"}
    loader = Loader(dataset, _COUNT, transforms={field: steps}, depth=0, device="cpu", rank=0, world_size=1, **options)
    batch = next(iter(loader))
    tree = Tree(batch, lambda path, _: path == field)
    images = tree.leaves[tree.paths.index(field)] if members(root) else batch
    captions = [f"#{index}" for index in batch["#"].tolist()] if is_dict else [""] * len(images)
    if labelled:
        names = dict(enumerate(getattr(dataset, "classes", [])))
        labels = [names.get(label, label) for label in batch["label"].tolist()]
        captions = [f"{caption} {label}" for caption, label in zip(captions, labels, strict=True)]
    try:
        _draw_sheet(list(images), captions).save(arguments.sheet)
    except ValueError as error:
        raise UsageError(f"cannot save the sheet as {arguments.sheet}: {error}") from None


def _draw_sheet(images: list[Any], captions: list[str]) -> PIL.Image.Image:
    width, height, columns = _SIDE + _GAP, _SIDE + _CAPTION + _GAP, min(_COLUMNS, len(images))
    sheet = PIL.Image.new("RGB", (columns * width + _GAP, -(-len(images) // columns) * height + _GAP), "white")
    for number, (pixels, caption) in enumerate(zip(images, captions, strict=True)):
        if pixels.is_floating_point():  # After a Normalize.
            pixels = ((pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-6) * 255).byte()
        planes = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
        image = PIL.Image.fromarray(planes.permute(1, 2, 0).contiguous().numpy())
        scale = _SIDE / max(image.size)
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        sheet.paste(image, (left + (_SIDE - image.width) // 2, top + (_SIDE - image.height) // 2))
        PIL.ImageDraw.Draw(sheet).text((left, top + _SIDE + 1), escaped(caption)[:28], "black")
    return sheet
