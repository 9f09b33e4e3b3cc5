"""The `Audio` type, and its decoder."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pyloader.errors import UsageError
from pyloader.media.decoders import TensorDecoder
from pyloader.media.recording import Recording, check_holds_files
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.media import Decoder, StoredField
from pyloader.schema.types import required
from pyloader.transforms.recordings import DecodeAudio
from pyloader.transforms.slices import RandomPatch, Truncate
from pyloader.transforms.tensors import AsList


class Audio(Recording):
    """Takes a path or a file's bytes, and reads back as those bytes. `DecodeAudio` decodes it."""

    type_name = "audio"
    suffixes = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")
    feature_name = "Audio"

    @classmethod
    def decoder(cls, field: StoredField, steps: Sequence[Any]) -> Decoder | None:
        first, second = [*steps, None, None][:2]
        if not isinstance(first, DecodeAudio) or callable(first):
            if isinstance(required(field.type), Audio) and steps and not (callable(first) or isinstance(first, AsList)):
                raise UsageError(f"{first!r} needs samples: start the transforms of {field.name!r} with DecodeAudio")
            return None
        check_holds_files(field, first)
        part = second if type(second) is Truncate or (type(second) is RandomPatch and len(second.size) == 1) else None
        own = 2 if part else 1
        compile = functools.partial(first.compile, field.path, part)
        decoder = TensorDecoder(steps[:own], steps[own:], compile, DTYPES["float32"], 1 if first.mono else 2)
        if isinstance(part, RandomPatch):
            decoder.joins_as = None if first.mono else "stacked"
        elif first.mono:
            decoder.joins_as = "ragged"
        return decoder
