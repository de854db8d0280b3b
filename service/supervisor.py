"""Supervision of several cameras in one process, with one thread per camera."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import cv2

from ood_edge.pipelines.interrupts import INTERRUPTS
from ood_edge.runtime.backends.onnx_runtime import count_usable_cpus
from ood_edge.runtime.errors import BackendHangError
from ood_edge.runtime.progress import Progress
from ood_edge.service.api.metrics import MonitoredCamera
from ood_edge.service.api.server import Server
from ood_edge.service.camera_worker import CameraWorker
from ood_edge.service.configuration.schema import CameraConfig, ServiceConfig
from ood_edge.service.reloading import create_detector_factory, reload_cameras

SCORING_TIMEOUT_S = 30.0  # a frame takes well under a second
_POLL_INTERVAL_S = 0.05
_STOP_TIMEOUT_S = 5.0  # for a camera to score and write its last frame
_DELIVERY_TIMEOUT_S = 3.0
_INTERRUPTED_DELIVERY_TIMEOUT_S = 0.2


def watch_cameras(config: ServiceConfig, progress: Progress) -> Sequence[CameraWorker]:
    """Screen the cameras until a signal arrives, or until all have ended or failed.

    One camera's failure does not stop the others. SIGHUP reloads their models and alarm settings.

    Returns:
        The workers, with their summaries and failures.

    Raises:
        BackendHangError: If scoring one frame takes longer than `SCORING_TIMEOUT_S`.
        DeviceError: If a backend fails after it has started.
    """
    cv2.setNumThreads(1)
    open_detector = create_detector_factory(progress)
    cameras: list[CameraWorker] = []
    with ExitStack() as stack:
        hangup = stack.enter_context(INTERRUPTS.catch_hangups())
        stack.callback(_close_outputs, cameras)
        for camera_config in config.cameras:
            cameras.append(
                CameraWorker(
                    _allocate_threads(camera_config, len(config.cameras)), open_detector, progress
                )
            )
        if config.listen is not None:
            monitored_cameras = [
                MonitoredCamera(camera.health, camera.outputs.state.outboxes) for camera in cameras
            ]
            server = stack.enter_context(closing(Server(config.listen, monitored_cameras)))
            for camera in cameras:
                camera.outputs.writers.append(server.metrics.create_age_writer(camera.config.name))
            progress.warn(f"Serving {server.url}")
        for camera in cameras:
            camera.outputs.start()
        with INTERRUPTS.defer_signals():
            _supervise_cameras(
                cameras, hangup, partial(reload_cameras, config, cameras, progress), progress
            )
    return cameras


def _allocate_threads(config: CameraConfig, camera_count: int) -> CameraConfig:
    """Return `config` with `threads` set to an equal fraction of the cores, unless it is set.

    Threads that synchronize across oversubscribed cores are slower than a single thread.
    """
    options = config.request.fit
    if options.threads or camera_count == 1:
        return config
    options = replace(options, threads=max(1, count_usable_cpus() // camera_count))
    return replace(config, request=replace(config.request, fit=options))


def _supervise_cameras(
    cameras: Sequence[CameraWorker],
    hangup: threading.Event,
    reload: Callable[[], None],
    progress: Progress,
) -> None:
    stop = threading.Event()
    reloading: Future[None] | None = None  # on a thread, since an engine may take minutes to build
    running = {_run_in_thread(partial(camera.run, stop)): camera for camera in cameras}
    try:
        while running and not INTERRUPTS.stop.is_set():
            if reloading is not None and reloading.done():
                reloading.result()
                reloading = None
            if hangup.is_set() and reloading is None:
                hangup.clear()
                reloading = _run_in_thread(reload)
            for future in wait(running, _POLL_INTERVAL_S, FIRST_EXCEPTION).done:
                camera = running.pop(future)
                future.result()
                if camera.health.failure is not None:
                    progress.warn(f"{camera.config.name} has failed: {camera.health.failure}")
            for camera in running.values():
                since_s = camera.stream and camera.stream.scoring_since_s
                if (
                    camera.stream
                    and since_s
                    and camera.stream.reader.now_s - since_s > SCORING_TIMEOUT_S
                ):
                    raise BackendHangError(
                        f"{camera.outputs.summary.backend} has been stuck on one frame for "
                        f"{SCORING_TIMEOUT_S:g} s. Restart ood-edge."
                    )
    finally:
        stop.set()
        with INTERRUPTS.block_signals():
            _wait_for_last_records(running)


def _wait_for_last_records(running: Mapping[Future[None], CameraWorker]) -> None:
    """Wait for the cameras to finish. One that is fitting has no pending record and is skipped."""
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    while time.monotonic() < deadline_s:
        pending = [future for future, camera in running.items() if not camera.is_fitting]
        if not wait(pending, _POLL_INTERVAL_S).not_done:
            return


def _run_in_thread(function: Callable[[], None]) -> Future[None]:
    """Run `function` on a daemon thread. The interpreter would join an executor's at exit."""
    future: Future[None] = Future()

    def resolve_future() -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, name="ood-edge-camera", daemon=True).start()
    return future


def _close_outputs(cameras: Sequence[CameraWorker]) -> None:
    delivery_timeout_s = (
        _INTERRUPTED_DELIVERY_TIMEOUT_S if INTERRUPTS.received else _DELIVERY_TIMEOUT_S
    )
    with INTERRUPTS.block_signals():
        futures = [
            _run_in_thread(partial(camera.outputs.close, delivery_timeout_s)) for camera in cameras
        ]
        for future in futures:
            future.result()
