"""Per-frame records as JSON Lines or CSV, and events as JSON Lines."""

import csv
import json
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec

from ood_edge.pipelines.writers.summary import Summary
from ood_edge.pipelines.writers.text import Sink
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Adaptation, Event, Result

COLUMNS = ("source", "frame", "time", "score", "status")
# Each JSON key of an event, with the attribute that it holds.
_EVENT_KEYS = {
    "id": "id",
    "kind": "kind",
    "source": "source",
    "start": "start",
    "end": "end",
    "peak_score": "peak_score",
    "peak_time": "peak_time",
    "box": "box",
}
_LIVE_EVENT_KEYS = {"start_utc": "start_utc", "end_utc": "end_utc"}
_ORIGIN_KEYS = {"head": "head", "model": "model"}

EventRecord = dict[str, Any]


class _SinkWriter:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def close(self) -> None:
        self._sink.close()


class JsonlRecordWriter(_SinkWriter):
    """Writes one JSON object per frame."""

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Write the record of `result`, with its regions and any error message."""
        record = _create_record(result, result.label is not None)
        record["regions"] = [
            {"box": region.box, "area": region.area, "score": _serialize_value(region.score)}
            for region in result.regions
        ]
        record["model"] = result.model
        if result.adaptation is not None:
            record["adaptation"] = serialize_adaptation(result.adaptation)
        if result.error is not None:
            record["error"] = result.error
        self._sink.write(json.dumps(record) + "\n")


class CsvRecordWriter(_SinkWriter):
    """Writes one CSV row per frame, after a header if the sink is empty."""

    def __init__(self, sink: Sink, summary: Summary) -> None:
        super().__init__(sink)
        self._summary = summary

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Write the row of `result`."""
        record, writer = _create_record(result, self._summary.has_labels), csv.writer(self._sink)
        if self._sink.is_empty:
            writer.writerow(record)
        # Spreadsheets evaluate a cell that starts like a formula. "./" prevents that, and the
        # path still refers to the same file or directory.
        for column, name in (("source", result.source), ("label", result.label)):
            if name and name.startswith(("=", "+", "-", "@", "\t", "\r", "\n", " ")):
                record[column] = f"./{name}"
        writer.writerow(record.values())


class JsonlEventWriter(_SinkWriter):
    """Writes one JSON object when an event opens, and another when it closes."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._open_events: dict[int, Event] = {}
        self._last_result = Result("error")

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Write the events that `result` opens or closes."""
        if result.status != "error" or result.events:  # a run without events leaves an empty file
            self._sink.write("".join(json.dumps(serialize_event(e)) + "\n" for e in result.events))
        self._last_result = result
        for event in result.events:
            if self._open_events.pop(event.id, None) is None and event.end is None:
                self._open_events[event.id] = event

    def close(self) -> None:
        """End any open events at the last frame's time, so that the file leaves none open."""
        with closing(self._sink):
            for event in self._open_events.values():
                closed = replace(
                    event, end=self._last_result.time_s or 0, end_utc=self._last_result.utc
                )
                self._sink.write(json.dumps(serialize_event(closed)) + "\n")


def serialize_event(event: Event) -> EventRecord:
    """Convert `event` to a JSON-compatible record, with UTC times if it is from a live source."""
    keys = _EVENT_KEYS | (_LIVE_EVENT_KEYS if event.start_utc else {}) | _ORIGIN_KEYS
    return {key: _serialize_value(getattr(event, attribute)) for key, attribute in keys.items()}


def serialize_adaptation(adaptation: Adaptation) -> dict[str, object]:
    """Convert `adaptation` to a JSON-compatible record."""
    return {
        "shift": adaptation.shift,
        "gain": adaptation.gain,
        "provisional": adaptation.is_provisional,
    }


def deserialize_event(record: EventRecord) -> Event:
    """Convert a record from `serialize_event` to an event, ignoring unknown keys."""
    keys = _EVENT_KEYS | _LIVE_EVENT_KEYS | _ORIGIN_KEYS
    return msgspec.convert(
        {keys[key]: value for key, value in record.items() if key in keys}, Event
    )


def _create_record(result: Result, include_label: bool) -> dict[str, object]:
    values = result.source, result.frame, result.time_s, result.score, result.status
    record: dict[str, object] = dict(zip(COLUMNS, values, strict=True))
    if result.utc is not None:
        record |= {"utc": result.utc, "dropped": result.dropped or 0}
    if include_label:
        record |= {"label": result.label, "confidence": result.confidence}
    return {name: _serialize_value(value) for name, value in record.items()}


def _serialize_value(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    # Seven decimal places distinguish every FP32 score above 1 from 1.
    return round(value, 7) if isinstance(value, float) else value
