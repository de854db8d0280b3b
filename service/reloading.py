"""Loading of the cameras' models, and reloading of them and of the alarm settings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ood_edge.pipelines.request import ScoreRequest
from ood_edge.runtime.detector import Detector
from ood_edge.runtime.errors import OodEdgeError
from ood_edge.runtime.model.card import Device
from ood_edge.runtime.progress import Progress
from ood_edge.service.camera_worker import CameraWorker, DetectorFactory
from ood_edge.service.configuration.schema import CameraConfig, ServiceConfig


def create_detector_factory(progress: Progress) -> DetectorFactory:
    """Create a factory that loads each model once, so that cameras share its weights."""

    @cache
    def open_detector(path: Path, device: Device, threads: int | None) -> Detector:
        return Detector(path, device=device, threads=threads, progress=progress)

    return open_detector


def reload_cameras(
    config: ServiceConfig, cameras: Sequence[CameraWorker], progress: Progress
) -> None:
    """Read the configuration and the models again. After an error, a camera continues unchanged.

    Args:
        config: The configuration that `cameras` were started with.
        cameras: The workers, in its order.
        progress: Receives the warnings.
    """
    try:
        new_config = config.read_again() if config.read_again else config
    except OodEdgeError as error:
        progress.warn(f"Nothing was reloaded: {error}")
        return
    old_values, new_values = (
        (list(map(_drop_reloadable_values, item.cameras)), item.listen)
        for item in (config, new_config)
    )
    if old_values != new_values:
        progress.warn("Only models and alarm settings are reloaded. Restart for the other changes.")
    requests = {camera.name: camera.request for camera in new_config.cameras}
    open_detector = create_detector_factory(progress)
    for camera in cameras:
        name = camera.config.name
        if camera.health.failure is not None:
            progress.warn(f"{name} has failed, and was not reloaded. Restart ood-edge.")
        elif name in requests:
            try:
                camera.reload(requests[name], open_detector)
            except OodEdgeError as error:
                progress.warn(f"{name} was not reloaded: {error}")


def _drop_reloadable_values(camera: CameraConfig) -> tuple[CameraConfig, dict[str, object]]:
    request_values = vars(camera.request) | {"model": None, "settings": None}
    return replace(camera, request=ScoreRequest([])), request_values
