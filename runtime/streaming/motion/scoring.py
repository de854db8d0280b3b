"""Scoring of a stream's motion against a model's limits."""

from dataclasses import dataclass

import numpy as np

from ood_edge.runtime.arrays import Arrays, FloatArray, Mask, Pixels
from ood_edge.runtime.model.card import MotionCard
from ood_edge.runtime.model.file import MOTION_KEYS, ModelFile
from ood_edge.runtime.preprocessing.regions import compute_coverage
from ood_edge.runtime.streaming.heatmap import compute_power_mean, dilate_mask
from ood_edge.runtime.streaming.motion.tracking import MotionField, MotionTracker

_SMOOTHING = 0.5  # the weight of the newest measurement in the moving average
_SKIP_SCORE = 0.88  # below it, only every second frame is measured: the tracks overlap anyway
_MAX_IDLE_RATIO = 3.0
_MIN_STOPPED_FRACTION = 0.3  # of the cells that have an idle limit: one belt of three


@dataclass(frozen=True)
class MotionModel:
    """The parameters of the motion head. A limit of infinity excludes its cell."""

    threshold: float  # of the power mean of `compute_speed_ratios`
    power: float  # the score is (that mean / threshold) ** power
    speed_limits: FloatArray  # shape MOTION_SHAPE
    idle_limits_s: FloatArray  # for how long each cell of a conveyor may be static

    @classmethod
    def from_file(cls, file: ModelFile) -> "MotionModel | None":
        """Return the motion head of `file`, if it has one."""
        if file.card.motion is None:
            return None
        limits = (file.statistics[key] for key in MOTION_KEYS)
        return cls(file.card.motion.threshold, file.card.motion.power, *limits)

    def build_card(self) -> MotionCard:
        """Build the head's entry in the model card."""
        return MotionCard(self.threshold, self.power, bool(np.isfinite(self.idle_limits_s).any()))

    def pack(self) -> Arrays:
        """Return the arrays for a model file."""
        limits = self.speed_limits, self.idle_limits_s
        return {k: v.astype(np.float32) for k, v in zip(MOTION_KEYS, limits, strict=True)}


def compute_speed_ratios(speeds: FloatArray, limits: FloatArray) -> FloatArray:
    """Return each cell's largest ratio of speed to limit, over the directions."""
    return np.asarray((speeds / limits).max(axis=-1))


class MotionScorer:
    """One stream's motion state."""

    def __init__(self, model: MotionModel) -> None:
        self._model = model
        self._tracker = MotionTracker()
        self._ratios: FloatArray = np.zeros(model.idle_limits_s.shape)
        self._mean_ratio: float | None = None
        self._last_moving_s: FloatArray | None = None
        self._heatmap: FloatArray | None = None
        self._skips_next = False

    def score(self, image: Pixels, time_s: float, ignored: Mask | None) -> FloatArray | None:
        """Return a heatmap whose power mean is the motion score, or None if nothing moves.

        Between tracked frames, the last heatmap is repeated. A cell with an `ignored` pixel is 0.
        """
        if not self._tracker.add_frame(image.copy().view, time_s):
            return self._heatmap
        if self._skips_next and self._tracker.is_ready:
            self._skips_next = False
            return self._heatmap
        if (field := self._tracker.measure()) is None:
            self._mean_ratio = self._last_moving_s = self._heatmap = None
            self._skips_next = False
            return None
        is_scored = np.ones(field.is_moving.shape, bool)
        if ignored is not None:
            is_scored = compute_coverage(ignored, is_scored.shape) == 0
        heatmaps = self._score_speeds(field, is_scored), self._score_stops(field, time_s, is_scored)
        self._heatmap = max(
            (heatmap for heatmap in heatmaps if heatmap is not None),
            key=compute_power_mean,
            default=None,
        )
        self._skips_next = self._heatmap is None or compute_power_mean(self._heatmap) < _SKIP_SCORE
        return self._heatmap

    def _score_speeds(self, field: MotionField, is_scored: Mask) -> FloatArray | None:
        ratios = compute_speed_ratios(field.speeds, self._model.speed_limits) * is_scored
        ratio = compute_power_mean(ratios)
        # The average starts low, since the first tracks are short and unreliable.
        previous = ratio / 2 if self._mean_ratio is None else self._mean_ratio
        self._mean_ratio = previous + _SMOOTHING * (ratio - previous)
        self._ratios += _SMOOTHING * (ratios - self._ratios)
        score = (self._mean_ratio / self._model.threshold) ** self._model.power
        return _scale_heatmap(self._ratios, score) if score > 0.1 else None

    def _score_stops(self, field: MotionField, time_s: float, is_scored: Mask) -> FloatArray | None:
        limits_s = np.where(dilate_mask(~is_scored, 1), np.inf, self._model.idle_limits_s)
        is_conveyor = np.isfinite(limits_s)
        if not is_conveyor.any():
            return None
        is_reset = dilate_mask(field.is_moving, 1) | (self._last_moving_s is None)
        last_moving_s = time_s if self._last_moving_s is None else self._last_moving_s
        self._last_moving_s = np.where(is_reset, time_s, last_moving_s)
        ratios = np.minimum((time_s - self._last_moving_s) / limits_s, _MAX_IDLE_RATIO)
        ratio = float(np.quantile(ratios[is_conveyor], 1 - _MIN_STOPPED_FRACTION))
        return _scale_heatmap(ratios, ratio**0.5) if ratio > 0 else None


def _scale_heatmap(cells: FloatArray, score: float) -> FloatArray:
    return np.asarray(cells * (score / compute_power_mean(cells)), np.float32)
