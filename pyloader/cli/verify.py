"""Read all of a dataset, and list every chunk that is damaged or missing.

Data in pyloader's own format is read from its store, and not from the cache. With `--decode`, a sound is decoded whole,
and of a video 32 evenly spread frames are. Fields of video or audio that some samples lack are named, and left out.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyloader._util.cores import usable_cores
from pyloader._util.native import ffmpeg
from pyloader._util.progress import progress_bar
from pyloader.cli.common import add_dataset, media_fields, open_dataset, say
from pyloader.datasets.dataset import Dataset
from pyloader.datasets.native import impl_of
from pyloader.errors import BuildError, PyloaderError
from pyloader.loaders.loader import Loader
from pyloader.media.image import Image
from pyloader.media.recording import Recording
from pyloader.media.video import Video
from pyloader.schema.projection import columns_of
from pyloader.schema.types import required
from pyloader.transforms import Decode, DecodeAudio, Resize, UniformFrames

_FRAMES = 32  # Of each video.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("--decode", action="store_true", help="also decode images, video and audio, and list bad ones")


def run(arguments: argparse.Namespace) -> int:
    dataset = open_dataset(arguments)
    provider = impl_of(dataset).leaves()[0].provider
    checks, damaged = provider.checks(), 0
    threads = ThreadPoolExecutor(8 if provider.traits.remote else min(8, usable_cores()))
    try:
        with progress_bar(len(checks), " chunks", shown=sys.stderr.isatty(), leave=False) as bar:
            for fault in threads.map(_fault, checks):
                bar.update()
                if fault:
                    bar.clear()
                    say(fault)
                    damaged += 1
    finally:
        threads.shutdown(cancel_futures=True)
    bad = _list_bad_samples(dataset) if arguments.decode and not damaged else 0
    if damaged or bad:
        say(f"{damaged} of {len(checks)} chunks are damaged" if damaged else f"{bad} of {len(dataset)} samples are bad")
        return 1
    say(f"ok: {len(dataset):,} samples in {len(checks):,} chunks")
    return 0


def _fault(check: Callable[[], object]) -> str:
    try:
        check()
    except PyloaderError as error:
        return str(error)
    return ""


def _steps_for_recordings(dataset: Dataset) -> dict[str, Any]:
    """Steps that decode much and keep little. It says which fields must go without."""
    steps: dict[str, Any] = {}
    for name, kind in media_fields(dataset).items():
        if isinstance(kind, Recording):
            steps[name] = [UniformFrames(_FRAMES), Resize((8, 8))] if isinstance(kind, Video) else DecodeAudio(1000)
        elif isinstance(required(kind), Recording):
            say(f"{name} is not decoded, since some samples lack it")
    try:
        if steps:
            ffmpeg()
    except BuildError as error:
        say(f"not decoded: {', '.join(steps)}. {error}")
        return {}
    return steps


def _list_bad_samples(dataset: Dataset) -> int:
    # Whether a palette is labels or colours makes no difference here.
    types = {name: column.type for name, column in columns_of(dataset.schema.root).items()}
    steps: dict[str, Any] = {
        name: Decode("RGB") for name, kind in types.items() if isinstance(kind, Image) and kind.mode is None
    }
    steps |= _steps_for_recordings(dataset)
    loader = Loader(
        dataset, 16, transforms=steps, on_error="skip", max_errors=len(dataset), device="cpu", rank=0, world_size=1
    )
    with progress_bar(len(loader), " batches", shown=sys.stderr.isatty(), leave=False) as bar:
        for _ in loader:
            bar.update()
    for sample in loader.skipped:
        say(sample.reason)
    return len(loader.skipped)
