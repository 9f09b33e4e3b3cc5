"""Show how a source is read, its schema, its sizes and some of its samples.

`--json` gives `source`, `format`, `files`, `left_out`, `samples`, `chunks`, `decoded_bytes`, `identity`, `schema`,
`metadata` and `rows`; for pyloader's own format, also `bytes` and `compression`. `--sheet` shows 32 shuffled images, or
8 clips, as a loader delivers them.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyloader._util.arguments import integer
from pyloader.cli.account import account_in_words, account_of
from pyloader.cli.common import add_dataset, add_transforms, open_dataset, say, size_in_words
from pyloader.cli.sheet import save_sheet
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import impl_of
from pyloader.errors import SchemaError, UsageError
from pyloader.formats.chunk_files import Stored
from pyloader.schema.layout import lay_out
from pyloader.schema.reader import SampleReader
from pyloader.schema.serialization import to_json
from pyloader.schema.types import members

_MOST_ITEMS, _MOST_LETTERS, _WIDEST_LINE = 16, 200, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="how many samples to show, by default 3")
    parser.add_argument("--sheet", metavar="FILE", help="save a contact sheet of images or clips, as in sheet.png")
    add_transforms(parser)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.transforms or arguments.field) and not arguments.sheet:
        raise UsageError("--transforms and --field apply only with --sheet")
    count, dataset = integer("--rows", arguments.rows), open_dataset(arguments)
    facts = _facts(dataset) | account_of(arguments)
    if not arguments.json:
        _print_facts(dataset, facts)
    rows = list(map(_shown, _samples(dataset, range(min(count, len(dataset))))))
    if arguments.json:
        print(json.dumps({**facts, "rows": rows}, indent=2).replace("\x7f", "\\u007f"))
    for number, row in enumerate([] if arguments.json else rows):
        say()
        say(f"sample {number}")
        _print_pairs(row if members(dataset.schema.root) and isinstance(row, dict) else {"value": row}, _one_line)
    if arguments.sheet:
        save_sheet(dataset, arguments)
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
