"""One camera's life cycle: loading or fitting its model, scoring, and writing results."""

import hashlib
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ood_edge.calib.options import DEFAULT_FALSE_ALARMS
from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
from ood_edge.pipelines.request import ScoreRequest
from ood_edge.runtime.detector import Detector
from ood_edge.runtime.errors import DeviceError, ModelError, OodEdgeError, OutputError
from ood_edge.runtime.files import compute_sha256
from ood_edge.runtime.model.card import Device
from ood_edge.runtime.output_kinds import MODEL_FILE
from ood_edge.runtime.preprocessing.regions import Regions
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.results import Result
from ood_edge.runtime.settings import AlarmSettings
from ood_edge.runtime.sources.live.reader import NO_KEYFRAME_CAUSE
from ood_edge.runtime.streaming.live_stream import LiveStream
from ood_edge.service.camera_outputs import CameraOutputs
from ood_edge.service.configuration.schema import CameraConfig
from ood_edge.service.health import CameraHealth
from ood_edge.service.storage.migration import migrate_state_directory
from ood_edge.service.storage.reference import ReferenceStore
from ood_edge.service.storage.state import StateLockedError

if TYPE_CHECKING:
    from ood_edge.service.initial_fit import InitialFit

DetectorFactory = Callable[[Path, Device, int | None], Detector]


