"""A camera's health, readable from other threads."""

import time
from collections import Counter
from dataclasses import replace
from typing import Literal, get_args

from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Adaptation, Event, EventKind, Result, Status

CameraState = Literal[
    "screening",
    "starting",
    "learning",
    "no_frames",
    "failed",
    "stream_lost",
    "frozen",
    "scene_changed",
]
MAX_SCORE_AGE_S = 5.0
_MAX_RECENT_EVENTS = 20


class CameraHealth:
    """A `Writer` that tracks a camera's state, alarm and counters.

    Its collections are replaced or keep a fixed set of keys, so readers need no lock.
    """

    def __init__(self, name: str, timeout_s: float) -> None:
        self.name = name
        self.failure: str | None = None  # the error that stopped the camera
        self.latest_scored: tuple[Result, PreprocessedFrame] | None = None
        self.recent_events: tuple[Event, ...] = ()  # newest first
        self.frame_counts: Counter[Status] = Counter(dict.fromkeys(get_args(Status), 0))
        self.event_counts: Counter[EventKind] = Counter(dict.fromkeys(get_args(EventKind), 0))
        self.dropped_count = 0
        self.failed_write_count = 0
        self._max_score_age_s = max(MAX_SCORE_AGE_S, timeout_s)
        self.alarm = False  # set by an `ood` event, and cleared only by a scored frame
        self._open_kinds_by_id: dict[int, EventKind] = {}
        self._last_scored_s: float | None = None
        self._is_learning = False

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Update the counters, recent events and alarm from `result`."""
        self.frame_counts[result.status] += 1
        self.dropped_count += result.dropped or 0
        self._is_learning |= result.status == "learning"
        if result.score is not None and preprocessed is not None:
            self.latest_scored, self._last_scored_s = (result, preprocessed), time.monotonic()
        for event in result.events:
            other_kinds = {
                event_id: kind
                for event_id, kind in self._open_kinds_by_id.items()
                if event_id != event.id
            }
            self._open_kinds_by_id = other_kinds | (
                {event.id: event.kind} if event.end is None else {}
            )
            self.event_counts[event.kind] += event.end is None
            other_events = [other for other in self.recent_events if other.id != event.id]
            events = sorted(
                [replace(event, snapshot=None), *other_events], key=lambda item: -item.id
            )
            self.recent_events = tuple(events[:_MAX_RECENT_EVENTS])
        self.alarm = "ood" in self._open_kinds_by_id.values() or (
            self.alarm and result.score is None
        )

    def close(self) -> None:
        """Do nothing: there is no resource to release."""

    @property
    def adaptation(self) -> Adaptation | None:
        """The correction of the latest scored frame, if it had one."""
        return self.latest_scored[0].adaptation if self.latest_scored else None

    @property
    def state(self) -> CameraState:
        """The current state. Only `screening` is healthy."""
        if self.failure is not None:
            return "failed"
        for kind in self._open_kinds_by_id.values():
            if kind != "ood":
                return kind
        if self._last_scored_s is None:
            return "learning" if self._is_learning else "starting"
        score_age_s = time.monotonic() - self._last_scored_s
        return "screening" if score_age_s < self._max_score_age_s else "no_frames"
