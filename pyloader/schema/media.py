"""What a media type must say about itself, and the registry of such types. The types themselves are in media/."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pyloader._util.tree import with_attributes
from pyloader.schema.codecs import Stored
from pyloader.schema.types import Type


class StoredField(NamedTuple):
    """A field of a dataset that becomes one value of a batch."""

    name: str  # As `transforms` names it.
    type: Type
    path: list[int]  # Child numbers from the schema's root.


@dataclass
class Decoder:
    """Turns a stored field into tensors. media/decoders.py has the native kinds. A plain one only adds functions."""

    own_steps: Sequence[Any]  # Those that it runs itself, as `describe()` lists them.
    other_steps: Sequence[Any]  # The rest of the field's steps.


class Media(Type):
    """A type whose values are stored as the bytes of a file, such as an image.

    A subclass's attributes are its constructor's arguments, which the manifest records. Each is None by default, which
    says that it varies.
    """

    type_name: ClassVar[str]  # In the manifest.
    suffixes: ClassVar[tuple[str, ...]] = ()  # Of its files, in lower case and with the dot.
    feature_name: ClassVar[str | None] = None  # The class of Hugging Face's feature.

    # Whether values are turned as their files say, as Hugging Face does with EXIF. That is no part of its equality.
    # None in joined datasets that differ in this: each row keeps its source's rule.
    upright: bool | None = False

    @classmethod
    def of_value(cls, value: Any) -> Media | None:
        """The narrowest type of a Python value, if it is one of these."""
        return None

    @classmethod
    def of_feature(cls, feature: Mapping[str, Any]) -> Media:
        """The type of a column that Hugging Face describes so."""
        return cls()

    @classmethod
    def decoder(cls, field: StoredField, steps: Sequence[Any]) -> Decoder | None:
        """What makes tensors of the field, and knows their size. With none, a batch holds what `decode` gives.

        It is asked about fields of every type, since a step may say that an array or bytes are of this one.
        """
        return None

    def encode(self, value: Any) -> bytes:
        """The file to store for a sample's value. Raises `TypeMismatch` for one that does not fit."""
        raise NotImplementedError

    def decode(self, data: bytes, upright: bool = False) -> Any:
        """The value that a sample has. `upright` says that the row's source turns it, whatever this type does."""
        raise NotImplementedError

    def as_stored(self, data: bytes, upright: bool = False) -> Stored:
        """The file to write when a row is copied. `upright` is as for `decode`."""
        return Stored(data)

    @property
    def arguments(self) -> Mapping[str, Any]:
        own = vars(self)  # It is copied only if need be, since the writer compares the type of every value.
        return {name: value for name, value in own.items() if name != "upright"} if "upright" in own else own

    def with_upright(self, upright: bool | None) -> Media:
        return with_attributes(self, {"upright": upright})

    def __eq__(self, other: object) -> bool:
        return self.arguments == other.arguments if type(other) is type(self) else super().__eq__(other)

    __hash__ = Type.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"


MEDIA_TYPES: dict[str, type[Media]] = {}  # By `type_name`. media/__init__.py fills it.


def media_of_value(value: Any) -> Media | None:
    for media in MEDIA_TYPES.values():
        if found := media.of_value(value):
            return found
    return None


def media_of_file(name: str) -> type[Media] | None:
    """By the file's extension."""
    return next((media for media in MEDIA_TYPES.values() if name.lower().endswith(media.suffixes)), None)


def media_of_feature(name: str) -> type[Media] | None:
    return next((media for media in MEDIA_TYPES.values() if media.feature_name == name), None)
