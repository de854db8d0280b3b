"""`train`: from normal images to a saved model with a trained backbone."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from sklearn.metrics import roc_auc_score

from ood_edge.calib.backbone import choose_precision
from ood_edge.calib.data.dataset import Dataset, DatasetInput, load_dataset
from ood_edge.calib.evaluation.metrics import concatenate_with_labels
from ood_edge.calib.recipes.csi.options import TrainKeywords, TrainOptions
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
from ood_edge.runtime.arrays import FloatArray
from ood_edge.runtime.backends.devices import find_device_error
from ood_edge.runtime.detector import Detector
from ood_edge.runtime.errors import require_extra
from ood_edge.runtime.model.card import ModelCard, describe_oodness
from ood_edge.runtime.model.file import ModelFile
from ood_edge.runtime.output_kinds import CHECKPOINT, MODEL, check_outputs
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.times import FULL_RANGE, Time, TimeRange

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class TrainReport:
    """The result of `train`."""

    card: ModelCard
    frames: int
    unreadable: tuple[str, ...]
    # Held-out metrics in [0, 1]. The first two require labels, and `auroc` requires `odd`.
    accuracy: float | None
    calibration_error: float | None
    auroc: float | None


def train(
    normal: DatasetInput | Mapping[str, DatasetInput],
    output: str | os.PathLike[str],
    *,
    start: Time | None = None,
    end: Time | None = None,
    odd: DatasetInput | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **keywords: "Unpack[TrainKeywords]",
) -> TrainReport:
    """Train a network on normal images with CSI, and save it with its head as a model.

    Args:
        normal: As for `fit`, or a mapping from each class name to its images.
        output: The model's path. The checkpoint is this path plus ".checkpoint", and repeating
            the call resumes from it.
        start: The start of the time range to read from each video.
        end: The end of that time range.
        odd: Anomalous images, used only to measure the AUROC.
        overwrite: Whether to replace a file at `output` that is not a model.
        progress: Receives progress updates and warnings.
        **keywords: The fields of `TrainOptions`.
    """
    if isinstance(normal, Mapping):
        keywords["labelled"] = True
    options, time_range, path = TrainOptions(**keywords), TimeRange.parse(start, end), Path(output)
    progress = progress or Progress()
    with require_extra("torch", "Training"):
        import onnxscript  # noqa: F401 (fail now, not at the export after hours of training)

        from ood_edge.calib.recipes.csi import assembly, classifier
        from ood_edge.calib.recipes.csi.dataset import TrainingDataset, read_training_set
        from ood_edge.calib.recipes.csi.trainer import Trainer, limit_torch_threads
    false_alarms = parse_false_alarms(options.false_alarms)
    choose_precision(options.fit, Progress())
    checkpoint_path = Path(f"{path}.checkpoint")
    no_shift_checkpoint_path = Path(f"{path}.plain.checkpoint")
    outputs = [(path, MODEL), (checkpoint_path, CHECKPOINT), (no_shift_checkpoint_path, CHECKPOINT)]
    check_output = partial(check_outputs, outputs, overwrite=overwrite)
    check_output([options.weights_path])
    trainer = Trainer(options, progress)

    with ExitStack() as stack:
        stack.enter_context(limit_torch_threads(options.threads))
        size = options.size or (224 if options.backbone else None)
        dataset = stack.enter_context(closing(TrainingDataset(size)))
        training_set = read_training_set(normal, options.labelled, time_range, dataset, progress)
        check_output(training_set.files)
        false_alarms.check_applicable(training_set.is_temporal)
        anomalous_dataset = stack.enter_context(closing(Dataset(dataset.resize)))
        if odd is not None:
            check_output(load_dataset(odd, FULL_RANGE, anomalous_dataset, progress))
            anomalous_dataset.list_samples()
        unreadable = tuple((dataset.unreadable | anomalous_dataset.unreadable).values())
        for message in (*unreadable, *dataset.list_sampling_warnings()):
            progress.warn(message)

        oodness = (
            trainer.rank_shifts(training_set, no_shift_checkpoint_path)
            if options.shift == "auto"
            else {}
        )
        if oodness:
            progress.info(f"OOD-ness: {describe_oodness(oodness)}.")
        shift = next(iter(oodness)) if options.shift == "auto" else options.shift
        network = trainer.train(training_set, shift, checkpoint_path)
        result = assembly.assemble_trained_model(
            network, trainer.license_name, oodness, training_set, options, progress
        )
        result.model.write(path)
        auroc = (
            None
            if odd is None
            else _compute_auroc(result.model, result.scores, anomalous_dataset, options)
        )

    if warning := result.model.card.threshold.warning:
        progress.warn(warning)
    accuracy = calibration_error = None
    if result.probabilities is not None:
        true_classes = training_set.classes[training_set.held_out_indexes]
        accuracy = classifier.compute_accuracy(result.probabilities, true_classes)
        calibration_error = classifier.compute_calibration_error(result.probabilities, true_classes)
    return TrainReport(
        result.model.card, dataset.frame_count, unreadable, accuracy, calibration_error, auroc
    )


def _compute_auroc(
    model: ModelFile, normal_scores: FloatArray, anomalous_dataset: Dataset, options: TrainOptions
) -> float:
    # If the target device is unavailable, the user has already been warned.
    is_target_available = find_device_error(model.card.target) is None
    detector = Detector(
        model, device="auto" if is_target_available else "cpu", threads=options.threads
    )
    anomalous_scores = np.array(
        [
            detector.score(anomalous_dataset.get_image(sample)).score
            for sample in anomalous_dataset.list_samples()
        ]
    )
    return float(roc_auc_score(*concatenate_with_labels(normal_scores, anomalous_scores)))
