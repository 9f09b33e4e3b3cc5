"""The `Image` type: how images are recognised, stored and read back, and which decoder makes tensors of them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageMode
import PIL.ImageOps
from PIL.ExifTags import Base as Exif

from pyloader.errors import SchemaError, UsageError
from pyloader.media import image_files
from pyloader.media.decoders import PixelDecoder, cannot_apply_to_each
from pyloader.media.image_decoder import array_decoder, file_decoder
from pyloader.media.pillow_decoder import pixels_of
from pyloader.schema.codecs import Stored
from pyloader.schema.fields import Entries
from pyloader.schema.media import Decoder, Media, StoredField
from pyloader.schema.mismatch import TypeMismatch, short_repr
from pyloader.schema.types import Array, List, Optional, Type, required
from pyloader.transforms import from_torchvision
from pyloader.transforms.from_torchvision import ImageValue
from pyloader.transforms.images import Decode, Normalize, fits_in_bytes
from pyloader.transforms.roles import AsImage, AsPIL, Views
from pyloader.transforms.step import MODES
from pyloader.transforms.tensors import AsList, Pad

_JPEG_AND_PNG = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")  # How their files start.


class Image(Media):
    """Takes a PIL image, a path or encoded bytes, and reads back as a PIL image. `size` is PIL's (width, height).

    A file's bytes are stored untouched, and other pixels without loss. If you declare a `size` or a `mode`, any other
    is an error. The content tells the format: JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF, JPEG 2000, PPM, QOI, ICO, PCX, SGI
    or TGA.
    """

    type_name, feature_name = "image", "Image"
    suffixes = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".qoi", ".ico", ".pcx", ".tga"),
    )

    def __init__(self, size: Iterable[int] | int | None = None, mode: str | None = None) -> None:
        self.size: tuple[int, int] | None = None
        if size is not None:
            sides = tuple(size) if isinstance(size, Iterable) else (size, size)
            if len(sides) != 2 or not all(isinstance(n, int | np.integer) and 0 <= n < 2**31 for n in sides):
                raise SchemaError(f"an Image's size is (width, height), not {size!r}")
            self.size = int(sides[0]), int(sides[1])
        try:
            self.mode = None if mode is None else PIL.ImageMode.getmode(mode).mode
        except (KeyError, TypeError):
            raise SchemaError(f"an Image's mode is one of PIL's, such as 'RGB' or 'L', not {mode!r}") from None

    @classmethod
    def of_value(cls, value: Any) -> Media | None:
        return cls(value.size, value.mode) if isinstance(value, PIL.Image.Image) else None

    @classmethod
    def of_feature(cls, feature: Mapping[str, Any]) -> Media:
        return cls(mode=feature.get("mode")).with_upright(True)

    @classmethod
    def decoder(cls, field: StoredField, steps: Sequence[Any]) -> Decoder | None:
        kind, first = required(field.type), steps[0] if steps else None
        is_declared = isinstance(first, Decode | AsImage) and not callable(first)
        others = steps[is_declared:]
        if several := _several_images(field, first):
            one, entries = several
            decoder = cls.decoder(one, steps)
            if isinstance(decoder, PixelDecoder) and not decoder.entries:
                return replace(decoder, entries=entries)
            if steps and type(first) is not AsList:
                raise cannot_apply_to_each(first, field.name)
        if isinstance(first, AsImage):
            return array_decoder(field, first, others)
        if not isinstance(kind, Image):
            layout = _layout_for_torchvision(field.type, first)
            return array_decoder(field, AsImage(layout), others, is_pil=layout == "HWC") if layout else None
        if isinstance(field.type, Optional) and not (is_declared or _needs_an_image(first)):
            return None  # With a decoder, a row that has no image is a bad row.
        decode = first if is_declared and isinstance(first, Decode) else Decode()
        if fits_in_bytes(decode.mode or kind.mode or "RGB"):
            return file_decoder(field._replace(type=kind), decode, others)
        if isinstance(field.type, Optional) or callable(first):
            return None
        if isinstance(first, Pad):  # The engine's pictures are bytes, so Python makes the tensors of wider pixels.
            return Decoder((), [pixels_of, first.for_images(), *steps[1:]])
        if first is None or isinstance(first, AsList):
            return Decoder((), [pixels_of, *(steps if steps or kind.size else [AsList()])])
        raise UsageError(
            f"the image {field.name!r} has the mode {kind.mode!r}. Start with Decode(mode='L', scale=True) to scale it "
            "to bytes, or Decode(mode='L') to clip it; or use a Mask or a function"
        )

    def encode(self, value: Any) -> bytes:
        """A file's own bytes are kept, and pixels from memory are encoded without loss."""
        try:
            if isinstance(value, PIL.Image.Image):
                self._check(value)
                return image_files.original_file(value) or image_files.encode_pixels(self, value)
            if not isinstance(value, str | os.PathLike | bytes | bytearray | memoryview):
                advice = "Pass a PIL image, a path or encoded bytes; PIL.Image.fromarray takes arrays"
                raise TypeMismatch(self, short_repr(value), advice)
            data = Path(value).read_bytes() if isinstance(value, str | os.PathLike) else bytes(value)
            if self.size or self.mode or not data.startswith(_JPEG_AND_PNG):
                self._check(image_files.open_image(data))
            return data
        except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            found = repr(os.fspath(value)) if isinstance(value, os.PathLike) else short_repr(value)
            raise TypeMismatch(self, found, f"It cannot be read: {error}") from None

    def _check(self, image: PIL.Image.Image) -> None:
        if self.size not in (None, image.size) or self.mode not in (None, image.mode):
            found = f"an image of size {image.size} and mode {image.mode!r}"
            raise TypeMismatch(self, found, "Resize or convert it, or declare Image() to allow any")

    def decode(self, data: bytes, upright: bool = False) -> PIL.Image.Image:
        """It is converted if another program has stored it in another mode than this type's."""
        image = image_files.load_image(data)
        if (self.upright or upright) and image.getexif().get(Exif.Orientation) is not None:
            image = PIL.ImageOps.exif_transpose(image)
        return image if self.mode in (None, image.mode) else image.convert(self.mode)

    def as_stored(self, data: bytes, upright: bool = False) -> Stored:
        """An image that only its source would turn is turned now, and encoded without loss."""
        with contextlib.suppress(OSError, ValueError, SyntaxError):  # A bad image stays as it is.
            if upright and image_files.open_image(data).getexif().get(Exif.Orientation) in range(2, 9):
                return Stored(image_files.encode_pixels(self, self.decode(data, upright)))
        return Stored(data)


