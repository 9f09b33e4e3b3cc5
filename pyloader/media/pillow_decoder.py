"""Has Pillow decode the images that the engine's own JPEG and PNG decoders leave."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageMode
import PIL.ImageOps
import PIL.TiffImagePlugin
import torch

from pyloader import _core
from pyloader.media.image_files import open_image
from pyloader.transforms.images import Decode, fits_in_bytes

FAST_PATH_ADVICE = (
    "Install the headers (apt install libjpeg-dev libpng-dev, dnf install libjpeg-turbo-devel libpng-devel, or "
    "conda install libjpeg-turbo libpng), then build pyloader again"
)
LABELS = "labels"  # In place of a mode: the stored values.
_COLOURS, _GREYS, _PALETTE = range(3)  # As `Content` in csrc/image/picture.h.


def pixels_of(image: PIL.Image.Image) -> torch.Tensor:
    """A tensor of its pixels, channels first, in the mode's own dtype."""
    pixels = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    return torch.from_numpy(np.array(pixels.transpose(2, 0, 1), pixels.dtype.newbyteorder("="), order="C"))


def _as_bytes(image: PIL.Image.Image, scale: bool) -> PIL.Image.Image:
    values = np.asarray(image)
    if not np.array_equal(values, np.clip(values, 0, 65535 if scale else 255).round()):
        raise ValueError(
            f"its pixels have the mode {image.mode!r}, and go from {values.min()} to {values.max()}, which bytes "
            f"cannot hold. Declare Image(mode={image.mode!r}) to keep them; or start with Decode(mode='L', scale=True) "
            "to scale 16 bits, or with Decode(mode='L') to clip"
        )
    return PIL.Image.fromarray(((values.astype(np.uint32) + 128) // 257 if scale else values).astype(np.uint8))


def _labels_of(image: PIL.Image.Image) -> np.ndarray[Any, Any]:
    values = np.atleast_3d(np.asarray(image))
    if image.mode not in ("LA", "PA") and (values[..., :3] != values[..., :1]).any():
        raise ValueError(
            f"a mask has one label a pixel, and this has colours. Start with Decode({image.mode!r}) to keep them"
        )
    with np.errstate(invalid="ignore"):
        labels = values[..., 0].astype(np.uint8 if values.itemsize == 1 else np.int32)
    if (labels != values[..., 0]).any():
        raise ValueError(
            f"a mask holds integers of 32 bits at most, and this one, of the mode {image.mode!r}, does not"
        )
    return labels


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(
        f"pyloader was built without its {name} decoder, so Pillow decodes, more slowly. {FAST_PATH_ADVICE}",
        stacklevel=1,
    )


class Decoded(NamedTuple):
    """A `Picture` of csrc/image/picture.h."""

    width: int
    height: int
    pixel_bytes: int
    pixels: bytes
    orientation: int
    content: int


def _orientation(image: PIL.Image.Image) -> int:
    found = image.getexif().get(PIL.ExifTags.Base.Orientation, 1)
    return int(found) if found in range(1, 9) else 1


def _content(image: PIL.Image.Image) -> int:
    if image.mode in ("P", "PA"):
        return _PALETTE
    return _GREYS if PIL.ImageMode.getmode(image.mode).basemode == "L" and image.format != "JPEG" else _COLOURS


def decode_with_pillow(
    mode: str, decode: Decode, data: bytes, size_only: bool = False, exif: bool = False
) -> Decoded | str:
    """The engine's threads call this. It gives a string that says why if it cannot decode the file."""
    try:
        image: PIL.Image.Image = open_image(data)
        name = image.format
        if image.width * image.height > decode.max_pixels:
            return f"an image of size {image.size} is past the limit of {decode.max_pixels} (Decode's max_pixels)"
        orientation, content = _orientation(image) if exif else 1, _content(image)
        if size_only:
            width, height = image.size[::-1] if orientation >= 5 else image.size
            if isinstance(image, PIL.TiffImagePlugin.TiffImageFile):  # Pillow always turns these, and may have already.
                stored = image.tag_v2[PIL.ExifTags.Base.ImageWidth], image.tag_v2[PIL.ExifTags.Base.ImageLength]
                width, height = stored[::-1] if _orientation(image) >= 5 else stored
            return Decoded(width, height, 0, b"", orientation, content)
        image = PIL.ImageOps.exif_transpose(image) if exif else image
        if mode == LABELS:
            labels = _labels_of(image)
            return Decoded(*image.size, labels.itemsize, labels.tobytes(), orientation, content)
        if not fits_in_bytes(image.mode) and (decode.scale or not decode.mode):
            image = _as_bytes(image, decode.scale)
        if image.mode == "P" and mode in ("RGB", "L"):
            image.info.pop("transparency", None)  # It is dropped in any case, and Pillow would warn.
        pixels = np.asarray(image.convert(mode))
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        return f"the image cannot be decoded: {error}"
    if (name == "JPEG" and not _core.has_jpeg) or (name == "PNG" and not _core.has_png):
        _warn_once(name)
    if pixels.ndim == 3:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 4 - pixels.shape[2])))
    return Decoded(*image.size, 4 if pixels.ndim == 3 else 1, pixels.tobytes(), orientation, content)
