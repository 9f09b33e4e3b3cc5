"""Makes files of video and audio, with the ffmpeg program."""

import functools
import shutil
import subprocess

import numpy as np
import pyarrow as pa

from pyloader import BuildError, Loader
from pyloader._util import native

from support import unavailable


@functools.cache
def _lack():
    try:
        native.ffmpeg()
    except BuildError as error:
        return str(error)
    return None if shutil.which("ffmpeg") else "this needs the ffmpeg program"


def need_ffmpeg():
    if _lack():
        unavailable(_lack())


def ffmpeg(*arguments, data=None):
    """Strings are split at spaces. Gives what it writes to its standard output."""
    need_ffmpeg()
    words = [word for one in arguments for word in (one.split() if isinstance(one, str) else [str(one)])]
    done = subprocess.run(["ffmpeg", "-v", "error", "-y", *words], input=data or b"", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def video(path, options="-c:v libx264 -g 8", *, frames=40, size="64x48", rate=25, hue=0):
    """Each frame differs from all others."""
    source = f"testsrc2=size=160x120:rate={rate},scroll=horizontal=0.013,hue=h={hue},scale={size}"
    ffmpeg("-f lavfi -i", source, f"-frames:v {frames} -pix_fmt yuv420p -threads 1", options, path)
    return path


def waves(seconds, rate, channels=2, seed=0):
    """Rising tones in some noise: samples by channels."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * rate))[:, None] / rate
    tones = np.sin(2 * np.pi * time * (random.uniform(200, 500, channels) + 150 * time))
    return (0.4 * tones + random.normal(0, 0.03, tones.shape)).astype(np.float32)


def audio(path, options="", *, seconds=3.0, rate=44100, channels=2, seed=0):
    """With a path of "-", it writes to a pipe, and gives the bytes."""
    samples = waves(seconds, rate, channels, seed).tobytes()
    return ffmpeg(f"-f f32le -ar {rate} -ac {channels} -i -", options, path, data=samples) or path


def table_of(*files):
    return pa.table({"x": [file if isinstance(file, bytes) else file.read_bytes() for file in files]})


def decoded(file, steps, draws=1, **options):
    """The rows of a batch that has this file so many times."""
    return next(iter(Loader(table_of(*[file] * draws), draws, transforms={"x": steps}, device="cpu", **options)))["x"]
