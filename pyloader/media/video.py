"""The `Video` type, and the decoder of its clips."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pyloader.errors import UsageError
from pyloader.media.decoders import PixelDecoder
from pyloader.media.recording import Recording, check_holds_files
from pyloader.schema.media import Decoder, StoredField
from pyloader.schema.types import required
from pyloader.transforms import from_torchvision
from pyloader.transforms.images import Decode
from pyloader.transforms.recordings import ClipStep, DecodeAudio
from pyloader.transforms.tensors import AsList


class Video(Recording):
    """Takes a path or a file's bytes, and reads back as those bytes. `RandomClip` and `UniformFrames` decode it."""

    type_name = "video"
    suffixes = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
    feature_name = "Video"

    @classmethod
    def decoder(cls, field: StoredField, steps: Sequence[Any]) -> Decoder | None:
        first = steps[0] if steps else None
        if isinstance(first, ClipStep) and not callable(first):
            check_holds_files(field, first)
            return PixelDecoder(
                [first],
                steps[1:],
                lambda views, _: first.compile(field.path, views),
                "RGB",
                False,
                Decode(),
                {"size": None},
                is_clip=True,
            )
        is_function = callable(first) and from_torchvision.class_name(first) in (None, "Lambda")
        if (
            isinstance(required(field.type), Video)
            and steps
            and not (is_function or isinstance(first, AsList | DecodeAudio))
        ):
            raise UsageError(
                f"{first!r} needs frames: start the transforms of {field.name!r} with RandomClip or UniformFrames"
            )
        return None
