"""A bounded, uniform sample of the input frames."""

import heapq
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from msgspec import structs

from ood_edge.calib.data.spool import Spool
from ood_edge.runtime.arrays import Mask, Pixels
from ood_edge.runtime.errors import DatasetError, OptionError, SourceError
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.preprocessing.bit_depth import convert_to_8_bit, estimate_white_level
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.preprocessing.regions import NO_REGIONS, Regions
from ood_edge.runtime.preprocessing.resize import apply_resize, convert_to_rgb, is_single_image
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.sources import Source, list_files, read_file
from ood_edge.runtime.sources.frame import Frame
from ood_edge.runtime.sources.live import is_live
from ood_edge.runtime.streaming.motion.tracking import MotionField, MotionTracker
from ood_edge.runtime.times import GAP_STEP_RATIO, TimeRange

DatasetInput = Source | Pixels | Iterable[Source | Pixels]

# Each of the five time folds needs a few frames, and a video must be longer than its flicker.
MIN_FRAMES = 20
MIN_SECONDS = 2.0
# The time of a fit is mostly one backbone pass per sampled frame.
MAX_VIDEO_FRAMES = 1500
MAX_IMAGES = 5000
MAX_RECIPE_IMAGES = 50_000  # for a recipe: all of CIFAR-10
MAX_FRAME_RATE = 10

_MIN_GAP_S = 1.0
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


@dataclass(frozen=True, order=True)
class Sample:
    """A sampled frame. Samples sort by recording, and then by input order."""

    recording: int
    position: int  # the index among all input frames
    source: str = field(compare=False)
    time_s: float | None = field(compare=False)
    size: tuple[int, int] = field(compare=False)  # the source's width and height
    slot: int = field(compare=False)
    is_16_bit: bool = field(compare=False)  # selects the spool that `slot` refers to
    motion: MotionField | None = field(default=None, compare=False, repr=False)
    elapsed_s: float = field(default=0, compare=False)  # the duration so far, without gaps


@dataclass
class _Recording:
    """One video, or one group of images."""

    index: int
    heap: list[tuple[float, Sample]] = field(default_factory=list)  # of (-key, sample)
    cutoff: float = 1.0  # a frame with at least this key would be evicted at once
    last_s: float | None = None
    last_step_s: float = 0.0

    def advance_clock(self, time_s: float) -> float:
        """Return the duration that the frame at `time_s` adds. A gap adds only one usual step."""
        step_s = 0 if self.last_s is None else max(time_s - self.last_s, 0)
        is_gap = step_s > max(_MIN_GAP_S, GAP_STEP_RATIO * self.last_step_s)
        duration_s = self.last_step_s if is_gap else step_s
        self.last_s, self.last_step_s = time_s, step_s or self.last_step_s
        return duration_s


