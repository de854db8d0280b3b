"""Conversion of scored frames to events."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ood_edge.runtime.arrays import FloatArray, Pixels
from ood_edge.runtime.results import Box, Event, EventHead, EventKind, Snapshot
from ood_edge.runtime.settings import DEFAULT_SETTINGS, AlarmSettings
from ood_edge.runtime.streaming.heatmap import compute_power_mean, find_peak_box
from ood_edge.runtime.streaming.stationary_region import StationaryRegionTracker
from ood_edge.runtime.times import GAP_STEP_RATIO, MIN_EVENT_DURATION_S

# From this score, an event needs only the minimum duration. Busy views reached 1.15 when normal.
STRONG_EVENT_SCORE = 1.4
HOLD_S = 1.5  # an event closes after this long without an anomalous frame
MAX_DIP_S = 0.3  # a shorter dip does not end a track that has no event yet
MIN_SCENE_CHANGE_S = 2.0  # a whole-view change must last this long to be `scene_changed`
# No event spans a gap in a recording: a time step longer than both MIN_GAP_S and GAP_STEP_RATIO
# times the previous step.
MIN_GAP_S = 10.0
_SAME_CHANGE_S = 1.0  # an event that starts this close to a change of view may be that change
MAX_STATIONARY_COUNT = 8
_EPSILON_S = 1e-6


@dataclass(frozen=True)
class ScoredFrame:
    """One frame's input to `EventTracker`."""

    time_s: float
    score: float  # divided by the threshold, as the heatmap is
    heatmap: FloatArray | None
    load: Callable[[], Pixels]  # returns the frame's RGB pixels
    area: Box  # the region of the frame that the heatmap covers
    is_scene_changed: bool = False
    head: EventHead = "appearance"  # the one that gave `score`
    model: str | None = None
    threshold: float = 1

    def replace_heatmap(self, heatmap: FloatArray) -> "ScoredFrame":
        """Return a copy with `heatmap` and the score computed from it."""
        return replace(self, score=compute_power_mean(heatmap), heatmap=heatmap)


class _Track:
    """An excursion above the threshold. It becomes an event if it is high or long enough."""

    def __init__(self, frame: ScoredFrame) -> None:
        self.event: Event | None = None  # as emitted when it opened
        self.start_s = self.last_anomalous_s = self.last_active_s = frame.time_s
        self.duration_s = 0.0
        self.peak = _copy_frame(frame)
        self.region: StationaryRegionTracker | None = None

    def add_anomalous_frame(self, frame: ScoredFrame, step_s: float) -> None:
        """Extend the track by an anomalous `frame` that counts for `step_s` seconds."""
        self.last_anomalous_s = self.last_active_s = frame.time_s
        self.duration_s += step_s
        if frame.score > self.peak.score:
            self.peak = _copy_frame(frame)


