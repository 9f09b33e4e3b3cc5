"""A fast data loader for PyTorch that resumes exactly, on any number of ranks."""

from pyloader import (
    _check,  # noqa: F401  (First, so that a missing engine is explained.)
    transforms,
)
from pyloader.accumulation.split import split_batch
from pyloader.accumulation.steps import Micro, accumulate, accumulate_batches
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
    TransformError,
    UsageError,
    WorkerError,
)
from pyloader.order.samplers import ElasticDistributedSampler, ElasticSampler
from pyloader.preparation import prepare
from pyloader.read.dataset import Dataset
from pyloader.read.loader import Loader
from pyloader.read.mixing import mix
from pyloader.read.packing import cu_seqlens, pack
from pyloader.read.ragged import Ragged
from pyloader.schema.codecs import register_codec
from pyloader.schema.types import Array, Dict, Image, List, Nothing, Optional, Schema
from pyloader.write.optimize import optimize
from pyloader.write.writer import Writer

__all__ = [
    "Array",
    "BuildError",
    "CorruptDataError",
    "Dataset",
    "DatasetExistsError",
    "DatasetNotFoundError",
    "Dict",
    "ElasticDistributedSampler",
    "ElasticSampler",
    "FormatVersionError",
    "Image",
    "List",
    "Loader",
    "Micro",
    "Nothing",
    "Optional",
    "Prefetcher",
    "PyloaderError",
    "Ragged",
    "Schema",
    "SchemaError",
    "StateError",
    "StorageError",
    "TransformError",
    "UsageError",
    "WorkerError",
    "Writer",
    "accumulate",
    "accumulate_batches",
    "cu_seqlens",
    "mix",
    "optimize",
    "pack",
    "prefetch",
    "prepare",
    "register_codec",
    "split_batch",
    "transforms",
]
