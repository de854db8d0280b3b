"""Selection of a stream's correction, and of the reference image that it is relative to.

A correction has few parameters, and the model scores its output, so it learns no object. The
reference is renewed only by uncorrected frames that the model scored as normal, which bounds drift.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Mask, Pixels
from ood_edge.runtime.model.card import ModelCard
from ood_edge.runtime.preprocessing.resize import compute_crop_box
from ood_edge.runtime.results import Result
from ood_edge.runtime.streaming.event_tracker import STRONG_EVENT_SCORE
from ood_edge.runtime.streaming.heatmap import compute_background_level
from ood_edge.runtime.streaming.recovery.correction import Correction
from ood_edge.runtime.streaming.recovery.registration import (
    IDENTITY_WARP,
    compare_warps,
    estimate_warp,
    warp_to_reference,
)
from ood_edge.runtime.streaming.recovery.relighting import Relighting
from ood_edge.runtime.streaming.recovery.shift_search import search_shift
from ood_edge.runtime.streaming.scene_change import (
    BRIGHTNESS_OFFSET,
    LOW_RECOMPUTED_FRACTION,
    TILE_CORRELATION_THRESHOLD,
    compute_edge_tiles,
    compute_lighting_descriptor,
    correlate_tiles,
    has_structure,
    is_anomalous_everywhere,
    is_lighting_unlearned,
)

_CHECK_INTERVAL_S = 0.5
_RETRY_INTERVAL_S = 3.0  # a trial costs up to three passes
_SEARCH_INTERVAL_S = 10.0  # a search costs from 5 to about 30 passes
_ELEVATED_SCORE = 0.9
_MAX_STATIC_MEDIAN = 0.75  # only a view with traffic has a higher median score
# In unknown light: a gain restores no color, and relighting distorts the color of traffic.
_GAIN_TOLERANCE, _BUSY_RELIGHTING_TOLERANCE = 1.2, 1.1
_OBJECT_SCORE = 1.7  # no choice of correction explains this score
_MIN_SHIFT = 0.007  # as a fraction of the side; the augmentations cover a smaller one
# The camera has not moved if this fraction of the textured tiles correlate at least this well.
_UNMOVED_FRACTION, _UNMOVED_CORRELATION = 0.2, 0.9
_MIN_MATCHING_FRACTION = 0.5  # of the textured tiles, for a frame to be relit
_MILD_LIGHTING_FACTOR = 0.2  # of the margins beyond which lighting is unlearned
_LIGHTING_TRIAL_STEPS = 0.12, 0.4  # a change of each descriptor that warrants another trial
_SCORE_TRIAL_STEP = 0.4  # so does this drop of the score: an object no longer hides the light
_GAIN_RANGE = 1 / 8, 16
_MAX_GAIN_RESIDUAL = 4  # in gray levels; above it, the light changed by more than a gain
_BACKGROUND_TOLERANCE = 1.05
_MAX_REFERENCE_AGE_S = 60.0


@dataclass(frozen=True)
class Trial:
    """A frame under one correction."""

    correction: Correction
    image: Pixels
    result: Result

    @property
    def background_level(self) -> float:
        """The typical patch's score, which an anomaly affects less than a wrong correction does."""
        heatmap = self.result.heatmap
        return self.score if heatmap is None else compute_background_level(heatmap)

    @property
    def score(self) -> float:
        """The frame's score, or infinity if it has none."""
        return math.inf if self.result.score is None else self.result.score


