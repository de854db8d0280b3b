"""Tests of the event tracker on synthetic scores and heatmaps."""

from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ood_edge.runtime.results import Box
from ood_edge.runtime.settings import AlarmSettings
from ood_edge.runtime.streaming.event_tracker import EventTracker, ScoredFrame
from ood_edge.runtime.streaming.heatmap import compute_power_mean

RGB = np.zeros((1, 1, 3), np.uint8)


def create_heatmap(*positions):
    """Return a heatmap with a 3×3 anomaly at each (row, column) position."""
    heatmap = np.full((16, 16), 0.6)
    for row, column in positions:
        heatmap[row : row + 3, column : column + 3] = 3
    return heatmap


def track_events(frames, fps=10, **settings):
    """Return (frame index, event) pairs. Each frame is a score, a heatmap or "changed"."""
    tracker, emitted = EventTracker(count(1), None, 0.6, AlarmSettings(**settings)), []
    for index, frame in enumerate(frames):
        heatmap = frame if isinstance(frame, np.ndarray) else None
        is_scene_changed = isinstance(frame, str)
        score = 2 if is_scene_changed else frame if heatmap is None else compute_power_mean(heatmap)
        scored_frame = ScoredFrame(
            index / fps, score, heatmap, lambda: RGB, Box(0, 0, 160, 160), is_scene_changed
        )
        emitted += [(index, event) for event in tracker.update(scored_frame)]
    return emitted + [(len(frames), event) for event in tracker.close()]


def list_closed_events(frames, fps=10, **settings):
    events = [event for _, event in track_events(frames, fps, **settings) if event.end is not None]
    return sorted((event.start, event.end, event.kind) for event in events)


NORMAL_SCORES = [0.6] * 30


@pytest.mark.parametrize("fps", [1, 2, 10, 30])
def test_low_score_anomaly_of_one_second_opens_event(fps):
    assert len(list_closed_events(NORMAL_SCORES + [1.01] * fps + NORMAL_SCORES, fps)) == 1


def test_short_low_score_anomalies_open_no_event():
    assert list_closed_events((NORMAL_SCORES[:5] + [1.1] * 4) * 20) == []


@pytest.mark.parametrize("fps", [10, 25, 60])
@pytest.mark.parametrize("min_duration_s", [0.2, 3])
def test_event_needs_the_minimum_duration_at_any_frame_rate(fps, min_duration_s):
    required_count = round(min_duration_s * fps)
    for frame_count, event_count in ((required_count - 1, 0), (required_count, 1)):
        frames = NORMAL_SCORES + [3.0] * frame_count + NORMAL_SCORES
        assert len(list_closed_events(frames, fps, min_duration_s=min_duration_s)) == event_count


@pytest.mark.parametrize("score", [1.01, 3.0])
@pytest.mark.parametrize("index", [0, 1, 4])
def test_one_frame_of_a_slow_camera_opens_event(score, index):
    frames = [score if n == index else 0.6 for n in range(5)]
    assert list_closed_events(frames, fps=1 / 1024) == [(1024 * index, 1024 * index, "ood")]


def test_high_score_frame_opens_event_immediately_without_minimum_duration():
    frames = [*NORMAL_SCORES, 2.0, *NORMAL_SCORES]
    (frame_index, opened), _ = track_events(frames, fps=30, min_duration_s=0)
    assert (frame_index, opened.start, opened.end) == (30, 1.0, None)


def test_event_stays_open_through_score_dips():
    anomaly_scores = [1.6] * 10 + [0.7] * 10 + [1.6] * 5 + [0.95] * 40 + [1.6] * 5
    assert list_closed_events(NORMAL_SCORES + anomaly_scores + NORMAL_SCORES + anomaly_scores) == [
        (3.0, 9.9, "ood"),
        (13.0, 19.9, "ood"),
    ]


def test_stationary_anomaly_does_not_hide_later_anomalies():
    stationary_position = 11, 1
    moving_frames = [create_heatmap(stationary_position, (2, column)) for column in range(4, 14)]
    frames = (
        [create_heatmap()] * 10
        + [create_heatmap(stationary_position)] * 50
        + (moving_frames + [create_heatmap(stationary_position)] * 30) * 2
    )
    events = [
        event
        for _, event in track_events(frames + [create_heatmap()] * 30)
        if event.end is not None
    ]
    assert [(event.id, event.start, event.end, event.box) for event in events] == [
        (2, 6.0, 6.9, (40, 20, 30, 30)),
        (3, 10.0, 10.9, (40, 20, 30, 30)),
        (1, 1.0, 13.9, (10, 110, 30, 30)),
    ]


def test_stationary_anomaly_that_moves_again_is_one_event():
    moving_frames = [create_heatmap((6, column)) for column in range(2, 14) for _ in range(2)]
    assert list_closed_events(
        [create_heatmap((6, 2))] * 80 + moving_frames + [create_heatmap()] * 30
    ) == [(0, 10.3, "ood")]


def test_long_scene_change_is_one_scene_changed_event():
    frames = NORMAL_SCORES + (["changed"] * 40 + [0.6] * 5) * 3 + NORMAL_SCORES + [2.0] * 2
    assert list_closed_events(frames) == [(3.0, 15.9, "scene_changed"), (19.5, 19.6, "ood")]


def test_short_scene_change_is_ood_event():
    assert list_closed_events(NORMAL_SCORES + ["changed"] * 3 + NORMAL_SCORES) == [
        (3.0, 3.2, "ood")
    ]
    assert list_closed_events(NORMAL_SCORES + ["changed"] * 3) == [(3.0, 3.2, "ood")]


POSITIONS = st.lists(st.sampled_from([(0, 0), (1, 1), (10, 2), (5, 12)]), max_size=3)
RUNS = st.tuples(
    st.just("changed") | POSITIONS.map(lambda positions: create_heatmap(*positions)),
    st.integers(1, 45),
)


@pytest.mark.slow
@given(
    st.lists(st.floats(0.01, 3), max_size=200)
    | st.lists(RUNS, max_size=12).map(
        lambda runs: [frame for frame, length in runs for _ in range(length)]
    )
)
def test_events_open_and_close_once_and_cover_every_high_score_frame(frames):
    emitted = [event for _, event in track_events(frames, min_duration_s=0)]
    opened = [event for event in emitted if event.end is None]
    ended = sorted(
        (event for event in emitted if event.end is not None), key=lambda event: event.id
    )
    assert (
        [event.id for event in opened]
        == [event.id for event in ended]
        == list(range(1, len(opened) + 1))
    )
    assert all(
        event.start <= event.peak_time <= event.end and event.peak_score > 1 for event in ended
    )
    for index, frame in enumerate(frames):
        if isinstance(frame, str) or np.max(frame) >= 1.4:
            assert any(event.start <= index / 10 <= event.end + 1.6 for event in ended)
