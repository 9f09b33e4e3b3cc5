"""Refuses an image folder of which some data would be left out, or would be read as what it is not."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from pyloader.errors import UsageError
from pyloader.formats.class_folders import by_first_folder, why_not_classes
from pyloader.formats.image_metadata import ImageMetadata
from pyloader.formats.image_tree import ImageTree, Subfolder

_ALL_IMAGES = {"image": "{key}.*"}
_PART = re.compile(r"(.+)([-_.](masks?|labels?|seg|segmentation|gt|depth|trimap))", re.IGNORECASE)
_NAMES_COMPARED = 16  # In each folder. An image and its mask sort next to each other.


def declaring(tree: ImageTree) -> str:
    """How to say that the subfolders are classes."""
    names = list(tree.classes)
    return f"pass classes={names!r}" if len(names) <= 10 else f"name them all, as in classes=[{names[0]!r}, ...]"


def check_classes(tree: ImageTree, declared: Collection[str]) -> None:
    """For classes that the user has named, which are not doubted. An empty list says that there are none."""
    if declared and not tree.has_classes:
        raise UsageError(f"classes cannot apply to {tree.root}, which has no images in subfolders")
    filled = {name for name, folders in tree.classes.items() if any(folder.images for folder in folders)}
    if unnamed := filled.difference(declared):
        raise UsageError(f"classes lacks {min(unnamed)!r}, which is a subfolder of images in {tree.root}")


def check_tree(tree: ImageTree, classes: Collection[str], metadata: ImageMetadata | None) -> None:
    """`classes` are the subfolders, with those of the other splits."""
    reason = _why_not_labelled(tree, classes, metadata) if tree.has_classes else _left_out(tree)
    if not (reason := reason or _masks_among_images(tree)):
        return
    if metadata and metadata.rows and not any(folder.metadata for folder in tree.folders[1:]):
        reason += f". For the rows of its metadata, use {metadata.call()}"
    if tree.has_classes:
        reason += f". To take the subfolders for classes as they are, {declaring(tree)}"
    else:
        reason += ". To take each image as a sample, and leave other files out, pass classes=[], or a bare --classes"
    raise UsageError(reason)


def _why_not_labelled(tree: ImageTree, classes: Collection[str], metadata: ImageMetadata | None) -> str:
    images: dict[str, list[str]] = {name: [] for name in tree.classes}
    for folder in tree.folders[1:]:
        name, _, prefix = folder.below_root("").partition("/")
        images[name] += [prefix + image for image in folder.images]
    if reason := why_not_classes(tree.root, images):
        return reason
    if loose := tree.top.images:
        return (
            f"{tree.root} has images both in subfolders and outside them, such as {loose[0]}. To read them with no "
            f"labels, pass files={_ALL_IMAGES}"
        )
    if len(classes) > 1:
        return ""
    ((name, paths),) = images.items()
    inner = f"Dataset({os.path.join(tree.root, name)!r})"
    if unread := tree.top.unread_data:
        return (
            f"{tree.root} has {unread[0]} beside {name}/, and all images would get one label without it. If it lists "
            f"them, open it with files={ {'image': name + '/{COLUMN}'} }. For the images alone, use {inner}"
        )
    if len(by_first_folder(paths)) > 1 and not (metadata and metadata.rows):
        return f"all images in {tree.root} would get one label, {name!r}. If that folder holds the classes, use {inner}"
    return ""


def _left_out(tree: ImageTree) -> str:
    """With no classes, any file that may be data must be read."""
    unread = next((folder.below_root(name) for folder in tree.folders for name in folder.unread_data), None)
    if not unread:
        return ""
    reading, captions = f"files={_ALL_IMAGES}", tree.top.captions
    if captions:
        reading = f"files={_ALL_IMAGES | {'txt': '{key}.txt'}}"
        reading += ", types={'txt': Optional(str)}" * (len(captions) < len(tree.top.images))
    return f"{tree.root} has {unread} beside its images, which would be left out. Move it away, or pass {reading}"


def _masks_among_images(tree: ImageTree) -> str:
    for folder in tree.folders:
        if files := _templates_of_parts(folder):
            return (
                f"{folder.path} has images and what belongs to them, which would each be a sample. Say what to read, "
                f"as in Dataset({folder.path!r}, files={files})"
            )
    return ""


def _templates_of_parts(folder: Subfolder) -> dict[str, str]:
    """Those that pair a_mask.png with a.png or a_sat.jpg, if half of the first images are in such pairs."""
    stems = [os.path.splitext(name)[0] for name in folder.images[:_NAMES_COMPARED]]
    parts = [found for found in map(_PART.fullmatch, stems) if found]
    pairs = [
        {"image": f"{{key}}{stem.removeprefix(part[1])}.*", part[3].lower(): f"{{key}}{part[2]}.*"}
        for part in parts
        for stem in stems
        if re.fullmatch(rf"{re.escape(part[1])}([-_.][a-zA-Z]+)?", stem) and not _PART.fullmatch(stem)
    ]
    return pairs[0] if pairs and 4 * len(pairs) >= len(stems) else {}
