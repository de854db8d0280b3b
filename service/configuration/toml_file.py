"""Parsing and validation of the TOML camera configuration file."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct, field

from ood_edge.calib.options import DEFAULT_BACKBONE, FitOptions
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
from ood_edge.pipelines.request import ScoreRequest
from ood_edge.runtime.errors import OodEdgeError, OptionError
from ood_edge.runtime.files import read_text_file
from ood_edge.runtime.model.card import Device
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.output_kinds import check_outputs
from ood_edge.runtime.preprocessing.regions import Regions
from ood_edge.runtime.settings import (
    DEFAULT_MIN_DURATION_S,
    AlarmSettings,
    parse_area,
    parse_threshold,
)
from ood_edge.runtime.sources.live.source import DEADLINE_S, TIMEOUT_S, LiveSource
from ood_edge.runtime.times import parse_time
from ood_edge.runtime.urls import Url
from ood_edge.service.api.address import ListenAddress
from ood_edge.service.configuration.schema import MAX_MB, CameraConfig, ServiceConfig
from ood_edge.service.notifiers import mqtt, webhook

T = TypeVar("T")
_RegionValue = str | list[str | int | list[int]]
_FIT_KEYS = "learn", "roi", "ignore", "false_alarms", "backbone", "weights"


class _CameraTable(Struct):
    source: str = field(name="source")
    model: str | None = field(name="model", default=None)
    learn: str | float | None = field(name="learn", default=None)
    roi: _RegionValue = field(name="roi", default_factory=list)
    ignore: _RegionValue = field(name="ignore", default_factory=list)
    false_alarms: str | float | None = field(name="false_alarms", default=None)
    backbone: str = field(name="backbone", default=DEFAULT_BACKBONE)
    weights: str | None = field(name="weights", default=None)
    threshold: float = field(name="threshold", default=1.0)
    min_duration: str | float = field(name="min_duration", default=DEFAULT_MIN_DURATION_S)
    min_area: str | float = field(name="min_area", default=0.0)
    exact: bool = field(name="exact", default=False)
    device: Device = field(name="device", default="auto")
    threads: Annotated[int, msgspec.Meta(ge=1)] | None = field(name="threads", default=None)
    deadline: str | float = field(name="deadline", default=DEADLINE_S)
    timeout: str | float = field(name="timeout", default=TIMEOUT_S)
    udp: bool = field(name="udp", default=False)
    insecure: bool = field(name="insecure", default=False)
    state: str | None = field(name="state", default=None)
    output: str | None = field(name="output", default=None)
    events: str | None = field(name="events", default=None)
    snapshots: str | None = field(name="snapshots", default=None)
    max_mb: Annotated[float, msgspec.Meta(gt=0)] = field(name="max_mb", default=MAX_MB)
    mqtt: str | None = field(name="mqtt", default=None)
    webhook: str | None = field(name="webhook", default=None)


_TYPES_BY_KEY = {info.encode_name: info.type for info in msgspec.structs.fields(_CameraTable)}


def read_config(path: Path, overwrite: bool = False) -> ServiceConfig:
    """Read and validate the configuration file at `path`.

    A top-level key is the default for every camera. Relative paths are resolved against the file's
    directory. `overwrite` allows existing outputs to be replaced.

    Raises:
        OptionError: If the configuration is invalid. The message names the file and the key.
    """
    try:
        defaults = msgspec.toml.decode(read_text_file(path, "a TOML file of cameras"))
    except (msgspec.DecodeError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}.") from None
    tables, serve = defaults.pop("cameras", None), defaults.pop("serve", None)
    if not isinstance(tables, dict) or not tables:
        raise OptionError(f"{path} has no cameras. Add a table for each, such as [cameras.dock].")
    _check_keys(path, "", defaults)
    with _locate_errors(path, "serve"):
        listen = None if serve is None else ListenAddress.parse(str(serve))
    cameras = [
        _CameraParser(path, name, table, defaults).create_config(overwrite)
        for name, table in tables.items()
    ]
    with _locate_errors(path, "cameras"):
        return ServiceConfig(cameras, listen, path, partial(read_config, path, overwrite))


class _CameraParser:
    """Parses one `[cameras.NAME]` table, merged with the top-level defaults."""

    def __init__(self, path: Path, name: str, table: Any, defaults: dict[str, Any]) -> None:
        self._path, self._name, self._table = path, name, table
        if not isinstance(table, dict):
            raise OptionError(f"{path}, cameras.{name}: expected a table like [cameras.dock].")
        _check_keys(path, f"cameras.{name}.", table)
        if "model" in table | defaults:
            for key in (key for key in _FIT_KEYS if key in table and key != "ignore"):
                with self._locate_key_errors(key):
                    raise OptionError(
                        "a fit option does not apply to an existing model. "
                        "Pass it to `ood-edge fit`."
                    )
            defaults = {key: value for key, value in defaults.items() if key not in _FIT_KEYS}
        with _locate_errors(path, f"cameras.{name}"):
            self._camera = msgspec.convert(defaults | table, _CameraTable)

    def create_config(self, overwrite: bool) -> CameraConfig:
        """Validate the camera's values and return its configuration."""
        camera, parse_value = self._camera, self._parse_value
        timeout_s = parse_value("timeout", _parse_positive_time)
        deadline_s = parse_value("deadline", _parse_positive_time)
        with self._locate_key_errors("source"):
            source = LiveSource.parse(
                camera.source,
                timeout_s=timeout_s or 0,
                deadline_s=deadline_s or 0,
                udp=camera.udp,
                insecure=camera.insecure,
            )
        parse_value("false_alarms", parse_false_alarms)
        parse_value("backbone", _check_backbone)
        ignored = parse_value("ignore", self._parse_regions) or ()
        settings = AlarmSettings.parse(
            parse_value("threshold", parse_threshold) or 1,
            parse_value("min_duration", parse_time) or 0,
            parse_value("min_area", parse_area) or 0,
            ignored if camera.model else (),
        )
        fit = FitOptions(
            backbone=camera.backbone,
            weights=parse_value("weights", self._resolve_existing_file),
            false_alarms=camera.false_alarms,
            roi=parse_value("roi", self._parse_regions) or (),
            ignore=() if camera.model else ignored,
            threads=camera.threads,
        )
        request = ScoreRequest(
            [],
            model=parse_value("model", self._resolve_model_path),
            learn_s=parse_value("learn", parse_time),
            output=parse_value("output", self._resolve_path),
            events=parse_value("events", self._resolve_path),
            snapshots=parse_value("snapshots", self._resolve_path),
            overwrite=overwrite,
            exact=camera.exact,
            device=camera.device,
            fit=fit,
            settings=settings,
        )
        outputs = request.list_outputs(is_live=True)
        for key, output in zip(("output", "events"), outputs, strict=False):
            with self._locate_key_errors(key):
                check_outputs([output], [self._path], overwrite=overwrite)
        mqtt_url = parse_value("mqtt", lambda text: Url.parse(text, mqtt.SCHEMES))
        webhook_url = parse_value("webhook", lambda text: Url.parse(text, webhook.SCHEMES))
        state, source = parse_value("state", self._resolve_path), replace(source, name=self._name)
        with _locate_errors(self._path, f"cameras.{self._name}"):
            return CameraConfig(
                self._name, source, request, state, mqtt_url, webhook_url, camera.max_mb
            )

    def _parse_value(self, key: str, parse: Callable[[Any], T]) -> T | None:
        """Return the value of `key` converted by `parse`, or None if it is unset or empty."""
        value = getattr(self._camera, key)
        with self._locate_key_errors(key):
            return None if value in (None, "") else parse(value)

    def _locate_key_errors(self, key: str) -> AbstractContextManager[None]:
        return _locate_errors(
            self._path, f"cameras.{self._name}.{key}" if key in self._table else key
        )

    def _resolve_path(self, text: str) -> Path:
        return self._path.parent / Path(text).expanduser()

    def _resolve_existing_file(self, text: str) -> Path:
        if not (path := self._resolve_path(text)).is_file():
            raise OptionError(f"there is no file {path}.")
        return path

    def _resolve_model_path(self, text: str) -> Path:
        read_model(path := self._resolve_existing_file(text))
        return path

    def _parse_regions(self, value: _RegionValue) -> tuple[Any, ...]:
        """Validate one region or a list of regions, and resolve the paths of mask files."""
        is_single_region = isinstance(value, str) or any(isinstance(item, int) for item in value)
        regions: tuple[Any, ...] = tuple(
            self._resolve_path(item)
            if isinstance(item, str) and self._resolve_path(item).is_file()
            else item
            for item in ([value] if is_single_region else value)
        )
        Regions.parse(regions, ())
        return regions


