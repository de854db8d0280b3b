"""The detector: a validated model, loaded on a backend."""

import math
import os
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from ood_edge.runtime.arrays import FloatArray, Pixels, Pixels16
from ood_edge.runtime.backends import Backend
from ood_edge.runtime.backends.devices import choose_device, open_backend
from ood_edge.runtime.errors import SourceError
from ood_edge.runtime.model.card import Device, ModelCard
from ood_edge.runtime.model.file import (
    FEATURES,
    HEATMAP,
    IMAGE,
    PROBABILITIES,
    SCORE,
    ModelFile,
    read_model,
)
from ood_edge.runtime.model.probes import check_partial_pass, check_probes
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.preprocessing.resize import describe_aspect_mismatch, is_single_image
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.results import Result, Status
from ood_edge.runtime.settings import DEFAULT_SETTINGS, AlarmKeywords, AlarmSettings
from ood_edge.runtime.sources import Source, list_files
from ood_edge.runtime.sources.live import is_live
from ood_edge.runtime.streaming.motion.scoring import MotionModel
from ood_edge.runtime.streaming.patch_cache import PatchCache, open_partial_backend
from ood_edge.runtime.streaming.stream import Stream, create_verdict_rule, scan_files
from ood_edge.runtime.times import Time, TimeRange

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Detector:
    """Scores frames with a model file. Construction runs the self-check and the warm-up."""

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelFile,
        *,
        device: Device = "auto",
        threads: int | None = None,
        progress: Progress | None = None,
        backend: Backend | None = None,
    ) -> None:
        """Load `model` and validate it against its probes.

        Args:
            model: The path of a model file, or a loaded one.
            device: Where to run the model. "auto" selects the model's target.
            threads: ONNX Runtime's thread count. None selects it from the usable cores.
            progress: Receives the progress of a TensorRT engine build.
            backend: A backend that already runs this model, used instead of opening `device`.

        Raises:
            ModelError: If the file is unreadable or invalid.
            DeviceError: If the device is unavailable or fails the self-check.
        """
        model_file = model if isinstance(model, ModelFile) else read_model(Path(model))
        self.card: ModelCard = model_file.card
        self._backend = backend or open_backend(
            model_file.onnx,
            choose_device(device, model_file.card.target),
            threads,
            progress or Progress(),
        )
        known_outputs = SCORE, HEATMAP, PROBABILITIES
        self._output_names = [
            output.name for output in model_file.onnx.graph.output if output.name in known_outputs
        ]
        self.model_id = model_file.short_id
        self.motion = MotionModel.from_file(model_file)
        check_probes(self._backend, model_file.probes)
        probe_batch = model_file.probes[IMAGE][:1]
        expected = self._backend.run({IMAGE: probe_batch}, self._output_names)
        self.heatmap_shape = expected[HEATMAP].shape[1:] if HEATMAP in expected else None
        self._default_rule = create_verdict_rule(self, DEFAULT_SETTINGS)
        self._partial_backend = None
        if model_file.partial is not None:
            self._partial_backend = open_partial_backend(
                model_file.partial.merge_weights(model_file.onnx), threads
            )
            check_partial_pass(
                PatchCache(self._backend, self._partial_backend).run(probe_batch[0]), expected
            )

    @property
    def backend_name(self) -> str:
        """The name of the inference library and its device."""
        return self._backend.name

    def score(self, rgb: Pixels | Pixels16) -> Result:
        """Score one frame of any size: RGB or monochrome, uint8 or uint16.

        Stateless, exact and thread-safe.
        """
        return self.score_preprocessed(self.preprocess(rgb))

    def score_batch(self, images: Iterable[Pixels | Pixels16]) -> list[Result]:
        """Return `score(image)` for each of `images`, which may differ in size and type.

        Each gets its own pass: in a shared one, INT8 would make a score depend on the others.
        """
        if is_single_image(images) or not isinstance(images, Iterable):
            raise SourceError("score_batch takes a sequence of images. For one, call score.")
        return [self.score(image) for image in images]

    def stream(
        self, source: str | None = None, *, exact: bool = False, **settings: "Unpack[AlarmKeywords]"
    ) -> Stream:
        """Create a stream for one camera.

        Args:
            source: The name of the camera in results and events.
            exact: Disable patch reuse, which recomputes only the patches that changed since
                earlier frames, if the model supports it.
            **settings: `threshold`, `min_duration`, `min_area` and `ignore`, as in `score`.
        """
        rule = create_verdict_rule(self, AlarmSettings.parse(**settings))
        return Stream(self, source, exact=exact, rule=rule)

    def scan(
        self,
        *sources: Source | Iterable[Source],
        start: Time | None = None,
        end: Time | None = None,
        exact: bool = False,
        **settings: "Unpack[AlarmKeywords]",
    ) -> Generator[Result, None, None]:
        """Yield a result for every frame of videos, images, directories or globs, in order.

        An argument may also be a list of sources. For a single live source, score the newest
        frame at each iteration, indefinitely or for `end` seconds. `settings` are as in `stream`.
        """
        alarm_settings = AlarmSettings.parse(**settings)
        flattened: list[Source] = []
        for item in sources:
            flattened += [item] if isinstance(item, str | os.PathLike) else item
        if len(flattened) == 1 and is_live(flattened[0]):
            from ood_edge.runtime.streaming.live_stream import scan_live

            yield from scan_live(
                self, str(flattened[0]), TimeRange.parse(start, end), exact, alarm_settings
            )
            return
        files, time_range = list_files(flattened), TimeRange.parse(start, end)
        with closing(
            scan_files(self, files, time_range, count(1), exact, alarm_settings)
        ) as results:
            for _, result in results:
                yield result

    def create_patch_cache(self) -> PatchCache | None:
        """Create one stream's patch reuse state. Return None if the model has no partial pass."""
        return PatchCache(self._backend, self._partial_backend) if self._partial_backend else None

    def preprocess(self, rgb: Pixels | Pixels16) -> PreprocessedFrame:
        """Validate, crop and resize a frame."""
        return PreprocessedFrame.from_array(rgb, self.card.resize)

    def extract_features(self, image: Pixels) -> FloatArray:
        """Return the `features` output for a resized image, shape (patch_count, feature_count)."""
        features = self._backend.run({IMAGE: image[None]}, [FEATURES])[FEATURES]
        return features.reshape(-1, features.shape[-1])

    def score_preprocessed(self, preprocessed: PreprocessedFrame) -> Result:
        """Score a preprocessed frame, and find its anomalous regions."""
        result = self.run_graph(preprocessed)
        return result if result.score is None else self._default_rule.decide(result, preprocessed)

    def run_graph(
        self, preprocessed: PreprocessedFrame, patch_cache: PatchCache | None = None
    ) -> Result:
        """Return a result with no regions, reusing unchanged patches if `patch_cache` is given.

        An aspect ratio mismatch or a non-finite score gives a result with the status "error".
        """
        if mismatch := describe_aspect_mismatch(self.card, *preprocessed.size):
            return Result("error", error=mismatch)
        start_time_s = time.perf_counter()
        if patch_cache is None:
            outputs = self._backend.run({IMAGE: preprocessed.image[None]}, self._output_names)
        else:
            outputs = patch_cache.run(preprocessed.image)
        score = float(outputs[SCORE][0])
        if not math.isfinite(score):
            return Result("error", error=f"{self.backend_name} returned a non-finite score.")
        heatmap = outputs[HEATMAP][0] if HEATMAP in outputs else None
        latency_ms = preprocessed.resize_ms + (time.perf_counter() - start_time_s) * 1000
        status: Status = "ood" if score > 1 else "normal"
        recomputed = patch_cache.recomputed if patch_cache else 1
        result = Result(
            status,
            score,
            heatmap,
            latency_ms=latency_ms,
            recomputed=recomputed,
            model=self.model_id,
        )
        if PROBABILITIES not in outputs:
            return result
        probabilities = outputs[PROBABILITIES][0]
        label = self.card.classes[probabilities.argmax()]
        return replace(result, label=label, confidence=float(probabilities.max()))
