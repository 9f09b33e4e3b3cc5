"""Opens image files with Pillow, finds the file behind a PIL image, and encodes pixels without loss."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from pathlib import Path
from typing import cast

import PIL.Image
import PIL.ImageFile
import PIL.PngImagePlugin

from pyloader.schema.mismatch import TypeMismatch

# Not all of Pillow's: some of those start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "QOI", "ICO", "PCX", "SGI", "TGA")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_OUR_CHUNK = b"plDr"  # Marks a PNG that was made from pixels in memory.
_OUR_SOFTWARE = "pyloader"
_SOFTWARE_TAG = 305


@functools.cache
def _formats() -> list[str]:
    PIL.Image.init()
    return [name for name in _FORMATS if name in PIL.Image.OPEN]


def open_image(data: bytes) -> PIL.ImageFile.ImageFile:
    """Reads the header alone."""
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_formats())
    except PIL.UnidentifiedImageError:
        raise ValueError(f"it is not an image in a format that we read: it starts with {data[:12]!r}") from None


def load_image(data: bytes) -> PIL.Image.Image:
    """Decodes it. The image remembers its file, unless we encoded that from pixels in memory."""
    image = open_image(data)
    from_memory = data[37:41] == _OUR_CHUNK or getattr(image, "tag_v2", {}).get(_SOFTWARE_TAG) == _OUR_SOFTWARE
    image.load()
    if not from_memory:
        vars(image)["_pyloader_bytes"] = data
        return image
    plain = image.copy()
    if image.format == "TIFF":
        plain.info = {}
    return plain


def original_file(image: PIL.Image.Image) -> bytes | None:
    """The file that the image was opened from, if it still shows exactly that."""
    if not isinstance(image, PIL.ImageFile.ImageFile) or image.tell() != 0:
        return None
    with contextlib.suppress(OSError, ValueError):
        if image.tile and image.fp and not image.decoderconfig:  # Not yet decoded, so not changed.
            place = image.fp.tell()
            image.fp.seek(0)
            data: bytes = image.fp.read()
            image.fp.seek(place)
            header = open_image(data)
            return data if (header.size, header.mode) == (image.size, image.mode) else None
        data = vars(image).get("_pyloader_bytes") or Path(os.fsdecode(image.filename)).read_bytes()
        return data if _same_pixels(open_image(data), image) else None
    return None


def _same_pixels(one: PIL.Image.Image, other: PIL.Image.Image) -> bool:
    same_format = (one.mode, one.size) == (other.mode, other.size)
    return same_format and one.tobytes() == other.tobytes() and one.getpalette() == other.getpalette()


def _with_every_colour(image: PIL.Image.Image) -> PIL.Image.Image:
    """Extends its palette to its highest index. Pillow saves only as many bits of an index as the palette needs."""
    mode = image.palette.mode if image.palette else "RGB"
    colours = image.getpalette(mode) or []
    missing = len(mode) * (1 + cast("int", image.getextrema()[1])) - len(colours)
    if missing > 0:
        image = image.copy()
        image.putpalette(colours + [0] * missing, mode)
    return image


def encode_pixels(kind: object, image: PIL.Image.Image) -> bytes:
    """As PNG or TIFF. `kind` is the field's type, for errors."""
    image.load()
    if 0 in image.size:
        advice = "No image format holds one without pixels: pass None"
        raise TypeMismatch(kind, f"an image of size {image.size}", advice)
    file = io.BytesIO()
    if image.mode == "P":
        image = _with_every_colour(image)
    if image.mode in _PNG_MODES:
        mark = PIL.PngImagePlugin.PngInfo()
        mark.add(_OUR_CHUNK, b"")
        image.save(file, "PNG", compress_level=1, pnginfo=mark, exif=image.info.get("exif", b""))
        return file.getvalue()
    with contextlib.suppress(OSError):
        image.copy().save(file, "TIFF", software=_OUR_SOFTWARE, compression="raw")
        if _same_pixels(open_image(file.getvalue()), image):
            return file.getvalue()
    advice = "No image format holds it: convert it, or store it as an array"
    raise TypeMismatch(kind, f"an image of mode {image.mode!r}", advice)