def _several_images(field: StoredField, first: Any) -> tuple[StoredField, Entries] | None:
    """If the steps go to each entry of a list or an array: one entry as a field, and how they lie."""
    kind = required(field.type)
    if isinstance(kind, List):
        is_image = isinstance(required(kind.item), Image)
        is_plain_window = (
            bool(kind.window) and isinstance(kind.item, Image) and (first is None or type(first) is AsList)
        )
        if not (isinstance(first, AsImage) or (is_image and (_needs_one_image(first) or is_plain_window))):
            return None
        entry = StoredField(field.name, required(kind.item), [*field.path, 0])
        return entry, Entries(field.path, bool(kind.window), kind.window)
    if not (isinstance(first, AsImage) and isinstance(field.type, Array) and (field.type.fixed or field.type.ragged)):
        return None
    count, *shape = field.type.shape or [None]
    if len(shape) != len(first.layout) or (first.layout == "HW" and shape[-1] in MODES):  # That has channels.
        return None
    entry = StoredField(field.name, Array(field.type.dtype, shape), field.path if count else [*field.path, 0])
    return (entry, Entries(field.path, True, count)) if count != 0 else None


def _needs_an_image(step: Any) -> bool:
    return isinstance(step, Views) or from_torchvision.is_understood(step, ImageValue("PIL", "RGB"))


def _needs_one_image(step: Any) -> bool:
    is_theirs = from_torchvision.class_name(step) not in (None, "Lambda")
    return is_theirs or isinstance(step, Decode | AsPIL | Normalize) or _needs_an_image(step)


def _layout_for_torchvision(kind: Type, step: Any) -> str | None:
    """The layout in which this step of torchvision's would take such an array as an image, if it would."""
    if not isinstance(kind, Array) or kind.dtype != "uint8" or not kind.shape or len(kind.shape) != 3:
        return None
    name, channels = from_torchvision.class_name(step), kind.shape[0 if kind.tensor else 2]
    takes_it = name if kind.tensor else name in ("ToPILImage", "ToTensor", "ToImage")
    if not takes_it or channels not in (1, 3) or 0 in kind.shape:
        return None
    value = ImageValue("tensor" if kind.tensor else "PIL", "L" if channels == 1 else "RGB")
    return ("CHW" if kind.tensor else "HWC") if from_torchvision.is_understood(step, value) else None
