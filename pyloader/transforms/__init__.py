"""What a `Loader` takes in `transforms` and `batch_transforms`, besides your own functions."""

from pyloader.transforms.colours import ColorJitter, GaussianBlur, RandomErasing, RandomGrayscale, RandomSolarize
from pyloader.transforms.images import (
    CenterCrop,
    Decode,
    FitBucket,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from pyloader.transforms.mixing import CutMix, MixUp
from pyloader.transforms.policies import RandAugment, RandomApply, RandomChoice, TrivialAugmentWide
from pyloader.transforms.recordings import DecodeAudio, RandomClip, UniformFrames
from pyloader.transforms.roles import AsImage, AsPIL, Boxes, Independent, Mask, Photometric, Views
from pyloader.transforms.slices import RandomPatch, Truncate
from pyloader.transforms.tables import FillNull, Lookup
from pyloader.transforms.tensors import AsList, Cast, Pad
from pyloader.transforms.warps import RandomAffine, RandomRotation

__all__ = [
    "AsImage",
    "AsList",
    "AsPIL",
    "Boxes",
    "Cast",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "Decode",
    "DecodeAudio",
    "FillNull",
    "FitBucket",
    "GaussianBlur",
    "Independent",
    "Lookup",
    "Mask",
    "MixUp",
    "Normalize",
    "Pad",
    "Photometric",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomClip",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomPatch",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "TrivialAugmentWide",
    "Truncate",
    "UniformFrames",
    "Views",
]
