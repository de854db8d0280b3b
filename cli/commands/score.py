"""The `score` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ood_edge.calib.options import FitOptions
from ood_edge.cli import options
from ood_edge.cli.commands.watch import watch_and_report
from ood_edge.cli.terminal import open_terminal_progress, print_summary
from ood_edge.pipelines.request import Format, ScoreRequest
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.settings import AlarmSettings
from ood_edge.runtime.times import TimeRange, parse_time

if TYPE_CHECKING:
    from ood_edge.pipelines.writers.summary import Summary


def _create_live_option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="A camera")


def _create_archive_option(metavar: str, help: str, **keywords: Any) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="An archive", **keywords)


def score_sources(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Videos, images, directories or globs; or one camera: a URL, /dev/video0 or a "
            "GStreamer pipeline.",
        ),
    ],
    model: options.ModelOption = None,
    learn: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Without -m, learn from this much of each video's start "
            "(default: 10s, or a third of a shorter clip).",
        ),
    ] = None,
    save_model: Annotated[
        Path | None, Option(metavar="MODEL", help="Save the learned model.")
    ] = None,
    format: Annotated[
        Format | None,
        Option(help="A table of events, or per-frame records (default: by -o's suffix, or table)."),
    ] = None,
    output: options.Output = None,
    events: Annotated[
        Path | None, Option(metavar="FILE", help="Write events here, as JSON Lines.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a report with timelines and images.")
    ] = None,
    annotate: Annotated[
        Path | None, Option(metavar="FILE.mp4", help="Write the video with scores and heatmaps.")
    ] = None,
    snapshots: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Save each event's peak frame.")
    ] = None,
    masks: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Save the anomalous pixels of each image, as PNG."),
    ] = None,
    overwrite: options.Overwrite = False,
    exact: Annotated[
        bool,
        Option("--exact", help="Run the full graph on every frame, without patch reuse."),
    ] = False,
    threshold: options.Threshold = None,
    min_duration: options.MinDuration = None,
    min_area: options.MinArea = None,
    start: options.Start = None,
    end: options.End = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    false_alarms: options.FalseAlarms = None,
    roi: options.Roi = None,
    ignore: options.IgnoreWhenScoring = None,
    workers: Annotated[
        int | None,
        _create_archive_option("N", "Distribute the files over this many processes.", min=1),
    ] = None,
    scheduler: Annotated[
        str | None,
        _create_archive_option("ADDRESS", "Distribute the files over this Dask cluster."),
    ] = None,
    deadline: Annotated[
        str | None,
        _create_live_option("TIME", "Drop a frame that is older than this (default: 1s)."),
    ] = None,
    timeout: Annotated[
        str | None,
        _create_live_option(
            "TIME", "Report a lost stream after this long without a frame (default: 3s)."
        ),
    ] = None,
    udp: Annotated[
        bool | None, Option("--udp", help="RTSP over UDP, not TCP.", rich_help_panel="A camera")
    ] = None,
    insecure: Annotated[
        bool | None,
        Option("--insecure", help="Do not verify its TLS certificate.", rich_help_panel="A camera"),
    ] = None,
    name: Annotated[
        str | None, _create_live_option("NAME", "Used in records, topics and the state directory.")
    ] = None,
    state: Annotated[
        Path | None,
        _create_live_option("DIRECTORY", "Keep the model, events and undelivered messages here."),
    ] = None,
    max_mb: Annotated[
        float | None,
        _create_live_option("MB", "The size limit of logs and snapshots (default: 1000)."),
    ] = None,
    mqtt: Annotated[str | None, _create_live_option("URL", "Publish to mqtt://host.")] = None,
    webhook: Annotated[str | None, _create_live_option("URL", "Post each event here.")] = None,
    serve: Annotated[
        str | None,
        _create_live_option("PORT", "Serve a page, /healthz and /metrics. Also accepts HOST:PORT."),
    ] = None,
) -> None:
    """Score videos, images or a camera, and report the anomalies."""
    from ood_edge.runtime.sources.live import is_live

    fit_options = options.drop_unset(
        backbone=backbone, weights=weights, false_alarms=false_alarms, roi=roi, ignore=ignore
    )
    settings = options.drop_unset(threshold=threshold, min_duration=min_duration, min_area=min_area)
    if model is not None:  # otherwise the regions become part of the model that is learned
        settings["ignore"] = fit_options.pop("ignore", ())
    request = ScoreRequest(
        sources,
        model=model,
        learn_s=None if learn is None else parse_time(learn),
        save_model=save_model,
        format=format,
        output=output,
        events=events,
        report=report,
        annotate=annotate,
        snapshots=snapshots,
        masks=masks,
        overwrite=overwrite,
        time_range=TimeRange.parse(start, end),
        exact=exact,
        device=device,
        fit=FitOptions(threads=threads, **fit_options),
        workers=workers,
        scheduler=scheduler,
        settings=AlarmSettings.parse(**settings),
    )
    live_options = options.drop_unset(
        deadline=deadline,
        timeout=timeout,
        udp=udp,
        insecure=insecure,
        name=name,
        state=state,
        max_mb=max_mb,
        mqtt=mqtt,
        webhook=webhook,
        serve=serve,
    )
    if len(sources) == 1 and is_live(sources[0]):
        from ood_edge.service.configuration.single_camera import create_single_camera_config

        watch_and_report(create_single_camera_config(request, **live_options))
    elif live_options and not any(map(is_live, sources)):
        raise OptionError(
            f"--{next(iter(live_options)).replace('_', '-')} is for a live camera, not for files."
        )
    else:
        run_and_report(request)


def run_and_report(request: ScoreRequest) -> None:
    """Score the files of `request`, print the summary and set the exit status."""
    from ood_edge.pipelines.score import run_scoring

    # Records that are printed to the terminal already show progress.
    prints_records = (
        request.resolved_format != "table" and not request.output and sys.stdout.isatty()
    )
    exit_with_summary(run_scoring(request, open_terminal_progress(show_bar=not prints_records)))


def exit_with_summary(summary: "Summary") -> None:
    """Print `summary`. Exit with status 2 if no frame was scored, or 1 if any had an error."""
    if not summary.scored_count:
        raise Exit(2)
    print_summary(summary)
    if summary.status_counts["error"]:
        raise Exit(1)