class CameraWorker:
    """Screens one camera. A setup failure is stored in `health.failure` instead of raised."""

    def __init__(
        self, config: CameraConfig, open_detector: DetectorFactory, progress: Progress
    ) -> None:
        self.config, self._progress = config, progress
        self.health = CameraHealth(config.name, config.source.timeout_s)
        self.had_errors = False  # whether any frame or time range went unscreened after startup
        self.is_fitting = False
        self._settings = config.request.settings
        self.stream: LiveStream | None = None
        self._detector: Detector | None = None
        self._reloads: SimpleQueue[tuple[Detector | None, AlarmSettings]] = SimpleQueue()
        self._references = ReferenceStore(config.state_directory)
        self._last_warning_s_by_error: dict[str, float] = {}
        self._saved_model_path = config.state_directory and config.state_directory / MODEL_FILE
        self.outputs = self._open_outputs()
        try:
            if self.health.failure is None:
                self._detector = self._open_detector(open_detector)
        except OodEdgeError as error:
            self.health.failure = str(error)

    def run(self, stop: threading.Event) -> None:
        """Screen until `stop` is set or the camera's time range ends.

        A failure is stored in `health`, so that other cameras continue.

        Raises:
            DeviceError: If a backend that had started fails. Only a new process recovers.
        """
        try:
            if self.health.failure is None:
                self._screen_frames(stop)
        except OodEdgeError as error:
            if isinstance(error, DeviceError) and self.outputs.summary.backend:
                raise
            self.health.failure = str(error)

    def reload(self, request: ScoreRequest, open_detector: DetectorFactory) -> None:
        """Load the model and alarm settings of `request`, for the camera's thread to switch to.

        Raises:
            OodEdgeError: If the model cannot be loaded.
        """
        path = request.model or self._saved_model_path
        detector = None
        if path is not None and (request.model or path.exists()):
            detector = open_detector(path, request.device, self.config.request.fit.threads)
        self._reloads.put((detector, request.settings))

    def _apply_reload(self, stream: LiveStream) -> None:
        detector, settings = self._reloads.get()
        if (detector := detector or self._detector) is None:  # the initial fit is still to come
            self._settings = settings
            return
        is_reset = self._references.is_deleted
        try:
            self._set_detector(stream, detector, settings)
        except OodEdgeError as error:
            self._progress.warn(f"{self.config.name} was not reloaded: {error}")
            return
        if is_reset and stream.stream:
            stream.stream.reset_adaptation()
        self._progress.warn(f"{self.config.name}: reloaded, with model {detector.model_id}.")

    def _save_reference(self, stream: LiveStream) -> None:
        try:
            self._references.save(stream.stream.reference if stream.stream else None)
        except OutputError as error:
            self.outputs.record_write_failure(error)

    def _open_outputs(self) -> CameraOutputs:
        """Open the outputs. On a file error, the camera fails and publishes only its state."""
        config, warn = self.config, self._progress.warn
        try:
            if migrate_state_directory(config):
                warn(
                    "The state directory's name contained a token. "
                    f"It was renamed to {config.state_directory}."
                )
            return CameraOutputs(config, self.health, warn)
        except OutputError as error:
            self.health.failure = str(error)
            mqtt = None if isinstance(error, StateLockedError) else config.mqtt
            return CameraOutputs(
                CameraConfig(config.name, config.source, ScoreRequest([]), mqtt=mqtt),
                self.health,
                warn,
            )

    def _open_detector(self, open_detector: DetectorFactory) -> Detector | None:
        """Open the configured or saved model. Return None if an initial fit is needed."""
        request = self.config.request
        if request.model is not None:
            return open_detector(request.model, request.device, request.fit.threads)
        if self._saved_model_path is None or not self._saved_model_path.exists():
            return None
        try:
            return self._open_saved_model(self._saved_model_path, open_detector)
        except ModelError as error:
            raise ModelError(f"{error} Delete it to fit a new model on the current view.") from None

    def _screen_frames(self, stop: threading.Event) -> None:
        config, initial_fit = self.config, None
        if self._detector is None:
            from ood_edge.service.initial_fit import InitialFit

            initial_fit = InitialFit(config.source, config.request, self._progress)
            self._progress.warn(
                f"{config.source.name}: learning from {initial_fit.duration_s:g} s "
                "of frames, which are not screened."
            )
        stream = self.stream = LiveStream(
            config.source,
            self.outputs.state.event_ids,
            initial_fit.add_frame if initial_fit else None,
        )
        with closing(stream.reader):
            if self._detector is not None:
                self._set_detector(stream, self._detector, self._settings)
            is_last = False
            while not is_last:
                is_last = stop.is_set() or stream.reader.now_s >= config.request.time_range.end_s
                if processed := stream.process_next_frame(is_last):
                    self.outputs.write(*processed)
                    self._report_errors(processed[0])
                    self._save_reference(stream)
                # Settings are checked against a frame, so they wait while the camera is offline.
                has_frame = processed and (processed[1] or processed[0].status == "learning")
                if has_frame and not self._reloads.empty():
                    self._apply_reload(stream)
                    initial_fit = None if stream.stream else initial_fit
                if initial_fit is not None and initial_fit.is_complete and not is_last:
                    self._set_detector(stream, self._run_initial_fit(initial_fit), self._settings)
                    initial_fit = None

    def _set_detector(
        self, stream: LiveStream, detector: Detector, settings: AlarmSettings
    ) -> None:
        stream.set_scorer(detector, self.config.request.exact, settings, self._references.load())
        self._detector, self._settings = detector, settings
        self.outputs.summary.backend = detector.backend_name
        self.outputs.summary.has_labels = bool(detector.card.classes)

    def _run_initial_fit(self, initial_fit: "InitialFit") -> Detector:
        """Fit a model on the collected frames, save it, and return its detector."""
        self.is_fitting = True
        model, detector = initial_fit.fit_model()
        self.is_fitting = False
        self.outputs.state.saved.fit_options_hash = _hash_fit_options(self.config.request)
        self.outputs.state.saved.has_custom_weights = self.config.request.fit.weights is not None
        self.outputs.state.save()
        for path in filter(None, [self._saved_model_path, self.config.request.save_model]):
            try:
                model.write(path)
            except OutputError as error:
                self.outputs.record_write_failure(error)
        self._progress.warn(f"{self.config.source.name}: screening.")
        return detector

    def _open_saved_model(self, path: Path, open_detector: DetectorFactory) -> Detector:
        """Open the state directory's model. Raise `ModelError` if its fit options differ."""
        request, saved = self.config.request, self.outputs.state.saved
        if saved.fit_options_hash not in (None, _hash_fit_options(request)):
            raise ModelError(f"{path} was fitted with other regions, backbone or false alarm rate.")
        detector = open_detector(path, request.device, request.fit.threads)
        weights = request.fit.weights_path
        if weights is None:
            has_changed = saved.has_custom_weights
        else:
            has_changed = compute_sha256(weights) != detector.card.backbone.weights_sha256
        if has_changed:
            raise ModelError(f"{path} was fitted with other weights.")
        if weights is not None and not saved.has_custom_weights:
            saved.has_custom_weights = True
            self.outputs.state.save()
        return detector

    def _report_errors(self, result: Result) -> None:
        """Warn of each distinct error at most once a minute, unless it opens an event."""
        outage_events = [
            event for event in result.events if event.kind in ("stream_lost", "frozen")
        ]
        if outage_events and result.error is None:
            self._progress.warn(f"{result.source} is back.")
        if result.error is None or NO_KEYFRAME_CAUSE in result.error:
            return
        self.had_errors = True
        is_due = time.monotonic() - self._last_warning_s_by_error.get(result.error, -math.inf) >= 60
        if is_due or any(event.end is None for event in outage_events):
            self._last_warning_s_by_error[result.error] = time.monotonic()
            self._progress.warn(result.error)


def _hash_fit_options(request: ScoreRequest) -> str:
    """Hash the fit options whose changes a saved model would silently ignore."""
    options = request.fit
    regions = Regions.parse(options.roi, options.ignore)
    areas = [
        [area.read_bytes() if isinstance(area, Path) else tuple(area) for area in region_list]
        for region_list in (regions.included, regions.ignored)
    ]
    rate = parse_false_alarms(options.false_alarms or DEFAULT_FALSE_ALARMS).rate
    hashed_options = options.backbone, rate, areas
    return hashlib.sha256(repr(hashed_options).encode()).hexdigest()
