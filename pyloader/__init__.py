"""A fast data loader for PyTorch that resumes exactly, on any number of ranks."""

from pyloader.device.prefetcher import Prefetcher, prefetch
from pyloader.errors import (
    BuildError,
    CorruptDataError,
    DatasetExistsError,
    DatasetNotFoundError,
    FormatVersionError,
    PyloaderError,
    SchemaError,
    StateError,
    StorageError,
    UsageError,
)
from pyloader.preparation import prepare
from pyloader.read.dataset import Dataset
from pyloader.read.loader import Loader
from pyloader.read.ragged import Ragged
from pyloader.schema.types import Array, Dict, List, Nothing, Optional, Schema
from pyloader.write.writer import Writer

__all__ = [
    "Array",
    "BuildError",
    "CorruptDataError",
    "Dataset",
    "DatasetExistsError",
    "DatasetNotFoundError",
    "Dict",
    "FormatVersionError",
    "List",
    "Loader",
    "Nothing",
    "Optional",
    "Prefetcher",
    "PyloaderError",
    "Ragged",
    "Schema",
    "SchemaError",
    "StateError",
    "StorageError",
    "UsageError",
    "Writer",
    "prefetch",
    "prepare",
]
