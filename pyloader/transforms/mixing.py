"""Batch transforms that mix each image with the one before it. They follow torchvision's, and draw from `rng()`."""

from __future__ import annotations

import math
from typing import Any

import torch

from pyloader._util.arguments import integer
from pyloader._util.randomness import rng
from pyloader._util.tree import Tree
from pyloader.errors import UsageError
from pyloader.transforms.arguments import number
from pyloader.transforms.step import Step


class _Mixing(Step):
    def __init__(
        self, alpha: float = 1.0, num_classes: int | None = None, image: str | int = "image", label: str | int = "label"
    ) -> None:
        """`image` and `label` are fields of the batch. Labels become rows of `num_classes` shares, unless they are."""
        self.alpha, self.image, self.label = number("alpha", alpha, 1e-9), str(image), str(label)
        self.num_classes = None if num_classes is None else integer("num_classes", num_classes, 1)

    def __call__(self, batch: Any) -> Any:
        tree, name = Tree(batch), type(self).__name__
        for path in (self.image, self.label):
            if path not in tree.paths or not isinstance(tree.leaves[tree.paths.index(path)], torch.Tensor):
                known = ", ".join(tree.paths[:50])
                raise UsageError(f"{name} needs one tensor in {path!r}, and the batch has: {known}")
        image_at, label_at = tree.paths.index(self.image), tree.paths.index(self.label)
        images, labels = tree.leaves[image_at], tree.leaves[label_at]
        if labels.ndim == 1 and self.num_classes and not labels.is_floating_point():
            labels = torch.nn.functional.one_hot(labels.long(), self.num_classes)
        if images.ndim < 4 or labels.ndim != 2 or self.num_classes not in (None, labels.shape[1]):
            raise UsageError(
                f"{name} needs images of N x C x H x W, and num_classes with an integer label each or a row of shares. "
                f"It got {tuple(images.shape)}, {labels.dtype} {tuple(labels.shape)} and num_classes={self.num_classes}"
            )
        tree.leaves[image_at], kept = self._mix(images, float(rng().beta(self.alpha, self.alpha)))
        tree.leaves[label_at] = _blend(labels if labels.is_floating_point() else labels.float(), kept)
        return tree.rebuild(tree.leaves)

    def _mix(self, images: torch.Tensor, share: float) -> tuple[torch.Tensor, float]:
        """The mixed images, and the share that each has kept of itself."""
        raise NotImplementedError


def _blend(values: torch.Tensor, share: float) -> torch.Tensor:
    result = torch.empty_like(values)
    torch.lerp(values[:-1], values[1:], share, out=result[1:])
    torch.lerp(values[-1:], values[:1], share, out=result[:1])
    return result


class MixUp(_Mixing):
    """For `batch_transforms`: blends each image with another of its batch. Bytes stay bytes."""

    def _mix(self, images: torch.Tensor, share: float) -> tuple[torch.Tensor, float]:
        if images.is_floating_point():
            return _blend(images, share), share
        return _blend(images.float(), share).round_().to(images.dtype), share


class CutMix(_Mixing):
    """For `batch_transforms`: pastes a rectangle of another image of the batch into each."""

    def _mix(self, images: torch.Tensor, share: float) -> tuple[torch.Tensor, float]:
        spans, area = [], 1.0
        for side in images.shape[-2:]:
            centre, half = int(rng().integers(side)), int(0.5 * math.sqrt(1 - share) * side)
            span = slice(max(0, centre - half), min(side, centre + half))
            spans.append(span)
            area *= (span.stop - span.start) / side
        result = images.clone()
        result[..., spans[0], spans[1]] = images[..., spans[0], spans[1]].roll(1, 0)
        return result, 1 - area
