"""Human-readable tables of events and anomalous images."""

from datetime import datetime

from ood_edge.pipelines.writers.summary import Summary
from ood_edge.pipelines.writers.text import Sink, escape_control_characters
from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Box, Event, Result
from ood_edge.runtime.times import format_time

_IMAGE_ROW_FORMAT = "{:<8}{:<22}{}"


class DetectionTableWriter:
    """Collects the events of videos and the anomalous images, and writes tables on close."""

    def __init__(self, sink: Sink, summary: Summary) -> None:
        self._sink, self._summary = sink, summary
        self._event_rows: dict[int, tuple[str, ...]] = {}
        self._image_rows: list[str] = []
        self._scored_media_types: set[str] = set()

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Collect the events of `result`, and its image if it is anomalous."""
        self._event_rows.update((event.id, _format_event_row(event)) for event in result.events)
        if result.score is not None:
            self._scored_media_types.add("images" if result.time_s is None else "video")
        if result.status == "ood" and result.time_s is None:
            self._image_rows.append(
                _IMAGE_ROW_FORMAT.format(
                    f"{result.score:.2f}", _format_box(result.box), result.source
                )
            )

    def close(self) -> None:
        """Write a table for each type of media that was scored, and close the sink."""
        if "video" in self._scored_media_types:
            headings = "event", "kind", "start", "end", "peak", "at", "box", "source"
            self._write_table(align_columns([headings, *self._event_rows.values()]), "No events.")
        if "images" in self._scored_media_types:
            self._write_table(
                [_IMAGE_ROW_FORMAT.format("score", "box", "anomalous image"), *self._image_rows],
                "No anomalous images.",
            )
        self._sink.close()

    def _write_table(self, lines: list[str], empty_message: str) -> None:
        """Write a header and its rows, or `empty_message` if `lines` has only the header."""
        if self._summary.status_counts["error"] or not self._summary.is_complete:
            empty_message = (
                "Nothing found in the frames that were scored. The others were not screened."
            )
        lines.insert(1, "─" * max(map(len, lines)))
        for line in lines if len(lines) > 2 else [empty_message]:
            self._sink.write(escape_control_characters(line) + "\n")


class EventLineWriter:
    """Writes a line, in local time, whenever a camera's event opens or closes."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Write a line for each event that `result` opens or closes."""
        for event in result.events:
            local_time = (event.end_utc or event.start_utc or datetime.now()).astimezone()
            transition = (
                "opened" if event.end is None else f"closed after {event.end - event.start:.1f} s"
            )
            peak = f", peak {event.peak_score:.2f}" if event.peak_score else ""
            line = (
                f"{local_time:%Y-%m-%d %H:%M:%S}  {event.source}  "
                f"event {event.id} ({event.kind}) {transition}"
            )
            self._sink.write(escape_control_characters(line + peak) + "\n")

    def close(self) -> None:
        """Close the sink."""
        self._sink.close()


def align_columns(rows: list[tuple[str, ...]]) -> list[str]:
    """Pad the cells of each column to one width. Rich takes seconds for thousands of rows."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _format_event_row(event: Event) -> tuple[str, ...]:
    return (
        str(event.id),
        event.kind,
        format_time(event.start),
        "open" if event.end is None else format_time(event.end),
        "" if event.peak_score is None else f"{event.peak_score:.2f}",
        "" if event.peak_time is None else format_time(event.peak_time),
        _format_box(event.box),
        event.source or "",
    )


def _format_box(box: Box | None) -> str:
    return "" if box is None else ",".join(map(str, box))
