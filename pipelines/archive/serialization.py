"""Serialization of one file's results, for network transfer and the resume cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import safetensors.numpy

from ood_edge.pipelines.writers.detections import list_detections
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame, SourceFrame
from ood_edge.runtime.results import (
    Adaptation,
    Box,
    Event,
    EventHead,
    EventKind,
    Region,
    Result,
    Snapshot,
    Status,
)


@dataclass(frozen=True)
class SerializedResults:
    """The results of one file, encoded as MessagePack."""

    content: bytes
    is_complete: bool  # False if any frame had an error, which a retry might resolve


class _SerializedEvent(msgspec.Struct, array_like=True):
    id: int
    kind: EventKind
    start: float
    end: float | None
    peak_score: float | None
    peak_time: float | None
    box: Box | None
    snapshot: bytes | None
    head: EventHead | None
    model: str | None


class _SerializedFrame(msgspec.Struct, array_like=True):
    status: Status
    score: float | None
    box: Box | None
    frame: int | None
    time_s: float | None
    latency_ms: float | None
    error: str | None
    events: list[_SerializedEvent]
    snapshot: bytes | None  # of an anomalous image
    label: str | None
    confidence: float | None
    regions: tuple[Region, ...]
    geometry: tuple[tuple[int, int], Box] | None  # the frame's size, and the heatmap's area
    heatmap: list[list[float]] | None
    model: str | None
    adaptation: Adaptation | None


def serialize_results(
    scanned_frames: Iterable[tuple[SourceFrame, Result]],
    include_snapshots: bool,
    include_heatmaps: bool,
) -> SerializedResults:
    """Encode one file's results.

    Args:
        scanned_frames: The file's frames with their results.
        include_snapshots: Whether to encode each detection's snapshot.
        include_heatmaps: Whether to encode what a mask is rendered from.
    """
    frames = []
    for source_frame, result in scanned_frames:
        preprocessed = (
            source_frame.preprocessed
            if isinstance(source_frame.preprocessed, PreprocessedFrame)
            else None
        )
        snapshots = {
            detection.event: _serialize_snapshot(detection.snapshot)
            for detection in (list_detections(result, preprocessed) if include_snapshots else ())
        }
        events = [
            _SerializedEvent(
                event.id,
                event.kind,
                event.start,
                event.end,
                event.peak_score,
                event.peak_time,
                event.box,
                snapshots.get(event),
                event.head,
                event.model,
            )
            for event in result.events
        ]
        # Replace the path with a placeholder: it may not be valid UTF-8, and the reader may
        # refer to the same file by another path.
        error = result.error and result.error.replace(result.source or "", "\0")
        heatmap = result.heatmap if include_heatmaps else None
        frames.append(
            _SerializedFrame(
                result.status,
                result.score,
                result.box,
                result.frame,
                result.time_s,
                result.latency_ms,
                error,
                events,
                snapshots.get(None),
                result.label,
                result.confidence,
                result.regions,
                (preprocessed.size, preprocessed.area) if preprocessed else None,
                # Without a region, the mask is empty whatever the heatmap's values.
                None if heatmap is None else heatmap.tolist() if result.regions else [],
                result.model,
                result.adaptation,
            )
        )
    return SerializedResults(
        msgspec.msgpack.encode(frames), not any(frame.error for frame in frames)
    )


def deserialize_results(
    content: bytes, source: str, event_ids: Iterator[int]
) -> Iterator[tuple[Result, PreprocessedFrame | None]]:
    """Yield the results as a serial run would, renumbering events from `event_ids`."""
    id_mapping: dict[int, int] = {}
    for record in msgspec.msgpack.decode(content, type=list[_SerializedFrame]):
        id_mapping.update(
            (event.id, next(event_ids)) for event in record.events if event.end is None
        )
        events = tuple(
            Event(
                id_mapping[event.id],
                event.kind,
                source,
                event.start,
                event.end,
                event.peak_score,
                event.peak_time,
                event.box,
                _deserialize_snapshot(event.snapshot),
                head=event.head,
                model=event.model,
            )
            for event in record.events
        )
        snapshot = _deserialize_snapshot(record.snapshot)
        error = record.error and record.error.replace("\0", source)
        heatmap = snapshot.heatmap if snapshot else None
        if record.heatmap is not None:
            heatmap = np.array(record.heatmap, np.float32)
        result = Result(
            record.status,
            record.score,
            heatmap,
            record.box,
            events,
            source,
            record.frame,
            record.time_s,
            record.latency_ms,
            error,
            label=record.label,
            confidence=record.confidence,
            regions=record.regions,
            model=record.model,
            adaptation=record.adaptation,
        )
        yield result, record.geometry and _create_preprocessed_frame(*record.geometry, snapshot)


def _serialize_snapshot(snapshot: Snapshot) -> bytes:
    arrays = {"rgb": snapshot.rgb, "heatmap": snapshot.heatmap, "area": np.array(snapshot.area)}
    contiguous_arrays = {
        name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None
    }
    return safetensors.numpy.save(contiguous_arrays)


def _deserialize_snapshot(content: bytes | None) -> Snapshot | None:
    if content is None:
        return None
    arrays = safetensors.numpy.load(content)
    return Snapshot(arrays["rgb"], arrays.get("heatmap"), Box(*arrays["area"].tolist()))


def _create_preprocessed_frame(
    size: tuple[int, int], area: Box, snapshot: Snapshot | None
) -> PreprocessedFrame:
    """Create a frame for the writers, with only the pixels that they read: a snapshot's."""
    no_pixels = np.empty((0, 0, 3), np.uint8)
    return PreprocessedFrame(
        lambda: snapshot.rgb if snapshot else no_pixels, size, no_pixels, area, 0
    )
