"""Fitting and updating the motion head, which a stream runs beside the graph."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import cv2
import numpy as np

from ood_edge.calib.data.dataset import MIN_FRAMES, Sample
from ood_edge.calib.thresholds.calibration import compute_traffic_margin, estimate_threshold
from ood_edge.calib.thresholds.cross_validation import assign_time_folds
from ood_edge.runtime.arrays import FloatArray, Mask
from ood_edge.runtime.model.file import MOTION_SHAPE
from ood_edge.runtime.preprocessing.regions import compute_coverage
from ood_edge.runtime.streaming.heatmap import compute_power_mean, dilate_mask
from ood_edge.runtime.streaming.motion.scoring import MotionModel, compute_speed_ratios
from ood_edge.runtime.streaming.motion.tracking import DIRECTIONS

_MIN_SPEED = 2.0  # in pixels per second; a slower cell counts as static
_MIN_MOVING_FRAME_FRACTION = 0.05  # in a quieter view, whatever moves is anomalous in appearance
_SPEED_QUANTILE = 0.98  # of the moving cells in a neighborhood of 3×3
_PRIOR_COUNT = 30  # a neighborhood with this many observations has half of the whole view's limit
_MIN_DIRECTION_RATIO = 0.5  # an unseen direction's limit, relative to the cell's fastest
_SPEED_MARGIN = 4.0  # added to each limit, in pixels per second
_MIN_THRESHOLD = 0.57  # one cell at its limit
_MIN_MEDIAN_RATIO = 1.25  # so that a steady conveyor's speed has a tolerance
_CAUSE_RATIO = 0.8  # a cell caused an alarm if it exceeds its limit, or this much of the peak ratio
# The power puts the median frame at this score, near that of a busy view's appearance.
_MEDIAN_SCORE, _POWER_RANGE = 0.8, (0.15, 1)
# A conveyor's cell moves one way at one speed, often, and with short pauses.
_MAX_REVERSE_RATIO = 0.05
_MAX_SPEED_RATIO = 1.08
_MIN_DUTY_CYCLE = 0.3
_MAX_PAUSE_S, _MAX_PAUSE_FRACTION = 5.0, 1 / 8
_MIN_CONVEYOR_CELLS = 9
_MIN_IDLE_LIMIT_S, _IDLE_LIMIT_FACTOR = 1.0, 3.0


def fit_motion(
    samples: Sequence[Sample], pixel_mask: Mask | None, is_moving: bool, false_alarm_rate: float
) -> MotionModel | None:
    """Fit the motion head, or return None if `samples` show no motion to compare with.

    Args:
        samples: Normal frames, in order.
        pixel_mask: The scored pixels. A cell with any other pixel is excluded.
        is_moving: Whether most of the view moves. It then gets the head only if it moves one way,
            as a conveyor does that fills the view.
        false_alarm_rate: The model's.
    """
    samples, speeds = _collect_speeds(samples)
    is_ignored = np.zeros(MOTION_SHAPE[:2], bool)
    if pixel_mask is not None:
        is_ignored = compute_coverage(~pixel_mask, MOTION_SHAPE[:2]) > 0
        speeds[:, is_ignored] = 0
    moving_frame_count = (speeds > _MIN_SPEED).any(axis=(1, 2, 3)).sum()
    if moving_frame_count < max(MIN_FRAMES // 2, _MIN_MOVING_FRAME_FRACTION * len(samples)):
        return None
    idle_limits_s = _estimate_idle_limits(samples, speeds)
    if is_moving and not (np.isfinite(idle_limits_s).any() and _is_one_way(speeds.sum((0, 1, 2)))):
        return None

    recordings = [sample.recording for sample in samples]
    folds = np.array(list(assign_time_folds(range(len(samples)), recordings).values()))
    held_out = np.empty(len(samples))
    for fold in np.unique(folds):
        ratios = compute_speed_ratios(
            speeds[folds == fold], _estimate_speed_limits(speeds[folds != fold])
        )
        held_out[folds == fold] = list(map(compute_power_mean, ratios))
    threshold = max(
        estimate_threshold(held_out.clip(0.1 * _MIN_THRESHOLD), false_alarm_rate),
        _MIN_MEDIAN_RATIO * float(np.median(held_out)),
        _MIN_THRESHOLD,
    )
    # Squared, since speeds vary more than feature distances do.
    threshold *= compute_traffic_margin(float(_compute_steps_s(samples).sum())) ** 2
    speed_limits = _estimate_speed_limits(speeds)
    speed_limits[is_ignored] = idle_limits_s[is_ignored] = np.inf
    median_ratio = max(float(np.median(held_out)) / threshold, 1e-6)
    power = float(np.clip(np.log(_MEDIAN_SCORE) / np.log(median_ratio), *_POWER_RANGE))
    return MotionModel(threshold, power, speed_limits, idle_limits_s)


def extend_motion(model: MotionModel, samples: Sequence[Sample]) -> MotionModel:
    """Raise the limits of the cells and directions in which `samples` would alarm."""
    samples, speeds = _collect_speeds(samples)
    if not samples:
        return model
    limits, threshold = model.speed_limits, model.threshold
    ratios = compute_speed_ratios(speeds, limits)
    is_alarming = np.array([compute_power_mean(cells) > threshold for cells in ratios])
    min_ratios = np.minimum(_CAUSE_RATIO * ratios.max(axis=(1, 2), keepdims=True), 1)
    alarming = (speeds * (ratios >= min_ratios)[..., None])[is_alarming]
    required = _MIN_MEDIAN_RATIO * alarming.max(axis=0, initial=0) / threshold
    pauses_s = _measure_longest_pauses(samples)
    is_stopped = pauses_s > model.idle_limits_s
    return replace(
        model,
        speed_limits=np.maximum(limits, required),
        idle_limits_s=np.where(is_stopped, _IDLE_LIMIT_FACTOR * pauses_s, model.idle_limits_s),
    )


def _collect_speeds(samples: Sequence[Sample]) -> tuple[list[Sample], FloatArray]:
    """Return the samples whose motion was measured, and their speeds."""
    speeds = np.array([s.motion.speeds for s in samples if s.motion], np.float32)
    return [sample for sample in samples if sample.motion], speeds.reshape(-1, *MOTION_SHAPE)


def _estimate_speed_limits(speeds: FloatArray) -> FloatArray:
    """Return a limit for each cell and direction, from `speeds` of shape (N, *MOTION_SHAPE)."""
    frames, rows, columns = np.nonzero(speeds.max(axis=-1) > _MIN_SPEED)
    observations, limits = speeds[frames, rows, columns], np.zeros(MOTION_SHAPE)
    if len(observations):
        # Traffic may appear anywhere, so a cell with little also gets the whole view's limit.
        limits[:] = prior = np.quantile(observations, _SPEED_QUANTILE, axis=0)
        for row, column in product(*map(range, MOTION_SHAPE[:2])):
            nearby = observations[(abs(rows - row) <= 1) & (abs(columns - column) <= 1)]
            if len(nearby):
                local = np.quantile(nearby, _SPEED_QUANTILE, axis=0)
                limits[row, column] += len(nearby) / (len(nearby) + _PRIOR_COUNT) * (local - prior)
    limits = np.maximum(limits, _MIN_DIRECTION_RATIO * limits.max(axis=-1, keepdims=True))
    return np.asarray(limits + _SPEED_MARGIN)


def _estimate_idle_limits(samples: Sequence[Sample], speeds: FloatArray) -> FloatArray:
    """Return the idle limit of each cell of a conveyor, and infinity for the other cells."""
    pauses_s = _measure_longest_pauses(samples)
    duration_s = float(_compute_steps_s(samples).sum())
    is_active = [dilate_mask(cells, 1) for cells in speeds.max(axis=-1) > _MIN_SPEED]
    is_conveyor = (
        _is_one_way(np.asarray(cv2.blur(speeds.mean(axis=0), (3, 3)), np.float32))
        & (np.mean(is_active, axis=0) >= _MIN_DUTY_CYCLE)
        & _has_constant_speed(samples)
        & (pauses_s <= min(_MAX_PAUSE_S, _MAX_PAUSE_FRACTION * duration_s))
    )
    is_conveyor &= is_conveyor.sum() >= _MIN_CONVEYOR_CELLS
    limits_s = np.maximum(_IDLE_LIMIT_FACTOR * pauses_s, _MIN_IDLE_LIMIT_S)
    return np.where(is_conveyor, limits_s, np.inf)


def _has_constant_speed(samples: Sequence[Sample]) -> Mask:
    """Return the cells through which everything moves at one speed, as people never do."""
    point_speeds = np.array([sample.motion.point_speeds for sample in samples if sample.motion])
    is_constant = np.zeros(MOTION_SHAPE[:2], bool)
    for cell in np.ndindex(is_constant.shape):
        history = point_speeds[(slice(None), *cell)]
        if (history > _MIN_SPEED).sum() >= MIN_FRAMES // 2:
            low, high = np.quantile(history[history > _MIN_SPEED], [0.2, 0.8])
            is_constant[cell] = high <= _MAX_SPEED_RATIO * low
    return is_constant


def _is_one_way(speeds: FloatArray) -> Mask:
    """Return whether mean `speeds` (..., directions) have nearly nothing opposite their peak."""
    opposite = (speeds.argmax(axis=-1, keepdims=True) + DIRECTIONS.shape[1] // 2) % speeds.shape[-1]
    reverse = np.take_along_axis(speeds, opposite, -1)[..., 0]
    return np.asarray(reverse < _MAX_REVERSE_RATIO * speeds.max(axis=-1))


def _measure_longest_pauses(samples: Sequence[Sample]) -> FloatArray:
    """Return, for each cell, the longest time in which no sample had motion in or next to it."""
    longest_s, current_s = np.zeros((2, *MOTION_SHAPE[:2]))
    for sample, step_s in zip(samples, _compute_steps_s(samples), strict=True):
        assert sample.motion is not None
        current_s = np.where(dilate_mask(sample.motion.is_moving, 1), 0, current_s + step_s)
        longest_s = np.maximum(longest_s, current_s)
    return np.asarray(longest_s)


def _compute_steps_s(samples: Sequence[Sample]) -> FloatArray:
    """Return the time since the previous sample, or 0 at the start of a recording."""
    times_s = np.array([sample.elapsed_s for sample in samples])
    is_first = np.diff([sample.recording for sample in samples], prepend=-1) != 0
    return np.where(is_first, 0, np.diff(times_s, prepend=0))
