"""Measure accuracy and alarm rates with default settings on every labeled dataset.

Usage: python benchmarks/alarms.py DATA [clips ped1 ped2 objects recovery days tile cifar]
"""

import argparse
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from labelled import (
    apply_drift,
    apply_pan,
    compute_auroc,
    load_cifar,
    load_fixed_camera_clips,
    load_tile,
    score_images,
)
from video_cases import evaluate_days, evaluate_recovery, evaluate_small_objects

from ood_edge.calib import fit
from ood_edge.calib.evaluation.labels import read_labels
from ood_edge.calib.evaluation.metrics import Evaluation
from ood_edge.calib.thresholds.lighting_mode import unpack_lighting_modes
from ood_edge.runtime import Detector, Result
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.sources import read_file


def print_metrics(name: str, evaluation: Evaluation, results: Iterable[Result]) -> None:
    """Evaluate `results`, and print the frame-level and event-level metrics on one line."""
    opened_s = {}
    for result in results:
        evaluation.write(result)
        opened_s |= {event.id: result.time_s for event in result.events if event.end is None}
    delays_s = [
        max(min(times_s) - first_s, 0)
        for series in evaluation.series.values()
        for first_s, last_s in series.anomalous_ranges.values()
        if (
            times_s := [
                opened_s[e.id] for e in series.events if e.start <= last_s and e.end >= first_s
            ]
        )
    ]
    metrics = evaluation.compute_metrics()
    print(
        f"{name}: AUROC {100 * metrics.auroc:.1f}; "
        f"flagged {metrics.false_alarm_rate:.1%} of normal and "
        f"{metrics.detection_rate:.1%} of anomalous frames; "
        f"found {metrics.events_found} of {metrics.odd_stretches} with "
        f"{metrics.events} events, {metrics.false_events} false "
        f"({metrics.false_events_per_hour:.0f} an hour); {metrics.scene_changes} scene changes; "
        f"delays {np.round(delays_s, 1).tolist()} s",
        flush=True,
    )


def evaluate_clips(data_directory: Path, model_path: Path) -> None:
    """Evaluate each fixed-camera clip and, except for bottles, its drift and pan variants."""
    labels_path = data_directory / "video" / "labels.json"
    for camera in load_fixed_camera_clips(data_directory).values():
        transforms = () if camera.name == "bottles" else (apply_drift, apply_pan)
        variants = [camera.transform(transform, model_path.parent) for transform in transforms]
        for clip in [camera, *variants]:
            detector = Detector(clip.fit_model(model_path.parent))
            evaluation = Evaluation(
                {str(clip.train_path): read_labels(labels_path, camera.train_path, 1)}
            )
            print_metrics(
                clip.name, evaluation, detector.scan(clip.train_path, start=clip.fit_end_s)
            )
            if clip is camera:
                measure_noise_sensitivity(detector, clip.train_path, clip.ranges[0]["normal"])


def measure_noise_sensitivity(
    detector: Detector, clip_path: Path, normal_ranges: list[list[int]]
) -> None:
    """Print how much noise of ±1 gray level changes the scores in `normal_ranges`.

    The noise is added after the resize, which would otherwise average most of it away.
    """
    rng = np.random.default_rng(0)
    frames = (
        f
        for f in read_file(clip_path)
        if any(start <= f.index < end for start, end in normal_ranges)
    )
    images = [detector.preprocess(frame.load()).image for frame in frames]
    noisy = [np.clip(i + rng.integers(-1, 2, i.shape), 0, 255).astype(np.uint8) for i in images]
    deltas = np.abs(score_images(detector, noisy) - score_images(detector, images))
    print(f"  one gray level changes scores by {np.median(deltas):.3f}, at most {deltas.max():.3f}")


def evaluate_ucsd(name: str, data_directory: Path, model_path: Path) -> None:
    """Fit on the training clips of UCSD `name` ("ped1" or "ped2"), and evaluate its test clips."""
    directory = data_directory / name
    fit(directory / ("train" if name == "ped1" else "train_full"), model_path)
    test_paths = sorted(directory.glob("test/*.mp4" if name == "ped1" else "test*.mp4"))
    labels_path = directory / "labels.json"
    evaluation = Evaluation(
        {str(path): read_labels(labels_path, path, len(test_paths)) for path in test_paths}
    )
    print_metrics(name, evaluation, Detector(model_path).scan(*test_paths))


def evaluate_images(name: str, data_directory: Path, model_path: Path) -> None:
    """Print the AUROC and the alarm rates on the image dataset `name` ("tile" or "cifar")."""
    dataset = {"tile": load_tile, "cifar": load_cifar}[name](data_directory)
    card = fit(dataset.train, model_path).card
    detector = Detector(model_path)
    normal = score_images(detector, dataset.normal)
    anomalous = score_images(detector, dataset.anomalous)
    print(f"{name} ({card.scene.name}): AUROC {compute_auroc(normal, anomalous):.1f}")
    # The first head sets the scale, so the ratio of its thresholds at `false_alarm_rate` and
    # at the fitted rate is the score threshold for that rate.
    (lighting_mode,) = unpack_lighting_modes(read_model(model_path))
    for false_alarm_rate in (0.05, 0.02, 0.01):
        threshold = (
            lighting_mode.calibrate_heads(false_alarm_rate)[0].threshold
            / lighting_mode.calibrate_heads(card.threshold.false_alarms)[0].threshold
        )
        print(
            f"  requested {false_alarm_rate:.0%}: "
            f"flagged {np.mean(normal > threshold):.1%} of normal and "
            f"{np.mean(anomalous > threshold):.1%} of anomalous images",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    video_benchmarks = {
        "clips": evaluate_clips,
        "ped1": partial(evaluate_ucsd, "ped1"),
        "ped2": partial(evaluate_ucsd, "ped2"),
        "objects": evaluate_small_objects,
        "recovery": evaluate_recovery,
        "days": evaluate_days,
    }
    parser.add_argument("sets", nargs="*", default=[*video_benchmarks, "tile", "cifar"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.onnx")
        for name in arguments.sets:
            if name in video_benchmarks:
                video_benchmarks[name](arguments.data, model_path)
            else:
                evaluate_images(name, arguments.data, model_path)


if __name__ == "__main__":
    main()
