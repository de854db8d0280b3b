"""The task that a worker runs: score a batch of files and serialize their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from itertools import count
from pathlib import Path

import cv2

from ood_edge.pipelines.archive.serialization import SerializedResults, serialize_results
from ood_edge.runtime.detector import Detector
from ood_edge.runtime.errors import ModelError
from ood_edge.runtime.model.card import Device
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.settings import AlarmSettings
from ood_edge.runtime.streaming.stream import scan_files
from ood_edge.runtime.times import TimeRange


@dataclass(frozen=True)
class JobSettings:
    """Everything that determines a file's results, other than the file itself."""

    version: str
    model_checksum: str
    device: Device
    time_range: TimeRange
    exact: bool
    alarm_settings: AlarmSettings
    mask_keys: tuple[bytes, ...]  # identify the content of the mask images in `alarm_settings`
    include_snapshots: bool
    include_heatmaps: bool


@dataclass(frozen=True)
class Task:
    """A batch of files for one worker. `model` and `files` are absolute paths."""

    settings: JobSettings
    model: Path
    threads: int
    files: Sequence[Path]


def run_task(task: Task) -> list[SerializedResults]:
    """Return the serialized results of each file in `task.files`.

    Raises:
        ModelError: If the worker's package version or model checksum differs from the job's.
    """
    settings = task.settings
    if settings.version != version("ood-edge"):
        raise ModelError(
            f"A worker has ood-edge {version('ood-edge')}. Install {settings.version} there."
        )
    detector = _load_detector(task.model, settings.model_checksum, settings.device, task.threads)
    results = []
    for path in task.files:
        # With one worker per core, prefetching would only take CPU time from other workers.
        scanned_frames = scan_files(
            detector,
            [path],
            settings.time_range,
            count(1),
            settings.exact,
            settings.alarm_settings,
            ahead=task.threads > 1,
        )
        results.append(
            serialize_results(scanned_frames, settings.include_snapshots, settings.include_heatmaps)
        )
    return results


@lru_cache(maxsize=1)
def _load_detector(path: Path, checksum: str, device: Device, threads: int) -> Detector:
    cv2.setNumThreads(1)
    model_file = read_model(path)
    if model_file.checksum != checksum:
        raise ModelError(
            f"A worker read a different model at {path}. Was it replaced during the run?"
        )
    return Detector(model_file, device=device, threads=threads)
