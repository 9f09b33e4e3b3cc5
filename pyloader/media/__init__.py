"""The media types, such as `Image`, and their decoders. A new one is a subclass of `Media`, and an entry here."""

from pyloader.media.audio import Audio
from pyloader.media.image import Image
from pyloader.media.video import Video
from pyloader.schema.media import MEDIA_TYPES

MEDIA_TYPES.update({media.type_name: media for media in (Image, Video, Audio)})
