"""An evaluation's metrics as table rows, for the terminal and the report."""

from ood_edge.calib.evaluation.categories import CategoryMetrics, DatasetMetrics
from ood_edge.calib.evaluation.metrics import Metrics
from ood_edge.pipelines.writers.table import align_columns
from ood_edge.pipelines.writers.text import escape_control_characters


def list_metric_rows(metrics: Metrics) -> list[tuple[str, str]]:
    """Return the name and the formatted value of each metric that could be measured."""
    rows = []
    if metrics.auroc is not None and metrics.average_precision is not None:
        rows.append(("AUROC", f"{metrics.auroc:.1%}"))
        rows.append(("average precision", f"{metrics.average_precision:.1%}"))
    if metrics.false_alarm_rate is not None:
        rows.append(
            (
                "false alarms",
                f"{metrics.false_alarm_rate:.2%} of {metrics.normal_frames:,} normal frames",
            )
        )
    if metrics.detection_rate is not None:
        detected = f"{metrics.detection_rate:.2%} of {metrics.odd_frames:,} anomalous frames"
        rows.append(("detected", detected))
    if metrics.odd_stretches:
        found = (
            f"{metrics.events_found} of {metrics.odd_stretches} anomalous ranges, "
            f"by {metrics.events} events in total"
        )
        rows.append(("events found", found))
    if metrics.false_events_per_hour is not None:
        rate = f"{metrics.false_events_per_hour:.1f} an hour"
        rows.append(
            ("false events", f"{metrics.false_events} in {metrics.normal_seconds:,.0f} s: {rate}")
        )
    if metrics.scene_changes:
        duration = f"{metrics.scene_changed_seconds:,.0f} s"
        rows.append(("scene changed", f"{metrics.scene_changes}, for {duration}: not screening"))
    if metrics.freezes:
        duration = f"{metrics.frozen_seconds:,.0f} s"
        rows.append(("frozen", f"{metrics.freezes}, for {duration}: not screening"))
    return rows


def list_category_rows(metrics: DatasetMetrics) -> list[tuple[str, ...]]:
    """Return a header, a row for each category and defect type, and the mean of several."""
    rows: list[tuple[str, ...]] = [
        ("category", "AUROC", "detected", "false alarms", "pixel AUROC", "AUPRO")
    ]
    for category in metrics.categories:
        rows.append(_create_category_row(category, include_counts=True))
        rows += [
            (f"  {name}", "", _format_rate(defect.detection_rate, defect.image_count), "", "", "")
            for name, defect in category.defects.items()
        ]
    if len(metrics.categories) > 1:
        rows.append(_create_category_row(metrics.mean, include_counts=False))
    return rows


def format_metrics_table(metrics: Metrics | DatasetMetrics) -> str:
    """Format `metrics` for a terminal."""
    if isinstance(metrics, Metrics):
        return "".join(f"{name:<19}{value}\n" for name, value in list_metric_rows(metrics))
    rows = [tuple(map(escape_control_characters, row)) for row in list_category_rows(metrics)]
    return "".join(f"{line}\n" for line in align_columns(rows))


def _create_category_row(category: CategoryMetrics, include_counts: bool) -> tuple[str, ...]:
    return (
        category.name,
        _format_rate(category.auroc),
        _format_rate(category.detection_rate, category.anomalous_count * include_counts),
        _format_rate(category.false_alarm_rate, category.normal_count * include_counts),
        _format_rate(category.pixel_auroc),
        _format_rate(category.aupro),
    )


def _format_rate(rate: float | None, total_count: int = 0) -> str:
    if rate is None:
        return "-"
    counts = f" ({round(rate * total_count):,} of {total_count:,})" if total_count else ""
    return f"{rate:.1%}{counts}"
