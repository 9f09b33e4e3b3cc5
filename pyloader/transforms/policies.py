"""Steps that choose among others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import torch

from pyloader._util.arguments import integer
from pyloader._util.randomness import rng
from pyloader.errors import UsageError
from pyloader.transforms.arguments import number
from pyloader.transforms.colours import Tone
from pyloader.transforms.step import ImageStep, PixelFormat, Spec, among, group
from pyloader.transforms.warps import Affine


class Choice(ImageStep):
    """Runs one of several lists of steps. If they are functions, it is one too, and draws from `rng()`."""

    def __init__(self, branches: Iterable[Iterable[Any]], shares: Sequence[float]) -> None:
        self.branches, self._shares = [list(branch) for branch in branches], list(shares)
        members = [one for branch in self.branches for one in branch]
        self.moves = any(isinstance(one, ImageStep) and one.moves for one in members)
        self.resizes = any(isinstance(one, ImageStep) and one.resizes for one in members)
        self.commutes = all(isinstance(one, ImageStep) and one.commutes for one in members)

    def with_branches(self, branches: list[list[Any]]) -> Choice:
        return self.replacing(**vars(Choice(branches, self._shares)))

    def spec(self, pixels: PixelFormat) -> Spec:
        members = [group("all", branch, pixels) for branch in self.branches]
        return {"kind": "one of", "members": members, "shares": self._shares}

    def __call__(self, value: Any) -> Any:
        for function in self.branches[rng().choice(len(self._shares), p=self._shares)]:
            if not callable(function):
                raise UsageError(f"{function!r} is a transform of an image, and belongs in a Loader's transforms")
            value = function(value)
        return value


def is_plain_choice(step: Any) -> TypeGuard[Choice]:
    """A subclass that has a `__call__` of its own counts as the user's function."""
    return isinstance(step, Choice) and type(step).__call__ is Choice.__call__


def _listed(name: str, steps: Any) -> list[Any]:
    if not isinstance(steps, Iterable) or not (members := list(steps)):
        raise UsageError(f"{name} takes a list of transforms, not {steps!r}")
    return members


class RandomApply(Choice):
    """Runs all of `transforms` with the chance `p`, and otherwise none."""

    def __init__(self, transforms: Sequence[Any], p: float = 0.5) -> None:
        self.transforms, self.p = _listed("RandomApply", transforms), number("p", p, 0, 1)
        super().__init__([self.transforms, []], [self.p, 1 - self.p])


class RandomChoice(Choice):
    """Runs one of `transforms`, each a transform or a list of transforms. `p` weighs them."""

    def __init__(self, transforms: Sequence[Any], p: Sequence[float] | None = None) -> None:
        self.transforms = _listed("RandomChoice", transforms)
        self.p = [number("p", weight, 0, 1e300) for weight in ([1] * len(self.transforms) if p is None else p)]
        if len(self.p) != len(self.transforms) or not sum(self.p):
            raise UsageError(f"RandomChoice needs a weight for each transform, and not all of them 0, not {p!r}")
        branches = [one if isinstance(one, list | tuple) else [one] for one in self.transforms]
        super().__init__(branches, [weight / sum(self.p) for weight in self.p])


class Policy(ImageStep):
    """Draws from AutoAugment's operations, whose magnitudes come in `bins` steps."""

    moves = True
    _shear, _shift, _degrees, _colour, _bits_lost, _shift_unit = 0.3, 150 / 331, 30.0, 0.9, 4, "cut share"
    _names = (
        *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color", "Contrast"),
        *("Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
    )

    def __init__(self, bins: int, interpolation: Any, fill: Any) -> None:
        self.num_magnitude_bins = integer("num_magnitude_bins", bins, 2, 10_000)
        checked = Affine({}, interpolation, fill)
        self.interpolation, self.fill = checked.interpolation, checked.fill

    def _operation(self, name: str, bins: slice) -> list[ImageStep]:
        count = self.num_magnitude_bins

        def spread(first: float, last: float, dtype: torch.dtype = torch.float32) -> list[float]:
            return torch.linspace(first, last, count, dtype=dtype, device="cpu")[bins].tolist()

        def signed(most: float, dtype: torch.dtype = torch.float32) -> list[float]:
            return [sign * value for value in spread(0, most, dtype) for sign in (1, -1)]

        def affine(part: str, values: Iterable[float], center: Any = None) -> list[ImageStep]:
            return [Affine({part: among(values)}, self.interpolation, self.fill, center, self._shift_unit)]

        factors = {"Brightness": "brightness", "Color": "saturation", "Contrast": "contrast", "Sharpness": "sharpen"}
        if name in factors:
            return [Tone(factors[name], among(1 + value for value in signed(self._colour)))]
        if name in ("ShearX", "ShearY"):
            angles = (math.degrees(math.atan(value)) for value in signed(self._shear))
            return affine(f"shear_{name[-1].lower()}", angles, (0, 0))
        if name in ("TranslateX", "TranslateY"):
            return affine(name[-1].lower(), signed(self._shift, torch.float64))
        if name == "Rotate":
            return affine("degrees", signed(self._degrees))
        if name == "Posterize":
            bits = [round(8 - n * self._bits_lost / (count - 1)) for n in range(count)]
            return [Tone("posterize", among(bits[bins]))]
        if name in ("Solarize", "Invert"):
            return [Tone("solarize", among([0] if name == "Invert" else [255 * value for value in spread(1, 0)]))]
        return {"Identity": [], "AutoContrast": [Tone("autocontrast")], "Equalize": [Tone("equalize")]}[name]  # type: ignore[return-value]

    def _any(self, bins: slice) -> Choice:
        return RandomChoice([self._operation(name, bins) for name in self._names])


class RandAugment(Policy):
    """Applies `num_ops` operations, each drawn from 14, all of one magnitude."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Any = None,
    ) -> None:
        self.num_ops = integer("num_ops", num_ops, 0, 100)
        super().__init__(num_magnitude_bins, interpolation, fill)
        self.magnitude = integer("magnitude", magnitude, 0, self.num_magnitude_bins - 1)

    def spec(self, pixels: PixelFormat) -> Spec:
        return group("all", [self._any(slice(self.magnitude, self.magnitude + 1))] * self.num_ops, pixels)


class TrivialAugmentWide(Policy):
    """Applies one of 14 operations, with a random magnitude."""

    _shear, _shift, _degrees, _colour, _bits_lost, _shift_unit = 0.99, 32.0, 135.0, 0.99, 6, "pixels"

    def __init__(self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Any = None) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def spec(self, pixels: PixelFormat) -> Spec:
        return self._any(slice(None)).spec(pixels)


class AutoAugment(Policy):
    """Applies one of `policies`, each a list of (operation, chance, bin)."""

    def __init__(
        self, policies: Sequence[Sequence[tuple[str, float, int | None]]], interpolation: Any, fill: Any
    ) -> None:
        super().__init__(10, interpolation, fill)
        self._choice = RandomChoice([self._steps_of(policy) for policy in policies])

    def _steps_of(self, policy: Sequence[tuple[str, float, int | None]]) -> list[RandomApply]:
        return [RandomApply(self._operation(name, slice(at or 0, (at or 0) + 1)), p) for name, p, at in policy]

    def spec(self, pixels: PixelFormat) -> Spec:
        return self._choice.spec(pixels)
