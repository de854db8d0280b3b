"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import ood_edge.runtime.model.card as card
from ood_edge.runtime.errors import check_choice

Model = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
Start = Annotated[
    str | None, Option(metavar="TIME", help="Start each video at this time: 40, 3.8s, 2m or 1:30.")
]
End = Annotated[
    str | None, Option(metavar="TIME", help="Stop each video at this time, or a camera after it.")
]
Threads = Annotated[
    int | None, Option(min=1, metavar="N", help="Threads for inference (default: one per core).")
]
Device = Annotated[card.Device, Option(help="The inference device; auto uses the model's target.")]
Target = Annotated[
    card.Target | None, Option(help="The deployment device (default: the best available).")
]
Precision = Annotated[
    card.Precision | None, Option(help="Default: int8 for a CPU, fp16 for a GPU.")
]
Backbone = Annotated[
    str | None, Option(metavar="NAME", help="The backbone (default: dinov2-small).")
]
Weights = Annotated[
    Path | None, Option(metavar="FILE", help="The backbone's weights, instead of a download.")
]
FalseAlarms = Annotated[
    str | None,
    Option(
        metavar="RATE",
        help="A fraction of normal frames (default: 0.01; 0.02 for parts, 0.005 for a time-lapse), "
        "or an event rate such as 1/day.",
    ),
]
Roi = Annotated[
    list[str] | None,
    Option(
        metavar="REGION", help="Score only x,y,width,height, or a mask's white pixels. Repeatable."
    ),
]
Ignore = Annotated[
    list[str] | None, Option(metavar="REGION", help="Ignore this region. Repeatable.")
]
IgnoreWhenScoring = Annotated[
    list[str] | None,
    Option("--ignore", metavar="REGION", help="Ignore this region, with -m too. Repeatable."),
]
Threshold = Annotated[
    float | None, Option(metavar="FACTOR", help="Flag scores above this (default: 1).")
]
MinDuration = Annotated[
    str | None, Option(metavar="TIME", help="The shortest event (default: 0.2s).")
]
MinArea = Annotated[
    str | None,
    Option(metavar="AREA", help="The smallest anomalous region: 0.5% of the frame, or pixels."),
]
ModelOption = Annotated[
    Path | None, Option("--model", "-m", metavar="MODEL", help="A model from `fit`.")
]
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write to this file, not stdout.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Let an output replace a file of another kind.")
]
MetricsFormat = Annotated[
    Literal["table", "json"] | None, Option(help="Default: by -o's suffix, or table.")
]
Plots = Annotated[Path | None, Option(metavar="FILE", help="Write a figure: .png, .svg or .pdf.")]


def validate_choices(name: str, values: list[str] | None, literal: object) -> list[Any]:
    """Check each value of a repeated option against `literal`. Typer checks only single values."""
    for value in values or []:
        check_choice(name, value, literal)
    return values or []


def drop_unset(**values: Any) -> dict[str, Any]:
    """Return the options that were set, so that the library's defaults apply to the others."""
    return {name: value for name, value in values.items() if value is not None and value != []}
