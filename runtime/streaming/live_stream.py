"""Scoring of a live source, with its outages reported as events."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from itertools import count

from ood_edge.runtime.arrays import Pixels
from ood_edge.runtime.errors import OptionError, SourceError
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame, SourceFrame
from ood_edge.runtime.results import Event, Result
from ood_edge.runtime.settings import AlarmSettings
from ood_edge.runtime.sources.frame import Frame
from ood_edge.runtime.sources.live.reader import LiveReader
from ood_edge.runtime.sources.live.source import LiveSource
from ood_edge.runtime.streaming.frame_scorer import Scorer
from ood_edge.runtime.streaming.outage_tracker import OutageTracker
from ood_edge.runtime.streaming.stream import Stream, allows_decoder_resize, create_verdict_rule
from ood_edge.runtime.times import TimeRange


class LiveStream:
    """Scores a live source. Until `set_scorer`, valid frames go to `on_learning_frame`."""

    def __init__(
        self,
        source: LiveSource,
        event_ids: Iterator[int],
        on_learning_frame: Callable[[Frame], None] | None = None,
    ) -> None:
        self.reader = LiveReader(source)
        self.scoring_since_s: float | None = None  # set while the backend scores a frame
        self._name, self._event_ids = source.name, event_ids
        self._on_learning_frame = on_learning_frame
        self.stream: Stream | None = None
        self._outage_tracker = OutageTracker(event_ids, source.name, self._close_stream)
        self._model_id: str | None = None
        self._reported_dropped_count = 0
        self._start_utc_by_id: dict[int, datetime] = {}

    def set_scorer(
        self, scorer: Scorer, exact: bool, settings: AlarmSettings, reference: Pixels | None = None
    ) -> None:
        """Score later frames with `scorer`. The arguments are those of `Stream`.

        A later call keeps the open events, and ignores `reference`.

        Raises:
            OptionError: If `scorer` or `settings` does not suit the camera. Nothing then changes.
        """
        if self.stream is None:
            rule = create_verdict_rule(scorer, settings)
            self.stream = Stream(
                scorer, self._name, self._event_ids, exact=exact, rule=rule, reference=reference
            )
        else:
            self.stream.reconfigure(scorer, settings)
        self._model_id = scorer.model_id
        self._resize = scorer.card.resize
        self._use_decoder_resize = allows_decoder_resize(scorer.card, exact)

    def process_next_frame(
        self, is_last: bool = False
    ) -> tuple[Result, PreprocessedFrame | None] | None:
        """Process the newest frame or outage.

        Args:
            is_last: Whether to also close every open event.

        Returns:
            The result and the preprocessed frame, if there is one. None if there was neither a
            frame nor an event within the reader's short timeout.
        """
        frame = self.reader.read_latest()
        events = self._outage_tracker.update(
            self.reader.outage, frame.time_s or 0 if frame else self.reader.now_s
        )
        result, preprocessed = (None, None) if frame is None else self._process_frame(frame)
        events += result.events if result else ()
        if is_last:
            events += self._outage_tracker.close(self.reader.now_s)
        if result is None:
            if not events:
                return None
            outage = self.reader.outage
            error = outage.message if outage else f"{self._name} was stopped between two frames."
            result = Result("error", source=self._name, time_s=self.reader.now_s, error=error)
        dropped_count = self.reader.dropped_count - self._reported_dropped_count
        self._reported_dropped_count = self.reader.dropped_count
        time_s = result.time_s or 0
        return replace(
            result,
            events=tuple(map(self._add_utc_times, events)),
            utc=self._convert_to_utc(time_s),
            dropped=dropped_count,
            model=self._model_id,
            age_ms=1000 * (self.reader.now_s - time_s),
        ), preprocessed

    def _process_frame(self, frame: Frame) -> tuple[Result, PreprocessedFrame | None]:
        unscored_result = Result(
            "learning", source=self._name, frame=frame.index, time_s=frame.time_s
        )
        try:
            if frame.is_error:
                frame.load()
            if self.stream is None:
                assert self._on_learning_frame is not None
                self._on_learning_frame(frame)
                return unscored_result, None
            preprocessed = PreprocessedFrame.from_frame(
                frame, self._resize, self._use_decoder_resize
            )
        except SourceError as error:
            return replace(unscored_result, status="error", error=str(error)), None
        self.scoring_since_s = self.reader.now_s
        try:
            source_frame = SourceFrame(frame, preprocessed, is_last=False)
            return self.stream.push_source_frame(source_frame), preprocessed
        finally:
            self.scoring_since_s = None

    def _close_stream(self) -> tuple[Event, ...]:
        return self.stream.close() if self.stream else ()

    def _add_utc_times(self, event: Event) -> Event:
        """Return `event` with its UTC start and end times."""
        if event.end is None:
            self._start_utc_by_id[event.id] = self._convert_to_utc(event.start)
            return replace(event, start_utc=self._start_utc_by_id[event.id])
        return replace(
            event,
            start_utc=self._start_utc_by_id.pop(event.id),
            end_utc=self._convert_to_utc(event.end),
        )

    def _convert_to_utc(self, time_s: float) -> datetime:
        """Convert with the current clock: a Jetson boots with a wrong one and syncs later."""
        return datetime.now(timezone.utc) - timedelta(seconds=self.reader.now_s - time_s)


def scan_live(
    scorer: Scorer, source: str, time_range: TimeRange, exact: bool, settings: AlarmSettings
) -> Iterator[Result]:
    """Yield the results of the live `source` until `time_range.end_s`."""
    check_live_time_range(time_range)
    stream, is_last = LiveStream(LiveSource.parse(source), count(1)), False
    with closing(stream.reader):
        stream.set_scorer(scorer, exact, settings)
        while not is_last:
            is_last = stream.reader.now_s >= time_range.end_s
            if processed := stream.process_next_frame(is_last):
                yield processed[0]


def check_live_time_range(time_range: TimeRange) -> None:
    """Raise `OptionError` if `time_range` has a start, which a live source cannot seek to."""
    if time_range.start_s:
        raise OptionError("--start does not apply to a live camera, which cannot seek. Remove it.")
