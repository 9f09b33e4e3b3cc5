"""Reads Hugging Face's features for the names of classes, and for the columns that only its library can decode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pyloader._util.arguments import join_path
from pyloader.errors import SchemaError
from pyloader.schema.arrow_inference import RECORDINGS, Feature, feature_name
from pyloader.schema.media import media_of_feature

ClassNames = Mapping[str, list[Any]]  # By the field's path.

_LISTS = {"List", "LargeList", "Sequence"}
# Any other that is no media type is the library's to decode, unless it says decode=False.
UNDERSTOOD = {
    *_LISTS,
    *("Value", "ClassLabel", "Translation", "TranslationVariableLanguages", "Json"),
    *(f"Array{rank}D" for rank in range(2, 6)),
}


def _leaves(feature: Feature, path: str) -> Iterator[tuple[str, Feature]]:
    if feature_name(feature) in _LISTS or (isinstance(feature, list) and feature):
        yield from _leaves(feature[0] if isinstance(feature, list) else feature.get("feature"), path)
    elif feature_name(feature):
        yield path, feature
    elif isinstance(feature, Mapping):
        for key, member in feature.items():
            yield from _leaves(member, join_path(path, key))


def _of_columns(features: Mapping[str, Feature], columns: Iterable[str]) -> Iterator[tuple[str, Feature]]:
    return _leaves({column: features.get(column) for column in columns}, "")


def undecodable(features: Mapping[str, Feature], columns: Iterable[str]) -> str:
    """Names the first field that only the library can decode, if there is one."""
    for path, feature in _of_columns(features, columns):
        name = feature_name(feature)
        if name not in UNDERSTOOD and not media_of_feature(name) and feature.get("decode", True):
            return f"only Hugging Face's library decodes the {name} values of {path!r}"
    return ""


def has_recordings(features: Mapping[str, Feature], columns: Iterable[str]) -> bool:
    """Whether the library would decode video or audio, which we do only when a step says how."""
    return any(feature_name(one) in RECORDINGS and one.get("decode", True) for _, one in _of_columns(features, columns))


def class_names(features: Mapping[str, Feature], columns: Iterable[str]) -> ClassNames:
    labels = [(path, one) for path, one in _of_columns(features, columns) if feature_name(one) == "ClassLabel"]
    return {path: list(label["names"]) for path, label in labels if isinstance(label.get("names"), list)}


def as_metadata(names: ClassNames, features: Mapping[str, Feature]) -> dict[str, Any]:
    """`classes` has the columns that are one label each, and `inner_classes` the labels in lists and dicts."""
    metadata: dict[str, Any] = {}
    for path, listed in names.items():
        key = "classes" if feature_name(features.get(path)) == "ClassLabel" else "inner_classes"
        metadata.setdefault(key, {})[path] = listed
    return metadata


def in_metadata(metadata: Mapping[str, Any]) -> ClassNames:
    groups = [group for key in ("classes", "inner_classes") if isinstance(group := metadata.get(key), dict)]
    return {path: listed for group in groups for path, listed in group.items() if isinstance(listed, list)}


def common_names(parts: Iterable[tuple[str, ClassNames]]) -> ClassNames:
    """The class names of joined parts, each given with its own name. One list may be the start of another."""
    longest: dict[str, tuple[str, list[Any]]] = {}
    for part, names in parts:
        for path, listed in names.items():
            other, known = longest.setdefault(path, (part, listed))
            for number, (ours, theirs) in enumerate(zip(listed, known, strict=False)):
                if ours != theirs:
                    raise SchemaError(
                        f"{part}, field {path!r}: the class {number} is {ours!r}, and in {other} it is {theirs!r}. "
                        "Number the classes alike, or leave the field out with columns"
                    )
            if len(listed) > len(known):
                longest[path] = part, listed
    return {path: listed for path, (_, listed) in longest.items()}