class ViewRecovery:
    """Keeps a fixed view's frames in the geometry and the light that the model knows."""

    def __init__(self, card: ModelCard, reference: Pixels | None = None) -> None:
        self.correction = Correction()
        self.reference = reference
        self._reference_tiles = None if reference is None else compute_edge_tiles(reference)
        self._reference_s, self._reference_score = -math.inf, 0.0
        self._lighting_ranges = np.array([mode.lighting_range for mode in card.lighting_modes])
        # In 16-bit data, as from a thermal camera, a change of level may be the anomaly.
        self._may_change_light = card.resize.white is None
        self._is_busy = any(mode.median_score > _MAX_STATIC_MEDIAN for mode in card.lighting_modes)
        crop = compute_crop_box(card.resize, *card.scene.frame_size)
        self._pixel_aspect = crop.width / card.resize.width / (crop.height / card.resize.height)
        self._is_positional = any(head.is_positional for head in card.heads)
        self._check_s = self._light_trial_s = self._rejected_warp_s = self._search_s = -math.inf
        self._trial_lighting: FloatArray = np.zeros(2)
        self._previous_score = self._trial_score = 0.0

    def score_frame(
        self,
        image: Pixels,
        time_s: float,
        ignored: Mask | None,
        score_image: Callable[[Pixels, bool], Result],
    ) -> Trial:
        """Score `image` under the current correction, or under a better one, which is then kept.

        Args:
            image: The preprocessed frame.
            time_s: Its time.
            ignored: The pixels to replace with the reference's, so that they affect no patch.
            score_image: Scores an image. Its second argument says whether to reuse patches.
        """

        def run_trial(correction: Correction, reuses_patches: bool = False) -> Trial:
            corrected = correction.apply(image, self.reference, ignored)
            result = correction.adjust_result(score_image(corrected, reuses_patches), image)
            return Trial(correction, corrected, result)

        trial = run_trial(self.correction, True)
        previous_score, self._previous_score = self._previous_score, trial.score
        is_check_due = (
            time_s - self._check_s >= _CHECK_INTERVAL_S
            or (trial.result.recomputed or 0) >= LOW_RECOMPUTED_FRACTION
            or previous_score <= _ELEVATED_SCORE < trial.score
        )
        if is_check_due and trial.result.score is not None:
            self._check_s = time_s
            trial = self._select_correction(image, time_s, trial, run_trial)
            if self.reference is None and trial.score > 1 and self._is_search_due(time_s):
                trial = self._search_shift(image, time_s, trial, run_trial)
            self.correction = trial.correction
            if self.correction.is_identity and trial.score <= 1:
                self._update_reference(trial, time_s)
        return trial

    def _select_correction(
        self, image: Pixels, time_s: float, current: Trial, run_trial: Callable[[Correction], Trial]
    ) -> Trial:
        correction, warp = current.correction, current.correction.warp
        if time_s - self._rejected_warp_s >= _RETRY_INTERVAL_S:
            warp = self._estimate_warp(image, warp)
        best = current
        if warp is not correction.warp:
            best = run_trial(replace(correction, warp=warp))
        if self._may_change_light and self._is_light_trial_due(image, best, time_s):
            best = self._select_light(image, best, run_trial)
            self._trial_score = best.score
        # Interpolation raises every patch a little, which is accepted only in a normal frame.
        tolerance = _BACKGROUND_TOLERANCE if best.score <= 1 or warp is None else 1
        if (
            warp is not correction.warp
            and best.background_level > tolerance * current.background_level
        ):
            self._rejected_warp_s = time_s
            return current
        return best

    def _is_search_due(self, time_s: float) -> bool:
        return self._is_positional and time_s - self._search_s >= _SEARCH_INTERVAL_S

    def _search_shift(
        self, image: Pixels, time_s: float, current: Trial, run_trial: Callable[[Correction], Trial]
    ) -> Trial:
        """For a stream that begins shifted. A shift that makes it normal yields the reference."""

        def compute_cost(warp: FloatArray) -> float:
            heatmap = run_trial(replace(current.correction, warp=warp)).result.heatmap
            return math.inf if heatmap is None else float(heatmap[1:-1, 1:-1].mean())

        self._search_s = time_s
        if (warp := search_shift(compute_cost, (image.shape[1], image.shape[0]))) is None:
            return current
        trial = run_trial(replace(current.correction, warp=warp))
        if trial.score > 1:
            return current
        self._update_reference(trial, time_s)
        return trial

    def _estimate_warp(self, image: Pixels, warp: FloatArray | None) -> FloatArray | None:
        """Return a new warp if the camera has moved, and otherwise `warp`."""
        if self.reference is None:
            return warp
        if (
            self._correlate(Correction(warp), image) > _UNMOVED_CORRELATION
        ).mean() >= _UNMOVED_FRACTION:
            return warp
        estimate = estimate_warp(self.reference, image, self._pixel_aspect)
        if estimate is not None and compare_warps(estimate, IDENTITY_WARP, image) < _MIN_SHIFT:
            return None
        if estimate is None or (
            warp is not None and compare_warps(estimate, warp, image) < _MIN_SHIFT
        ):
            return warp
        is_matching = self._correlate(Correction(estimate), image) > TILE_CORRELATION_THRESHOLD
        return estimate if is_matching.mean() >= _UNMOVED_FRACTION else warp  # or chance inliers

    def _is_light_trial_due(self, image: Pixels, trial: Trial, time_s: float) -> bool:
        changes_light, is_elevated = trial.correction.changes_light, trial.score > _ELEVATED_SCORE
        lighting = compute_lighting_descriptor(image)
        is_outside = is_lighting_unlearned(lighting, self._lighting_ranges, _MILD_LIGHTING_FACTOR)
        if changes_light:
            is_needed = (
                is_elevated
                or not is_outside
                or (not trial.correction.is_provisional and self._is_unlearned(trial))
            )
        else:
            is_needed = (is_outside and (is_elevated or self._is_unlearned(trial))) or (
                trial.score > 1 and is_anomalous_everywhere(trial.result)
            )
        has_changed = (abs(lighting - self._trial_lighting) > _LIGHTING_TRIAL_STEPS).any()
        has_changed |= trial.score < self._trial_score - _SCORE_TRIAL_STEP
        may_be_outdated = (
            is_outside or changes_light
        ) and _ELEVATED_SCORE < trial.score < _OBJECT_SCORE
        interval_s = _CHECK_INTERVAL_S if may_be_outdated else _RETRY_INTERVAL_S
        if not (is_needed and (has_changed or time_s - self._light_trial_s >= interval_s)):
            return False
        self._trial_lighting, self._light_trial_s = lighting, time_s
        return True

    def _select_light(
        self, image: Pixels, current: Trial, run_trial: Callable[[Correction], Trial]
    ) -> Trial:
        """Return the least correction of the light that makes the background normal."""
        plain, lighting = Correction(current.correction.warp), self._trial_lighting
        is_outside = is_lighting_unlearned(lighting, self._lighting_ranges, _MILD_LIGHTING_FACTOR)
        gained = replace(plain, gain=self._estimate_gain(lighting)) if is_outside else plain
        is_recognized = self._is_recognized(gained, image)
        if is_outside and not is_recognized:  # a covered lens, or a large object
            return current
        if is_lighting_unlearned(lighting, self._lighting_ranges):
            return self._select_unknown_light(image, current, gained, run_trial)

        best = run_trial(plain) if current.correction.changes_light else current
        if is_outside and best.score > _ELEVATED_SCORE:
            best = min(best, run_trial(gained), key=lambda trial: trial.background_level)
        if best.score <= 1 or self.reference is None or not is_recognized:
            return best
        if is_anomalous_everywhere(best.result) or current.correction.relighting:
            relit = run_trial(self._fit_relighting(plain, image))
            return min(best, relit, key=lambda trial: trial.background_level)
        if is_outside and _compare_light(best.image, self.reference) > _MAX_GAIN_RESIDUAL:
            relit = run_trial(self._fit_relighting(plain, image))
            return relit if relit.score <= 1 else best  # otherwise the light was not the cause
        return best

    def _select_unknown_light(
        self,
        image: Pixels,
        current: Trial,
        gained: Correction,
        run_trial: Callable[[Correction], Trial],
    ) -> Trial:
        """Choose between relighting, which distorts normal traffic, and the gain alone."""
        gained = replace(gained, is_provisional=True, tolerance=_GAIN_TOLERANCE)
        if self.reference is None:
            trial = run_trial(gained)
            return current if is_anomalous_everywhere(trial.result) else trial
        relighting = partial(self._fit_relighting, Correction(gained.warp), image)
        if current.correction.is_provisional and current.score >= _OBJECT_SCORE:
            return run_trial(relighting() if current.correction.relighting else gained)
        relit = run_trial(relighting())
        if relit.score <= _ELEVATED_SCORE or not self._is_busy:
            return relit
        trial = run_trial(gained)
        return trial if trial.score < min(relit.score, STRONG_EVENT_SCORE) else relit

    def _fit_relighting(self, correction: Correction, image: Pixels) -> Correction:
        assert self.reference is not None
        aligned = image if correction.warp is None else warp_to_reference(image, correction.warp)
        relighting = Relighting.fit(aligned, self.reference)
        tolerance = _BUSY_RELIGHTING_TOLERANCE if self._is_busy else 1
        return replace(correction, relighting=relighting, is_provisional=True, tolerance=tolerance)

    def _estimate_gain(self, lighting: FloatArray) -> float:
        """Return the gain that takes `lighting` to the brightness of the nearest lighting mode."""
        means = self._lighting_ranges[:, 1]
        target = means[np.linalg.norm(means - lighting, axis=1).argmin()]
        expected, actual = np.maximum(np.exp([target[0], lighting[0]]) - BRIGHTNESS_OFFSET, 1)
        return float(np.clip(expected / actual, *_GAIN_RANGE))

    def _is_unlearned(self, trial: Trial) -> bool:
        return is_lighting_unlearned(
            compute_lighting_descriptor(trial.image), self._lighting_ranges
        )

    def _is_recognized(self, correction: Correction, image: Pixels) -> bool:
        """Return whether the corrected `image` has structure, and mostly that of any reference."""
        if self.reference is None:
            return has_structure(correction.apply(image, None, None))
        is_matching = self._correlate(correction, image) > TILE_CORRELATION_THRESHOLD
        return has_structure(self.reference) and bool(is_matching.mean() >= _MIN_MATCHING_FRACTION)

    def _correlate(self, correction: Correction, image: Pixels) -> FloatArray:
        """Return the correlations of the reference's textured tiles, or 1 if it has none."""
        assert self._reference_tiles is not None
        tiles = compute_edge_tiles(correction.apply(image, None, None))
        correlations = correlate_tiles(self._reference_tiles, tiles)
        return correlations if len(correlations) else np.ones(1)

    def _update_reference(self, trial: Trial, time_s: float) -> None:
        """Replace the reference with a lower-scoring frame or, once old, a plainly normal one."""
        is_old = time_s - self._reference_s > _MAX_REFERENCE_AGE_S
        is_better = trial.score < self._reference_score or (
            is_old and trial.score <= _ELEVATED_SCORE
        )
        if (self.reference is None or is_better) and not self._is_unlearned(trial):
            self.reference, self._reference_tiles = (
                trial.image.copy(),
                compute_edge_tiles(trial.image),
            )
            self._reference_s, self._reference_score = time_s, trial.score


def _compare_light(image: Pixels, reference: Pixels) -> float:
    """Return the median difference of two images' block means, in gray levels."""
    blocks = (cv2.resize(x, (14, 14), interpolation=cv2.INTER_AREA) for x in (image, reference))
    return float(np.median(cv2.absdiff(*blocks).max(axis=2)))
