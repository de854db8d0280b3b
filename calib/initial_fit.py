"""Fitting a new model on a dataset."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from ood_edge.calib.assembly import FitResult, assemble_model
from ood_edge.calib.data.contamination_filter import find_contaminated_frames
from ood_edge.calib.data.dataset import Dataset
from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.data.lighting import cluster_by_lighting
from ood_edge.calib.data.outliers import MAX_OUTLIER_COUNT, find_outliers
from ood_edge.calib.data.pose_copies import add_pose_copies
from ood_edge.calib.data.tiled_dataset import TiledDataset
from ood_edge.calib.fit_context import FitContext, open_fit_context
from ood_edge.calib.fit_plan import FitPlan, plan_fit
from ood_edge.calib.heads.motion import fit_motion
from ood_edge.calib.heads.selection import list_candidate_heads, select_heads
from ood_edge.calib.options import (
    DEFAULT_FALSE_ALARMS,
    DEFAULT_INSPECTION_FALSE_ALARMS,
    DEFAULT_TIME_LAPSE_FALSE_ALARMS,
    FitOptions,
)
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms, parse_recall
from ood_edge.calib.thresholds.order_statistics import MIN_MEASURED_COUNT
from ood_edge.calib.thresholds.recall import KnownAnomalies
from ood_edge.calib.thresholds.sensitivity import measure_sensitivity
from ood_edge.runtime.model.card import HeadCard, SceneCard
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.times import format_time

MAX_ANOMALOUS_FRAMES = 200


def fit_model(
    dataset: Dataset,
    options: FitOptions,
    progress: Progress,
    *,
    anomalous: Dataset | None = None,
    suspect: bool = False,
) -> FitResult:
    """Choose the scene and the heads, fit each lighting mode, and assemble the model.

    Args:
        dataset: The normal frames.
        options: The fit's options.
        progress: Receives stages and warnings.
        anomalous: Known anomalous frames, which guide the head selection and measure the recall.
        suspect: Whether `dataset` is one unverified clip. It then has one lighting mode, and goes
            through the contamination filter.

    Raises:
        DatasetError: If `dataset` is too small.
    """
    plan = plan_fit(dataset, options, progress)
    if plan.dataset is not dataset and isinstance(anomalous, TiledDataset):
        anomalous = anomalous.tiled
    dataset, samples, backbone, reason = plan.dataset, plan.samples, plan.backbone, plan.reason
    requested = parse_false_alarms(options.false_alarms or _choose_default_rate(plan))
    requested.check_applicable(plan.is_temporal)
    heads = plan.config.heads
    # Selection compares the anomalous frames with held-out normal ones, which must be enough.
    selects_heads = anomalous is not None and plan.distinct_count >= MIN_MEASURED_COUNT
    if selects_heads:
        candidates = replace(plan.config, heads=list_candidate_heads(plan.config))
        heads = candidates.restrict_to(list(backbone.probes)).heads
    if duplicate_count := len(samples) - plan.distinct_count:
        progress.warn(
            f"{duplicate_count:,} of the {len(samples):,} images are duplicates of others, so the "
            f"threshold is calibrated on {plan.distinct_count:,}."
        )

    features = [head.feature for head in heads]
    with open_fit_context(
        dataset,
        samples,
        backbone,
        features,
        plan.is_temporal,
        options.threads,
        progress,
        plan.groups,
    ) as context:
        labels = (
            np.zeros(len(samples), int)
            if suspect
            else cluster_by_lighting(context.lighting_descriptors)
        )
        frames_by_mode = [
            np.flatnonzero(labels == label).tolist() for label in range(labels.max() + 1)
        ]
        is_moving = any(map(context.is_moving, frames_by_mode))
        default_heads = plan.config.heads
        if is_moving:
            heads, default_heads = map(_remove_positions, (heads, default_heads))
        for frames in frames_by_mode:
            context.add_augmentations(frames, plan.config, plan.fp32_outputs)
        if plan.is_inspection or (
            not plan.is_temporal and plan.distinct_count < MIN_MEASURED_COUNT
        ):
            add_pose_copies(context, plan.scene, plan.is_aligned, plan.config.heads[:2][-1])
        anomalous_slots = [] if anomalous is None else _extract_anomalous_frames(context, anomalous)
        if selects_heads:
            mode = context.fit_lighting_mode(heads, context.frames)
            heads, selection_reason = select_heads(context, default_heads, mode, anomalous_slots)
            reason += f"; {selection_reason}"
        progress.update("Setting the threshold")
        if suspect and (contaminated := find_contaminated_frames(context, heads)):
            frames_by_mode = [[frame for frame in context.frames if frame not in contaminated]]
            start, end = (format_time(samples[contaminated[n]].time_s or 0) for n in (0, -1))
            progress.warn(
                f"{samples[0].source}: the frames from {start} to {end} differ strongly from "
                "the rest of the learning window, and are excluded from the model. Review them."
            )
        modes = [context.fit_lighting_mode(heads, frames) for frames in frames_by_mode]
        anomalies = KnownAnomalies(context.validator, modes, anomalous_slots) if anomalous else None
        if anomalies and options.recall is not None:
            requested = anomalies.find_false_alarm_target(parse_recall(options.recall))
        held_out = [
            (samples[frame], float(ratio))
            for frames, mode in zip(frames_by_mode, modes, strict=True)
            for frame, ratio in zip(
                context.list_distinct(frames),
                mode.compute_score_ratios(requested.rate),
                strict=True,
            )
        ]
        progress.update("Measuring the sensitivity")
        modes = [
            measure_sensitivity(
                context, mode, backbone.backend, dataset.pixel_mask, requested.rate, progress
            )
            for mode in modes
        ]

    motion = None
    if plan.scene == "view":
        normal_samples = sorted(samples[frame] for frames in frames_by_mode for frame in frames)
        motion = fit_motion(normal_samples, dataset.pixel_mask, is_moving, requested.rate)
    ignored_fraction = 0 if dataset.pixel_mask is None else 1 - float(dataset.pixel_mask.mean())
    card = SceneCard(plan.scene, reason, samples[0].size, ignored_fraction)
    fit_result = assemble_model(
        backbone, dataset.resize, card, modes, requested, anomalies=anomalies, motion=motion
    )
    outliers = find_outliers(held_out) if len(held_out) > MAX_OUTLIER_COUNT else ()
    return replace(fit_result, outliers=outliers)


def _choose_default_rate(plan: FitPlan) -> float:
    if plan.is_inspection:
        return DEFAULT_INSPECTION_FALSE_ALARMS
    is_time_lapse = plan.scene == "view" and not any(sample.motion for sample in plan.samples)
    return DEFAULT_TIME_LAPSE_FALSE_ALARMS if is_time_lapse else DEFAULT_FALSE_ALARMS


def _remove_positions(heads: tuple[HeadCard, ...]) -> tuple[HeadCard, ...]:
    """Return `heads` for a moving view, in which a position means nothing."""
    return tuple(structs.replace(head, is_positional=False) for head in heads)


def _extract_anomalous_frames(context: FitContext, anomalous: Dataset) -> list[int]:
    samples = sample_uniformly(anomalous.list_samples(), MAX_ANOMALOUS_FRAMES)
    images = map(anomalous.get_image, samples)
    return context.extractor.extract_frames(images, len(samples), "Scoring anomalous frames")
