"""Scoring of one source's frames in order, with event tracking."""

import math
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

from ood_edge.runtime.arrays import Pixels
from ood_edge.runtime.errors import OptionError, SourceError
from ood_edge.runtime.model.card import ModelCard
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame, SourceFrame, preprocess_files
from ood_edge.runtime.preprocessing.resize import describe_aspect_mismatch
from ood_edge.runtime.results import Event, Result
from ood_edge.runtime.settings import DEFAULT_SETTINGS, AlarmSettings
from ood_edge.runtime.streaming.event_tracker import EventTracker, ScoredFrame
from ood_edge.runtime.streaming.frame_scorer import FrameScorer, Scorer
from ood_edge.runtime.streaming.outage_tracker import OutageTracker
from ood_edge.runtime.streaming.verdict import VerdictRule
from ood_edge.runtime.times import TimeRange


class Stream:
    """Scores one camera's frames in order and tracks its open events. Calls are serialized."""

    def __init__(
        self,
        scorer: Scorer,
        source: str | None = None,
        ids: Iterator[int] | None = None,
        *,
        exact: bool = False,
        rule: VerdictRule | None = None,
        reference: Pixels | None = None,
    ) -> None:
        """`rule` has the alarm settings. `reference` is that of an earlier stream of the camera."""
        self._source, self._exact = source, exact
        rule = rule or create_verdict_rule(scorer, DEFAULT_SETTINGS)
        self._frame_scorer = FrameScorer(scorer, rule, exact, reference)
        ids = ids or count(1)
        self._event_tracker = EventTracker(ids, source, _get_median_score(scorer), rule.settings)
        self._outage_tracker = OutageTracker(ids, source, self.close)
        self._lock = threading.Lock()
        self._frame_indexes = count()
        self._previous_time_s = -math.inf
        self._frame_size: tuple[int, int] | None = None

    @property
    def reference(self) -> Pixels | None:
        """The resized normal frame that a fixed view is corrected to, once there is one."""
        recovery = self._frame_scorer.recovery
        return recovery.reference if recovery else None

    def reset_adaptation(self) -> None:
        """Discard the reference and any correction. The next normal frame is the new reference."""
        with self._lock:
            current = self._frame_scorer
            self._frame_scorer = FrameScorer(current.scorer, current.rule, self._exact, None)

    def reconfigure(self, scorer: Scorer, settings: AlarmSettings) -> None:
        """Score later frames with `scorer` and `settings`. Open events stay open.

        Raises:
            OptionError: If either does not suit the frames so far. Nothing is then changed.
        """
        with self._lock:
            rule = create_verdict_rule(scorer, settings)
            if self._frame_size is not None:
                rule.check_frame_size(self._frame_size)
                if mismatch := describe_aspect_mismatch(scorer.card, *self._frame_size):
                    raise OptionError(mismatch)
            if scorer.model_id == self._frame_scorer.scorer.model_id:
                self._frame_scorer.rule = rule
            else:
                self._frame_scorer = FrameScorer(scorer, rule, self._exact, self.reference)
            self._event_tracker.configure(_get_median_score(scorer), settings)

    def push(self, rgb: Pixels, time_s: float) -> Result:
        """Score the next frame.

        Args:
            rgb: The frame, uint8 with shape (height, width, 3).
            time_s: The frame's time in seconds, on any monotonic clock.

        Raises:
            OptionError: If `time_s` is not finite, or is less than the previous frame's.
        """
        with self._lock:
            if not (math.isfinite(time_s) and time_s >= self._previous_time_s):
                raise OptionError(
                    f"time_s must be finite and must not go back: got {time_s} after "
                    f"{self._previous_time_s}. Use a monotonic clock."
                )
            result = self._score_frame(self._frame_scorer.scorer.preprocess(rgb), time_s)
            self._previous_time_s = time_s
            return replace(
                result, source=self._source, frame=next(self._frame_indexes), time_s=time_s
            )

    def push_source_frame(self, source_frame: SourceFrame, learned_until_s: float = 0) -> Result:
        """Score a source's next frame. The last frame closes all open events.

        A frame before `learned_until_s` was used for the initial fit, and is not scored.
        """
        time_s = source_frame.frame.time_s
        events = self._outage_tracker.update(source_frame.frame.outage, time_s or 0)
        if isinstance(source_frame.preprocessed, SourceError):
            result = Result("error", error=str(source_frame.preprocessed))
        elif time_s is not None and time_s < learned_until_s:
            result = Result("learning")
        else:
            result = self._score_frame(source_frame.preprocessed, time_s)
            if result.error:
                result = replace(result, error=f"{self._source}: {result.error}")
        events += result.events + (
            self._outage_tracker.close(time_s or 0) if source_frame.is_last else ()
        )
        return replace(
            result,
            source=self._source,
            frame=source_frame.frame.index,
            time_s=time_s,
            events=events,
            model=self._frame_scorer.scorer.model_id,
        )

    def close(self) -> tuple[Event, ...]:
        """End the stream, and return the events that this closes."""
        with self._lock:
            return self._event_tracker.close()

    def _score_frame(self, preprocessed: PreprocessedFrame, time_s: float | None) -> Result:
        """Score a frame and update the events. A frame with no score opens or closes none."""
        if time_s is None:
            return self._frame_scorer.score_image(preprocessed)
        self._frame_size, tracker = preprocessed.size, self._event_tracker
        assessment = self._frame_scorer.assess(preprocessed, time_s, tracker.is_scene_change_open)
        result, threshold = assessment.result, self._frame_scorer.rule.settings.threshold
        if result.score is None:
            return result
        score, heatmap = result.score / threshold, result.heatmap
        if score > 1 and result.status == "normal" and heatmap is not None:  # under `min_area`
            score, heatmap = (
                tracker.release_threshold,
                heatmap * (tracker.release_threshold / score),
            )
        scored_frame = ScoredFrame(
            time_s,
            score,
            heatmap,
            preprocessed.load,
            preprocessed.area,
            assessment.is_scene_changed,
            assessment.head,
            result.model,
            threshold,
        )
        events = tracker.update(scored_frame)
        if assessment.compensated_change:
            events += tracker.report_change(scored_frame, *assessment.compensated_change)
        # The heads may score every patch as normal although the view is not the fitted one.
        is_changed = assessment.is_scene_changed or tracker.is_scene_change_open
        return replace(
            result,
            status="ood" if is_changed else result.status,
            score=assessment.stock_score or result.score,
            events=events,
        )


