"""Deciding which files of a directory or a glob are sources."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

import av

from ood_edge.runtime.errors import SourceError
from ood_edge.runtime.output_kinds import ANNOTATED_VIDEO, MASK, MASK_SUFFIX, SNAPSHOT
from ood_edge.runtime.sources.files.video import open_video

# Some of these cannot be read. They are listed so that they are reported, not skipped.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .tif .tiff .bmp .webp .pgm .ppm .pbm .pnm .jp2 "
    ".heic .heif .avif .jxl .dng".split()
)
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .wmv .asf .flv .3gp .ogv .mxf .gif "
    ".h264 .264 .h265 .265 .hevc .mjpeg .mjpg .y4m .dav .vob".split()
)
_SYSTEM_FILES = "thumbs.db", "desktop.ini"
_PLAYLIST_FORMATS = "hls", "concat"  # their segments are files in the same directory
_CONTAINER_SIGNATURE = re.compile(
    rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|0&\xb2u", re.DOTALL
)
_SNAPSHOT_NAME = re.compile(r".*-(odd|event\d+-[\d.]+s)(-\d+)?\.jpg", re.DOTALL)

MediaType = Literal["image", "video"]


def is_image(path: Path) -> bool:
    """Return whether `path` is an image file."""
    return get_media_type(path) == "image"


def is_media(path: Path) -> bool:
    """Return whether `path` is an image or a video, and not a system file."""
    return not is_system_file(path) and get_media_type(path) is not None


def is_system_file(path: Path) -> bool:
    """Return whether `path` is hidden, or is a file manager's metadata."""
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES


def is_own_output(path: Path) -> bool:
    """Return whether `path` is a snapshot, a mask or an annotated video from an earlier run."""
    if path.suffix.lower() == ".mp4":
        kind = ANNOTATED_VIDEO
    elif path.name.endswith(MASK_SUFFIX):
        kind = MASK
    elif _SNAPSHOT_NAME.fullmatch(path.name):
        kind = SNAPSHOT
    else:
        return False
    with suppress(OSError):  # the error is reported when the file is read
        return path.is_file() and kind.matches(path)
    return False


def get_media_type(path: Path) -> MediaType | None:
    """Classify `path` by its suffix if that is known, and otherwise by its content."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return "image"
    if suffix in VIDEO_SUFFIXES:
        return "video"
    return _probe_media_type(path) if os.path.isfile(path) else None  # noqa: PTH113 (never raises)


def _probe_media_type(path: Path) -> MediaType | None:
    try:
        with open_video(path) as (container, decoder):
            if container.format.name in _PLAYLIST_FORMATS or not decoder.codec.width:
                return None
            if not container.format.name.endswith("_pipe"):  # FFmpeg's demuxers for images
                return "video"
            packets = islice((p for p in container.demux(decoder.stream) if p.size), 2)
            return "image" if len(list(packets)) == 1 else "video"
    except SourceError as error:
        if not isinstance(error.__cause__, av.InvalidDataError | av.EOFError):
            return None  # for example, an audio file
    with path.open("rb") as file:  # a damaged video is reported when it is read
        return "video" if _CONTAINER_SIGNATURE.match(file.read(12)) else None
