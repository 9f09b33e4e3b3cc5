"""Real photographs, which scikit-learn ships, and ways to encode and load them."""

import io

import numpy as np
import PIL.Image
import torch
from sklearn.datasets import load_sample_images

from pyloader import Image, Loader

from support import write

PHOTOS = [PIL.Image.fromarray(pixels) for pixels in load_sample_images().images]


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return PIL.Image.open(io.BytesIO(data))


def pixels(image):
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def store(folder, files):
    return write(folder, ({"image": data} for data in files), schema={"image": Image()})


def load(dataset, *steps, **options):
    batches = Loader(dataset, 16, transforms={"image": list(steps)}, device="cpu", **options)
    return [image for batch in batches for image in batch["image"]]


def psnr(one, other):
    assert one.shape == other.shape
    return (10 * torch.log10(255**2 / (one.double() - other.double()).square().mean())).item()


def arrays(folder, images):
    """Tensors, stored so that they need no decoding. Their steps start with `AsImage("CHW")`."""
    return write(folder, ({"image": image.contiguous().numpy()} for image in images))


def first_batch(dataset, transforms, size=None, **options):
    return next(iter(Loader(dataset, size or len(dataset), transforms=transforms, device="cpu", **options)))


def places(dataset, transforms, **options):
    return [line.split()[1] for line in Loader(dataset, 1, transforms=transforms, **options).describe().splitlines()]


def gap(one, other):
    assert one.shape == other.shape and one.dtype == other.dtype
    return (one.double() - other.double()).abs().max().item()
