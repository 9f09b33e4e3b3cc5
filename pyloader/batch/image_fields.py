"""Sets up the native decoder for an image field, and has Pillow decode what it leaves."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageMode
import PIL.ImageOps
import torch

from pyloader import _core
from pyloader.errors import CorruptDataError, UsageError
from pyloader.schema.images import open_image
from pyloader.schema.types import Image
from pyloader.transforms.images import Decode, Geometric, fits_in_bytes

FAST_PATH_ADVICE = (
    "Install the headers (apt install libjpeg-dev libpng-dev, dnf install libjpeg-turbo-devel libpng-devel, or "
    "conda install libjpeg-turbo libpng), then build pyloader again"
)
_NATIVE_MODES = {"L": 0, "1": 0, "RGB": 1, "RGBA": 2, "P": 3}  # As in csrc/image/picture.h.
_OTHER_MODE = 4


class ImageField:
    def __init__(self, name: str, kind: Image, steps: Sequence[Any]) -> None:
        given = steps[0] if steps and isinstance(steps[0], Decode) else Decode()
        self.decode = copy.copy(given)  # With what it leaves to the schema filled in.
        self.decode.mode, self.decode.exif = given.mode or kind.mode, kind.upright if given.exif is None else given.exif
        self._name, self._kind = name, kind
        self._geometry = [step for step in steps if step is not given]
        if strays := [step for step in self._geometry if not isinstance(step, Geometric)]:
            raise UsageError(
                f"{strays[0]} cannot stand there: the image {name!r} takes a Decode first, "
                "then crops, resizes and flips"
            )
        self.mode = self.decode.mode or "RGB"
        self.channels = len(PIL.ImageMode.getmode(self.mode).bands)
        # Bytes would clip such pixels, as of a depth map.
        self.is_deep = not fits_in_bytes(self.mode)
        if self.is_deep and steps:
            raise UsageError(
                f"the image {name!r} has the mode {self.mode!r}. "
                "Start with Decode(mode='L', scale=True) to scale it to bytes, or Decode(mode='L') to clip it; "
                "or use a function"
            )

    def decoder(self) -> _core.RowDecoder:
        decode, size = self.decode, self._kind.size
        if size and not 0 < size[0] * size[1] <= decode.max_pixels:  # A batch is allocated before any image is seen.
            raise CorruptDataError(
                f"the schema gives the image {self._name!r} the size {size}, which is empty or past the limit of "
                f"{decode.max_pixels} (Decode's max_pixels)"
            )
        return _core.image_decoder(
            mode=_NATIVE_MODES.get(self.mode, _OTHER_MODE),
            channels=self.channels,
            exif=bool(decode.exif),
            max_pixels=decode.max_pixels,
            dct_scaling=decode.dct_scaling,
            channels_last=decode.channels_last,
            stored_size=None if size and decode.exif and size[0] != size[1] else size,
            steps=[step.native(self.channels, blends=self.mode not in ("P", "PA", "1")) for step in self._geometry],
            other_formats=functools.partial(_decode_with_pillow, "L" if self.mode == "1" else self.mode, decode),
        )

    def to_pillow(self, pixels: torch.Tensor) -> PIL.Image.Image:
        size = pixels.shape[2], pixels.shape[1]
        return PIL.Image.frombytes(
            "L" if self.mode == "1" else self.mode, size, pixels.permute(1, 2, 0).numpy().tobytes()
        )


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


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(
        f"pyloader was built without its {name} decoder, so Pillow decodes, more slowly. {FAST_PATH_ADVICE}",
        stacklevel=1,
    )


def _decode_with_pillow(mode: str, decode: Decode, data: bytes) -> tuple[int, int, int, bytes] | str:
    """Runs on the engine's threads. Gives the width, the height, a pixel's bytes and the pixels; or why it cannot."""
    try:
        image: PIL.Image.Image = open_image(data)
        name = image.format
        if image.width * image.height > decode.max_pixels:
            return f"an image of size {image.size} is past the limit of {decode.max_pixels} (Decode's max_pixels)"
        image = PIL.ImageOps.exif_transpose(image) if decode.exif else image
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
    return image.width, image.height, 4 if pixels.ndim == 3 else 1, pixels.tobytes()
