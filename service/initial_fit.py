"""Initial fit of a camera's model on its first frames."""

import threading
from contextlib import closing
from dataclasses import replace

from ood_edge.calib.backbone import create_resize_config
from ood_edge.calib.data.dataset import MIN_FRAMES, Dataset
from ood_edge.calib.initial_fit import fit_model
from ood_edge.calib.learning_window import DEFAULT_WINDOW_S, create_detector
from ood_edge.pipelines.request import ScoreRequest
from ood_edge.runtime.backends.devices import resolve_target
from ood_edge.runtime.detector import Detector
from ood_edge.runtime.model.file import ModelFile
from ood_edge.runtime.preprocessing.regions import Regions
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.sources.frame import Frame
from ood_edge.runtime.sources.live.reader import UptimeClock
from ood_edge.runtime.sources.live.source import LiveSource

_FIT_LOCK = threading.Lock()  # a fit uses all cores and 700 MB, so fits are serialized


class InitialFit:
    """Collects a live source's frames for `duration_s` of uptime, then fits a model on them."""

    def __init__(self, source: LiveSource, request: ScoreRequest, progress: Progress) -> None:
        self.duration_s = request.learn_s or DEFAULT_WINDOW_S
        self._options = replace(request.fit, target=resolve_target(request.device, progress))
        self._exact, self._progress = request.exact, progress
        self._clock = UptimeClock(source)
        self._dataset = Dataset(
            create_resize_config(request.fit), Regions.parse(request.fit.roi, request.fit.ignore)
        )

    def add_frame(self, frame: Frame) -> None:
        """Add `frame` to the dataset."""
        self._dataset.add_frame(self._clock.add_frame(frame))

    @property
    def is_complete(self) -> bool:
        """Whether both `duration_s` of uptime and `MIN_FRAMES` frames have been collected."""
        return self._clock.seconds >= self.duration_s and self._dataset.frame_count >= MIN_FRAMES

    def fit_model(self) -> tuple[ModelFile, Detector]:
        """Fit a model on the dataset, close the dataset, and return the model and its detector."""
        with _FIT_LOCK, closing(self._dataset):
            fitted = fit_model(self._dataset, self._options, self._progress, suspect=True)
            threads = self._options.threads
            return fitted.model, create_detector(fitted, threads, self._exact, self._progress)
