"""Detection of an anomaly inside the learning window of `score`."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ood_edge.calib.data.dataset import MIN_FRAMES
from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.fit_context import FitContext
from ood_edge.runtime.arrays import FloatArray
from ood_edge.runtime.model.card import HeadCard
from ood_edge.runtime.streaming.event_tracker import HOLD_S, STRONG_EVENT_SCORE

_FALSE_ALARM_RATE = 0.01  # of the threshold that STRONG_EVENT_SCORE is relative to
_PADDING_S = 0.3  # a partly visible object, or its shadow, scores low
# Below this ratio of the largest deviation to the lower quartile, no frame is clearly anomalous.
_MIN_DEVIATION_RATIO = 1.3


def find_contaminated_frames(context: FitContext, heads: Sequence[HeadCard]) -> range | None:
    """Return the frame indexes of a clearly anomalous segment, if there is exactly one.

    The half of the frames nearest to the median cannot include an anomalous minority, so a model
    fitted on them is uncontaminated, and scores the rest. Recurring segments, such as parts on a
    conveyor belt, are normal.
    """
    deviations = _compute_deviations(context, heads[0].feature)
    if deviations.max() < _MIN_DEVIATION_RATIO * np.quantile(deviations, 0.25):
        return None
    inliers = sorted(map(int, np.argsort(deviations)[: len(deviations) // 2 + 1]))
    mode = context.fit_lighting_mode(heads, inliers)
    distances = [
        context.validator.compute_distances(head.build_graph(), context.frames)
        for head in mode.heads
    ]
    scores = mode.compute_scores(distances, _FALSE_ALARM_RATE)
    times = np.array([sample.time_s for sample in context.samples], float)

    above_threshold = np.flatnonzero(scores > 1)
    split_indexes = [
        n + 1 for n, (a, b) in enumerate(pairwise(times[above_threshold])) if b - a > HOLD_S
    ]
    segments = [
        segment
        for segment in np.split(above_threshold, split_indexes)
        if (scores[segment] > STRONG_EVENT_SCORE).any()
    ]
    if len(segments) != 1:
        return None
    start_s, end_s = times[segments[0][[0, -1]]]
    frames = range(*np.searchsorted(times, [start_s - _PADDING_S, end_s + _PADDING_S]))
    is_minority = len(segments[0]) < len(times) / 2
    return frames if is_minority and len(times) - len(frames) >= MIN_FRAMES // 2 else None


def _compute_deviations(context: FitContext, feature: str) -> FloatArray:
    """Return, for each frame, the RMS of its 8 largest patch distances to the per-patch median."""
    store = context.validator.store
    median = np.median(
        [store.get_rows(feature, [frame]) for frame in sample_uniformly(context.frames, 31)], axis=0
    )
    squared_distances = (
        ((store.get_rows(feature, [frame]) - median) ** 2).sum(axis=1) for frame in context.frames
    )
    return np.array([np.sqrt(np.sort(distances)[-8:].mean()) for distances in squared_distances])
