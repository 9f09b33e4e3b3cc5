"""Writes the manual's reference pages from the signatures, the docstrings and the command line's parsers."""

from __future__ import annotations

import argparse
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scripts.markdown_table import table

DOCS = Path(__file__).resolve().parent.parent / "docs"
NOTICE = "<!-- ./run docs writes this page from the source. -->"

# For each section, the names below `pyloader`.
API = {
    "Loaders": """Loader Loader.state_dict Loader.load_state_dict Loader.epoch Loader.set_epoch Loader.describe
        Loader.stats Loader.device Loader.close DataLoader DataLoader.state_dict DataLoader.load_state_dict
        DataLoader.close prefetch Prefetcher Prefetcher.close prepare Budget Buckets rng""",
    "Ragged rows": "Ragged Ragged.lengths Ragged.to_padded Ragged.to_nested Ragged.tolist Ragged.to",
    "Datasets": """Dataset Dataset.schema Dataset.identity Dataset.select Dataset.filter Dataset.split Dataset.map
        Dataset.column Dataset.lengths Dataset.unique token_files concat weighted mix repeat windows pack cu_seqlens""",
    "Streams": "stream Stream Stream.map Stream.filter Stream.tokenize Stream.identity",
    "Writing": "Writer Writer.write Writer.write_batch Writer.close Writer.abort optimize save",
    "Types": "Schema Array Image Video Audio List Dict Optional Nothing register_codec",
    "Accumulation": "accumulate accumulate_batches Micro Micro.backward split_batch",
    "Samplers": "ElasticSampler ElasticSampler.state_dict ElasticSampler.padding ElasticDistributedSampler",
    "Integrations": """integrations.accelerate.once_per_step integrations.lightning.ExactResume
        integrations.transformers.Trainer integrations.transformers.LoaderMixin
        integrations.transformers.causal_inputs integrations.transformers.check_isolation""",
    "Errors": """PyloaderError UsageError StateError SchemaError CorruptDataError FormatVersionError StorageError
        DatasetNotFoundError DatasetExistsError WorkerError TransformError BuildError""",
}
TRANSFORMS = {
    "Any field": "Pad Cast Truncate RandomPatch AsList FillNull Lookup Independent",
    "Decoding images": "Decode AsImage AsPIL",
    "Geometry": """Resize FitBucket CenterCrop RandomCrop RandomResizedCrop RandomHorizontalFlip RandomVerticalFlip
        RandomRotation RandomAffine""",
    "Colour and values": "ColorJitter RandomGrayscale RandomSolarize GaussianBlur Normalize RandomErasing",
    "Policies": "RandAugment TrivialAugmentWide RandomApply RandomChoice",
    "Views, masks and boxes": "Views Mask Boxes Photometric",
    "Whole batches": "MixUp CutMix",
    "Video and audio": "RandomClip UniformFrames DecodeAudio",
}
_NOT_CALLED = ("Prefetcher", "Stream", "Micro", "Trainer", "LoaderMixin")  # Users do not make these, or not alone.


def _parameters(thing: Any) -> dict[str, str]:
    """Each parameter as it is written in the signature, with its default or ""."""
    found = {}
    for one in inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(name.startswith("*") for name in found):
            found["*"] = ""
        stars = "*" * (one.kind is one.VAR_POSITIONAL) + "**" * (one.kind is one.VAR_KEYWORD)
        if one.name != "self" and one.annotation != "NoReturn":
            found[stars + one.name] = "" if one.default is one.empty else repr(one.default).replace("'", '"')
    return found


def _signature(name: str, parameters: dict[str, str]) -> str:
    lines = [f"{name}("]
    for part in (f"{key}={default}" if default else key for key, default in parameters.items()):
        if len(lines[-1]) + len(part) > 100:
            lines.append("    ")
        lines[-1] += f"{part}, "
    return "```text\n" + "\n".join(map(str.rstrip, lines)).removesuffix(",") + ")\n```"


def _paragraphs(docstring: str, parameters: dict[str, str]) -> Iterator[str]:
    """Markdown, in which the docstring's `Args` and `Attributes` are tables."""
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title not in ("Args", "Attributes"):
            yield paragraph
            continue
        entries = [" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n    (?=\S)", body)]
        if title == "Attributes":
            yield table(["Attribute", "Meaning"], ([f"`{name}`", text] for name, text in entries))
        else:  # A name that the signature lacks is a KeyError.
            rows = ([f"`{name}`", parameters[name] and f"`{parameters[name]}`", text] for name, text in entries)
            yield table(["Argument", "Default", "Meaning"], rows)


def _entry(module: str, path: str) -> Iterator[str]:
    inner, name = re.fullmatch(r"((?:[a-z]+\.)*)(.*)", path).groups()
    thing = importlib.import_module(f"{module}.{inner}".rstrip("."))
    for part in name.split("."):
        thing = getattr(thing, part)
    function = thing.__init__ if inspect.isclass(thing) else thing
    parameters = _parameters(thing) if inspect.isfunction(function) else {}
    yield f"{'####' if '.' in name else '###'} {name}"
    if inner:
        yield f"Import it from `{module}.{inner[:-1]}`."
    if inspect.isfunction(function) and name not in _NOT_CALLED:
        yield _signature(name, parameters)
    yield from _paragraphs(inspect.cleandoc(thing.__doc__), parameters)


def _names_page(title: str, module: str, sections: dict[str, str], introduction: str) -> Iterator[str]:
    yield from (f"# {title}", NOTICE, introduction)
    for section, names in sections.items():
        yield f"## {section}"
        for name in names.split():
            yield from _entry(module, name)


def _flag(action: argparse.Action) -> list[str]:
    value = "" if action.nargs == 0 else action.metavar or "|".join(action.choices or [action.dest.upper()])
    usage = " ".join([*action.option_strings, value, "..." * (action.nargs in ("*", "+"))]).strip()
    return [f"`{usage}`", f"`{action.default}`" if action.default else "", action.help]


def _commands_page() -> Iterator[str]:
    from pyloader import cli

    yield from ("# Command line", NOTICE, inspect.getdoc(cli))
    for name, module in cli.COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield from (f"## {name}", inspect.getdoc(module))
        if parser._actions:
            yield table(["Argument", "Default", "Meaning"], map(_flag, parser._actions))


def pages() -> dict[str, str]:
    from pyloader import transforms

    introduction = "Import these names from `pyloader`. `help()` shows the same text. Sizes take bytes, or text such as"
    found = {
        "api.md": _names_page("Python API", "pyloader", API, f'{introduction} `"64MB"`.'),
        "transforms.md": _names_page("Transforms", transforms.__name__, TRANSFORMS, inspect.getdoc(transforms)),
        "command-line.md": _commands_page(),
    }
    return {name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in found.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text)