class Dataset:
    """A streaming sampler that does not need the total frame count in advance.

    Frame n has the key frac(n φ), and the frames with the lowest keys are retained. They are
    distributed uniformly over the recording, with no fixed stride that could alias with a conveyor
    belt or a rotor. Over the limit, a sample is evicted from the recording that has the most, so
    that a short recording stays represented.
    """

    def __init__(
        self, resize: ResizeConfig, regions: Regions = NO_REGIONS, max_images: int = MAX_IMAGES
    ) -> None:
        self.resize = resize
        self.pixel_mask: Mask | None = None  # of the resized frame, if some are to be ignored
        self._regions = regions
        self.frame_count = 0
        self.seconds = 0.0
        self.unreadable: dict[str, str] = {}  # the first error of each file
        self._recordings: dict[str | int, _Recording] = {}  # by video name or image group
        self._group_index = 0
        self.max_video_frames = MAX_VIDEO_FRAMES
        self._motion_tracker, self._tracked_source = MotionTracker(), ""
        self._recording_indexes = count()
        self._max_samples = max_images
        self._sample_count = 0
        # 16-bit frames are stored unconverted, since the white level depends on all of them.
        self._spools = {False: Spool(np.uint8), True: Spool(np.uint16)}
        self._estimates_white_level = resize.white is None

    def add_frame(self, frame: Frame) -> None:
        """Count `frame`, and decode and store it if it is sampled. Errors go to `unreadable`."""
        key = self.frame_count * _GOLDEN_RATIO_CONJUGATE % 1
        name = self._group_index if frame.time_s is None else frame.source
        recording = self._recordings.get(name) or _Recording(next(self._recording_indexes))
        self._recordings[name] = recording
        sampling_rate = 1.0
        if frame.time_s is not None:
            self._max_samples = self.max_video_frames
            if recording.last_s is not None and frame.time_s > recording.last_s:
                sampling_rate = (frame.time_s - recording.last_s) * MAX_FRAME_RATE + 1e-6
            self.seconds += recording.advance_clock(frame.time_s)
            self._track_motion(frame)
        if frame.is_error or key < min(sampling_rate, recording.cutoff):
            try:
                rgb = frame.load()
            except SourceError as error:
                self.unreadable.setdefault(frame.source, str(error))
                return
            size = rgb.shape[1], rgb.shape[0]
            if not self._sample_count:
                self.configure_resize(size)
            is_16_bit = rgb.dtype == np.uint16
            if is_16_bit and self._estimates_white_level:
                white_level = max(estimate_white_level(rgb.view(np.uint16)), self.resize.white or 0)
                self.resize = structs.replace(self.resize, white=white_level)
            slot = self._spools[is_16_bit].put(apply_resize(rgb, self.resize))
            sample = Sample(
                recording.index,
                self.frame_count,
                frame.source,
                frame.time_s,
                size,
                slot,
                is_16_bit,
                None if frame.time_s is None else self._motion_tracker.measure(),
                self.seconds,
            )
            heapq.heappush(recording.heap, (-key, sample))
            self._sample_count += 1
            while self._sample_count > self._max_samples:
                self._evict_sample()
        self.frame_count += 1

    def configure_resize(self, size: tuple[int, int]) -> None:
        """Set the crop and the pixel mask for frames of `size` (width, height)."""
        if self._regions != NO_REGIONS:
            self.resize, self.pixel_mask = self._regions.apply_to(size, self.resize)

    def create_empty_copy(self) -> "Dataset":
        """Return an empty dataset with the same resize, for the anomalous frames."""
        return Dataset(self.resize)

    def start_group(self) -> None:
        """Sample the following images as a separate group, so that a small group is retained."""
        self._group_index += 1

    def list_sampling_warnings(self) -> list[str]:
        """Return a warning if some images were dropped, else an empty list."""
        groups = [
            recording for name, recording in self._recordings.items() if isinstance(name, int)
        ]
        if all(group.cutoff == 1 for group in groups):
            return []
        sample_count = sum(len(group.heap) for group in groups)
        return [f"Only {sample_count:,} of the images are used, sampled uniformly."]

    def list_samples(self) -> list[Sample]:
        """Return the samples in order.

        Raises:
            SourceError: If there are none because the sources were unreadable.
            DatasetError: If there were no frames.
        """
        samples = sorted(
            sample for recording in self._recordings.values() for _, sample in recording.heap
        )
        if not samples and self.unreadable:
            raise SourceError(next(iter(self.unreadable.values())))
        if not samples:
            raise DatasetError("There are no frames. Give at least one image, or a video.")
        return samples

    def check_size(self, min_image_count: int = MIN_FRAMES) -> None:
        """Raise DatasetError for too short a video, or only images and under `min_image_count`."""
        samples = self.list_samples()
        image_count = sum(sample.time_s is None for sample in samples)
        # A frame lasts until the next is due, so n frames are n / (n − 1) of the time between them.
        duration_s = self.seconds * self.frame_count / max(self.frame_count - 1, 1)
        if image_count == len(samples):
            if image_count < min_image_count:
                raise DatasetError(
                    f"{image_count} normal images are too few for this method or scene. "
                    f"Give at least {min_image_count}."
                )
            return
        if image_count < MIN_FRAMES and (
            self.frame_count < MIN_FRAMES or duration_s < MIN_SECONDS - 1e-6
        ):
            raise DatasetError(
                f"{duration_s:.1f} s of video ({self.frame_count} frames) is too short to fit on. "
                f"Give at least {MIN_SECONDS:g} s and {MIN_FRAMES} frames of normal video."
            )

    def get_image(self, sample: Sample) -> Pixels:
        """Return the sample's 8-bit RGB image, at the graph's input size."""
        return convert_to_8_bit(
            self._spools[sample.is_16_bit][sample.slot], self.resize.white, sample.source
        )

    def close(self) -> None:
        """Delete the temporary files."""
        for spool in self._spools.values():
            spool.close()

    def _track_motion(self, frame: Frame) -> None:
        """Keep `frame` undecoded, for the motion of a sample in the next half second."""
        if frame.is_error or frame.source != self._tracked_source:
            self._motion_tracker, self._tracked_source = MotionTracker(), frame.source
        if not frame.is_error:
            self._motion_tracker.add_frame(
                lambda: PreprocessedFrame.from_frame(frame, self.resize, True).image,
                frame.time_s or 0,
            )

    def _evict_sample(self) -> None:
        name, largest = max(
            ((name, recording) for name, recording in self._recordings.items() if recording.heap),
            key=lambda item: (len(item[1].heap), -item[1].heap[0][0]),
        )
        negated_key, sample = heapq.heappop(largest.heap)
        largest.cutoff = -negated_key
        self._spools[sample.is_16_bit].release(sample.slot)
        self._sample_count -= 1
        if not largest.heap:
            del self._recordings[name]


def load_dataset(
    normal: DatasetInput, time_range: TimeRange, dataset: Dataset, progress: Progress
) -> Sequence[Path]:
    """Add every frame of `normal` in `time_range` to `dataset`, and return the files read."""
    is_single_item = isinstance(normal, str | os.PathLike) or is_single_image(normal)
    items: Iterable[object] = (
        [normal] if is_single_item or not isinstance(normal, Iterable) else normal
    )
    sources: list[Source] = []

    def iterate_streamed_frames() -> Iterable[Frame]:
        for index, item in enumerate(items):
            if is_live(item):
                yield from _read_live_source(str(item), time_range, progress)
            elif isinstance(item, str | os.PathLike):
                sources.append(item)
            else:
                load: Callable[[], Pixels] = partial(np.asarray, convert_to_rgb(item))
                yield Frame(f"array {index}", 0, None, load)

    def add_frames(frames: Iterable[Frame]) -> None:
        for frame in frames:
            dataset.add_frame(frame)
            progress.update("Reading frames", dataset.frame_count)

    add_frames(iterate_streamed_frames())
    if not sources:
        return ()
    files = list_files(sources)
    if message := files.describe_skipped():
        progress.warn(message)
    add_frames(frame for path in files for frame in read_file(path, time_range))
    return files


def _read_live_source(source: str, time_range: TimeRange, progress: Progress) -> Iterable[Frame]:
    from ood_edge.runtime.sources.live.reader import read_valid_frames
    from ood_edge.runtime.sources.live.source import LiveSource

    if time_range.end_s == math.inf:
        raise OptionError("A live source has no end. Give a duration, like --end 2m.")
    return read_valid_frames(LiveSource.parse(source), time_range, progress)
