"""The stages that score one stream's frames: correction, the graph, motion and the verdict."""

import time
from dataclasses import dataclass, replace
from typing import Protocol

import cv2
import numpy as np

from ood_edge.runtime.arrays import FloatArray, Pixels
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.model.card import ModelCard
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Box, EventHead, Result
from ood_edge.runtime.streaming.heatmap import compute_power_mean
from ood_edge.runtime.streaming.motion.scoring import MotionModel, MotionScorer
from ood_edge.runtime.streaming.patch_cache import PatchCache
from ood_edge.runtime.streaming.recovery.change_report import ChangeReporter
from ood_edge.runtime.streaming.recovery.correction import Correction
from ood_edge.runtime.streaming.recovery.registration import warp_heatmap
from ood_edge.runtime.streaming.recovery.view_recovery import Trial, ViewRecovery
from ood_edge.runtime.streaming.scene_change import SceneChangeDetector, is_anomalous_everywhere
from ood_edge.runtime.streaming.verdict import VerdictRule


class Scorer(Protocol):
    """The part of a detector's interface that a stream uses."""

    card: ModelCard
    model_id: str
    heatmap_shape: tuple[int, ...] | None
    motion: MotionModel | None

    def preprocess(self, rgb: Pixels) -> PreprocessedFrame: ...

    def run_graph(
        self, preprocessed: PreprocessedFrame, patch_cache: PatchCache | None = None
    ) -> Result: ...

    def create_patch_cache(self) -> PatchCache | None: ...


@dataclass(frozen=True)
class Assessment:
    """What the stages found in one frame of a video."""

    result: Result
    stock_score: float | None = None  # the graph's for the uncorrected frame, if it was asked for
    head: EventHead = "appearance"
    is_scene_changed: bool = False
    compensated_change: tuple[EventHead, float] | None = None  # its cause and its start


class FrameScorer:
    """The state of one stream that belongs to one model."""

    def __init__(
        self, scorer: Scorer, rule: VerdictRule, exact: bool, reference: Pixels | None
    ) -> None:
        self.scorer, self.rule, self._exact = scorer, rule, exact
        if reference is not None and not self._is_valid_reference(reference):
            reference = None
        self.recovery = ViewRecovery(scorer.card, reference) if scorer.card.is_fixed_view else None
        self._patch_cache = None if exact else scorer.create_patch_cache()
        self._motion_scorer = MotionScorer(scorer.motion) if scorer.motion else None
        self._scene_change_detector = SceneChangeDetector(scorer.card)
        self._change_reporter = ChangeReporter()

    def score_image(self, preprocessed: PreprocessedFrame) -> Result:
        """Score a frame that has no time, with no state."""
        try:
            self.rule.check_frame_size(preprocessed.size)
        except OptionError as error:  # the other images may have another size
            return Result("error", error=str(error))
        result = self.rule.mask_result(self.scorer.run_graph(preprocessed), preprocessed.size)
        return result if result.score is None else self.rule.decide(result, preprocessed)

    def assess(
        self, preprocessed: PreprocessedFrame, time_s: float, was_changed: bool
    ) -> Assessment:
        """Score a video's next frame. `was_changed` is whether a scene change is open."""
        start_time_s, image = time.perf_counter(), preprocessed.image
        self.rule.check_frame_size(preprocessed.size)
        trial = self._score_appearance(preprocessed, time_s)
        result, correction = trial.result, trial.correction
        if result.score is None:
            return Assessment(result)
        stock_score = None
        if self._exact:
            is_stock = trial.image is image and not self.rule.settings.ignored
            stock_score = (result if is_stock else self.scorer.run_graph(preprocessed)).score
        is_scene_changed = self._scene_change_detector.has_changed(
            trial.image, result, was_changed, correction.is_provisional
        )

        head: EventHead = "appearance"
        if self._motion_scorer is not None:
            ignored = self.rule.get_ignored_pixels(preprocessed.size)
            motion = self._motion_scorer.score(trial.image, time_s, ignored)
            if motion is not None and (motion_score := compute_power_mean(motion)) > result.score:
                head, result = "motion", _add_motion(result, motion, motion_score)
        if correction.warp is not None and result.heatmap is not None:
            result = replace(result, heatmap=warp_heatmap(result.heatmap, correction.warp, image))
        result = replace(
            self.rule.decide(result, preprocessed),
            adaptation=correction.describe(image, preprocessed.area),
            latency_ms=preprocessed.resize_ms + (time.perf_counter() - start_time_s) * 1000,
        )
        change = self._change_reporter.update(correction, image, time_s)
        return Assessment(result, stock_score, head, is_scene_changed, change)

    def _is_valid_reference(self, reference: Pixels) -> bool:
        """Return whether `reference`, which may be from another model, is normal for this one."""
        resize = self.scorer.card.resize
        size = resize.width, resize.height
        if reference.shape[1::-1] != size:
            return False
        frame = PreprocessedFrame(reference.view, size, reference, Box(0, 0, *size), 0)
        result = self.scorer.run_graph(frame)
        if self.rule.settings.ignored and result.score is not None:
            return not is_anomalous_everywhere(result)
        return result.status == "normal"

    def _score_appearance(self, preprocessed: PreprocessedFrame, time_s: float) -> Trial:
        def score_image(image: Pixels, reuses_patches: bool) -> Result:
            frame = (
                preprocessed if image is preprocessed.image else replace(preprocessed, image=image)
            )
            result = self.scorer.run_graph(frame, self._patch_cache if reuses_patches else None)
            return self.rule.mask_result(result, preprocessed.size)

        if self.recovery is None:
            return Trial(Correction(), preprocessed.image, score_image(preprocessed.image, True))
        ignored = self.rule.get_ignored_pixels(preprocessed.size)
        return self.recovery.score_frame(preprocessed.image, time_s, ignored, score_image)


def _add_motion(result: Result, motion: FloatArray, score: float) -> Result:
    """Return `result` with the motion's `score`, and the maximum of both heatmaps."""
    if result.heatmap is None:
        return replace(result, score=score)
    resized = cv2.resize(motion, result.heatmap.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return replace(result, score=score, heatmap=np.maximum(result.heatmap, resized))
