"""Assembling the model file of a trained network.

The bank and the threshold are computed from the reduced-precision graph.
"""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs
from torch import Tensor, nn

from ood_edge.calib.assembly import build_threshold_card
from ood_edge.calib.backbone import CALIBRATION_FRAMES, PreparedBackbone, prepare_backbone
from ood_edge.calib.data.feature_store import sample_uniformly
from ood_edge.calib.data.similarity import build_default_scene_card
from ood_edge.calib.fit_context import open_fit_context
from ood_edge.calib.heads.scene_configs import create_scene_config
from ood_edge.calib.recipes.csi.bank import Bank, Embeddings
from ood_edge.calib.recipes.csi.classifier import (
    calibrate_temperature,
    convert_linear,
    fit_ensemble,
)
from ood_edge.calib.recipes.csi.dataset import TrainingSet
from ood_edge.calib.recipes.csi.network import CsiNetwork
from ood_edge.calib.recipes.csi.options import TrainOptions
from ood_edge.calib.thresholds.calibration import estimate_augmented_threshold
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
from ood_edge.export.backbones.record import Input
from ood_edge.export.heads.pooled import POOLED
from ood_edge.export.heads.trained import (
    ClassifierHead,
    CsiHead,
    ScoreScale,
    TrainedHead,
    build_trained_head_graph,
    fuse_trained_head,
)
from ood_edge.runtime.arrays import FloatArray
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.model.card import BackboneCard, ModelCard, ShiftName, TrainingCard
from ood_edge.runtime.model.file import PROBABILITIES, SCORE, ModelFile
from ood_edge.runtime.progress import Progress

# The increase in log(score) per standard deviation of normal frames. It gives a typical frame a
# score near 0.7, as in other models.
_LOG_SCORE_STD = 0.15


@dataclass(frozen=True)
class TrainResult:
    """An assembled model, with its outputs on the held-out frames."""

    model: ModelFile
    scores: FloatArray
    probabilities: FloatArray | None


class ShiftedEncoder(nn.Module):
    """Computes the feature f of each shift of one image, concatenated to shape (1, S × D)."""

    def __init__(self, network: CsiNetwork) -> None:
        super().__init__()
        self.shifts, self.encoder = network.shifts, network.encoder

    def forward(self, image: Tensor) -> Tensor:
        features: Tensor = self.encoder(self.shifts(image))
        return features.reshape(1, -1)