class EventTracker:
    """Tracks one moving anomaly at a time, plus any anomalies that have become stationary."""

    def __init__(
        self,
        event_ids: Iterator[int],
        source: str | None,
        median_score: float,
        settings: AlarmSettings = DEFAULT_SETTINGS,
    ) -> None:
        """Create a tracker. `median_score` is the median score of normal frames."""
        self._event_ids = event_ids
        self._source = source
        self.configure(median_score, settings)
        self._moving_track: _Track | None = None
        self._stationary_tracks: list[_Track] = []
        self._scene_track: _Track | None = None
        self._scene_end_s = 0.0  # the last frame of a changed scene
        self._previous_time_s: float | None = None
        self._last_step_s: float | None = None
        self._last_event: Event | None = None
        self._pending_events: list[Event] = []

    @property
    def is_scene_change_open(self) -> bool:
        """Whether a `scene_changed` event is open."""
        return self._scene_track is not None and self._scene_track.event is not None

    def configure(self, median_score: float, settings: AlarmSettings) -> None:
        """Apply to later frames. Open events stay open."""
        self._settings = settings
        # An open event stays open while the score is above this threshold.
        self.release_threshold = 1 - (1 - min(median_score / settings.threshold, 1)) / 4

    def update(self, frame: ScoredFrame) -> tuple[Event, ...]:
        """Return the events that `frame` opens or closes."""
        # A frame counts for the time since the previous one. The first counts for the next step.
        duration_s = 0.0
        if self._previous_time_s is not None:
            duration_s = step_s = frame.time_s - self._previous_time_s
            if self._last_step_s is None:
                self._count_first_frame(step_s)
            elif step_s > max(MIN_GAP_S, GAP_STEP_RATIO * self._last_step_s):
                self._end_all_tracks()
                duration_s = self._last_step_s
            self._last_step_s = step_s
        self._previous_time_s = frame.time_s
        self._update_scene_track(frame, duration_s)
        if self._scene_track is None:
            self._update_moving_track(self._update_stationary_tracks(frame, duration_s), duration_s)
        return self._flush_events()

    def report_change(
        self, frame: ScoredFrame, head: EventHead, time_s: float
    ) -> tuple[Event, ...]:
        """Open and close a `scene_changed` event at `time_s`, unless that change had an event."""
        last = self._last_event
        if last and (
            (last.head == "scene" and last.start <= time_s and self._scene_end_s >= time_s - HOLD_S)
            or (
                last.kind == "ood"
                and abs(last.start - time_s) <= _SAME_CHANGE_S
                and frame.score <= 1
            )
        ):
            return ()
        track = _Track(replace(frame, time_s=time_s))
        self._open_event(track, "scene_changed", head)
        self._close_event(track)
        return self._flush_events()

    def close(self) -> tuple[Event, ...]:
        """Close all open events and return them."""
        if self._last_step_s is None:  # a single frame has no known duration
            self._count_first_frame(self._settings.min_duration_s)
        self._end_all_tracks()
        return self._flush_events()

    def _count_first_frame(self, duration_s: float) -> None:
        for track in filter(None, [self._scene_track, self._moving_track]):
            track.duration_s += duration_s
        if self._moving_track:
            self._open_event_if_due(self._moving_track)

    def _end_all_tracks(self) -> None:
        self._end_scene_track()
        self._end_anomaly_tracks()

    def _update_scene_track(self, frame: ScoredFrame, step_s: float) -> None:
        scene = self._scene_track
        if frame.is_scene_changed:
            scene = self._scene_track = scene or _Track(frame)
            scene.add_anomalous_frame(frame, step_s)
            self._scene_end_s = frame.time_s
            if (
                scene.event is None
                and frame.time_s - scene.start_s >= MIN_SCENE_CHANGE_S - _EPSILON_S
            ):
                # An open event stays open, because there is no evidence that its cause is gone.
                if self._moving_track is not None and self._moving_track.event is None:
                    self._moving_track = None
                self._open_event(scene, "scene_changed", "scene")
        elif scene and frame.time_s - scene.last_anomalous_s > (HOLD_S if scene.event else 0):
            self._end_scene_track()

    def _end_scene_track(self) -> None:
        """End the scene track. One too short for `scene_changed` counts as an ordinary anomaly."""
        scene, self._scene_track = self._scene_track, None
        if scene is None:
            return
        if scene.event is not None:
            self._close_event(scene)
        elif scene.peak.score > 1:
            track = self._moving_track = self._moving_track or scene
            if track is not scene:
                track.add_anomalous_frame(scene.peak, scene.duration_s)
                track.last_anomalous_s = track.last_active_s = scene.last_anomalous_s
            self._open_event_if_due(track)

    def _update_stationary_tracks(self, frame: ScoredFrame, step_s: float) -> ScoredFrame:
        """Update the stationary tracks, and return `frame` with their regions masked."""
        for track in list(self._stationary_tracks):
            assert track.region is not None
            if (
                frame.score > self.release_threshold
                and frame.heatmap is not None
                and track.region.is_present(frame.heatmap)
            ):
                region_heatmap, residual_heatmap = track.region.split_heatmap(
                    frame.heatmap, include_connected=self._moving_track is None
                )
                track.add_anomalous_frame(frame.replace_heatmap(region_heatmap), step_s)
                frame = frame.replace_heatmap(residual_heatmap)
            elif self._moving_track is None:  # the object is moving again, or is gone
                self._stationary_tracks.remove(track)
                self._moving_track, track.region = track, None
            elif frame.time_s - track.last_anomalous_s > HOLD_S:
                self._stationary_tracks.remove(track)
                self._close_event(track)
        return frame

    def _update_moving_track(self, frame: ScoredFrame, step_s: float) -> None:
        track = self._moving_track
        if frame.score > 1:
            track = self._moving_track = track or _Track(frame)
            track.add_anomalous_frame(frame, step_s)
            self._open_event_if_due(track)
            self._update_region(track, frame)
        elif track is not None:
            if track.event is not None and frame.score > self.release_threshold:
                track.last_active_s = frame.time_s
            if (
                frame.time_s - track.last_active_s
                > (HOLD_S if track.event else MAX_DIP_S) + _EPSILON_S
            ):
                self._moving_track = None
                self._close_event(track)

    def _open_event_if_due(self, track: _Track) -> None:
        required_s = self._settings.min_duration_s
        if track.peak.score < STRONG_EVENT_SCORE:
            required_s = max(required_s, MIN_EVENT_DURATION_S)
        if track.event is None and track.duration_s >= required_s - _EPSILON_S:
            self._open_event(track, "ood", track.peak.head)

    def _update_region(self, track: _Track, frame: ScoredFrame) -> None:
        """Move `track` to the stationary tracks once its region has stopped moving."""
        if track.event is None or frame.heatmap is None or frame.heatmap.max() <= 1:
            return
        if track.region is None or not track.region.is_unmoved(frame.heatmap):
            track.region = StationaryRegionTracker(frame.heatmap, frame.time_s)
        elif (
            track.region.is_stationary(frame.time_s)
            and len(self._stationary_tracks) < MAX_STATIONARY_COUNT
        ):
            self._stationary_tracks.append(track)
            self._moving_track = None

    def _end_anomaly_tracks(self) -> None:
        for track in filter(None, [*self._stationary_tracks, self._moving_track]):
            self._close_event(track)
        self._stationary_tracks, self._moving_track = [], None

    def _open_event(self, track: _Track, kind: EventKind, head: EventHead) -> None:
        event = Event(next(self._event_ids), kind, self._source, track.start_s, *[None] * 4)
        self._last_event = replace(event, head=head, model=track.peak.model)
        track.event = self._add_peak(self._last_event, track.peak)
        self._pending_events.append(track.event)

    def _close_event(self, track: _Track) -> None:
        if track.event is not None:
            closed = replace(track.event, end=track.last_anomalous_s)
            self._pending_events.append(self._add_peak(closed, track.peak))

    def _add_peak(self, event: Event, peak: ScoredFrame) -> Event:
        box = None
        if event.kind == "ood" and peak.heatmap is not None:
            box = find_peak_box(peak.heatmap, peak.area)
        return replace(
            event,
            peak_score=peak.score * peak.threshold,
            peak_time=peak.time_s,
            box=box,
            snapshot=Snapshot(peak.load(), peak.heatmap, peak.area),
        )

    def _flush_events(self) -> tuple[Event, ...]:
        events, self._pending_events = tuple(self._pending_events), []
        return events


def _copy_frame(frame: ScoredFrame) -> ScoredFrame:
    """Copy the pixels, because a camera driver may write its next frame into the same array."""
    rgb = frame.load().copy()
    return replace(frame, load=lambda: rgb)
