"""The evaluation pipeline: score labeled sources and compare the results with their labels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ood_edge.calib.evaluation.categories import (
    GOOD,
    Category,
    CategoryEvaluation,
    DatasetMetrics,
    compute_mean_metrics,
    find_categories,
)
from ood_edge.calib.evaluation.labels import (
    LabeledRange,
    check_ranges,
    label_whole_source,
    read_labels,
)
from ood_edge.calib.evaluation.metrics import Evaluation, Metrics
from ood_edge.calib.fitting import fit
from ood_edge.calib.options import FitOptions
from ood_edge.pipelines.evaluation_tables import list_category_rows, list_metric_rows
from ood_edge.pipelines.request import ScoreRequest
from ood_edge.pipelines.score import score_files
from ood_edge.pipelines.writers import Writer
from ood_edge.pipelines.writers.plots import check_plots
from ood_edge.pipelines.writers.report.misclassified import MisclassifiedImages
from ood_edge.pipelines.writers.summary import Summary
from ood_edge.runtime.backends.devices import resolve_target
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.output_kinds import EVALUATION, PLOT, REPORT, check_outputs
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.sources import list_files
from ood_edge.runtime.sources.files.discovery import is_image
from ood_edge.runtime.sources.files.video import count_frames, read_duration_s
from ood_edge.runtime.times import FULL_RANGE


@dataclass(frozen=True)
class GroundTruth:
    """Sources that are entirely normal or anomalous, and a label file for the request's clips."""

    normal: Sequence[str]
    anomalous: Sequence[str]
    labels_path: Path | None

    @property
    def is_empty(self) -> bool:
        """Whether no label was given."""
        return not (self.normal or self.anomalous or self.labels_path)


def run_evaluation(
    request: ScoreRequest,
    ground_truth: GroundTruth,
    plot_path: Path | None,
    progress_context: AbstractContextManager[Progress],
) -> tuple[Metrics, Summary]:
    """Score every labeled source and compute the metrics.

    Args:
        request: The scoring options, and the clips that `ground_truth.labels_path` describes.
        ground_truth: The labels.
        plot_path: The figure to write, or None.
        progress_context: Provides the progress display while scoring.

    Raises:
        OptionError: If the model or labels are missing, labels conflict, or no labeled frame was
            scored.
    """
    if request.model is None and request.learn_s is None:
        raise OptionError("Specify a model with -m, or learn from each clip's start with --learn.")
    summary = Summary()
    labels = _collect_labels(request.sources, ground_truth, summary)
    _check_outputs(request, plot_path, [*labels, ground_truth.labels_path])
    evaluation = Evaluation({str(path): ranges for path, ranges in labels.items()})
    misclassified = _create_misclassified_images(request, labels)
    writers: list[Writer] = [evaluation, *filter(None, [misclassified])]
    score_files(list(labels), request, summary, writers, progress_context)
    metrics = evaluation.compute_metrics()
    if summary.scored_count and not metrics.normal_frames + metrics.odd_frames:
        raise OptionError("No labeled frame was scored. Check --learn, --start and --end.")
    if summary.scored_count:
        _save_plots(evaluation, plot_path)
        if misclassified and request.report:
            misclassified.write_report(request.report, list_metric_rows(metrics), has_header=False)
    return metrics, summary


