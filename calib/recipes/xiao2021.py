"""`--recipe xiao2021`: the paper's detector, with this package's threshold estimate."""

from dataclasses import replace

import numpy as np

from ood_edge.calib.assembly import FitResult, assemble_model
from ood_edge.calib.backbone import CALIBRATION_FRAMES, prepare_backbone
from ood_edge.calib.data.dataset import Dataset
from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.data.outliers import find_outliers
from ood_edge.calib.data.similarity import build_default_scene_card, is_temporal_sequence
from ood_edge.calib.fit_context import open_fit_context
from ood_edge.calib.options import DEFAULT_CLUSTER_COUNT, DEFAULT_FALSE_ALARMS, FitOptions
from ood_edge.calib.recipes.tied_gaussians import MIN_ROWS_PER_DIMENSION, TiedGaussians
from ood_edge.calib.thresholds.cross_validation import FittedHead, Folds
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
from ood_edge.export.heads.pooled import POOLED
from ood_edge.runtime.arrays import FloatArray
from ood_edge.runtime.errors import DatasetError
from ood_edge.runtime.progress import Progress

# Video frames are near duplicates, and each fold holds out a fifth of them.
_MIN_VIDEO_ROWS_PER_DIMENSION = 3.0
_MIN_DISTANCE = 1e-3  # the smallest distance that the head graph outputs


def fit_xiao2021(dataset: Dataset, options: FitOptions, progress: Progress) -> FitResult:
    """Fit tied Gaussians to the unnormalized pooled features of `dataset`, and assemble a model."""
    dataset.check_size()
    samples, cluster_count = dataset.list_samples(), options.clusters or DEFAULT_CLUSTER_COUNT
    if len(samples) < 2 * cluster_count:
        raise DatasetError(
            f"{len(samples)} images are too few for {cluster_count} clusters. "
            "Give fewer --clusters."
        )
    false_alarms = parse_false_alarms(options.false_alarms or DEFAULT_FALSE_ALARMS)
    is_temporal = is_temporal_sequence(dataset)
    false_alarms.check_applicable(is_temporal)
    images = [dataset.get_image(sample) for sample in sample_uniformly(samples, CALIBRATION_FRAMES)]
    backbone = prepare_backbone(options, images, None, progress, raw=True)

    features = [POOLED.name]
    with open_fit_context(
        dataset, samples, backbone, features, is_temporal, options.threads, progress
    ) as context:
        progress.update("Setting the threshold")
        rows = context.validator.store.get_rows(POOLED.name, context.frames)
        min_rows = _MIN_VIDEO_ROWS_PER_DIMENSION if is_temporal else MIN_ROWS_PER_DIMENSION
        gaussians = TiedGaussians.fit(rows, cluster_count, min_rows_per_dimension=min_rows)
        held_out_distances = (
            _compute_fold_distances(gaussians, context.assign_folds(context.frames))
            if is_temporal
            else gaussians.compute_leave_one_out_distances()
        )
        head = FittedHead(
            gaussians.card,
            gaussians.statistics,
            np.hypot(held_out_distances, _MIN_DISTANCE),
            np.empty(0),
        )
        lighting_mode = context.create_lighting_mode([head], context.frames)
    if shrinkage := gaussians.card.shrinkage:
        progress.warn(
            f"{len(rows):,} {'frames' if is_temporal else 'images'} are too few for "
            f"{rows.shape[1]:,} dimensions, so the covariance has a shrinkage of "
            f"{shrinkage / (1 + shrinkage):.1%}. The paper uses none."
        )
    scene = build_default_scene_card(dataset, is_temporal)
    result = assemble_model(
        backbone, dataset.resize, scene, [lighting_mode], false_alarms, options.recipe
    )
    anomaly_scores = map(float, lighting_mode.compute_score_ratios(false_alarms.rate))
    return replace(result, outliers=find_outliers(zip(samples, anomaly_scores, strict=True)))


def _compute_fold_distances(gaussians: TiedGaussians, folds: Folds) -> FloatArray:
    distances = np.empty(len(folds))
    for fold in set(folds.values()):
        frames = np.array([frame for frame, frame_fold in folds.items() if frame_fold == fold])
        distances[frames] = gaussians.exclude_rows(frames).compute_distances(gaussians.rows[frames])
    return distances
