"""For `pyloader inspect`: a contact sheet of images or clips, as a loader delivers them."""

from __future__ import annotations

import argparse
from typing import Any

import PIL.Image
import PIL.ImageDraw
import torch

from pyloader._util.tree import Tree
from pyloader.cli.common import escaped, media_steps
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import impl_of
from pyloader.errors import UsageError
from pyloader.loaders.loader import Loader
from pyloader.media.image import Image
from pyloader.media.video import Video
from pyloader.schema.types import Number, Struct, members
from pyloader.transforms import Decode, UniformFrames
from pyloader.transforms.recordings import ClipStep

_IMAGES, _CLIPS, _COLUMNS, _SIDE, _CAPTION, _GAP = 32, 8, 8, 160, 14, 4


def save_sheet(dataset: Dataset, arguments: argparse.Namespace) -> None:
    field, kind, steps = media_steps(dataset, arguments, Image, Video)
    if not len(dataset):
        raise UsageError("an empty dataset has no images for a sheet")
    are_clips = isinstance(kind, Video)
    if not any(isinstance(step, Decode | ClipStep) for step in steps):
        steps.insert(0, UniformFrames(_COLUMNS) if are_clips else Decode("RGB"))
    root = dataset.schema.root
    is_dict = isinstance(root, Struct)
    labelled = isinstance(root, Struct) and isinstance(root.fields.get("label"), Number)
    # From a URL, samples from all over would each cost a chunk.
    options: dict[str, Any] = {"shuffle": True, "lanes": 2 if impl_of(dataset).traits.loaded_bytes else None}
    if is_dict:
        options |= {"columns": [field, *["label"] * labelled], "index_key": "#"}
    count = _CLIPS if are_clips else _IMAGES
    loader = Loader(dataset, count, transforms={field: steps}, depth=0, device="cpu", rank=0, world_size=1, **options)
    batch = next(iter(loader))
    tree = Tree(batch, lambda path, _: path == field)
    images = tree.leaves[tree.paths.index(field)] if members(root) else batch
    captions = [f"#{index}" for index in batch["#"].tolist()] if is_dict else [""] * len(images)
    if labelled:
        names = dict(enumerate(getattr(dataset, "classes", [])))
        labels = [names.get(label, label) for label in batch["label"].tolist()]
        captions = [f"{caption} {label}" for caption, label in zip(captions, labels, strict=True)]
    columns = min(_COLUMNS, len(images[0] if are_clips else images))
    if are_clips:  # Each has a row.
        images = [clip[at] for clip in images for at in torch.linspace(0, len(clip) - 1, columns).round().int()]
        captions = [text for caption in captions for text in (caption, *[""] * (columns - 1))]
    try:
        _draw_sheet(list(images), captions, columns).save(arguments.sheet)
    except ValueError as error:
        raise UsageError(f"cannot save the sheet as {arguments.sheet}: {error}") from None


def _draw_sheet(images: list[Any], captions: list[str], columns: int) -> PIL.Image.Image:
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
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
