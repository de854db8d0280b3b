"""A lighting mode: its fitted heads, and their calibration to a common scale."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from ood_edge.calib.data.dataset import MAX_FRAME_RATE
from ood_edge.calib.heads.registry import get_head
from ood_edge.calib.thresholds.calibration import (
    HeadScale,
    calibrate_heads,
    compute_duration_margin,
    estimate_view_threshold,
    fuse_scores,
)
from ood_edge.calib.thresholds.cross_validation import FittedHead
from ood_edge.calib.thresholds.order_statistics import MIN_AUGMENTED_RATE, MIN_MEASURED_COUNT
from ood_edge.export.heads.base import ScaledHead
from ood_edge.runtime.arrays import Arrays, FloatArray
from ood_edge.runtime.errors import ModelError
from ood_edge.runtime.model.card import LightingModeCard
from ood_edge.runtime.model.file import ModelFile


@dataclass(frozen=True)
class LightingMode:
    """The heads that are fitted on the frames of one lighting condition."""

    heads: tuple[FittedHead, ...]
    lighting_range: FloatArray  # minimum, mean and maximum lighting descriptor, shape (3, 2)
    seconds: float  # of video; images have no duration
    is_moving: bool
    is_view: bool  # if not, the frames are independent images
    frame_count: int
    smallest_objects: dict[str, float | None] = field(default_factory=dict)  # as in the card

    @property
    def held_out_count(self) -> int:
        """The number of frames with a held-out distance. A group of duplicates has one."""
        return len(self.heads[0].held_out)

    @property
    def min_threshold(self) -> float:
        """The least threshold of a view's only head, as a distance. 0 for any other mode."""
        if not (self.is_view and len(self.heads) == 1 and self.heads[0].card.min_threshold):
            return 0
        return float(self.heads[0].card.min_threshold * self.heads[0].feature_width ** 0.5)

    @property
    def margin(self) -> float:
        """The factor on the thresholds that compensates for a short sequence.

        A fixed view with a least threshold needs none. The interval between images is unknown,
        so they get the margin of the shortest possible one.
        """
        duration_s = max(self.seconds, (self.frame_count - 1) / MAX_FRAME_RATE)
        needs_margin = self.is_view and (self.is_moving or not self.min_threshold)
        return compute_duration_margin(duration_s, self.is_moving) if needs_margin else 1

    def calibrate_heads(self, false_alarm_rate: float) -> list[HeadScale]:
        """Return each head's scale, with the margin applied."""
        cards = [head.card for head in self.heads]
        if self.min_threshold:
            duration_s = 0 if self.is_moving else self.seconds  # a moving view has `margin` instead
            threshold = estimate_view_threshold(
                self.heads[0].held_out, self.min_threshold, false_alarm_rate, duration_s
            )
            return [HeadScale(threshold * self.margin, 1, 1, is_averaged=False)]
        if self.is_view:  # a camera will produce frames like the augmentations
            distances = [np.append(head.held_out, head.held_out_augmented) for head in self.heads]
            scales = calibrate_heads(distances, cards, false_alarm_rate, self.held_out_count)
            return [replace(scale, threshold=scale.threshold * self.margin) for scale in scales]
        if self.held_out_count >= MIN_MEASURED_COUNT:
            return calibrate_heads([head.held_out for head in self.heads], cards, false_alarm_rate)
        augmented = [head.held_out_augmented for head in self.heads]
        return calibrate_heads(augmented, cards, max(false_alarm_rate, MIN_AUGMENTED_RATE))

    def build_scaled_heads(self, false_alarm_rate: float) -> list[ScaledHead]:
        """Build each head's subgraph, with its calibrated scale."""
        pairs = zip(self.heads, self.calibrate_heads(false_alarm_rate), strict=True)
        return [ScaledHead(fitted.build_graph(), **asdict(scale)) for fitted, scale in pairs]

    def compute_scores(
        self, distances: Sequence[FloatArray], false_alarm_rate: float
    ) -> FloatArray:
        """Return the calibrated scores of N frames, from each head's `distances` (N,)."""
        return fuse_scores(distances, self.calibrate_heads(false_alarm_rate))

    def compute_score_ratios(self, false_alarm_rate: float) -> FloatArray:
        """Return each frame's held-out score divided by the median."""
        scores = self.compute_scores([head.held_out for head in self.heads], false_alarm_rate)
        return np.asarray(scores / np.median(scores))

    def build_card(self, false_alarm_rate: float) -> LightingModeCard:
        """Build the mode's card, with the median held-out score as the typical score."""
        typical_score = float(
            np.median(self.compute_scores([head.held_out for head in self.heads], false_alarm_rate))
        )
        return self.build_card_from_values(self.frame_count, typical_score)

    def build_card_from_values(self, frame_count: int, typical_score: float) -> LightingModeCard:
        """Build the mode's card with an explicit `frame_count` and `typical_score`."""
        minimum, mean, maximum = ((float(a), float(b)) for a, b in self.lighting_range)
        lighting_range = minimum, mean, maximum
        return LightingModeCard(
            frame_count,
            self.seconds,
            lighting_range,
            self.is_moving,
            self.margin,
            typical_score,
            self.smallest_objects,
        )

    def pack(self, mode_index: int) -> Arrays:
        """Return the arrays that an update needs, with names prefixed by `mode_index`."""
        arrays: Arrays = {}
        for head in self.heads:
            prefix = f"{mode_index}.{head.card.feature}"
            arrays |= head.statistics.pack(prefix)
            arrays[f"{prefix}.held_out"] = head.held_out
            arrays[f"{prefix}.held_out_variants"] = head.held_out_augmented
        return arrays


def unpack_lighting_modes(file: ModelFile) -> list[LightingMode]:
    """Restore the lighting modes from `file`, or raise ModelError if its statistics are damaged."""
    try:
        return _read_lighting_modes(file)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ModelError("The model's statistics are damaged. Fit a new one.") from error


def _read_lighting_modes(file: ModelFile) -> list[LightingMode]:
    arrays, modes = file.statistics, []
    for mode_index, mode_card in enumerate(file.card.lighting_modes):
        heads = []
        for card in file.card.heads:
            prefix = f"{mode_index}.{card.feature}"
            held_out = arrays[f"{prefix}.held_out"], arrays[f"{prefix}.held_out_variants"]
            statistics = get_head(card.feature).unpack_statistics(card, arrays, prefix)
            heads.append(FittedHead(card, statistics, *held_out))
        modes.append(
            LightingMode(
                tuple(heads),
                np.array(mode_card.lighting_range),
                mode_card.seconds,
                mode_card.is_moving,
                file.card.threshold.is_temporal,
                mode_card.frames,
                mode_card.smallest_objects,
            )
        )
    return modes