def create_verdict_rule(scorer: Scorer, settings: AlarmSettings) -> VerdictRule:
    """Bind `settings` to a model, or raise OptionError if it does not support them."""
    return VerdictRule(settings, scorer.card.resize, scorer.heatmap_shape)


def _get_median_score(scorer: Scorer) -> float:
    return max(mode.median_score for mode in scorer.card.lighting_modes)


def allows_decoder_resize(card: ModelCard, exact: bool) -> bool:
    """Return whether the decoder may resize frames instead of OpenCV.

    Only the heads of a `view` scene are fitted to be invariant to the different rounding.
    """
    return not exact and card.scene.name == "view" and bool(card.heads)


def scan_files(
    scorer: Scorer,
    files: Iterable[Path],
    time_range: TimeRange,
    ids: Iterator[int],
    exact: bool,
    settings: AlarmSettings,
    learned_until_s: float = 0,
    stop: threading.Event | None = None,
    ahead: bool = True,
) -> Generator[tuple[SourceFrame, Result], None, None]:
    """Score `files`, each in a separate stream, and yield every frame with its result.

    Args:
        scorer: The detector.
        files: Video or image files.
        time_range: The time range to score in each video.
        ids: The event ID sequence, shared by all files.
        exact: Whether to disable patch reuse and decoder resize.
        settings: The alarm settings.
        learned_until_s: Frames before this time get the status `learning` and no score.
        stop: Once it is set, the next frame is the last, and closes the open events.
        ahead: Whether to decode and preprocess on a background thread.
    """
    use_decoder_resize = allows_decoder_resize(scorer.card, exact)
    rule, stream = create_verdict_rule(scorer, settings), None
    with closing(
        preprocess_files(files, time_range, scorer.card.resize, use_decoder_resize, ahead)
    ) as frames:
        for source_frame in frames:
            is_image = source_frame.frame.time_s is None
            stream = stream or Stream(
                scorer, source_frame.frame.source, ids, exact=exact or is_image, rule=rule
            )
            is_stopped = stop is not None and stop.is_set()
            source_frame = replace(source_frame, is_last=True) if is_stopped else source_frame
            yield source_frame, stream.push_source_frame(source_frame, learned_until_s)
            if is_stopped:
                return
            if source_frame.is_last:
                stream = None
