"""Tells the engine how a column holds a picture, and has Pillow decode what the engine leaves."""

from __future__ import annotations

import copy
import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageMode
import PIL.ImageOps
import torch

from pyloader import _core
from pyloader.errors import CorruptDataError, UsageError
from pyloader.schema.dtypes import DType
from pyloader.schema.images import open_image
from pyloader.schema.layout import Node
from pyloader.schema.types import Array, Image, Type
from pyloader.transforms.images import Decode, fits_in_bytes
from pyloader.transforms.roles import AsImage
from pyloader.transforms.step import MODES, Material, Spec

FAST_PATH_ADVICE = (
    "Install the headers (apt install libjpeg-dev libpng-dev, dnf install libjpeg-turbo-devel libpng-devel, or "
    "conda install libjpeg-turbo libpng), then build pyloader again"
)
_LABELS = "labels"  # In place of a mode: the stored values.
_COLOURS, _GREYS, _PALETTE = range(3)  # As `Content` in csrc/image/picture.h.


class Leaf(NamedTuple):
    """A stored field."""

    kind: Type
    node: Node
    path: list[int]  # Child numbers from the schema's root.


class ImageColumn:
    def __init__(self, name: str, leaf: Leaf, first_step: Decode | AsImage, *, labels: bool = False) -> None:
        self._name, self._leaf, self.first_step = name, leaf, first_step
        given = first_step if isinstance(first_step, Decode) else Decode(channels_last=first_step.channels_last)
        self.decode = copy.copy(given)  # With what it leaves to the schema filled in.
        self.exif_by_source = given.exif is None
        self.elements: DType | None = None  # An array's.
        self.size: tuple[int, int] | None = None  # The width and height, if the schema fixes them.
        if isinstance(kind := leaf.kind, Image) and isinstance(first_step, Decode):
            self._of_files(kind, labels)
        else:
            self._of_arrays(first_step.layout if isinstance(first_step, AsImage) else "HW", labels)
        self.channels = 1 if self.mode == _LABELS else Material(self.mode).channels
        size, decode = self.size, self.decode
        if size and not 0 < size[0] * size[1] <= decode.max_pixels:  # A batch is allocated before any image is seen.
            raise CorruptDataError(
                f"the schema gives the image {self._name!r} the size {size}, which is empty or past the limit of "
                f"{decode.max_pixels} (Decode's max_pixels)"
            )

    def _of_files(self, kind: Image, labels: bool) -> None:
        decode, asked = self.decode, self.decode.mode
        decode.mode, decode.exif = asked or kind.mode, kind.upright if self.exif_by_source else decode.exif
        self.mode = decode.mode or "RGB"
        if labels and (not decode.mode or Material(self.mode).channels == 1):
            self.mode = _LABELS
        if labels and (decode.scale or decode.channels_last or (asked and self.mode == _LABELS)):
            raise UsageError(f"a Mask keeps its stored values, so {self.first_step!r} cannot apply to {self._name!r}")
        self.size = None if kind.size and decode.exif and kind.size[0] != kind.size[1] else kind.size

    def _of_arrays(self, axes: str, labels: bool) -> None:
        kind, node = self._leaf.kind, self._leaf.node
        self._axes, self._shape = axes, [-1 if side is None else side for side in getattr(kind, "shape", None) or ()]
        self.elements = (node.children[1] if node.kind == "shaped" else node).elements.dtype
        sides = dict(zip(axes, self._shape, strict=False))
        fits = self.elements and (self.elements.kind in "biuf" if labels else self.elements.name == "uint8")
        if not isinstance(kind, Array) or not fits or len(self._shape) != len(axes) or sides.get("C", 1) not in MODES:
            wanted = "a Mask needs an image, or an array of 2 dimensions,"
            wanted = (
                wanted if labels else f"{self.first_step!r} needs a uint8 array of that layout, with 1 to 4 channels,"
            )
            raise UsageError(f"{wanted} in every row, and {self._name!r} is {kind}")
        self.mode = _LABELS if labels else MODES[sides.get("C", 1)]
        self.size = (sides["W"], sides["H"]) if min(self._shape) >= 0 else None

    def source(self) -> Spec:
        """csrc/image/image_source.h describes it."""
        decode, size, path = self.decode, self.size, self._leaf.path
        mode = "L" if self.mode == "1" else self.mode
        spec: Spec = {"columns": [path], "channels": self.channels, "size": size, "max_pixels": decode.max_pixels}
        if self.elements:
            columns = [[*path, 0], [*path, 1]] if self._leaf.node.kind == "shaped" else [path]
            return spec | {"columns": columns, "axes": self._axes, "shape": self._shape, "elements": self.elements}
        return spec | {
            "mode": mode if mode in ("L", "RGB", "RGBA", "P", _LABELS) else "other",
            "exif": bool(decode.exif),
            "exif_by_source": self.exif_by_source,
            "assumes_colours": not decode.mode and mode != _LABELS,
            "other_formats": functools.partial(_decode_with_pillow, mode, decode),
        }


def pixels_of(image: PIL.Image.Image, mode: str | None = None) -> torch.Tensor:
    """Channels first, in the mode's own dtype."""
    pixels = np.atleast_3d(np.asarray(image.convert("L" if mode == "1" else mode) if mode else image))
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


def _decode_with_pillow(
    mode: str, decode: Decode, data: bytes, size_only: bool = False, exif: bool = False
) -> Decoded | str:
    """Runs on the engine's threads. A string says why it cannot."""
    try:
        image: PIL.Image.Image = open_image(data)
        name = image.format
        if image.width * image.height > decode.max_pixels:
            return f"an image of size {image.size} is past the limit of {decode.max_pixels} (Decode's max_pixels)"
        orientation, content = _orientation(image) if exif else 1, _content(image)
        if size_only:
            width, height = (image.height, image.width) if orientation >= 5 else image.size
            return Decoded(width, height, 0, b"", orientation, content)
        image = PIL.ImageOps.exif_transpose(image) if exif else image
        if mode == _LABELS:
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
