"""Adding frames to a model, without the dataset that it was fitted on."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from ood_edge.calib.assembly import FitResult, assemble_model
from ood_edge.calib.backbone import PreparedBackbone, open_backbone
from ood_edge.calib.data.dataset import MIN_FRAMES, Dataset
from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.data.lighting import (
    MAX_LIGHTING_DISTANCE,
    MAX_LIGHTING_MODES,
    cluster_by_lighting,
)
from ood_edge.calib.data.similarity import is_other_camera
from ood_edge.calib.fit_context import FitContext, open_fit_context
from ood_edge.calib.heads.base import NovelRows
from ood_edge.calib.heads.motion import extend_motion
from ood_edge.calib.heads.registry import get_head
from ood_edge.calib.heads.scene_configs import create_scene_config
from ood_edge.calib.heads.statistics import find_nearest_center
from ood_edge.calib.thresholds.false_alarms import FalseAlarmTarget
from ood_edge.calib.thresholds.lighting_mode import LightingMode, unpack_lighting_modes
from ood_edge.calib.thresholds.sensitivity import measure_sensitivity
from ood_edge.calib.thresholds.sensitivity_loss import check_sensitivity_loss
from ood_edge.export.backbone_graph import extract_backbone_graph
from ood_edge.export.heads.base import ScaledHead
from ood_edge.export.heads.patches import PATCHES
from ood_edge.export.migrations import name_taps
from ood_edge.runtime.arrays import Mask
from ood_edge.runtime.errors import DatasetError
from ood_edge.runtime.model.card import ResizeConfig
from ood_edge.runtime.model.file import FEATURES, HEATMAP, SCORE, ModelFile
from ood_edge.runtime.preprocessing.resize import describe_aspect_mismatch
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.streaming.motion.scoring import MotionModel

_MIN_NOVEL_SCORE = 0.9  # rows that score above this are accepted
_MAX_NOVEL_ROWS = 60_000


def update_model(
    file: ModelFile,
    dataset: Dataset,
    requested: FalseAlarmTarget,
    same_camera: bool,
    threads: int | None,
    progress: Progress,
) -> FitResult:
    """Add `dataset` to the model in `file`.

    Frames with the lighting of an existing mode extend that mode; other frames form new modes.

    Raises:
        DatasetError: If the frames have another aspect ratio or, unless `same_camera`, appear to be
            from another camera; or if the update would cost a view too much of its sensitivity.
    """
    card, modes = file.card, unpack_lighting_modes(file)
    scene_config = replace(create_scene_config(card.scene.name), heads=card.heads)
    samples = sample_uniformly(dataset.list_samples(), scene_config.max_frames)
    for sample in samples:
        if mismatch := describe_aspect_mismatch(card, *sample.size):
            raise DatasetError(f"{sample.source}: {mismatch}")
    features = [head.feature for head in card.heads]
    backbone_graph = extract_backbone_graph(file.onnx, features)
    name_taps(backbone_graph)
    backbone = open_backbone(
        backbone_graph, card.backbone, card.target, card.precision, card.resize, threads, progress
    )
    is_view = card.threshold.is_temporal
    with open_fit_context(
        dataset, samples, backbone, features, is_view, threads, progress
    ) as context:
        if card.scene.name == "view" and not same_camera:
            _check_same_camera(context, modes)
        frames_by_mode = _group_by_lighting_mode(context, modes)
        for index, frames in enumerate(frames_by_mode):
            if frames and (index >= len(modes) or features != [PATCHES.name]):
                context.add_augmentations(frames, scene_config, {})
        progress.update("Setting the threshold")
        if requested.text != card.threshold.requested:
            modes = [replace(mode, smallest_objects={}) for mode in modes]
        extended_modes = [
            _extend_lighting_mode(context, mode, frames, requested.rate) if frames else mode
            for mode, frames in zip(modes, frames_by_mode, strict=False)
        ]
        new_modes = [context.fit_lighting_mode(card.heads, f) for f in frames_by_mode[len(modes) :]]
        if card.scene.name == "view":
            check_sensitivity_loss(
                context.validator,
                backbone.probes,
                modes,
                extended_modes + new_modes,
                requested.rate,
            )
        pixel_mask = _recover_pixel_mask(backbone, card.resize)
        new_modes = [
            measure_sensitivity(
                context, mode, backbone.backend, pixel_mask, requested.rate, progress
            )
            for mode in new_modes
        ]
    motion = MotionModel.from_file(file)
    return assemble_model(
        backbone,
        dataset.resize,  # it has the white level of any 16-bit frames
        card.scene,
        extended_modes + new_modes,
        requested,
        motion=motion and extend_motion(motion, samples),
    )


def _check_same_camera(context: FitContext, modes: Sequence[LightingMode]) -> None:
    known_centers = np.stack([mode.heads[0].build_graph().center for mode in modes])
    feature = modes[0].heads[0].card.feature
    for source in dict.fromkeys(s.source if s.time_s is not None else "" for s in context.samples):
        frames = [f for f in context.frames if source in ("", context.samples[f].source)]
        if is_other_camera(
            known_centers,
            context.validator.store.get_rows(feature, sample_uniformly(frames, 16)).mean(axis=0),
        ):
            raise DatasetError(
                f"{source or 'The input'} appears to be from another camera, so the model is "
                "unchanged. Fit a model for that camera, or add --same-camera if it is this one."
            )


def _group_by_lighting_mode(context: FitContext, modes: Sequence[LightingMode]) -> list[list[int]]:
    """Return the frame indexes of each existing lighting mode, and then of each new one."""
    centers = np.stack([mode.lighting_range[1] for mode in modes])
    labels = find_nearest_center(context.lighting_descriptors, centers)
    is_unmatched = (
        np.linalg.norm(context.lighting_descriptors - centers[labels], axis=1)
        > MAX_LIGHTING_DISTANCE
    )
    if is_unmatched.sum() >= MIN_FRAMES and len(modes) < MAX_LIGHTING_MODES:
        labels[is_unmatched] = len(modes) + cluster_by_lighting(
            context.lighting_descriptors[is_unmatched], MAX_LIGHTING_MODES - len(modes)
        )
    return [np.flatnonzero(labels == n).tolist() for n in range(max(len(modes), labels.max() + 1))]


def _extend_lighting_mode(
    context: FitContext, mode: LightingMode, frames: Sequence[int], false_alarm_rate: float
) -> LightingMode:
    """Accept the anomalous rows of `frames`. They say nothing about the false-alarm rate."""
    heads = []
    for old, head in zip(mode.heads, mode.build_scaled_heads(false_alarm_rate), strict=True):
        novel_rows = _collect_novel_rows(context, head, frames, mode.is_moving)
        store = context.validator.store
        accumulator = get_head(old.card.feature).start_update(store, old.statistics, novel_rows)
        statistics = accumulator.prior + accumulator.compute(list(novel_rows))
        heads.append(replace(old, statistics=statistics))
    minimum, mean, maximum = mode.lighting_range
    new_range = context.compute_lighting_range(frames)
    lighting_range = np.stack(
        [np.minimum(minimum, new_range[0]), mean, np.maximum(maximum, new_range[2])]
    )
    return replace(
        mode,
        heads=tuple(heads),
        lighting_range=lighting_range,
        # A mode of images keeps no duration: a short one would raise its threshold.
        seconds=mode.seconds and mode.seconds + context.compute_duration_s(frames),
        frame_count=mode.frame_count + len(frames),
    )


def _collect_novel_rows(
    context: FitContext, head: ScaledHead, frames: Sequence[int], is_moving: bool
) -> dict[int, NovelRows]:
    """Return each frame's high-scoring rows, within _MAX_NOVEL_ROWS for all.

    A view keeps whole frames, which show whether all of it has changed. Images keep their top rows.
    """
    found = {}
    for frame, outputs in zip(frames, context.validator.run_head(head, frames), strict=True):
        score, scores = float(outputs[SCORE][0]), outputs.get(HEATMAP, outputs[SCORE]).ravel()
        is_included = score > _MIN_NOVEL_SCORE or not context.is_view
        found[frame] = score, np.argsort(-scores)[: is_included * (scores > _MIN_NOVEL_SCORE).sum()]
    rows_per_frame = None if context.is_view else _MAX_NOVEL_ROWS // len(frames)
    if context.is_view:
        row_count = sum(len(indexes) for _, indexes in found.values())
        frames = sample_uniformly(frames, max(len(frames) * _MAX_NOVEL_ROWS // (row_count + 1), 1))
    novel_rows = {}
    for frame in frames:
        score, indexes = found[frame][0], found[frame][1][:rows_per_frame]
        rows = context.validator.store.get_rows(head.graph.feature, [frame])[indexes]
        positions = None if is_moving else indexes
        novel_rows[frame] = NovelRows(rows, score ** (1 / head.power), head.threshold, positions)
    return novel_rows


def _recover_pixel_mask(backbone: PreparedBackbone, resize: ResizeConfig) -> Mask | None:
    """Return the pixels of the patches that the graph does not mask, if it has patches."""
    if PATCHES.name not in backbone.probes:
        return None
    cells = backbone.probes[PATCHES.name][FEATURES][0, 0].any(axis=-1).astype(np.uint8)
    pixels = cv2.resize(cells, (resize.width, resize.height), interpolation=cv2.INTER_NEAREST)
    return np.asarray(pixels > 0)
