"""Screening a clip without a saved model: fit on its start, then score the rest."""

from contextlib import closing
from pathlib import Path

from ood_edge.calib.assembly import FitResult
from ood_edge.calib.backbone import create_resize_config
from ood_edge.calib.data.dataset import Dataset, load_dataset
from ood_edge.calib.initial_fit import fit_model
from ood_edge.calib.options import FitOptions
from ood_edge.export.backbone_graph import extract_heads_graph
from ood_edge.runtime.backends import SplitBackend
from ood_edge.runtime.backends.devices import open_backend
from ood_edge.runtime.detector import Detector
from ood_edge.runtime.errors import DatasetError
from ood_edge.runtime.preprocessing.regions import Regions
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.sources.files.video import read_duration_s
from ood_edge.runtime.times import TimeRange, format_time

DEFAULT_WINDOW_S = 10.0


def choose_learning_window(path: Path, time_range: TimeRange, learn_s: float | None) -> TimeRange:
    """Return the first `learn_s` of `time_range`: by default 10 s, or a third of a short clip.

    Raises:
        DatasetError: If no part of the clip would remain to be scored.
    """
    duration_s = time_range.compute_overlap_s(read_duration_s(path))
    if duration_s <= 0:
        raise DatasetError(
            f"{path} ends before {format_time(time_range.start_s)}. Give an earlier --start."
        )
    if learn_s is None:
        learn_s = min(DEFAULT_WINDOW_S, duration_s / 3)
    if learn_s >= duration_s:
        raise DatasetError(
            f"{path} has only {duration_s:.1f} s, so learning from {learn_s:g} s leaves nothing to "
            "screen. Give a shorter --learn, or a model with -m."
        )
    return TimeRange(time_range.start_s, time_range.start_s + learn_s)


def fit_learning_window(
    path: Path, window: TimeRange, options: FitOptions, progress: Progress
) -> FitResult:
    """Fit a model on the frames of `path` in `window`, with the contamination filter."""
    with closing(
        Dataset(create_resize_config(options), Regions.parse(options.roi, options.ignore))
    ) as dataset:
        load_dataset(path, window, dataset, progress)
        try:
            return fit_model(dataset, options, progress, suspect=True)
        except DatasetError as error:
            raise DatasetError(
                f"{path}: {error} Use a longer --learn or clip, or a model with -m."
            ) from error


def create_detector(
    fit_result: FitResult, threads: int | None, exact: bool, progress: Progress
) -> Detector:
    """Create a detector for a model that was just fitted.

    Unless `exact`, a TensorRT detector reuses the backbone's engine and runs the heads on the CPU,
    so that no second engine is built.
    """
    backbone, backend = fit_result.backbone, None
    if backbone.device == "tensorrt" and not exact:
        heads_graph = extract_heads_graph(fit_result.model.onnx, backbone.graph)
        features = [value.name for value in heads_graph.graph.input]
        backend = SplitBackend(
            backbone.backend, features, open_backend(heads_graph, "cpu", threads, progress)
        )
    return Detector(fit_result.model, threads=threads, progress=progress, backend=backend)
