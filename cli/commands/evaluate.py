"""The `eval` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ood_edge.calib.options import FitOptions
from ood_edge.cli import options
from ood_edge.cli.commands.score import exit_with_summary
from ood_edge.cli.terminal import open_terminal_progress, print_metrics
from ood_edge.pipelines.request import ScoreRequest
from ood_edge.runtime.times import TimeRange, parse_time


def evaluate_model(
    clips: Annotated[
        list[str] | None,
        Argument(
            metavar="[ROOT | CLIP...]",
            help="A dataset in MVTec AD's layout to fit and test, or videos with --labels.",
        ),
    ] = None,
    model: options.ModelOption = None,
    normal: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Only normal frames. Repeatable.")
    ] = None,
    odd: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Only anomalous frames. Repeatable.")
    ] = None,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="CSV of start,end,label in times, or JSON of frame ranges."),
    ] = None,
    learn: Annotated[
        str | None, Option(metavar="TIME", help="Instead of -m, learn from each clip's start.")
    ] = None,
    format: options.MetricsFormat = None,
    output: options.Output = None,
    plots: options.Plots = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Show the missed defects and false alarms.")
    ] = None,
    overwrite: options.Overwrite = False,
    start: options.Start = None,
    end: options.End = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    false_alarms: options.FalseAlarms = None,
    roi: options.Roi = None,
    ignore: options.Ignore = None,
) -> None:
    """Measure false alarms and detections on labeled videos and images."""
    from ood_edge.pipelines.evaluate import GroundTruth, run_dataset_evaluation, run_evaluation
    from ood_edge.pipelines.evaluation_tables import format_metrics_table

    fit_options = options.drop_unset(
        backbone=backbone, weights=weights, false_alarms=false_alarms, roi=roi, ignore=ignore
    )
    request = ScoreRequest(
        clips or [],
        model=model,
        learn_s=None if learn is None else parse_time(learn),
        output=output,
        report=report,
        overwrite=overwrite,
        time_range=TimeRange.parse(start, end),
        device=device,
        fit=FitOptions(threads=threads, **fit_options),
    )
    ground_truth = GroundTruth(normal or [], odd or [], labels)
    progress_context = open_terminal_progress()
    metrics, summary = (
        run_dataset_evaluation(request, plots, progress_context)
        if ground_truth.is_empty and len(request.sources) == 1 and Path(request.sources[0]).is_dir()
        else run_evaluation(request, ground_truth, plots, progress_context)
    )
    if summary.scored_count:
        print_metrics(metrics, format_metrics_table, format, output)
    exit_with_summary(summary)
