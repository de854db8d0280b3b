"""The values that scoring returns: results, events and snapshots."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from ood_edge.runtime.arrays import FloatArray, Pixels

Status = Literal["normal", "ood", "learning", "error"]
EventKind = Literal["ood", "scene_changed", "stream_lost", "frozen"]
# What opened an event: the graph, the motion head, or the check of the whole view. A change that
# the stream compensates for is `registration` or `lighting`.
EventHead = Literal["appearance", "motion", "scene", "registration", "lighting"]


class Box(NamedTuple):
    """A rectangle in pixels of the source frame, after rotation to upright."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Region:
    """A connected set of anomalous pixels."""

    box: Box
    area: int  # in pixels of the source frame
    score: float  # the heatmap's peak in it


@dataclass(frozen=True)
class Adaptation:
    """How a stream corrects its frames to the view that the model knows."""

    shift: tuple[float, float]  # of the view's center, in pixels of the source frame
    gain: float  # the factor on the pixel values
    is_provisional: bool  # whether the light was never learned


@dataclass(frozen=True)
class Snapshot:
    """A frame and its heatmap."""

    rgb: Pixels
    heatmap: FloatArray | None
    area: Box  # the region of the frame that the heatmap covers


@dataclass(frozen=True)
class Event:
    """A time range of a stream, reported when it opens (`end` is None) and when it closes.

    Times are in seconds.
    """

    id: int
    kind: EventKind
    source: str | None
    start: float
    end: float | None
    peak_score: float | None  # None for a camera outage, during which nothing is scored
    peak_time: float | None
    box: Box | None
    snapshot: Snapshot | None = field(default=None, repr=False, compare=False)  # at the peak
    start_utc: datetime | None = None  # for a live source
    end_utc: datetime | None = None
    head: EventHead | None = None  # None for a camera outage
    model: str | None = None  # the ID of the model that opened it


@dataclass(frozen=True)
class Result:
    """The result for one frame. `score` is 1 at the model's threshold, and None if unscored."""

    status: Status
    score: float | None = None
    heatmap: FloatArray | None = field(default=None, repr=False, compare=False)  # 1 at threshold
    box: Box | None = None  # bounds the most anomalous region of an `ood` frame
    events: tuple[Event, ...] = ()  # the events that this frame opened or closed
    source: str | None = None
    frame: int | None = None
    time_s: float | None = None
    latency_ms: float | None = field(default=None, compare=False)  # decoded frame to score
    error: str | None = None
    recomputed: float | None = field(default=None, compare=False)  # the fraction of patches
    # For a classifier: the most probable class and its probability.
    label: str | None = None
    confidence: float | None = None
    # For a live source.
    utc: datetime | None = None
    dropped: int | None = None  # frames dropped since the previous result
    age_ms: float | None = field(default=None, compare=False)  # since the frame arrived
    regions: tuple[Region, ...] = ()  # of an `ood` frame, highest score first
    model: str | None = field(default=None, compare=False)  # the model's ID
    adaptation: Adaptation | None = None  # if the stream corrected the frame