def _check_keys(path: Path, prefix: str, table: dict[str, Any]) -> None:
    for key, value in table.items():
        with _locate_errors(path, prefix + key):
            if key not in _TYPES_BY_KEY:
                close_matches = difflib.get_close_matches(key, _TYPES_BY_KEY, 1)
                hint = (
                    f"Did you mean {close_matches[0]}?"
                    if close_matches
                    else f"Keys: {', '.join(_TYPES_BY_KEY)}."
                )
                raise OptionError(f"there is no such key. {hint}")
            msgspec.convert(value, _TYPES_BY_KEY[key])


def _parse_positive_time(time: str | float) -> float:
    if not (seconds := parse_time(time)):
        raise OptionError("the duration must be greater than zero.")
    return seconds


def _check_backbone(name: str) -> None:
    if name != DEFAULT_BACKBONE:  # the registry is slow to import
        from ood_edge.export.backbones import find_backbone

        find_backbone(name)


@contextmanager
def _locate_errors(path: Path, key: str) -> Iterator[None]:
    """Re-raise a validation error as an `OptionError` prefixed with `path` and `key`."""
    try:
        yield
    except (OodEdgeError, msgspec.ValidationError, OSError, ValueError) as error:
        raise OptionError(f"{path}, {key}: {error}") from None
