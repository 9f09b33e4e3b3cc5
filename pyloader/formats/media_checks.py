"""Refuses a folder of media of which some data would be left out, or would be read as what it is not."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from pyloader.errors import UsageError
from pyloader.formats.class_folders import by_first_folder, why_not_classes
from pyloader.formats.media_metadata import MediaMetadata
from pyloader.formats.media_tree import MediaTree, Subfolder
from pyloader.media.image import Image

_PART = re.compile(r"(.+)([-_.](masks?|labels?|seg|segmentation|gt|depth|trimap))", re.IGNORECASE)
_NAMES_COMPARED = 16  # In each folder. An image and its mask sort next to each other.


def declaring(tree: MediaTree) -> str:
    """How to say that the subfolders are classes."""
    names = list(tree.classes)
    return f"pass classes={names!r}" if len(names) <= 10 else f"name them all, as in classes=[{names[0]!r}, ...]"


def check_classes(tree: MediaTree, declared: Collection[str]) -> None:
    """For classes that the user has named, which are not doubted. An empty list says that there are none."""
    if declared and not tree.has_classes:
        raise UsageError(f"classes cannot apply to {tree.root}, which has no {tree.plural} in subfolders")
    filled = {name for name, folders in tree.classes.items() if any(folder.media for folder in folders)}
    if unnamed := filled.difference(declared):
        raise UsageError(f"classes lacks {min(unnamed)!r}, which is a subfolder of {tree.plural} in {tree.root}")


def check_tree(tree: MediaTree, classes: Collection[str], metadata: MediaMetadata | None) -> None:
    """`classes` are the subfolders, with those of the other splits."""
    reason = _why_not_labelled(tree, classes, metadata) if tree.has_classes else _left_out(tree)
    if not (reason := reason or _masks_among_images(tree)):
        return
    if metadata and metadata.rows and not any(folder.metadata for folder in tree.folders[1:]):
        reason += f". For the rows of its metadata, use {metadata.call()}"
    if tree.has_classes:
        reason += f". To take the subfolders for classes as they are, {declaring(tree)}"
    else:
        reason += (
            f". To take each {tree.field} as a sample, and leave other files out, pass classes=[], or a bare --classes"
        )
    raise UsageError(reason)


def _why_not_labelled(tree: MediaTree, classes: Collection[str], metadata: MediaMetadata | None) -> str:
    images: dict[str, list[str]] = {name: [] for name in tree.classes}
    for folder in tree.folders[1:]:
        name, _, prefix = folder.below_root("").partition("/")
        images[name] += [prefix + image for image in folder.media]
    if reason := why_not_classes(tree.root, images, tree.plural):
        return reason
    if loose := tree.top.media:
        return (
            f"{tree.root} has {tree.plural} both in subfolders and outside them, such as {loose[0]}. To read "
            f"them with no labels, pass files={_all_files(tree)}"
        )
    if len(classes) > 1:
        return ""
    ((name, paths),) = images.items()
    inner = f"Dataset({os.path.join(tree.root, name)!r})"
    if unread := tree.top.unread_data:
        return (
            f"{tree.root} has {unread[0]} beside {name}/, and all {tree.plural} would get one label without it. "
            f"If it lists them, open it with files={ {tree.field: name + '/{COLUMN}'} }. "
            f"For the {tree.plural} alone, use {inner}"
        )
    if len(by_first_folder(paths)) > 1 and not (metadata and metadata.rows):
        return (
            f"all {tree.plural} in {tree.root} would get one label, {name!r}. "
            f"If that folder holds the classes, use {inner}"
        )
    return ""


def _all_files(tree: MediaTree) -> dict[str, str]:
    """The template for all samples. A star picks images from among other files, and no other media."""
    first, *others = {os.path.splitext(name)[1] for folder in tree.folders for name in folder.media}
    return {tree.field: "{key}" + (".*" if others or tree.kind is Image else first)}


def _left_out(tree: MediaTree) -> str:
    """With no classes, any file that may be data must be read."""
    unread = next((folder.below_root(name) for folder in tree.folders for name in folder.unread_data), None)
    if not unread:
        return ""
    reading, captions = f"files={_all_files(tree)}", tree.top.captions
    if captions:
        reading = f"files={_all_files(tree) | {'txt': '{key}.txt'}}"
        reading += ", types={'txt': Optional(str)}" * (len(captions) < len(tree.top.media))
    return (
        f"{tree.root} has {unread} beside its {tree.plural}, which would be left out. Move it away, or pass {reading}"
    )


def _masks_among_images(tree: MediaTree) -> str:
    for folder in tree.folders if tree.kind is Image else ():
        if files := _templates_of_parts(folder):
            return (
                f"{folder.path} has images and what belongs to them, which would each be a sample. Say what to read, "
                f"as in Dataset({folder.path!r}, files={files})"
            )
    return ""


def _templates_of_parts(folder: Subfolder) -> dict[str, str]:
    """Those that pair a_mask.png with a.png or a_sat.jpg, if half of the first images are in such pairs."""
    stems = [os.path.splitext(name)[0] for name in folder.media[:_NAMES_COMPARED]]
    parts = [found for found in map(_PART.fullmatch, stems) if found]
    pairs = [
        {"image": f"{{key}}{stem.removeprefix(part[1])}.*", part[3].lower(): f"{{key}}{part[2]}.*"}
        for part in parts
        for stem in stems
        if re.fullmatch(rf"{re.escape(part[1])}([-_.][a-zA-Z]+)?", stem) and not _PART.fullmatch(stem)
    ]
    return pairs[0] if pairs and 4 * len(pairs) >= len(stems) else {}
