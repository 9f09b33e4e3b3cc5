"""Measure how fast shuffled batches of a dataset come, and name what limits them."""

from __future__ import annotations

import argparse
import itertools
import resource
import tempfile
import time

import numpy as np
import torch

from pyloader.cli.common import add_dataset, add_transforms, media_steps, open_dataset, say, size_in_words
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import impl_of
from pyloader.errors import UsageError
from pyloader.loaders.loader import Loader
from pyloader.media.audio import Audio
from pyloader.media.image import Image
from pyloader.media.video import Video
from pyloader.storage.writer import Writer

_ADVICE = {
    "download": "the chunks arrive too slowly. Later epochs come from the cache, if cache_bytes holds the dataset",
    "decompression": "give it more cores, or store the data with lz4 or no compression",
    "disk": 'the data is not in the page cache. Use a faster disk, more threads, or order="striped"',
    "image decoding": "give it more cores, or store smaller images",
    "memory": "rows are copied as fast as these cores can. Read fewer columns, or store narrower dtypes",
    "transfer": "the bus to the device is full. Send a narrower dtype, and convert it there",
    "Python": "this thread is busy making each batch's objects. Use larger batches, or fewer text and optional fields",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser, instead="by default, rows of 1,024 tokens in a temporary folder")
    parser.add_argument("--batch-size", type=int, default=64, metavar="N", help="the samples in a batch")
    parser.add_argument(
        "--seconds", type=float, default=3, metavar="S", help="how long to run after the first batch, by default 3"
    )
    parser.add_argument("--device", help="by default the current accelerator, else the CPU")
    parser.add_argument("--threads", type=int, metavar="N", help="by default one for each core")
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="the fields to read, by default all")
    add_transforms(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.seconds > 0:
        raise UsageError("--seconds must be above 0")
    if arguments.dataset:
        return _measure(open_dataset(arguments), arguments)
    names = ("split", "partitioning", "files", "types", "merge")
    if arguments.classes is not None or any(getattr(arguments, name) for name in names):
        raise UsageError("the arguments of Dataset cannot apply without a dataset")
    with tempfile.TemporaryDirectory() as folder:
        with Writer(folder, durable=False) as writer:
            writer.write_batch({"tokens": np.random.default_rng(0).integers(0, 50_000, (50_000, 1024), np.int32)})
        return _measure(Dataset(folder), arguments)


def _measure(dataset: Dataset, arguments: argparse.Namespace) -> int:
    if not len(dataset):
        raise UsageError("this dataset has no samples to measure")
    options = {"device": arguments.device, "num_threads": arguments.threads, "columns": arguments.columns}
    if arguments.transforms or arguments.field:
        field, _, steps = media_steps(dataset, arguments, Image, Video, Audio)
        options["transforms"] = {field: steps}
    loader = Loader(dataset, arguments.batch_size, shuffle=True, rank=0, world_size=1, **options)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    opened, usage = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
    next(batches)
    start = time.perf_counter()
    while time.perf_counter() - start < arguments.seconds:
        next(batches)
    if loader.device.type != "cpu":
        torch.accelerator.synchronize(loader.device)
    end, stats, state = time.perf_counter(), loader.stats(), loader.state_dict()
    now = resource.getrusage(resource.RUSAGE_SELF)
    loader.close()

    # From the start of the loop, since what was loaded ahead for the first batch serves the next ones too.
    samples = state["epoch"] * len(dataset) + state["position"]
    rate, busy = samples / (end - opened), now.ru_utime + now.ru_stime - usage.ru_utime - usage.ru_stime
    stages = {name: stats[f"{name}_seconds"] for name in ("load", "gather", "copy") if f"{name}_seconds" in stats}
    traits = impl_of(dataset).traits
    if stats["bottleneck"] == "load":
        cause = "download" if traits.remote else "decompression"
    elif stats["bottleneck"] != "gather":
        cause = "transfer" if stats["bottleneck"] == "copy" else "Python"
    elif now.ru_inblock > usage.ru_inblock and busy < stages["gather"] / 2:
        cause = "disk"
    else:
        cause = "image decoding" if getattr(loader._plan, "has_decoders", False) else "memory"
    stored = "" if arguments.columns else f", {size_in_words(rate * traits.row_bytes)}/s of stored data"
    say(f"throughput   {rate:,.0f} samples/s{stored}")
    say(f"first batch  {(start - opened) * 1000:,.0f} ms")
    say(f"measured     {samples / len(dataset):,.1f} epochs in the {state['order']} order, to {loader.device}")
    say(f"threads      {', '.join(f'{name} {seconds:.1f} s' for name, seconds in stages.items())}")
    say(f"bottleneck   {cause}: {_ADVICE[cause]}")
    return 0
