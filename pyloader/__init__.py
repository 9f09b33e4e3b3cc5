"""A fast data loader for PyTorch that resumes exactly, on any number of ranks."""

from pyloader._util import engine_check as _check  # noqa: F401  (First, so that a missing engine is explained.)

# isort: split
from pyloader import transforms
from pyloader._util.ragged import Ragged
from pyloader._util.randomness import rng
from pyloader.accumulation.split import split_batch
from pyloader.accumulation.steps import Micro, accumulate, accumulate_batches
from pyloader.datasets.concatenating import concat
from pyloader.datasets.dataset import Dataset, token_files
from pyloader.datasets.mixing import mix, repeat
from pyloader.datasets.packing import cu_seqlens, pack
from pyloader.datasets.streams.stream import Stream, stream
from pyloader.datasets.weighting import weighted
from pyloader.datasets.windowing import windows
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
from pyloader.integrations.prepare import prepare
from pyloader.loaders.data_loader import DataLoader
from pyloader.loaders.loader import Loader
from pyloader.loaders.prefetch import Prefetcher, prefetch
from pyloader.media.audio import Audio
from pyloader.media.image import Image
from pyloader.media.video import Video
from pyloader.sampling.buckets import Buckets
from pyloader.sampling.budgets import Budget
from pyloader.sampling.samplers import ElasticDistributedSampler, ElasticSampler
from pyloader.schema.codecs import register_codec
from pyloader.schema.types import Array, Dict, List, Nothing, Optional, Schema
from pyloader.storage.writer import Writer
from pyloader.writing.optimize import optimize
from pyloader.writing.save import save

__all__ = [
    "Array",
    "Audio",
    "Buckets",
    "Budget",
    "BuildError",
    "CorruptDataError",
    "DataLoader",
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
    "Stream",
    "TransformError",
    "UsageError",
    "Video",
    "WorkerError",
    "Writer",
    "accumulate",
    "accumulate_batches",
    "concat",
    "cu_seqlens",
    "mix",
    "optimize",
    "pack",
    "prefetch",
    "prepare",
    "register_codec",
    "repeat",
    "rng",
    "save",
    "split_batch",
    "stream",
    "token_files",
    "transforms",
    "weighted",
    "windows",
]
