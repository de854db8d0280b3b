"""The choice of the scene, the input size and the heads for a new model."""

from collections.abc import Sequence
from dataclasses import dataclass

from ood_edge.calib.backbone import CALIBRATION_FRAMES, PreparedBackbone, prepare_backbone
from ood_edge.calib.data.dataset import MIN_FRAMES, Dataset, Sample
from ood_edge.calib.data.duplicates import group_duplicates
from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.data.similarity import (
    build_default_scene_card,
    choose_scene,
    is_aligned,
    is_temporal_sequence,
)
from ood_edge.calib.data.tiled_dataset import TiledDataset
from ood_edge.calib.heads.scene_configs import (
    INSPECTION_SCENES,
    SceneConfig,
    create_inspection_config,
    create_scene_config,
)
from ood_edge.calib.options import FitOptions
from ood_edge.export.backbones.tiling import Tiling
from ood_edge.runtime.arrays import Arrays, IntArray
from ood_edge.runtime.model.card import Scene
from ood_edge.runtime.model.file import IMAGE
from ood_edge.runtime.progress import Progress

SCENE_SAMPLE_COUNT = 32


@dataclass(frozen=True)
class FitPlan:
    """What a new model is fitted on, and with which backbone and heads."""

    scene: Scene
    reason: str
    is_temporal: bool
    is_inspection: bool  # independent images of parts or surfaces
    is_aligned: bool  # whether the parts have one pose
    config: SceneConfig
    backbone: PreparedBackbone
    dataset: Dataset  # at the backbone's input size
    samples: list[Sample]
    groups: IntArray | None  # of duplicates among `samples`; None for a sequence
    fp32_outputs: dict[int, Arrays]  # by index in `samples`

    @property
    def distinct_count(self) -> int:
        """The number of samples that are not duplicates."""
        return len(self.samples) if self.groups is None else len(set(self.groups))


def plan_fit(dataset: Dataset, options: FitOptions, progress: Progress) -> FitPlan:
    """Choose the scene from the normal frames, and prepare the backbone for its input size.

    Raises:
        DatasetError: If `dataset` is too small.
    """
    dataset.check_size(MIN_FRAMES if options.scene == "view" else 1)
    is_temporal = options.scene == "view" or is_temporal_sequence(dataset)
    backbone = None
    if options.scene is not None:
        scene, reason = options.scene, "it was asked for"
    elif is_temporal:
        scene, reason = "view", build_default_scene_card(dataset, True).reason
    else:
        backbone = _prepare_backbone(dataset, options, None, progress)
        scene, reason = _choose_image_scene(dataset, backbone)
        is_temporal = scene == "view"

    is_inspection = scene in INSPECTION_SCENES and not is_temporal
    if is_inspection and isinstance(dataset, TiledDataset) and (tiling := dataset.get_tiling()):
        assert dataset.tiled is not None
        dataset, backbone = dataset.tiled, None  # releases the first backbone's memory
        backbone = _prepare_backbone(dataset, options, tiling, progress)
        if not tiling.is_single:
            reason += f"; they are scored in {tiling.columns}x{tiling.rows} tiles"
    backbone = backbone or _prepare_backbone(dataset, options, None, progress)

    config, samples = create_scene_config(scene), dataset.list_samples()
    calibration_samples = sample_uniformly(samples, CALIBRATION_FRAMES)
    samples = sorted({*sample_uniformly(samples, config.max_frames), *calibration_samples})
    groups = None if is_temporal else _group_samples(dataset, samples)
    aligned = False
    if is_inspection and groups is not None:
        distinct = sorted(set(groups))
        aligned = is_aligned(
            [dataset.get_image(samples[n]) for n in sample_uniformly(distinct, 16)]
        )
        config = create_inspection_config(scene, len(distinct), aligned)
    fp32_outputs = zip(map(samples.index, calibration_samples), backbone.fp32_outputs, strict=False)
    return FitPlan(
        scene,
        reason,
        is_temporal,
        is_inspection,
        aligned,
        config.restrict_to(list(backbone.probes)),
        backbone,
        dataset,
        samples,
        groups,
        dict(fp32_outputs),
    )


def _prepare_backbone(
    dataset: Dataset, options: FitOptions, tiling: Tiling | None, progress: Progress
) -> PreparedBackbone:
    samples = sample_uniformly(dataset.list_samples(), CALIBRATION_FRAMES)
    images = [dataset.get_image(sample) for sample in samples]
    return prepare_backbone(options, images, dataset.pixel_mask, progress, tiling=tiling)


def _choose_image_scene(dataset: Dataset, backbone: PreparedBackbone) -> tuple[Scene, str]:
    """Choose from distinct images only: a copy would be its original's nearest neighbor."""
    samples = sample_uniformly(dataset.list_samples(), 8 * SCENE_SAMPLE_COUNT)
    distinct = [samples[index] for index in sorted(set(_group_samples(dataset, samples)))]
    images = [dataset.get_image(s) for s in sample_uniformly(distinct, SCENE_SAMPLE_COUNT)]
    outputs = [backbone.backend.run({IMAGE: image[None]}) for image in images]
    return choose_scene(images, outputs, allows_view=len(samples) >= MIN_FRAMES)


def _group_samples(dataset: Dataset, samples: Sequence[Sample]) -> IntArray:
    return group_duplicates(map(dataset.get_image, samples), len(samples))
