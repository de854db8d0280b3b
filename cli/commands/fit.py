"""The `fit` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ood_edge.cli import options
from ood_edge.cli.terminal import open_terminal_progress, print_message
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.model.card import Recipe, Scene


def fit_model(
    normal: Annotated[
        list[str],
        Argument(
            metavar="NORMAL...",
            help="Videos, images, directories, globs or a camera, with no anomalies.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="MODEL", help="The file to write (default: --update's)."),
    ] = None,
    update: Annotated[
        Path | None, Option(metavar="MODEL", help="Add the frames to this model.")
    ] = None,
    same_camera: Annotated[
        bool, Option("--same-camera", help="Update even if the frames look like another scene.")
    ] = False,
    false_alarms: options.FalseAlarms = None,
    recall: Annotated[
        str | None,
        Option(metavar="FRACTION", help="Instead of --false-alarms, flag this much of --odd."),
    ] = None,
    roi: options.Roi = None,
    ignore: options.Ignore = None,
    scene: Annotated[
        Scene | None, Option(help="The scene type (default: detected from the frames).")
    ] = None,
    odd: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            help="Known anomalies, to select heads and measure recall. Repeatable.",
        ),
    ] = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    size: Annotated[
        int | None,
        Option(
            metavar="PIXELS", help="The backbone's input size (default: 224, or tiles for parts)."
        ),
    ] = None,
    recipe: Annotated[
        Recipe | None, Option(help="Use a published method instead, on simclrv2 in fp32.")
    ] = None,
    clusters: Annotated[
        int | None, Option(metavar="N", help="The recipe's k-means clusters (default: 4).")
    ] = None,
    target: options.Target = None,
    precision: options.Precision = None,
    start: options.Start = None,
    end: options.End = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a model on normal frames, and save it as one ONNX file."""
    output_path = output or update
    if output_path is None:
        raise OptionError("Specify the model to write with -o, or the one to extend with --update.")
    from ood_edge.calib import fitting

    fit_options = options.drop_unset(
        false_alarms=false_alarms,
        recall=recall,
        roi=roi,
        ignore=ignore,
        scene=scene,
        backbone=backbone,
        weights=weights,
        size=size,
        recipe=recipe,
        clusters=clusters,
        target=target,
        precision=precision,
        threads=threads,
    )
    with open_terminal_progress() as progress:
        report = fitting.fit(
            normal,
            output_path,
            start=start,
            end=end,
            odd=odd or None,
            update=update,
            same_camera=same_camera,
            overwrite=overwrite,
            progress=progress,
            **fit_options,
        )
    card = report.card
    mode_count = len(card.lighting_modes)
    modes = f", with {mode_count} lighting modes" if mode_count > 1 else ""
    print_message(
        f"Read {report.frames:,} frames. Saved {output_path}: scene '{card.scene.name}'{modes}."
    )
    for index, mode in enumerate(card.lighting_modes, 1):
        if mode.smallest_objects:
            light = f" in lighting mode {index}" if mode_count > 1 else ""
            print_message(
                f"Smallest object flagged{light}, by area: {mode.describe_sensitivity()}."
            )
    if recall_description := card.threshold.describe_recall():
        print_message(f"Recall: {recall_description}.")
    if report.backup:
        print_message(
            f"The previous version is {report.backup}. To restore it: ood-edge revert {output_path}"
        )
    if report.unusual:
        print_message(
            "These frames are the largest outliers. If one is anomalous, remove it and fit again."
        )
    for outlier in report.unusual:
        print_message(f"  {outlier}")
    raise Exit(1 if report.unreadable else 0)
