"""Steps that leave pixels where they are. They take torchvision's arguments, and draw from its distributions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pyloader.errors import UsageError
from pyloader.transforms.arguments import colour, integers, interval, number
from pyloader.transforms.step import Amount, ImageStep, PixelFormat, Spec, among, between, group

_NOTHING = among([0])


def _need_colours(step: ImageStep, pixels: PixelFormat) -> None:
    if pixels.mode not in ("L", "RGB"):
        raise UsageError(f"{step} needs an image of the mode 'RGB' or 'L', not {pixels.mode!r}. Start with a Decode")


class Tone(ImageStep):
    """One adjustment, by its name in the engine."""

    def __init__(self, name: str, amount: Amount = _NOTHING, p: float = 1) -> None:
        self._name, self._amount, self.p = name, amount, number("p", p, 0, 1)

    def spec(self, pixels: PixelFormat) -> Spec:
        _need_colours(self, pixels)
        alone = self._name in ("sharpen", "one channel")
        own = {"amounts": [self._amount], **({"kind": self._name} if alone else {"kind": "tone", "tone": self._name})}
        return own if self.p == 1 else {"kind": "one of", "members": [own, {"kind": "all"}], "shares": [self.p]}


class RandomGrayscale(Tone):
    """Turns the image grey, with the chance `p`. It keeps its channels."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__("grey", p=p)


class RandomSolarize(Tone):
    """Inverts the values from `threshold` up, which is on the scale of 0 to 255."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = number("threshold", threshold, 0, 255)
        super().__init__("solarize", among([self.threshold]), p)


class ColorJitter(ImageStep):
    """Changes brightness, contrast, saturation and hue, in a random order.

    Each argument is a (lowest, highest) pair, or says how far to go to either side.
    """

    def __init__(self, brightness: Any = None, contrast: Any = None, saturation: Any = None, hue: Any = None) -> None:
        self.brightness = _around("brightness", brightness, 1, 0, 1e6)
        self.contrast = _around("contrast", contrast, 1, 0, 1e6)
        self.saturation = _around("saturation", saturation, 1, 0, 1e6)
        self.hue = _around("hue", hue, 0, -0.5, 0.5)

    def spec(self, pixels: PixelFormat) -> Spec:
        _need_colours(self, pixels)
        ranges = {name: getattr(self, name) for name in ("brightness", "contrast", "saturation", "hue")}
        return group("shuffled", [Tone(name, between(ends)) for name, ends in ranges.items() if ends], pixels)


def _around(name: str, value: Any, middle: float, lowest: float, highest: float) -> tuple[float, float] | None:
    if not isinstance(value, Sequence):
        reach = number(name, 0 if value is None else value, 0, highest)
        value = max(lowest, middle - reach), middle + reach
    ends = interval(name, value, lowest, highest)
    return None if ends == (middle, middle) else ends


class GaussianBlur(ImageStep):
    """Blurs the image, which is reflected at its edges.

    `kernel_size` is an odd number up to 255, or a pair of them for x and y.
    """

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.kernel_size = (integers("kernel_size", kernel_size, (1, 2), 1, 255) * 2)[:2]
        if not all(side % 2 for side in self.kernel_size):
            raise UsageError(f"kernel_size must be odd, not {kernel_size!r}")
        ends = tuple(sigma) if isinstance(sigma, Sequence) else (sigma,)
        self.sigma = interval("sigma", ends * 2 if len(ends) == 1 else ends, 1e-9)

    def spec(self, pixels: PixelFormat) -> Spec:
        if not pixels.blends:
            raise UsageError(f"{self} cannot blend pixels of the mode {pixels.mode!r}. Start with a Decode")
        return {"kind": "blur", "sides": self.kernel_size, "amounts": [between(self.sigma)]}


class RandomErasing(ImageStep):
    """Fills a random rectangle with `value`: a number, one for each channel, or "random".

    After a `Normalize` it runs on the device, and "random" is normal noise. Before one, it is random bytes.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,
    ) -> None:
        """`inplace` changes nothing: the pixels are always the loader's own."""
        self.p, self.scale = number("p", p, 0, 1), interval("scale", scale, 0, 1)
        self.ratio = interval("ratio", ratio, 1e-9)
        given = value if isinstance(value, list | tuple) else (value,)
        self.value = None if value == "random" else [number("value", one, -math.inf, math.inf) for one in given]

    def check_channels(self, channels: int) -> None:
        if self.value is not None and len(self.value) not in (1, channels):
            raise UsageError(f"RandomErasing needs one value or {channels}, one for each channel, not {self.value}")

    def rectangle_spec(self) -> Spec:
        return {"kind": "report erased", "chance": self.p, "scale": self.scale, "ratio": self.ratio}

    def spec(self, pixels: PixelFormat) -> Spec:
        self.check_channels(pixels.channels)
        fill = None if self.value is None else pixels.fill(colour("RandomErasing's value, on bytes,", self.value))
        return {**self.rectangle_spec(), "kind": "erase", "fill": fill}
