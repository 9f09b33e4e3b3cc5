"""Rotations and other affine maps. They take torchvision's arguments, and draw from its distributions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pyloader.errors import UsageError
from pyloader.transforms.arguments import colour, filter_named, interval, number, pair
from pyloader.transforms.step import Amount, ImageStep, PixelFormat, Spec, among, between

_UNMOVED = {"degrees": 0, "x": 0, "y": 0, "scale": 1, "shear_x": 0, "shear_y": 0}


class Affine(ImageStep):
    """A random affine map. `amounts` has some of the keys of `_UNMOVED`, and `shift` is the unit of x and y."""

    moves, expand = True, False

    def __init__(
        self, amounts: dict[str, Amount], interpolation: Any, fill: Any, center: Any = None, shift: str = "pixels"
    ) -> None:
        self.interpolation = filter_named(interpolation, ("nearest", "bilinear"))
        self.fill = None if fill is None else colour("fill", fill)
        self.center = None if center is None else pair("center", center)
        self._amounts, self._shift = amounts, shift

    def spec(self, pixels: PixelFormat) -> Spec:
        return {
            "kind": "affine",
            "amounts": [self._amounts.get(name, among([value])) for name, value in _UNMOVED.items()],
            "filter": self.interpolation if pixels.blends else "nearest",
            "fill": pixels.fill(self.fill),
            "centre": self.center,
            "shift": self._shift,
            "expands": self.expand,
        }


def _angles(name: str, degrees: Any) -> tuple[float, float]:
    return pair(name, degrees) if isinstance(degrees, Sequence) else (-number(name, degrees, 0), float(degrees))


class RandomRotation(Affine):
    """Turns the image anticlockwise. `interpolation` is nearest or bilinear.

    With `expand`, the result is large enough to show all of the image.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = 0,
    ) -> None:
        if expand and center is not None:
            raise UsageError("expand shows the whole image, so center cannot apply")
        self.degrees, self.expand = _angles("degrees", degrees), bool(expand)
        super().__init__({"degrees": between([-angle for angle in self.degrees])}, interpolation, fill, center)


class RandomAffine(Affine):
    """Turns, shifts, scales and shears the image. `interpolation` is nearest or bilinear.

    `translate` gives the largest shares of the width and the height. `shear` has 1, 2 or 4 angles.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: Any = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = _angles("degrees", degrees)
        self.translate = (0.0, 0.0) if translate is None else pair("translate", translate, 0, 1)
        self.scale = (1.0, 1.0) if scale is None else interval("scale", scale, 1e-6)
        both = (shear[:2], shear[2:]) if isinstance(shear, Sequence) and len(shear) == 4 else (shear or 0, 0)
        self.shear = [_angles("shear", angles) for angles in both]
        x, y = ((-share, share) for share in self.translate)
        ranges = zip(_UNMOVED, (self.degrees, x, y, self.scale, *self.shear), strict=True)
        super().__init__({name: between(ends) for name, ends in ranges}, interpolation, fill, center, "rounded share")
