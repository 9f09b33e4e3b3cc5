"""The base class of the image steps, the numbering of their random draws, and the checks of their arguments."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import PIL.ImageMode

from pyloader._util.arguments import integer, one_of
from pyloader.errors import UsageError

Spec = dict[str, Any]  # csrc/bindings/core/images.cpp reads it.
Amount = tuple[list[float], bool]  # Values, and whether they are the ends of a range.
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # By channels.
MOST_VIEWS = 1000
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


@dataclass(frozen=True)
class PixelFormat:
    """What a step is applied to: pixels of one of Pillow's modes, or a mask's labels."""

    mode: str
    label_fill: tuple[int, ...] | None = None  # Set for a mask or boxes, which take only the geometry.

    @property
    def channels(self) -> int:
        return len(PIL.ImageMode.getmode(self.mode).bands)

    @property
    def blends(self) -> bool:
        return self.label_fill is None and self.mode not in ("P", "PA", "1")

    def fill(self, given: tuple[int, ...] | None) -> tuple[int, ...] | None:
        given = self.label_fill or given
        if given and not self.label_fill and len(given) not in (1, self.channels):
            raise UsageError(f"fill needs one number or {self.channels}, one for each channel, not {given}")
        return given and (given * 4)[:4]


class ImageStep:
    """A step that the engine applies to an image. `spec` describes it to the engine."""

    moves = False  # Whether masks and boxes must follow it.
    resizes = False
    commutes = False  # Whether it gives the same before a `Normalize` as after it, but for rounding.

    def spec(self, pixels: PixelFormat) -> Spec:
        raise NotImplementedError

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"


class NumberedStep(NamedTuple):
    step: ImageStep
    label: int  # With a sample's key, it seeds the step's random draws.


class DrawNumbering:
    """Gives each step of a field its label, so that fields with the same steps get the same draws.

    Steps that move pixels are counted apart, so that adding one of colour changes no crop. A resumed job must draw what
    it would have, so the numbers must never change.
    """

    def __init__(self, field: str | None = None, view: int | None = None) -> None:
        """`field` is the name of one that has draws of its own."""
        first = 0 if view is None else (view + 1) << 22
        if field is not None:
            first += (zlib.crc32(field.encode(errors="surrogatepass")) | 1 << 31) << 32
        self._field, self._next = field, {True: first, False: first + (1 << 21)}
        self.geometry: list[NumberedStep] = []  # The steps so far that move pixels.

    def __call__(self, step: ImageStep) -> NumberedStep:
        numbered = NumberedStep(step, self._next[step.moves])
        self._next[step.moves] += 1
        if step.moves:
            self.geometry.append(numbered)
        return numbered

    def for_view(self, view: int) -> DrawNumbering:
        """Goes on from the steps so far, with that view's draws."""
        numbering = DrawNumbering(self._field, view)
        numbering.geometry = list(self.geometry)
        return numbering


def specs(steps: Iterable[NumberedStep], pixels: PixelFormat) -> list[Spec]:
    """The steps as the engine takes them. For labels, those that move no pixel do nothing."""
    made = []
    for step, label in steps:
        kept = step.moves or pixels.label_fill is None
        made.append({**(step.spec(pixels) if kept else {"kind": "all"}), "label": label})
        pixels = PixelFormat("L") if made[-1]["kind"] == "one channel" else pixels
    return made


def group(kind: str, members: Iterable[ImageStep], pixels: PixelFormat) -> Spec:
    return {"kind": kind, "members": specs(map(DrawNumbering(), members), pixels)}


def between(ends: Sequence[float]) -> Amount:
    return list(ends), True


def among(values: Iterable[float]) -> Amount:
    return list(values), False


def number(name: str, value: Any, lowest: float = -1e6, highest: float = 1e6) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not lowest <= value <= highest:
        raise UsageError(f"{name} must be from {lowest:g} to {highest:g}, not {value!r}")
    return float(value)


def pair(name: str, value: Any, lowest: float = -1e6, highest: float = 1e6) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise UsageError(f"{name} must be a pair of numbers, not {value!r}")
    return number(name, value[0], lowest, highest), number(name, value[1], lowest, highest)


def interval(name: str, value: Any, lowest: float = -1e6, highest: float = 1e6) -> tuple[float, float]:
    ends = pair(name, value, lowest, highest)
    if not ends[0] <= ends[1] < math.inf:
        raise UsageError(f"{name} must be a (lowest, highest) pair, not {value!r}")
    return ends


def integers(name: str, value: Any, counts: tuple[int, ...], lowest: int, highest: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in counts:
        raise UsageError(f"{name} must be {' or '.join(map(str, counts))} integers, not {value!r}")
    return tuple(integer(name, one, lowest, highest) for one in values)


def colour(name: str, value: Any) -> tuple[int, ...]:
    values = value if isinstance(value, Sequence) else (value,)
    whole = [int(one) if isinstance(one, float) and one.is_integer() else one for one in values]
    return integers(name, whole, (1, 2, 3, 4), 0, 255)


def filter_named(interpolation: Any, choices: Sequence[str]) -> str:
    name = getattr(interpolation, "value", interpolation)  # torchvision's and Pillow's are enumerations.
    name = _PILLOW_FILTERS.get(name, name)
    one_of("interpolation", name, choices)
    return str(name)
