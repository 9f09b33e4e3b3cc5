"""Finds the fields that the engine decodes: images, and the masks and boxes that follow them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from pyloader._util.arguments import join_path
from pyloader.errors import UsageError
from pyloader.plan.alignment import check_lined_up
from pyloader.plan.image_fields import Leaf
from pyloader.plan.image_plans import ImagePlan, image_plan
from pyloader.plan.masks_and_boxes import fit_boxes, fit_mask
from pyloader.plan.python_steps import Remaining
from pyloader.schema.arrow import BARE_COLUMN
from pyloader.schema.fields import Field
from pyloader.transforms.from_torchvision import flattened
from pyloader.transforms.images import Decode
from pyloader.transforms.roles import Boxes, Mask


class Pictures:
    def __init__(self, root: Leaf, transforms: Mapping[str, Sequence[Any]], independent: Container[str]) -> None:
        self._independent = independent
        self._leaves = dict(_leaves("", root))
        self._steps = {name: list(flattened(steps)) for name, steps in transforms.items()}
        self._plans: dict[str, ImagePlan] = {}
        self._followers: dict[str, Mask | Boxes] = {}
        self._boxes_of: dict[str, str] = {}  # For each of their labels.
        for name, steps in self._steps.items():
            for number, step in enumerate(steps):
                if not isinstance(step, Mask | Boxes):
                    continue
                if number > (isinstance(step, Mask) and isinstance(steps[0], Decode)):
                    raise UsageError(f"{step!r} cannot stand there: it comes first among the steps of {name!r}")
                if name in independent:
                    raise UsageError(f"{step!r} takes its image's draws, so Independent cannot apply to {name!r}")
                self._followers[name] = step
        for name, follower in self._followers.items():
            for label in follower.labels if isinstance(follower, Boxes) else ():
                if label in self._followers or self._boxes_of.setdefault(label, name) != name:
                    raise UsageError(f"{follower!r} names {label!r}, which follows something already")
                self._leaf(label, follower)

    def _leaf(self, name: str, who: Any) -> Leaf:
        if name not in self._leaves:
            known = ", ".join(list(self._leaves)[:50])
            raise UsageError(f"{who!r} names {name!r}, which is not a field. The fields are: {known}")
        return self._leaves[name]

    def _plan(self, name: str) -> ImagePlan | None:
        if name not in self._plans and name not in self._followers:
            followed = any(follower.of == name for follower in self._followers.values())
            leaf, steps = self._leaves[name], self._steps.get(name, ())
            if plan := image_plan(name, leaf, steps, followed=followed, independent=name in self._independent):
                self._plans[name] = plan
        return self._plans.get(name)

    def fit(self, target: Field, name: str) -> Remaining | None:
        """None for a field that is none of these."""
        owner, leaf, steps = self._boxes_of.get(name, name), self._leaves[name], self._steps.get(name, [])
        if (follower := self._followers.get(owner)) is None:
            return plan.fit(target) if (plan := self._plan(name)) else None
        kind = self._leaf(follower.of, follower).kind
        if (image := self._plan(follower.of)) is None:
            raise UsageError(
                f"{follower!r} needs an image of bytes in every row, or an array with AsImage, and {follower.of!r} is "
                f"{self._followers.get(follower.of, kind)}"
            )
        if isinstance(follower, Mask):
            return fit_mask(target, name, leaf, steps, image)
        return fit_boxes(
            target, name, leaf, steps[owner == name :], image, (owner, self._leaf(owner, follower), follower)
        )

    def check(self) -> None:
        """Once all fields have been fitted."""
        check_lined_up(plan.chains[0] for plan in self._plans.values() if not plan.has_views)


def _leaves(name: str, leaf: Leaf) -> Iterator[tuple[str, Leaf]]:
    kind, node, path = leaf
    if node.kind not in ("struct", "tuple") or node.optional:
        yield name if path else BARE_COLUMN, leaf
        return
    for number, (key, member, child) in enumerate(zip(node.keys, kind.children(), node.children, strict=True)):
        yield from _leaves(join_path(name, key), Leaf(member, child, [*path, number]))
