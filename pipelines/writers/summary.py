"""The statistics of a run, accumulated in constant memory."""

import math
import time
from collections import Counter, defaultdict

from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import EventHead, EventKind, Result, Status
from ood_edge.runtime.times import describe_duration

_BINS_PER_LOG_UNIT = 200  # logarithmic bins, which give latencies a resolution of 0.5%
_INTERRUPTION_MESSAGES: dict[EventKind, str] = {
    "scene_changed": "The whole view changed, so it was not screening for {}. If the new view is "
    "normal, add frames of it without anomalies: `ood-edge fit --update MODEL SOURCE`.",
    "frozen": "The image was frozen, so it was not screening for {}.",
    "stream_lost": "The stream was lost, so it was not screening for {}.",
}
_COMPENSATION_MESSAGES: dict[EventHead | None, str] = {
    "registration": "The camera moved. Its frames were registered to the earlier view and "
    "screened, except for what only one of the views shows. Move it back, or fit again.",
    "lighting": "The light changed to one that was never learned. Frames were screened against the "
    "view's known structure, with less sensitivity. If that light is normal, add frames of it "
    "without anomalies: `ood-edge fit --update MODEL SOURCE`.",
}


class Summary:
    """A writer that accumulates frame counts, event counts, latencies and warnings."""

    def __init__(self) -> None:
        self.status_counts: Counter[Status] = Counter()
        self.event_count = 0
        self.dropped_count = 0
        self.is_distributed = False  # if so, results arrive one whole file at a time
        self._start_s = time.perf_counter()
        self.backend = ""
        self.threshold = 1.0
        self.has_labels = False  # the model is a classifier
        self.is_complete = True  # False if the run was stopped before the end of its sources
        # Messages about what was not screened. The summary leads with them.
        self.notices: list[str] = []  # about learning windows
        self.skipped: list[str] = []  # about files
        # For each event kind except `ood`, the duration of each event by ID.
        self._unscreened_s: dict[EventKind, dict[int, float]] = defaultdict(dict)
        self._compensation_messages: dict[EventHead | None, str] = {}
        self._latency_histogram: Counter[int] = Counter()
        self._scoring_s = 0.0
        self._last_scored_s: float | None = None  # None if the previous frame was not scored

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Add `result` to the counts and to the latency histogram."""
        self.status_counts[result.status] += 1
        self.dropped_count += result.dropped or 0
        self.event_count += sum(event.end is None for event in result.events)
        for event in result.events:
            if event.head in _COMPENSATION_MESSAGES:
                self._compensation_messages[event.head] = _COMPENSATION_MESSAGES[event.head]
            elif event.kind != "ood":
                duration_s = (event.end or result.time_s or 0) - event.start
                self._unscreened_s[event.kind][event.id] = duration_s
        now = time.perf_counter()
        if result.latency_ms is not None:
            self._latency_histogram[round(math.log(result.latency_ms) * _BINS_PER_LOG_UNIT)] += 1
            self._scoring_s += (
                result.latency_ms / 1000
                if self._last_scored_s is None
                else now - self._last_scored_s
            )
        self._last_scored_s = None if result.latency_ms is None else now

    def restart_timing(self) -> None:
        """Exclude the time since the last result from the throughput."""
        self._last_scored_s = None

    def close(self) -> None:
        """Do nothing: a summary has no output of its own."""
        pass

    @property
    def scored_count(self) -> int:
        """The number of frames with the status "normal" or "ood"."""
        return self.status_counts["normal"] + self.status_counts["ood"]

    def format_counts(self) -> str:
        """Return one line with the frame and event counts."""
        status_counts = self.status_counts
        counts = f"{self.scored_count:,} scored, {status_counts['ood']:,} anomalous"
        if status_counts["learning"]:
            counts += f", {status_counts['learning']:,} learned from"
        if status_counts["error"]:
            counts += f", {status_counts['error']:,} unreadable"
        if self.dropped_count:
            counts += f", {self.dropped_count:,} dropped"
        stopped_notice = "" if self.is_complete else " Stopped early: the rest was not screened."
        return f"Frames: {counts}. Events: {self.event_count:,}.{stopped_notice}"

    def list_warnings(self) -> list[str]:
        """Return a message for each time range and each set of files that was not screened."""
        return (
            self.notices
            + self.skipped
            + list(self._compensation_messages.values())
            + [
                _INTERRUPTION_MESSAGES[kind].format(describe_duration(sum(durations_s.values())))
                for kind, durations_s in self._unscreened_s.items()
            ]
        )

    @property
    def frames_per_second(self) -> float:
        """The end-to-end throughput while scoring, including decoding."""
        return self.scored_count / (
            time.perf_counter() - self._start_s if self.is_distributed else self._scoring_s
        )

    def compute_latency_ms(self, quantile: float) -> float:
        """Return a `quantile`, in (0, 1], of the decoded-frame-to-score latency, or NaN if none."""
        remaining = quantile * self._latency_histogram.total()
        for bin_index, count in sorted(self._latency_histogram.items()):
            remaining -= count
            if remaining <= 0:
                return math.exp(bin_index / _BINS_PER_LOG_UNIT)
        return math.nan
