"""Service configuration for a single camera, from the options of `score`."""

from dataclasses import replace
from pathlib import Path

from ood_edge.pipelines.request import ScoreRequest
from ood_edge.runtime.errors import OptionError
from ood_edge.runtime.sources.live.source import DEADLINE_S, TIMEOUT_S, LiveSource
from ood_edge.runtime.times import Time, parse_time
from ood_edge.runtime.urls import Url
from ood_edge.service.api.address import ListenAddress
from ood_edge.service.configuration.schema import (
    MAX_MB,
    CameraConfig,
    ServiceConfig,
    derive_camera_name,
)
from ood_edge.service.notifiers.mqtt import SCHEMES as MQTT_SCHEMES
from ood_edge.service.notifiers.webhook import SCHEMES as WEBHOOK_SCHEMES


def create_single_camera_config(
    request: ScoreRequest,
    *,
    deadline: Time = DEADLINE_S,
    timeout: Time = TIMEOUT_S,
    udp: bool = False,
    insecure: bool = False,
    name: str | None = None,
    state: Path | None = None,
    max_mb: float = MAX_MB,
    mqtt: str | None = None,
    webhook: str | None = None,
    serve: str | None = None,
) -> ServiceConfig:
    """Create the configuration for the live source in `request.sources`.

    Each keyword argument is the `score` option of the same name.

    Raises:
        OptionError: If an option is invalid, or `state` or `mqtt` needs a unique `name`.
    """
    if request.is_distributed:
        raise OptionError("--workers and --scheduler are for files, not for a live camera.")
    if request.masks:
        raise OptionError("--masks is for files. A camera's JSON Lines records have its regions.")
    source = LiveSource.parse(
        request.sources[0],
        timeout_s=parse_time(timeout),
        deadline_s=parse_time(deadline),
        udp=udp,
        insecure=insecure,
    )
    if (state or mqtt) and not (name or source.name_is_unique):
        raise OptionError(f"The source name {source.name} may not be unique. Specify a --name.")
    camera = CameraConfig(
        name or derive_camera_name(source.name),
        replace(source, name=name or source.name),
        replace(request, sources=[]),
        state,
        None if mqtt is None else Url.parse(mqtt, MQTT_SCHEMES),
        None if webhook is None else Url.parse(webhook, WEBHOOK_SCHEMES),
        max_mb,
    )
    return ServiceConfig([camera], None if serve is None else ListenAddress.parse(serve))
