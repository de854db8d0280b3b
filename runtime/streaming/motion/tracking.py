"""Sparse optical flow: the steady velocities in each cell of a view.

Points are tracked only where pixels changed, so a static view costs almost nothing. A track counts
only if its velocity is steady, which rejects swinging limbs, ripples, insects and tracking errors.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, IntArray, Mask, Pixels
from ood_edge.runtime.model.file import MOTION_SHAPE

SIDE_PX = 224  # frames are tracked at this size, and speeds are in its pixels per second
MIN_STEP_S, MAX_STEP_S = 0.095, 0.3  # between tracked frames
WINDOW_S = 0.47  # a track spans the fewest steps that last this long
_MIN_STEP_COUNT = 2
_BLOCK_PX = 7  # at most one point is tracked in each block of this side
_MIN_DIFFERENCE = 5  # in gray levels
_MAX_CHANGED_BLOCKS = 300  # bounds the time of a frame
_MIN_MOVING_SPEED = 3.0
# A step's velocity may differ from the track's mean by this fraction of it for each step of the
# track, plus a constant. A short track is more often steady by chance.
_UNSTEADINESS_PER_STEP, _VELOCITY_TOLERANCE = 0.04, 1.0
_MIN_POINT_COUNT = 3  # a cell with fewer steady points gets that fraction of their speed
_ANGLES = np.linspace(0, 2 * np.pi, MOTION_SHAPE[2], endpoint=False)
DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)])


@dataclass(frozen=True)
class MotionField:
    """The motion in one frame."""

    speeds: FloatArray  # along each of DIRECTIONS, at least 0; shape MOTION_SHAPE
    point_speeds: FloatArray  # the mean speed of each cell's steady points, or 0 if it has none
    is_moving: Mask  # whether anything moves in each cell, steadily or not


class MotionTracker:
    """Keeps the last half second of a video at up to ten frames per second."""

    def __init__(self) -> None:
        self._history: deque[tuple[float, Callable[[], Pixels]]] = deque()  # newest first

    def add_frame(self, load_image: Callable[[], Pixels], time_s: float) -> bool:
        """Keep a frame, unless it is within MIN_STEP_S of the last one. Return whether it is kept.

        `load_image` returns RGB. It is called at most once, and only by `measure`.
        """
        history = self._history
        step_s = time_s - history[0][0] if history else np.inf
        if 0 <= step_s < MIN_STEP_S:
            return False
        if not 0 <= step_s <= MAX_STEP_S:
            history.clear()
        history.appendleft((time_s, cache(lambda: _convert_to_gray(load_image()))))
        while len(history) > _MIN_STEP_COUNT + 1 and time_s - history[-2][0] >= WINDOW_S:
            history.pop()
        return True

    @property
    def is_ready(self) -> bool:
        """Whether enough frames precede the newest kept one to measure its motion."""
        return len(self._history) > _MIN_STEP_COUNT

    def measure(self) -> MotionField | None:
        """Return the motion up to the newest kept frame, or None unless `is_ready`."""
        if not self.is_ready:
            return None
        times_s, loaders = zip(*self._history, strict=True)
        rows, columns, direction_count = MOTION_SHAPE
        speeds = np.zeros((rows * columns, direction_count), np.float32)
        point_speeds, counts = np.zeros((2, rows * columns), np.float32)
        is_moving = np.zeros(rows * columns, bool)
        points = _select_changed_points(loaders[0](), loaders[1]())
        if len(points):
            cells = (points * (columns, rows) // SIDE_PX).astype(int) @ (1, columns)
            moving, steady, velocities = _track_points(points, loaders, -np.diff(times_s))
            is_moving[cells[moving]] = True
            np.add.at(speeds, cells[steady], np.maximum(velocities @ DIRECTIONS, 0))
            np.add.at(point_speeds, cells[steady], np.hypot(*velocities.T))
            np.add.at(counts, cells[steady], 1)
        return MotionField(
            (speeds / np.maximum(counts, _MIN_POINT_COUNT)[:, None]).reshape(MOTION_SHAPE),
            (point_speeds / np.maximum(counts, 1)).reshape(rows, columns),
            is_moving.reshape(rows, columns),
        )


def _convert_to_gray(image: Pixels) -> Pixels:
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return np.asarray(cv2.resize(gray, (SIDE_PX, SIDE_PX), interpolation=cv2.INTER_AREA), np.uint8)


def _select_changed_points(gray: Pixels, previous: Pixels) -> FloatArray:
    """Return the most changed pixel (x, y) of each block that changed, shape (point_count, 2)."""
    difference = cv2.blur(cv2.absdiff(gray, previous), (3, 3))
    if difference.max() < _MIN_DIFFERENCE:
        return np.empty((0, 2), np.float32)
    count = SIDE_PX // _BLOCK_PX
    grid = np.asarray(difference, np.uint8).reshape(count, _BLOCK_PX, count, _BLOCK_PX)
    blocks: Pixels = grid.swapaxes(1, 2).reshape(count * count, -1)
    peaks = blocks.max(axis=1)
    indexes = np.argsort(~peaks, kind="stable")[:_MAX_CHANGED_BLOCKS]
    indexes = indexes[peaks[indexes] >= _MIN_DIFFERENCE]
    block_origins = _BLOCK_PX * np.stack(np.divmod(indexes, count))
    ys, xs = block_origins + np.divmod(blocks[indexes].argmax(axis=1), _BLOCK_PX)
    return np.stack([xs, ys], axis=1).astype(np.float32)


def _track_points(
    points: FloatArray, loaders: tuple[Callable[[], Pixels], ...], steps_s: FloatArray
) -> tuple[IntArray, IntArray, FloatArray]:
    """Track `points` back through the frames of `loaders`, by Lucas-Kanade.

    Returns:
        The indexes of the points that move, those of the steady ones, and the latter's velocities.
    """
    indexes = moving = np.arange(len(points))
    velocities = np.zeros((0, len(points), 2), np.float32)  # step, point, axis
    for step, step_s in enumerate(steps_s.tolist()):
        if not len(indexes):
            break
        earlier, is_found, _ = cv2.calcOpticalFlowPyrLK(
            loaders[step](),
            loaders[step + 1](),
            points,
            points - (velocities[-1] * step_s if step else 0),
            winSize=(_BLOCK_PX, _BLOCK_PX),
            maxLevel=0 if step else 2,
            criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03),
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        velocities = np.concatenate([velocities, [(points - earlier) / step_s]])
        mean = velocities.mean(axis=0)
        speeds, is_kept = np.hypot(*mean.T), is_found.ravel() > 0
        if step == 0:
            moving = indexes[is_kept & (speeds > _MIN_MOVING_SPEED)]
        tolerance = _UNSTEADINESS_PER_STEP * len(steps_s) * speeds + _VELOCITY_TOLERANCE
        is_kept &= np.hypot(*(velocities - mean).T).max(axis=1) <= tolerance
        indexes, velocities = indexes[is_kept], velocities[:, is_kept]
        points = np.asarray(earlier, np.float32)[is_kept]
    return moving, indexes, velocities.mean(axis=0)
