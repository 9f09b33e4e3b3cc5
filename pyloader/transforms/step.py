"""The base classes of the steps, and the numbering of their random draws."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import PIL.ImageMode

from pyloader._util.tree import with_attributes
from pyloader.errors import UsageError

Spec = dict[str, Any]  # csrc/bindings/core/images.cpp reads it.
Amount = tuple[list[float], bool]  # Values, and whether they are the ends of a range.
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # By channels.
MOST_VIEWS = 1000
_Step = TypeVar("_Step", bound="Step")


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


class Step:
    """Prints as a call of its class, without the arguments that have their defaults."""

    def __repr__(self) -> str:
        shown = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            if name in vars(self) and (text := repr(vars(self)[name])) != repr(parameter.default):
                shown.append(text if parameter.default is parameter.empty else f"{name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def replacing(self: _Step, **attributes: Any) -> _Step:
        """A copy with these attributes changed. The user's own object stays as it is."""
        return with_attributes(self, attributes)


class ImageStep(Step):
    """A step that the engine applies to an image. `spec` describes it to the engine."""

    moves = False  # Whether masks and boxes must follow it.
    resizes = False
    commutes = False  # Whether it gives the same before a `Normalize` as after it, but for rounding.

    def spec(self, pixels: PixelFormat) -> Spec:
        raise NotImplementedError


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

    def of_slice(self, number: int) -> int:
        """The label of a field's first, second or later `RandomPatch`."""
        return self._next[True] + (1 << 20) + number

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
