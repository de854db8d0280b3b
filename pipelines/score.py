"""The scoring pipeline: run a detector over files and pass each result to the writers."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import cv2

from ood_edge.calib.options import DEFAULT_FALSE_ALARMS
from ood_edge.calib.window_check import WindowCheck
from ood_edge.pipelines.interrupts import INTERRUPTS
from ood_edge.pipelines.request import ScoreRequest
from ood_edge.pipelines.writers import Writer
from ood_edge.pipelines.writers.factory import create_writers
from ood_edge.pipelines.writers.masks import MaskWriter
from ood_edge.pipelines.writers.summary import Summary
from ood_edge.runtime.backends.devices import resolve_target
from ood_edge.runtime.detector import Detector
from ood_edge.runtime.errors import DatasetError, OptionError, SourceError
from ood_edge.runtime.output_kinds import check_outputs
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.progress import Progress
from ood_edge.runtime.results import Result
from ood_edge.runtime.sources import list_files
from ood_edge.runtime.sources.files.discovery import is_image
from ood_edge.runtime.sources.files.video import read_duration_s
from ood_edge.runtime.streaming.stream import scan_files
from ood_edge.runtime.times import TimeRange, format_time

ScoredFrames = Generator[tuple[Result, PreprocessedFrame | None], None, None]


def run_scoring(
    request: ScoreRequest, progress_context: AbstractContextManager[Progress]
) -> Summary:
    """Validate the outputs of `request`, score its sources and return the run's summary."""
    files = list_files(request.sources)
    check_outputs(
        request.list_outputs(is_live=False),
        chain(files, request.list_inputs()),
        overwrite=request.overwrite,
    )
    if request.annotate and (len(files) > 1 or is_image(files[0])):
        raise OptionError("--annotate takes one video.")
    summary = Summary()
    summary.threshold = request.settings.threshold
    summary.skipped += filter(None, [files.describe_skipped()])
    writers = create_writers(request, summary)
    if request.masks:
        writers.insert(0, MaskWriter(request.masks, files, request.overwrite))
    score_files(files, request, summary, writers, progress_context)
    return summary


def score_files(
    files: Sequence[Path],
    request: ScoreRequest,
    summary: Summary,
    writers: Sequence[Writer],
    progress_context: AbstractContextManager[Progress],
) -> None:
    """Score `files`, pass each result to `summary` and `writers`, and close the writers.

    `progress_context` exits before the writers close, so that a table is never printed over a
    progress bar.

    Raises:
        DatasetError: If every frame was in a learning window.
    """
    cv2.setNumThreads(1)  # OpenCV's resize thread pool would compete with inference for cores
    with ExitStack() as stack:
        stack.callback(close_writers, writers)
        progress = stack.enter_context(progress_context)
        if request.model is None:
            scored_frames = _learn_and_scan(files, request, summary, progress)
        elif request.is_distributed:
            from ood_edge.pipelines.archive.scheduler import score_distributed

            scored_frames = score_distributed(files, request, summary, progress)
        else:
            detector = Detector(
                request.model, device=request.device, threads=request.fit.threads, progress=progress
            )
            summary.backend = detector.backend_name
            summary.has_labels = bool(detector.card.classes)
            scored_frames = _scan_with_progress(detector, files, request, count(1), progress)
        last_warned_source = None
        summary.is_complete = False
        for result, preprocessed in stack.enter_context(closing(scored_frames)):
            # Warn once per file. The records contain every error.
            if result.error and result.source != last_warned_source:
                progress.warn(result.error)
                last_warned_source = result.source
            for writer in (summary, *writers):
                writer.write(result, preprocessed)
        summary.is_complete = True
    if summary.status_counts["learning"] and not summary.scored_count:
        raise DatasetError(
            "No frame was left to screen after the learning window. "
            "Pass a shorter --learn, or a model with -m."
        )


def close_writers(writers: Sequence[Writer]) -> None:
    """Close every writer with signals blocked, even if one of them raises."""
    with INTERRUPTS.block_signals(), ExitStack() as stack:
        for writer in writers:
            stack.callback(writer.close)


