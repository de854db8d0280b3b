"""The options of a scoring run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ood_edge.calib.options import FitOptions
from ood_edge.runtime import output_kinds
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.model.card import Device
from ood_edge.runtime.output_kinds import OutputKind
from ood_edge.runtime.settings import DEFAULT_SETTINGS, AlarmSettings
from ood_edge.runtime.times import FULL_RANGE, TimeRange

Format = Literal["table", "jsonl", "csv"]

_FORMAT_BY_SUFFIX: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}


@dataclass(frozen=True)
class ScoreRequest:
    """The sources, model, outputs and options of a scoring run.

    Raises:
        OptionError: If options conflict.
    """

    sources: Sequence[str]
    model: Path | None = None
    learn_s: float | None = None
    save_model: Path | None = None
    format: Format | None = None
    output: Path | None = None
    events: Path | None = None
    report: Path | None = None
    annotate: Path | None = None
    snapshots: Path | None = None
    masks: Path | None = None
    overwrite: bool = False
    time_range: TimeRange = FULL_RANGE
    exact: bool = False
    device: Device = "auto"
    fit: FitOptions = field(default_factory=FitOptions)  # learning options, if `model` is None
    workers: int | None = None
    scheduler: str | None = None
    settings: AlarmSettings = DEFAULT_SETTINGS

    def __post_init__(self) -> None:
        has_learning_options = self.learn_s is not None or self.save_model is not None
        if self.model and (has_learning_options or self.fit.has_model_options):
            raise OptionError(
                "-m uses a model unchanged, so the learning options (--learn, --save-model, "
                "--backbone and so on) do not apply. Remove either -m or those options."
            )
        if self.workers and self.scheduler:
            raise OptionError(
                "--workers starts local processes, and --scheduler uses a cluster. Pass only one."
            )
        if self.is_distributed and (self.model is None or self.annotate):
            raise OptionError("--workers and --scheduler need a model (-m), and cannot --annotate.")

    @property
    def is_distributed(self) -> bool:
        """Whether files are scored by worker processes or a Dask cluster."""
        return bool(self.workers or self.scheduler)

    @property
    def resolved_format(self) -> Format:
        """The explicit `format`, else the one implied by the suffix of `output`, else "table"."""
        suffix = self.output.suffix.lower() if self.output else ""
        return self.format or _FORMAT_BY_SUFFIX.get(suffix, "table")

    def list_outputs(self, *, is_live: bool) -> list[tuple[Path | None, OutputKind]]:
        """Return each output's path (None if it was not requested) with its output kind."""
        records_kind, events_kind = output_kinds.RECORDS, output_kinds.EVENTS
        if is_live:
            records_kind = output_kinds.CAMERA_RECORDS[self.resolved_format]
            events_kind = output_kinds.CAMERA_EVENTS
        return [
            (self.output, records_kind),
            (self.events, events_kind),
            (self.save_model, output_kinds.MODEL),
            (self.report, output_kinds.REPORT),
            (self.annotate, output_kinds.ANNOTATED_VIDEO),
        ]

    def list_inputs(self) -> list[Path | None]:
        """Return the input files other than the sources: the model, weights and masks."""
        from ood_edge.runtime.preprocessing.regions import Regions  # it imports OpenCV

        mask_paths = Regions.parse(self.fit.roi, self.fit.ignore).files
        return [self.model, self.fit.weights_path, *mask_paths, *self.settings.mask_paths]
