"""What `Loader(transforms={field: [...]})` takes, besides your own functions."""

from pyloader.transforms.images import (
    CenterCrop,
    Decode,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import AsList, Cast, Pad

__all__ = [
    "AsList",
    "Cast",
    "CenterCrop",
    "Decode",
    "FillNull",
    "Lookup",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