def _scan_with_progress(
    detector: Detector,
    files: Sequence[Path],
    request: ScoreRequest,
    event_ids: Iterator[int],
    progress: Progress,
    learned_until_s: float = 0,
) -> ScoredFrames:
    """Yield each frame's result and update `progress`. A signal stops it between frames."""
    file_index, duration_s = 0, None
    time_range = request.time_range
    with (
        INTERRUPTS.defer_signals() as stop_event,
        closing(
            scan_files(
                detector,
                files,
                time_range,
                event_ids,
                request.exact,
                request.settings,
                learned_until_s,
                stop_event,
            )
        ) as scanned_frames,
    ):
        for source_frame, result in scanned_frames:
            preprocessed = source_frame.preprocessed
            yield result, preprocessed if isinstance(preprocessed, PreprocessedFrame) else None
            if source_frame.is_last:
                file_index, duration_s = file_index + 1, None
            elif duration_s is None:
                duration_s = _read_scored_duration_s(files[file_index], time_range)
            file_fraction = (
                min(((result.time_s or 0) - time_range.start_s) / duration_s, 1)
                if duration_s
                else 0
            )
            progress.update("Scoring", file_index + file_fraction, len(files))
    if INTERRUPTS.received:
        raise INTERRUPTS.received


def _read_scored_duration_s(path: Path, time_range: TimeRange) -> float:
    """Return the duration of `path` within `time_range`, or 0 if it cannot be read."""
    with suppress(SourceError):
        return time_range.compute_overlap_s(read_duration_s(path))
    return 0


def _learn_and_scan(
    files: Sequence[Path], request: ScoreRequest, summary: Summary, progress: Progress
) -> ScoredFrames:
    """Fit a model on each clip's learning window, then score the rest of that clip."""
    if any(map(is_image, files)):
        raise OptionError(
            "Images need a model. Create one with `ood-edge fit NORMAL -o model.onnx`, "
            "and pass it with -m."
        )
    if len(files) > 1 and request.learn_s is None:
        raise OptionError(
            "Multiple clips need a model (-m), because a clip may begin with the incident. "
            "If each begins normally, specify that duration with --learn."
        )
    if len(files) > 1 and request.save_model:
        raise OptionError("--save-model takes one clip. For several, use `ood-edge fit`.")
    from ood_edge.calib.learning_window import (
        choose_learning_window,
        create_detector,
        fit_learning_window,
    )

    options = replace(request.fit, target=resolve_target(request.device, progress))
    event_ids = count(1)
    for path in files:
        try:
            window = choose_learning_window(path, request.time_range, request.learn_s)
            window_fit = fit_learning_window(path, window, options, progress)
        except (SourceError, DatasetError) as error:
            if len(files) == 1:
                raise
            yield Result("error", source=str(path), frame=0, error=str(error)), None
            continue
        detector = create_detector(window_fit, options.threads, request.exact, progress)
        summary.backend = detector.backend_name
        if request.save_model:
            window_fit.model.write(request.save_model)
        if (
            options.false_alarms not in (None, DEFAULT_FALSE_ALARMS)
            and window_fit.model.card.threshold.warning
        ):
            progress.warn(window_fit.model.card.threshold.warning)
        del window_fit
        summary.notices.append(
            f"{path}: {format_time(window.start_s)} to {format_time(window.end_s)} was not "
            f"screened: those {window.end_s - window.start_s:.1f} s were learned as normal."
        )
        window_check = WindowCheck(window, detector.extract_features)
        with closing(
            _scan_with_progress(detector, [path], request, event_ids, progress, window.end_s)
        ) as scored_frames:
            for result, preprocessed in scored_frames:
                if preprocessed is not None:
                    window_check.add_frame(result, preprocessed.image)
                yield result, preprocessed
        if window_check.is_unlike_rest():
            summary.notices.append(
                f"{path}: the learning window is unlike the rest of the clip. If the clip begins "
                "with the incident, that was missed, and events may mark the normal scene. Fit on "
                "normal video with `ood-edge fit`, and pass the model with -m."
            )