def run_dataset_evaluation(
    request: ScoreRequest,
    plot_path: Path | None,
    progress_context: AbstractContextManager[Progress],
) -> tuple[DatasetMetrics, Summary]:
    """Fit and test each category of the directory `request.sources[0]`, in MVTec AD's layout.

    With `request.model`, that model is tested, and nothing is fitted.

    Raises:
        OptionError: If the layout is incomplete, or an option does not apply to it.
    """
    categories = find_categories(Path(request.sources[0]))
    if request.learn_s is not None or request.time_range != FULL_RANGE:
        raise OptionError("--learn, --start and --end are for videos, not for a dataset of images.")
    if request.model and len(categories) > 1:
        raise OptionError("-m goes with one category. Name its directory, or omit -m to fit each.")
    for category in () if request.model else categories:
        list_files([category.directory / "train" / GOOD])  # raises before the first fit
    labels = {
        path: label_whole_source(defect_type != GOOD)
        for category in categories
        for path, defect_type in category.defect_types.items()
    }
    _check_outputs(request, plot_path, list(labels))
    labels_by_source = {str(path): ranges for path, ranges in labels.items()}
    overall, summary, category_metrics = Evaluation(labels_by_source), Summary(), []
    misclassified = _create_misclassified_images(request, labels)
    with progress_context as progress, TemporaryDirectory() as directory:
        for category in categories:
            summary.skipped += filter(None, [category.skipped_message])
            model = request.model or Path(directory, "model.onnx")
            if request.model is None:
                _fit_category(category, model, request, summary, progress)
            images, details = Evaluation(labels_by_source), CategoryEvaluation(category)
            score_files(
                list(category.defect_types),
                replace(request, model=model, fit=FitOptions(threads=request.fit.threads)),
                summary,
                [overall, images, details, *filter(None, [misclassified])],
                nullcontext(progress),
            )
            category_metrics.append(details.compute_metrics(images.compute_metrics()))
            if details.missing_mask_count:
                summary.notices.append(
                    f"{category.name}: the pixel metrics exclude the defective images that have no "
                    f"mask in ground_truth ({details.missing_mask_count:,})."
                )
    metrics = DatasetMetrics(category_metrics, compute_mean_metrics(category_metrics))
    if summary.scored_count:
        _save_plots(overall, plot_path)
        if misclassified and request.report:
            misclassified.write_report(request.report, list_category_rows(metrics), has_header=True)
    return metrics, summary


def _fit_category(
    category: Category, model: Path, request: ScoreRequest, summary: Summary, progress: Progress
) -> None:
    progress.info(f"Fitting {category.name}.")
    keywords = {field.name: getattr(request.fit, field.name) for field in fields(request.fit)}
    keywords["target"] = resolve_target(request.device, progress)
    report = fit(category.directory / "train" / GOOD, model, progress=progress, **keywords)
    summary.status_counts["error"] += len(report.unreadable)
    summary.restart_timing()


def _check_outputs(
    request: ScoreRequest, plot_path: Path | None, inputs: list[Path | None]
) -> None:
    check_outputs(
        [(plot_path, PLOT), (request.output, EVALUATION), (request.report, REPORT)],
        [*inputs, *request.list_inputs()],
        overwrite=request.overwrite,
    )
    check_plots(plot_path)


def _create_misclassified_images(
    request: ScoreRequest, labels: dict[Path, list[LabeledRange]]
) -> MisclassifiedImages | None:
    if request.report is None:
        return None
    if not all(map(is_image, labels)):
        raise OptionError(
            "eval --report is for images. For a video, use --plots, or score --report."
        )
    return MisclassifiedImages(
        {str(path): ranges[0].is_anomalous for path, ranges in labels.items()}
    )


def _save_plots(evaluation: Evaluation, plot_path: Path | None) -> None:
    if plot_path is not None:
        from ood_edge.pipelines.evaluation_plots import save_plots  # it imports matplotlib

        save_plots(evaluation, plot_path)


def _collect_labels(
    clips: Sequence[str], ground_truth: GroundTruth, summary: Summary
) -> dict[Path, list[LabeledRange]]:
    """Return the labeled ranges of each file, and record skipped files in `summary`."""
    if bool(clips) != bool(ground_truth.labels_path) or ground_truth.is_empty:
        raise OptionError(
            "Pass clips with --labels, or sources with --normal and --odd (once for each source)."
        )

    def list_sources(sources: Sequence[str]) -> Sequence[Path]:
        files = list_files(sources)
        summary.skipped += filter(None, [files.describe_skipped()])
        return files

    labels: dict[Path, list[LabeledRange]] = {}
    if ground_truth.labels_path:
        files = list_sources(clips)
        for clip in files:
            labels[clip] = read_labels(ground_truth.labels_path, clip, len(files))
            check_ranges(labels[clip], clip, count_frames(clip), read_duration_s(clip))
    for sources, is_anomalous in ((ground_truth.normal, False), (ground_truth.anomalous, True)):
        for path in list_sources(sources) if sources else ():
            if labels.setdefault(path, label_whole_source(is_anomalous)) != label_whole_source(
                is_anomalous
            ):
                raise OptionError(f"{path} is labeled in two ways. Specify it only once.")
    return labels
