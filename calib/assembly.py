"""Assembly of the model file from the backbone and the fitted heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from ood_edge.calib.backbone import PreparedBackbone
from ood_edge.calib.data.outliers import Outlier
from ood_edge.calib.heads.registry import select_output_feature
from ood_edge.calib.thresholds.calibration import MIN_EXCEEDANCES, compute_min_supported_rate
from ood_edge.calib.thresholds.false_alarms import FalseAlarmTarget
from ood_edge.calib.thresholds.lighting_mode import LightingMode
from ood_edge.calib.thresholds.order_statistics import MIN_MEASURED_COUNT
from ood_edge.calib.thresholds.recall import KnownAnomalies
from ood_edge.export.heads.fusion import fuse_heads
from ood_edge.export.partial_pass import build_partial_pass
from ood_edge.runtime.model.card import (
    HeldOut,
    ModelCard,
    Recipe,
    ResizeConfig,
    SceneCard,
    ThresholdCard,
)
from ood_edge.runtime.model.file import ModelFile
from ood_edge.runtime.streaming.motion.scoring import MotionModel
from ood_edge.runtime.times import describe_duration


@dataclass(frozen=True)
class FitResult:
    """A fitted model, the backbone that it was fitted with, and its dataset's outliers."""

    model: ModelFile
    backbone: PreparedBackbone
    outliers: tuple[Outlier, ...] = ()


def assemble_model(
    backbone: PreparedBackbone,
    resize: ResizeConfig,
    scene: SceneCard,
    modes: Sequence[LightingMode],
    requested: FalseAlarmTarget,
    recipe: Recipe | None = None,
    anomalies: KnownAnomalies | None = None,
    motion: MotionModel | None = None,
) -> FitResult:
    """Calibrate the heads of each lighting mode, and fuse them with `backbone` into a model.

    A model with a `recipe` cannot be updated, so its statistics are not stored. The card states the
    recall of any `anomalies`.
    """
    heads = tuple(head.card for head in modes[0].heads)
    smallest_mode = min(modes, key=lambda mode: mode.held_out_count)
    threshold = build_threshold_card(smallest_mode, smallest_mode.held_out_count, requested)
    if anomalies:
        recall = anomalies.compute_recall(requested.rate)
        threshold = structs.replace(threshold, anomaly_count=anomalies.count, recall=recall)
    mode_cards = tuple(mode.build_card(requested.rate) for mode in modes)
    card = ModelCard(
        backbone.card,
        resize,
        backbone.target,
        backbone.precision,
        scene,
        heads,
        mode_cards,
        threshold,
        recipe=recipe,
        motion=motion.build_card() if motion else None,
    )
    scaled_heads = [mode.build_scaled_heads(requested.rate) for mode in modes]
    updatable_modes = () if recipe else modes
    statistics = {
        name: array
        for index, mode in enumerate(updatable_modes)
        for name, array in mode.pack(index).items()
    } | (motion.pack() if motion else {})
    features = [head.feature for head in heads]
    output_feature = select_output_feature(features)
    probes = backbone.probes[output_feature]
    fused_graph = fuse_heads(backbone.graph, scaled_heads, output_feature)
    partial_pass = build_partial_pass(fused_graph, features) if backbone.target == "cpu" else None
    return FitResult(ModelFile(fused_graph, card, probes, statistics, partial_pass), backbone)


def build_threshold_card(
    mode: LightingMode,
    held_out_count: int,
    requested: FalseAlarmTarget,
    held_out_fraction: float = 1,
) -> ThresholdCard:
    """Build the card that says whether the dataset supports the `requested` false-alarm rate.

    Args:
        mode: The lighting mode with the fewest frames.
        held_out_count: The number of its frames on which the threshold was calibrated.
        requested: The false-alarm target.
        held_out_fraction: The fraction of a dataset's frames that are held out. It is below 1 only
            for `train`, whose threshold is extrapolated as a view's is.
    """
    text, rate = requested.text, requested.rate
    if mode.is_view or held_out_fraction < 1:
        held_out: HeldOut = "blocks of time" if mode.is_view else "images"
        if rate >= compute_min_supported_rate(held_out_count):
            return ThresholdCard(text, rate, held_out, None)
        size = _describe_required_size(mode, requested, MIN_EXCEEDANCES / held_out_fraction)
        return ThresholdCard(text, rate, held_out, size, is_extrapolated=True)
    if held_out_count < MIN_MEASURED_COUNT:
        return ThresholdCard(text, rate, "augmentations", f"{MIN_MEASURED_COUNT} distinct images")
    if rate * (held_out_count + 1) >= 1:
        return ThresholdCard(text, rate, "images", None)
    size = f"{math.ceil(1 / rate - 1):,} distinct images"
    return ThresholdCard(text, 1 / (held_out_count + 1), "images", size)


def _describe_required_size(
    mode: LightingMode, requested: FalseAlarmTarget, alarm_count: float
) -> str:
    """Describe the dataset size at which `alarm_count` false alarms are expected."""
    if requested.events_per_second:
        return f"{describe_duration(alarm_count / requested.events_per_second)} of footage"
    required_count = math.ceil(alarm_count / requested.rate)
    if not mode.seconds:
        return f"{required_count:,} images"
    interval_s = min(mode.seconds / mode.frame_count, 1)
    return f"{describe_duration(required_count * interval_s)} of footage"
