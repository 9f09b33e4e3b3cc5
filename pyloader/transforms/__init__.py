"""What a `Loader` takes in `transforms` and `batch_transforms`, besides your own functions.

Import these from `pyloader.transforms`. One that has the name of a torchvision transform has its arguments and
distributions too, except that `Normalize` takes bytes and `Pad` is something else. Transforms of colour need the mode
RGB or L, and come before `Normalize`.

An object of torchvision's v1 or v2 runs natively if its class is exactly one that pyloader knows, and if pyloader can
honour all its arguments. Any other runs in Python, as do all after a function of yours or on a dataset of your own. If
you change such an object, the next loop sees the change. Besides the classes that are named below, pyloader knows
these:

- `Compose`, `Pad`, `RandomResize`, `RandomShortestSize`, `ScaleJitter`, `AutoAugment`
- `Grayscale`, `RandomInvert`, `RandomPosterize`, `RandomAdjustSharpness`, `RandomAutocontrast`, `RandomEqualize`
- `ToTensor`, `PILToTensor`, `ToImage`, `ToPureTensor`, `ToPILImage`, `RGB`, `ToDtype`, `ConvertImageDtype`
- The presets of pretrained models for classification, segmentation and detection

The pixels are those of torchvision's v2 on tensors, which differ a little from Pillow's. The tests find this agreement:

- Crops, flips, padding and nearest resizing give the same pixels.
- Each adjustment of colour, and blur, is within 1 level.
- Rotations and affine maps have a PSNR of 45 dB or more.
- Other resizing has 52 dB or more on photographs, or 35 dB with the `dct_scaling` of `Decode`.

The images in a list each have their own draws, and those of a window or a clip share theirs. `Views`, `Pad`, masks and
your own functions cannot follow the transforms of a list of images. Write a function of the whole list instead, and end
with `AsList()`.
"""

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
