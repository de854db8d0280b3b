"""Validated configuration of the service: its cameras and their outputs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ood_edge.pipelines.request import ScoreRequest
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.output_kinds import (
    EVENTS_FILE,
    LOCK_FILE,
    MODEL_FILE,
    STATE_FILE,
    OutputKind,
    check_outputs,
)
from ood_edge.runtime.sources.live.source import LiveSource
from ood_edge.runtime.streaming.live_stream import check_live_time_range
from ood_edge.runtime.urls import Url
from ood_edge.service.api.address import ListenAddress

MAX_MB = 1000
MIN_LEARN_S = 2


def derive_camera_name(source_name: str) -> str:
    """Derive the default camera name from the letters and digits of `source_name`."""
    return "-".join(re.findall("[A-Za-z0-9]+", source_name.split("://")[-1]))[:64] or "camera"


@dataclass(frozen=True)
class CameraConfig:
    """One camera's configuration. Construction raises `OptionError` for an invalid value."""

    name: str  # used in MQTT topics, URLs and the state directory's name
    source: LiveSource
    request: ScoreRequest  # the model or fit options, and the output files
    state: Path | None = None  # parent of every camera's state directory
    mqtt: Url | None = None
    webhook: Url | None = None
    max_mb: float = MAX_MB

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", self.name):
            raise OptionError(
                "A camera name must be 1 to 64 letters, digits, - or _, "
                "and start with a letter or digit."
            )
        check_live_time_range(self.request.time_range)
        if not 0 < self.max_mb < 1e9:
            raise OptionError("The size limit must be above 0 MB.")
        if self.request.learn_s is not None and self.request.learn_s < MIN_LEARN_S:
            raise OptionError(f"The learning window must be at least {MIN_LEARN_S} s.")
        if self.mqtt and not re.fullmatch(r"[A-Za-z0-9_/-]*", self.mqtt.target):
            raise OptionError(
                "The MQTT URL's path (the topic prefix) may contain only letters, digits, - _ /."
            )

    @property
    def state_directory(self) -> Path | None:
        """This camera's state directory, or None if state is not persisted."""
        return self.state and self.state / self.name

    def list_outputs(self) -> list[tuple[Path | None, OutputKind]]:
        """Return the requested outputs, and the files that the logs are rotated to."""
        outputs = self.request.list_outputs(is_live=True)
        log_paths = self.request.output, self.request.events
        rotated_outputs = [
            (Path(f"{path}.1"), kind) for path, kind in outputs if path and path in log_paths
        ]
        return outputs + rotated_outputs

    def list_state_files(self) -> list[Path]:
        """Return the state directory's files, except any that the matching output option names."""
        if (directory := self.state_directory) is None:
            return []
        request, paths = self.request, []
        output_paths = {MODEL_FILE: request.save_model, EVENTS_FILE: request.events}
        for name in (LOCK_FILE, STATE_FILE, MODEL_FILE, EVENTS_FILE):
            output_path = output_paths.get(name)
            if output_path is None or output_path.resolve() != (directory / name).resolve():
                paths.append(directory / name)
        return paths


@dataclass(frozen=True)
class ServiceConfig:
    """The configuration of all cameras. Construction checks for conflicting output paths."""

    cameras: Sequence[CameraConfig]
    listen: ListenAddress | None = None
    config_path: Path | None = None
    read_again: "Callable[[], ServiceConfig] | None" = None  # reads the file at `config_path`

    def __post_init__(self) -> None:
        inputs = [self.config_path]
        for camera in self.cameras:
            inputs += [*camera.request.list_inputs(), *camera.list_state_files()]
        check_outputs(
            [output for camera in self.cameras for output in camera.list_outputs()],
            inputs,
            overwrite=any(camera.request.overwrite for camera in self.cameras),
        )
