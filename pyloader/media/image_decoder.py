"""Sets up the engine's decoder (csrc/image) for a column of image files, or of arrays that are taken as images."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pyloader import _core
from pyloader.errors import CorruptDataError, UsageError
from pyloader.media import pillow_decoder
from pyloader.media.decoders import PixelDecoder
from pyloader.media.pillow_decoder import LABELS
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.media import StoredField
from pyloader.schema.types import Array
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import AsImage
from pyloader.transforms.step import MODES, PixelFormat, Spec


def file_decoder(field: StoredField, decode: Decode, steps: Sequence[Any], *, labels: bool = False) -> PixelDecoder:
    """For a field of the type `Image`. With `labels`, it keeps the stored values of an image of one channel."""
    kind: Any = field.type
    options = decode.replacing(mode=decode.mode or kind.mode, exif=kind.upright if decode.exif is None else decode.exif)
    mode = options.mode or "RGB"
    if labels and (not options.mode or PixelFormat(mode).channels == 1):
        mode = LABELS
    if labels and (decode.scale or decode.channels_last or (decode.mode and mode == LABELS)):
        raise UsageError(f"a Mask keeps its stored values, so {decode!r} cannot apply to {field.name!r}")
    engine_mode = "L" if mode == "1" else mode
    source = {
        "columns": [field.path],
        "size": None if kind.size and options.exif and kind.size[0] != kind.size[1] else kind.size,
        "mode": engine_mode if engine_mode in ("L", "RGB", "RGBA", "P", LABELS) else "other",
        "exif": bool(options.exif),
        "exif_by_source": decode.exif is None,
        "assumes_colours": not options.mode and mode != LABELS,
        "other_formats": functools.partial(pillow_decoder.decode_with_pillow, engine_mode, options),
    }
    return _decoder(field, decode, steps, mode, True, options, source)


def array_decoder(
    field: StoredField, step: AsImage | Decode, steps: Sequence[Any], *, is_pil: bool = False
) -> PixelDecoder:
    """For an array of bytes that `AsImage` takes as an image; or, given a `Decode`, for an array of a mask's labels."""
    kind, labels = field.type, isinstance(step, Decode)
    axes = step.layout if isinstance(step, AsImage) else "HW"
    options = step if isinstance(step, Decode) else Decode(channels_last=step.channels_last)
    shape = [-1 if side is None else side for side in kind.shape or ()] if isinstance(kind, Array) else []
    sides = dict(zip(axes, shape, strict=False))
    fits = isinstance(kind, Array) and (DTYPES[kind.dtype].kind in "biuf" if labels else kind.dtype == "uint8")
    if not isinstance(kind, Array) or not fits or len(shape) != len(axes) or sides.get("C", 1) not in MODES:
        needs = f"{step!r} needs a uint8 array of the layout {axes!r}, with 1 to 4 channels,"
        needs = "a Mask needs an image, or an array of 2 dimensions," if labels else needs
        raise UsageError(f"{needs} in every row, and {field.name!r} is {kind}")
    mode = LABELS if labels else MODES[sides.get("C", 1)]
    size = (sides["W"], sides["H"]) if kind.fixed else None
    columns = [field.path] if kind.fixed or kind.ragged else [[*field.path, 0], [*field.path, 1]]
    source = {"columns": columns, "axes": axes, "shape": shape, "size": size, "elements": DTYPES[kind.dtype]}
    return _decoder(field, step, steps, mode, is_pil, options, source)


def _decoder(
    field: StoredField, step: Any, others: Sequence[Any], mode: str, is_pil: bool, options: Decode, source: Spec
) -> PixelDecoder:
    size = source["size"]
    if size and not 0 < size[0] * size[1] <= options.max_pixels:  # A batch is allocated before any image is seen.
        raise CorruptDataError(
            f"the schema gives the image {field.name!r} the size {size}, which is empty or past the limit of "
            f"{options.max_pixels} (Decode's max_pixels)"
        )
    source |= {"channels": 1 if mode == LABELS else PixelFormat(mode).channels, "max_pixels": options.max_pixels}

    def compile(views: list[list[Spec]], dct_scaling: bool) -> _core.RowDecoder:
        return _core.image_decoder(source, views, DTYPES["uint8"], dct_scaling, options.channels_last)

    return PixelDecoder([step], others, compile, mode, is_pil, options, source)
