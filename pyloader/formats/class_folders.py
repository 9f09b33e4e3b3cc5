"""Tells whether the subfolders of a folder of media are classes, and which classes its splits have in all."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from pyloader.formats import foreign_tables
from pyloader.formats.listing import is_stray
from pyloader.formats.splits import SPLIT

_SPLIT = re.compile(rf"{SPLIT.pattern}|(?<![a-z])(?:(?:un)?label+ed|unsup(?:ervised)?)(?![a-z])")
# Names for a part of a sample, and names that are those only where the files come in pairs.
_IMAGES = re.compile(r"(?:jpeg|png)?(?:image|img)s?")
_RECORDINGS = re.compile(r"(?:video|audio|clip|sound|recording|wav|flac|mp)s?")  # Digits do not count, as in mp3.
_ROLE = re.compile(
    rf"{_IMAGES.pattern}|(?:mask|label|annotation|target|input|trimap)s?|gt|groundtruths?|segmentation\w*"
)
_ROLE_IN_PAIRS = re.compile(
    r"rgb|depths?|disparity|segs?|alpha|edges?|(?:source|output)s?|[lh][rq]|low|noisy|blur(?:ry|red)?|hazy|conditioning\w*"
)
_NEGATION = re.compile(r"no|un|without")
_MOST_PARTS = 8  # More subfolders than this are not the parts of one sample.
_FEWEST_PAIRS, _PAIRS_SEEN = 3, 8


def why_not_classes(root: str, images: Mapping[str, Sequence[str]], plural: str = "images") -> str:
    """What else the subfolders seem to be, and the call that would read them so. It is empty if they seem classes.

    `images` has the paths of the images, or other media, below each subfolder. `plural` is what they are called.
    """
    if splits := _splits_among(images):
        return (
            f"{root} holds splits, and not classes: {', '.join(splits[:8])}. Take each by itself, with "
            f"split={splits[0]!r} or as {os.path.join(root, splits[0])}"
        )
    if found := _splits_below(images):
        folder, splits = found
        reason = (
            f"{root} holds splits in {folder}/: {', '.join(splits[:8])}. Take each by itself, as with "
            f"Dataset({os.path.join(root, folder)!r}, split={splits[0]!r})"
        )
        within = {name: by_first_folder(paths).get(splits[0], []) for name, paths in images.items()}
        parts = [name for name in within if within[name]]
        if len(parts) < 2:
            return reason
        files = _templates_of_parts(root, within, f"{splits[0]}/") or {parts[0]: f"{parts[0]}/{splits[0]}/{{key}}.*"}
        return f"{reason}. For {plural} and what belongs to them, give a template for each, as in files={files!r}"
    if files := _templates_of_parts(root, images):
        return (
            f"the subfolders of {root} do not look like classes, but like {plural} and what belongs to them: "
            f"{', '.join(name for name in images if images[name])}. Say what to read, as in files={files!r}"
        )
    return ""


def by_first_folder(paths: Sequence[str]) -> dict[str, list[str]]:
    """What lies below each folder that these paths start with."""
    below: dict[str, list[str]] = {}
    for folder, _, rest in (path.partition("/") for path in paths if "/" in path):
        below.setdefault(folder, []).append(rest)
    return below


def _splits_below(images: Mapping[str, Sequence[str]]) -> tuple[str, list[str]] | None:
    """The first folder further down that holds several splits, and their names."""
    for name, paths in images.items():
        inner = by_first_folder(paths)
        if len(splits := _splits_among(inner)) > 1:
            return name, splits
        if found := _splits_below(inner):
            return f"{name}/{found[0]}", found[1]
    return None


def _templates_of_parts(root: str, images: Mapping[str, Sequence[str]], below: str = "") -> dict[str, str]:
    """If the subfolders seem to hold the parts of samples: a template for each, or for one if the names do not pair."""
    # The smallest comes first, since `files` has a row for each file of its first template.
    filled = sorted((name for name in images if images[name]), key=lambda name: len(images[name]))
    if not 2 <= len(filled) <= _MOST_PARTS:
        return {}
    endings = {name: _ending(images[name]) for name in filled}
    keys = {name: {os.path.splitext(path)[0].removesuffix(endings[name]) for path in images[name]} for name in filled}
    largest = keys[filled[-1]]
    are_paired = all(len(own & largest) >= 0.9 * len(own) for own in keys.values())
    # Classes often number their files alike, so that pairs alone show nothing.
    shared_formats = set.intersection(*(set(map(_format_of, images[name])) for name in filled))
    firsts = ([os.path.join(root, name, below + path) for path in images[name][:_PAIRS_SEEN]] for name in filled)
    has_odd_pairs = are_paired and len(largest) >= _FEWEST_PAIRS
    if has_odd_pairs and shared_formats and _are_numbered(largest):
        # Classes from different sources may differ in their modes too, but seldom have the same count as well.
        has_odd_pairs = len(keys[filled[0]]) >= 0.9 * len(largest) and _has_masks(firsts)
    roles = sum(bool(_ROLE.fullmatch(_letters(name))) for name in filled)
    if roles >= max(2, len(filled) / 2) or (are_paired and (has_odd_pairs or _has_role(filled))):
        return {name: f"{name}/{below}{{key}}{endings[name]}.*" for name in (filled if are_paired else filled[:1])}
    return {}


def _has_masks(folders: Iterable[Sequence[str]]) -> bool:
    """Whether these PNG files are all in colour in one folder, and all grey or palettes of their sizes in another."""
    kinds = set()
    with contextlib.suppress(OSError, LookupError):
        for paths in folders:
            headers = list(map(_png_header, paths))
            kinds.add((tuple(one[:8] for one in headers), frozenset(one[9] in (2, 6) for one in headers)))
    return any((sizes, frozenset([False])) in kinds for sizes, colours in kinds if colours == {True})


def _png_header(path: str) -> bytes:
    """Its width and height in four bytes each, its depth and its colour type. It is empty for any other file."""
    if not path.lower().endswith(".png") or not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(26).partition(b"IHDR")[2]


def is_only_media(subfolders: Collection[str], field: str) -> bool:
    """Whether there is just one, whose name says what its files are, and not what they show."""
    names = _IMAGES if field == "image" else _RECORDINGS
    return len(subfolders) == 1 and bool(names.fullmatch(_letters(min(subfolders))))


def _format_of(path: str) -> str:
    return path.rpartition(".")[2].lower().replace("jpeg", "jpg")


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _letters(name: str) -> str:
    """What is left of a name without its split, numbers and marks."""
    return re.sub(r"[\W\d_]", "", _SPLIT.sub("", _words(name)))


def _splits_among(images: Mapping[str, Sequence[str]]) -> list[str]:
    """The subfolders that are splits. One such word is not enough: "train" and "test tube" are also classes."""
    found = {name: _SPLIT.search(_words(name)) for name in images}
    named = {name: match[0] for name, match in found.items() if match}
    differ_only_so = len(set(map(_letters, named))) < len(named)
    are_all = len(named) == len(images) and len(set(named.values())) > 1
    holds_classes = len(images) <= _MOST_PARTS and any(
        len(images) == 1 or len({path.partition("/")[0] for path in images[name] if "/" in path}) > 1
        for name in named
        if _SPLIT.fullmatch(name.lower())
    )
    return (
        sorted(named, key=lambda name: "train" not in named[name]) if differ_only_so or are_all or holds_classes else []
    )


def _has_role(names: Collection[str]) -> bool:
    """Whether one is named for a part of a sample. The "mask" of "mask" and "no_mask" is not."""
    letters = list(map(_letters, names))
    roles = [own for own in letters if _ROLE.fullmatch(own) or _ROLE_IN_PAIRS.fullmatch(own)]
    return any(
        not any(_NEGATION.match(other) and other.endswith(role) for other in letters if other != role) for role in roles
    )


def _ending(paths: Sequence[str]) -> str:
    """What all these names end with before their extension, as 0_mask.png does with _mask, and 0x2.png with x2."""
    stem = os.path.splitext(os.path.basename(paths[0]))[0]
    tails = re.findall(r"(?=((?:[-_.]|(?<=\d))[a-zA-Z].*))", stem)  # The longest first.
    shared = (tail for tail in tails if all(os.path.splitext(path)[0].endswith(tail) for path in paths))
    return next(shared, "")


def _are_numbered(keys: Collection[str]) -> bool:
    """Whether they are only a count, as 7, image_0007 and b are, and do not identify anything."""
    number = re.compile(rf"0*\d{{1,{max(5, len(str(len(keys))))}}}")  # A longer one is an id.
    patterns = {number.sub("0", key) for key in keys if len(key) > 2}
    return len(patterns) <= 1 and all(pattern.count("0") == 1 for pattern in patterns)


def classes_of_splits(root: str, other_splits: Sequence[str]) -> list[str] | None:
    """The classes of all splits, if `root` lacks some. A split that shares none, as test/unknown/, has other ones."""
    if not other_splits:
        return None
    own, others = _subfolders(root), list(map(_subfolders, other_splits))
    classes = set(own)
    for _ in others:
        classes = classes.union(*(names for names in others if names & classes))
    return sorted(classes) if classes != own else None


def _subfolders(path: str) -> set[str]:
    """With any link that leads nowhere: the labels must not shift when a class cannot be reached."""
    with foreign_tables.reading(path):
        entries = [entry for entry in os.scandir(path) if not is_stray(entry.name)]
        unreached = (entry for entry in entries if entry.is_symlink() and not os.path.exists(entry.path))
        return {entry.name for entry in entries if entry.is_dir()} | {
            one.name for one in unreached if "." not in one.name
        }
