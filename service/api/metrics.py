"""Prometheus metrics of the cameras."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ood_edge.runtime.preprocessing.frames import PreprocessedFrame
from ood_edge.runtime.results import Result
from ood_edge.service.health import CameraHealth
from ood_edge.service.notifiers.outbox import Outbox

_AGE_BUCKETS_S = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5


@dataclass(frozen=True)
class MonitoredCamera:
    """The camera state that the HTTP server reads."""

    health: CameraHealth
    outboxes: Mapping[str, Outbox]  # by receiver type


class MetricsCollector:
    """Collects camera and process metrics in its own registry."""

    def __init__(self, cameras: Sequence[MonitoredCamera]) -> None:
        self._cameras = cameras
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._age_histogram = Histogram(
            "ood_edge_frame_age_seconds",
            "Time from a frame's arrival to its score",
            ["camera"],
            buckets=_AGE_BUCKETS_S,
            registry=self._registry,
        )

    def format_text(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        return generate_latest(self._registry)

    def create_age_writer(self, camera_name: str) -> "FrameAgeWriter":
        """Create the writer that records frame ages for `camera_name`."""
        return FrameAgeWriter(self._age_histogram.labels(camera_name))

    def collect(self) -> Iterator[Metric]:
        """Yield the current camera metrics. The registry calls this at each scrape."""

        def create_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"ood_edge_{name}", description, labels=["camera", *labels])

        def create_counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"ood_edge_{name}", description, labels=["camera", *labels])

        screening = create_gauge("screening", "1 while the camera is healthy")
        alarm = create_gauge("alarm", "1 while an ood event is open")
        adapted = create_gauge("adapted", "1 while frames are corrected for a shift or the light")
        score = create_gauge("score", "The latest score; absent unless the camera is screening")
        frames = create_counter("frames", "Frame records by status", "status")
        dropped = create_counter("frames_dropped", "Frames dropped to bound latency")
        events = create_counter("events", "Events opened", "kind")
        pending = create_gauge("events_waiting", "Messages not yet delivered", "receiver")
        lost = create_counter("events_lost", "Messages discarded", "receiver")
        failed_writes = create_counter("writes_failed", "Failed disk writes")
        for camera in self._cameras:
            health, name = camera.health, camera.health.name
            screening.add_metric([name], health.state == "screening")
            alarm.add_metric([name], health.alarm)
            adapted.add_metric([name], health.adaptation is not None)
            if health.state == "screening" and health.latest_scored:
                score.add_metric([name], health.latest_scored[0].score or 0)
            for status, count in health.frame_counts.items():
                frames.add_metric([name, status], count)
            dropped.add_metric([name], health.dropped_count)
            for kind, count in health.event_counts.items():
                events.add_metric([name, kind], count)
            for receiver, outbox in camera.outboxes.items():
                pending.add_metric([name, receiver], len(outbox))
                lost.add_metric([name, receiver], outbox.lost_count)
            failed_writes.add_metric([name], health.failed_write_count)
        yield from (screening, alarm, adapted, score)
        yield from (frames, dropped, events, pending, lost, failed_writes)


class FrameAgeWriter:
    """A `Writer` that records each scored frame's age in a histogram."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram

    def write(self, result: Result, preprocessed: PreprocessedFrame | None) -> None:
        """Record `result.age_ms`, in seconds, if the frame was scored."""
        if result.score is not None and result.age_ms is not None:
            self._histogram.observe(result.age_ms / 1000)

    def close(self) -> None:
        """Do nothing: there is no resource to release."""
