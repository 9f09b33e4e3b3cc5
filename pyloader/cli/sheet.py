"""A contact sheet: images as a loader delivers them."""

from __future__ import annotations

import argparse
from typing import Any

import PIL.Image
import PIL.ImageDraw

from pyloader._util.tree import lies_in
from pyloader.cli.common import escaped, image_field, parse_transforms
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import impl_of
from pyloader.errors import UsageError
from pyloader.loaders.loader import Loader
from pyloader.schema.types import Number, Struct
from pyloader.transforms import Decode

_COUNT, _COLUMNS, _SIDE, _CAPTION, _GAP = 32, 8, 160, 14, 4


def save_sheet(dataset: Dataset, arguments: argparse.Namespace, path: str) -> None:
    field, steps = image_field(dataset, arguments.field), parse_transforms(arguments.transforms)
    if not len(dataset):
        raise UsageError("an empty dataset has no images for a sheet")
    if not any(isinstance(step, Decode) for step in steps):
        steps.insert(0, Decode("RGB"))
    root = dataset.schema.root
    is_dict = isinstance(root, Struct)
    labelled = isinstance(root, Struct) and isinstance(root.fields.get("label"), Number)
    # From a URL, samples from all over would each cost a chunk.
    options: dict[str, Any] = (
        {"shuffle": True, "lanes": 2} if impl_of(dataset).traits.loaded_bytes else {"shuffle": True}
    )
    if is_dict:
        options |= {"columns": [field, *["label"] * labelled], "index_key": "#"}
    loader = Loader(dataset, _COUNT, transforms={field: steps}, depth=0, device="cpu", rank=0, world_size=1, **options)
    images = batch = next(iter(loader))
    while isinstance(images, dict | tuple):  # A key may hold dots itself, so the path cannot be split at them.
        parts = images if isinstance(images, dict) else {str(number): part for number, part in enumerate(images)}
        key = max((key for key in parts if lies_in(field, [key])), key=len)
        images, field = parts[key], field[len(key) + 1 :]
    captions = [f"#{index}" for index in batch["#"].tolist()] if is_dict else [""] * len(images)
    if labelled:
        names = dict(enumerate(getattr(dataset, "classes", [])))
        captions = [
            f"{c} {names.get(label, label)}" for c, label in zip(captions, batch["label"].tolist(), strict=True)
        ]
    try:
        _lay_out(list(images), captions).save(path)
    except ValueError as error:
        raise UsageError(f"cannot save the sheet as {path}: {error}") from None


def _lay_out(images: list[Any], captions: list[str]) -> PIL.Image.Image:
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
