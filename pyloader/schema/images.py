"""Images as encoded bytes. A file's own bytes are kept; pixels from memory are encoded without loss."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from pathlib import Path
from typing import Any

import PIL.ExifTags
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import PIL.PngImagePlugin

from pyloader.schema.codecs import Stored
from pyloader.schema.misfit import Misfit, sketch

# Not all of Pillow's: some of those start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "QOI", "ICO", "PCX", "SGI", "TGA")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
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


def decode(kind: Any, data: bytes, upright: bool = False) -> PIL.Image.Image:
    """`kind` is the field's `Image` type. Another program's image may be stored in another mode than that."""
    image = _loaded(data)
    if (kind.upright or upright) and image.getexif().get(PIL.ExifTags.Base.Orientation) is not None:
        image = PIL.ImageOps.exif_transpose(image)
    return image if kind.mode in (None, image.mode) else image.convert(kind.mode)


def as_stored(kind: Any, data: bytes, upright: bool = False) -> Stored:
    """With `upright`, its source turns it and `kind` would not. If it needs turning, it is encoded without loss."""
    with contextlib.suppress(OSError, ValueError, SyntaxError):  # A bad image stays as it is.
        if upright and open_image(data).getexif().get(PIL.ExifTags.Base.Orientation) in range(2, 9):
            return Stored(_encode_pixels(kind, decode(kind, data, upright)))
    return Stored(data)


def _loaded(data: bytes) -> PIL.Image.Image:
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


def encode(kind: Any, value: Any) -> bytes:
    """`kind` is the field's `Image` type."""
    try:
        if isinstance(value, PIL.Image.Image):
            _check(kind, value)
            return _file_bytes(value) or _encode_pixels(kind, value)
        if not isinstance(value, str | os.PathLike | bytes | bytearray | memoryview):
            raise Misfit(
                kind, sketch(value), "Pass a PIL image, a path or encoded bytes; PIL.Image.fromarray takes arrays"
            )
        data = Path(value).read_bytes() if isinstance(value, str | os.PathLike) else bytes(value)
        if kind.size or kind.mode or not data.startswith(_SIGNATURES):
            _check(kind, open_image(data))
        return data
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        found = repr(os.fspath(value)) if isinstance(value, os.PathLike) else sketch(value)
        raise Misfit(kind, found, f"It cannot be read: {error}") from None


def _check(kind: Any, image: PIL.Image.Image) -> None:
    if kind.size not in (None, image.size) or kind.mode not in (None, image.mode):
        found = f"an image of size {image.size} and mode {image.mode!r}"
        raise Misfit(kind, found, "Resize or convert it, or declare Image() to allow any")


def _file_bytes(image: PIL.Image.Image) -> bytes | None:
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
    return (one.mode, one.size, one.tobytes(), one.getpalette()) == (
        other.mode,
        other.size,
        other.tobytes(),
        other.getpalette(),
    )


def _encode_pixels(kind: Any, image: PIL.Image.Image) -> bytes:
    image.load()
    if 0 in image.size:
        raise Misfit(kind, f"an image of size {image.size}", "No image format holds one without pixels: pass None")
    file = io.BytesIO()
    if image.mode in _PNG_MODES:
        mark = PIL.PngImagePlugin.PngInfo()
        mark.add(_OUR_CHUNK, b"")
        image.save(file, "PNG", compress_level=1, pnginfo=mark, exif=image.info.get("exif", b""))
        return file.getvalue()
    with contextlib.suppress(OSError):
        image.copy().save(file, "TIFF", software=_OUR_SOFTWARE, compression="raw")
        if _same_pixels(open_image(file.getvalue()), image):
            return file.getvalue()
    raise Misfit(
        kind, f"an image of mode {image.mode!r}", "No image format holds it: convert it, or store it as an array"
    )
