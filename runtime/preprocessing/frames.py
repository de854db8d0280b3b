"""Preprocessing of frames for the graph."""

import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import cast

import cv2

from ood_edge.runtime.arrays import Pixels, Pixels16
from ood_edge.runtime.errors import SourceError
from ood_edge.runtime.model.card import FULL_FRAME_CROP, ResizeConfig
from ood_edge.runtime.preprocessing.bit_depth import convert_to_8_bit
from ood_edge.runtime.preprocessing.resize import apply_resize, compute_crop_box, convert_to_rgb
from ood_edge.runtime.results import Box
from ood_edge.runtime.sources import read_file
from ood_edge.runtime.sources.frame import Frame, Scaler
from ood_edge.runtime.sources.prefetch import prefetch
from ood_edge.runtime.times import TimeRange


@dataclass(frozen=True)
class PreprocessedFrame:
    """The graph's input `image` for one frame, with lazy access to the full-resolution pixels."""

    load: Callable[[], Pixels] = field(repr=False)
    size: tuple[int, int]  # the frame's width and height
    image: Pixels = field(repr=False)
    area: Box  # the region of the frame that `image` covers
    resize_ms: float
    scaler: Scaler | None = field(default=None, repr=False)

    @cached_property
    def rgb(self) -> Pixels:
        """The full-resolution frame, loaded on first access."""
        return self.load()

    def downscale(self, width: int, height: int) -> Pixels:
        """Return a new array of the uncropped frame at `width` × `height`, for display."""
        if self.scaler is not None:
            return self.scaler.downscale(width, height)
        return cast(Pixels, cv2.resize(self.rgb, (width, height), interpolation=cv2.INTER_AREA))

    @classmethod
    def from_array(
        cls, array: Pixels | Pixels16, resize: ResizeConfig, source: str = "The array"
    ) -> "PreprocessedFrame":
        """Validate, convert to 8-bit RGB, crop and resize `array`. `source` names it in errors."""
        start_time_s = time.perf_counter()
        rgb = convert_to_8_bit(convert_to_rgb(array), resize.white, source)
        image = apply_resize(rgb, resize)
        size = rgb.shape[1], rgb.shape[0]
        return cls(
            lambda: rgb,
            size,
            image,
            compute_crop_box(resize, *size),
            _measure_elapsed_ms(start_time_s),
        )

    @classmethod
    def from_frame(cls, frame: Frame, resize: ResizeConfig, quick: bool) -> "PreprocessedFrame":
        """Preprocess a decoded frame.

        If `quick` is true, the decoder's scaler downscales the frame where possible. It also uses
        area averaging, but rounds differently.
        """
        scaler = frame.scaler if quick and resize.crop == FULL_FRAME_CROP else None
        if scaler is None or scaler.size[0] < resize.width or scaler.size[1] < resize.height:
            return cls.from_array(frame.load(), resize, frame.source)
        start_time_s = time.perf_counter()
        image = scaler.downscale(resize.width, resize.height)
        return cls(
            scaler.convert_to_rgb,
            scaler.size,
            image,
            Box(0, 0, *scaler.size),
            _measure_elapsed_ms(start_time_s),
            scaler,
        )


@dataclass(frozen=True)
class SourceFrame:
    """A frame of a file, with its preprocessed form or the error that preprocessing raised."""

    frame: Frame
    preprocessed: PreprocessedFrame | SourceError
    is_last: bool  # of its file


def preprocess_files(
    files: Iterable[Path],
    time_range: TimeRange,
    resize: ResizeConfig,
    quick: bool = False,
    ahead: bool = True,
) -> Generator[SourceFrame, None, None]:
    """Decode and preprocess the frames of `files` in `time_range`.

    `quick` is passed to `PreprocessedFrame.from_frame`. If `ahead` is true, frames are prefetched
    on a background thread.
    """

    def generate_frames() -> Generator[SourceFrame, None, None]:
        for path in files:
            frames = read_file(path, time_range)
            frame = next(frames, None)
            while frame is not None:
                try:
                    preprocessed: PreprocessedFrame | SourceError = PreprocessedFrame.from_frame(
                        frame, resize, quick
                    )
                except SourceError as error:
                    preprocessed = error
                next_frame = next(frames, None)
                yield SourceFrame(frame, preprocessed, is_last=next_frame is None)
                frame = next_frame

    return prefetch(generate_frames()) if ahead else generate_frames()


def _measure_elapsed_ms(start_time_s: float) -> float:
    return (time.perf_counter() - start_time_s) * 1000