def assemble_trained_model(
    network: CsiNetwork,
    license_name: str,
    oodness: dict[ShiftName, float],
    training_set: TrainingSet,
    options: TrainOptions,
    progress: Progress,
) -> TrainResult:
    """Export `network`, fit its head, and estimate the threshold on the held-out frames."""
    backbone = _prepare_reduced_backbone(network, training_set, options, progress)
    dataset = training_set.dataset
    feature_name, held_out_indexes = POOLED.name, training_set.held_out_indexes
    with open_fit_context(
        dataset,
        training_set.samples,
        backbone,
        [feature_name],
        training_set.is_temporal,
        options.threads,
        progress,
    ) as context:
        if training_set.is_temporal:
            context.add_augmentations(held_out_indexes, create_scene_config("view"), {})
        store = context.validator.store
        augmented_slots = [entry.slot for entry in store.augmentations if entry.is_realistic]
        rows = store.get_rows(feature_name, held_out_indexes + augmented_slots)
        train_features = store.get_rows(feature_name, training_set.train_indexes).reshape(
            len(training_set.train_indexes), network.shifts.count, -1
        )
        lighting_mode = context.create_lighting_mode([], context.frames)

    progress.update("Setting the threshold")
    if training_set.class_names:
        ensemble = fit_ensemble(train_features, training_set.classes[training_set.train_indexes])
        logits = calibrate_temperature(
            ensemble, rows[: len(held_out_indexes)], training_set.classes[held_out_indexes]
        )
        head: TrainedHead = ClassifierHead(logits)
    else:
        head = build_csi_head(network, train_features, options.coreset, progress)

    def run_head(scale: ScoreScale | None, name: str = SCORE) -> FloatArray:
        backend = OnnxRuntimeBackend(
            build_trained_head_graph(backbone.graph, head, scale), threads=options.threads
        )
        return np.array(
            [backend.run({feature_name: row[None]})[name][0] for row in rows], np.float64
        )

    false_alarms, held_out_count = parse_false_alarms(options.false_alarms), len(held_out_indexes)
    normality = run_head(None)
    scale = ScoreScale(
        float(np.median(normality[:held_out_count])),
        _LOG_SCORE_STD / max(float(normality.std()), 1e-4),
    )
    threshold = (
        estimate_augmented_threshold(run_head(scale), held_out_count, false_alarms.rate)
        * lighting_mode.margin
    )
    # Identical frames have equal scores, which rounding must not push over the threshold.
    scale = replace(scale, threshold=max(threshold, 1 + _LOG_SCORE_STD))
    scores = run_head(scale)[:held_out_count]

    name = f"{options.backbone or 'resnet18'}, trained"
    scene = build_default_scene_card(dataset, training_set.is_temporal)
    if training_set.class_names:  # the classes' videos may come from different cameras
        scene = structs.replace(scene, name="photos", reason="it has several classes")
    frame_count = len(training_set.samples)
    bank_size = 0 if training_set.class_names else min(options.coreset, len(train_features))
    card = ModelCard(
        BackboneCard(name, license_name, backbone.card.weights_sha256),
        dataset.resize,
        backbone.target,
        backbone.precision,
        scene,
        (),
        (lighting_mode.build_card_from_values(frame_count, float(np.median(scores))),),
        build_threshold_card(
            lighting_mode, held_out_count, false_alarms, held_out_count / frame_count
        ),
        training=TrainingCard(
            network.shifts.name,
            options.schedule.epochs,
            held_out_count,
            bank_size,
            training_set.class_names,
            oodness,
        ),
    )
    fused = fuse_trained_head(backbone.graph, head, scale)
    model = ModelFile(fused, card, backbone.probes[feature_name], {})
    if not training_set.class_names:
        return TrainResult(model, scores, None)
    return TrainResult(model, scores, run_head(scale, PROBABILITIES)[:held_out_count])


def build_csi_head(
    network: CsiNetwork, train_features: FloatArray, coreset_size: int, progress: Progress
) -> CsiHead:
    """Build the CSI score's head.

    Args:
        network: The trained network.
        train_features: f of the N training images under S shifts, shape (N, S, D).
        coreset_size: The maximum number of bank vectors per shift.
        progress: Receives a warning if a shift's classifier weight is 0.
    """
    bank = Bank.from_embeddings(Embeddings.from_features(network, train_features), coreset_size)
    if network.shifts.count > 1 and not bank.classifier_weights.all():
        progress.warn(
            "The shift classifier has not learned every shift, so those get a weight of 0. "
            "Train for more --epochs, or try --shift auto."
        )
    layers = network.hidden, network.projection, network.shift_classifier
    hidden, projection, classifier = map(convert_linear, layers)
    weights = bank.contrast_weights, bank.classifier_weights
    return CsiHead(hidden, projection, classifier, bank.directions, *weights)


def _prepare_reduced_backbone(
    network: CsiNetwork, training_set: TrainingSet, options: TrainOptions, progress: Progress
) -> PreparedBackbone:
    # The encoder normalizes its own input, after the shift.
    identity_input = Input((0, 0, 0), (1, 1, 1), network.encoder.size)
    fit_options = replace(
        options.fit, backbone=ShiftedEncoder(network), module_input=identity_input
    )
    frames = sample_uniformly(training_set.train_indexes, CALIBRATION_FRAMES)
    return prepare_backbone(
        fit_options, list(training_set.get_examples(frames).images), None, progress, raw=True
    )
