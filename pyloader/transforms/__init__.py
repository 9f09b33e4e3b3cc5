"""What `Loader(transforms={field: [...]})` takes. They run natively, as part of gathering a batch."""

from pyloader.transforms.tensors import Cast, Pad

__all__ = ["Cast", "Pad"]
