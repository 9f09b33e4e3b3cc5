"""The steps that decode a file of video or audio. They come first among a field's steps."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pyloader import _core
from pyloader._util import native
from pyloader._util.arguments import integer
from pyloader._util.randomness import sample_key
from pyloader.errors import UsageError
from pyloader.schema.dtypes import DTYPES, DType
from pyloader.transforms.arguments import number
from pyloader.transforms.slices import Slice, patch_notes
from pyloader.transforms.step import Spec, Step

_MOST_FRAMES, _HIGHEST_RATE = 100_000, 10_000_000


class FileStep(Step):
    """It takes the bytes of a file, and gives a tensor."""

    def of_row(self, file: Any) -> torch.Tensor:
        """Does in Python what the engine would. It also takes a `Path`, of which it reads only what it needs."""
        raise NotImplementedError

    def _decoded(self, decoder: _core.RowDecoder, file: Any, dtype: str) -> torch.Tensor:
        if isinstance(file, Mapping) and file.keys() == {"bytes", "path"}:  # As Hugging Face stores a file.
            file = file["bytes"]
        is_path = isinstance(file, os.PathLike)
        if not is_path and not isinstance(file, bytes | bytearray | memoryview):
            raise UsageError(
                f"{self!r} takes the bytes of one file, or a pathlib.Path, and got the {type(file).__name__}"
            )
        content = os.fsencode(file) if is_path else bytes(file)
        made, shape = _core.decode_file(decoder, content, is_path, sample_key(), patch_notes.get())
        return torch.from_numpy(made.view(dtype).reshape(shape))


class ClipStep(FileStep):
    frames: int
    label = 0  # With a sample's key, it seeds the draw.
    sharers: Sequence[str] = ()  # The fields that get these frames, if there are several.

    def clip(self) -> _core.Clip:
        raise NotImplementedError

    def compile(self, column: Sequence[int], views: list[list[Spec]]) -> _core.RowDecoder:
        return _core.clip_decoder(native.ffmpeg().library, column, self.clip(), views)

    def of_row(self, file: Any) -> torch.Tensor:
        return self._decoded(self.compile([], [[]]), file, "uint8")


class RandomClip(ClipStep):
    """Decodes so many frames from a random start in a video, as `uint8`: frames, 3, height, width.

    A video that is too short gives its last frame again. Image transforms may follow, and draw once for the clip.

    Fields with equal clips get the same frames, so their videos must have equally many. HDR video is not tone-mapped,
    and pixels that are not square are not stretched. In a dataset of your own, the field may be a `pathlib.Path`.

    A process indexes a file when it first reads it. For an mp4 that takes the header, and for other files one pass over
    all bytes. An avi is also decoded once. After that, only a clip's own packets are read, except from a tar or a URL.

    Args:
        stride: Takes every n-th frame. By default it is 1.
        fps: Instead of `stride`: takes the frames that are being shown at this many moments a second. Videos of
            different or varying rates then move at the same speed.
    """

    def __init__(self, frames: int, stride: int | None = None, *, fps: float | None = None) -> None:
        if stride is not None and fps is not None:
            raise UsageError("RandomClip takes stride or fps, and not both")
        self.frames = integer("frames", frames, 1, _MOST_FRAMES)
        self.stride = None if stride is None else integer("stride", stride, 1, 2**31)
        self.fps = None if fps is None else number("fps", fps, 1e-6)

    def clip(self) -> _core.Clip:
        return _core.Clip(
            self.frames, self.stride or 1, self.fps or 0, self.label, " and ".join(map(repr, self.sharers)).encode()
        )


class UniformFrames(ClipStep):
    """Decodes so many frames, spread evenly from a video's first to its last, as `uint8`: frames, 3, height, width.

    Of N frames it takes those numbered `round(i * (N - 1) / (frames - 1))`. One frame is taken from the middle.
    """

    def __init__(self, frames: int) -> None:
        self.frames = integer("frames", frames, 1, _MOST_FRAMES)

    def clip(self) -> _core.Clip:
        return _core.Clip(self.frames, 0, 0, 0, b"")


class DecodeAudio(FileStep):
    """Decodes a file of audio, or a video's sound, to `float32` samples at one rate. Full scale is 1.

    With a `RandomPatch` or `Truncate` next, only that part is decoded. A `Budget` on the field counts seconds.

    AAC and Opus are decoded from the start even for a part, since nothing else gives the same samples. Whether the
    encoder's padding at the ends of AAC, about 1,024 samples, is dropped depends on the release of FFmpeg. An mp3 with
    no length in its header cannot show that it was cut, nor can a wav that was written to a pipe.

    Without a `Pad`, mono rows come as a `Ragged`, or on the per-sample path as a list.

    Args:
        sample_rate: In Hz. Files of other rates are resampled with soxr.
        mono: Whether to take the mean of the channels. Otherwise a row has the shape channels, samples.
    """

    def __init__(self, sample_rate: int, mono: bool = True) -> None:
        self.sample_rate, self.mono = integer("sample_rate", sample_rate, 1, _HIGHEST_RATE), bool(mono)

    def compile(self, column: Sequence[int], part: Slice | None, dtype: DType) -> _core.RowDecoder:
        slicing = part.slicing() if part else None
        return _core.audio_decoder(native.ffmpeg().library, column, self.sample_rate, self.mono, slicing, dtype)

    def of_row(self, file: Any) -> torch.Tensor:
        return self._decoded(self.compile([], None, DTYPES["float32"]), file, "float32")
