"""Compare ood-edge with anomalib and eager PyTorch on the same clips and threads, in one run.

Usage: python benchmarks/peers.py DATA [CLIP...] [--work DIR] [--threads 2] [--rounds 3]

anomalib (6 GB with its torch) is installed into a virtual environment in the work directory.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
import venv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from eager import create_eager_scorer
from labelled import Clip, apply_drift, apply_patrol, load_fixed_camera_clips, load_ped2
from measure import open_work_directory

from ood_edge.pipelines.benchmark.machine import describe_machine
from ood_edge.runtime import Detector
from ood_edge.runtime.sources import read_file

ANOMALIB = "anomalib[openvino]==2.9.0"
# OpenVINO and NNCF send no telemetry under CI.
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
SLOW_FRAME_STEP = 5  # the slow methods score every fifth frame, in one round only


@dataclass(frozen=True)
class Run:
    """The scores and timing of one method on one or more videos."""

    scores: list[float]
    seconds: float  # decoding included
    latencies_ms: list[float]


VideoScorer = Callable[[Path, int], Run]  # scores every `step`-th frame of a video


def run_ood_edge(model_path: Path, threads: int, path: Path, step: int) -> Run:
    """Score every frame of `path` with ood-edge. `step` is ignored."""
    detector = Detector(model_path, threads=threads)
    started = time.perf_counter()
    results = list(detector.scan(path))
    seconds = time.perf_counter() - started
    return Run([r.score for r in results], seconds, [r.latency_ms for r in results])


def run_eager(model_path: Path, path: Path, step: int) -> Run:
    """Score every `step`-th frame of `path` in eager PyTorch."""
    score, started = create_eager_scorer(model_path), time.perf_counter()
    scores = [score(frame.load()) for frame in islice(read_file(path), 0, None, step)]
    return Run(scores, time.perf_counter() - started, [])


@contextmanager
def start_worker(work_directory: Path, script_name: str) -> Iterator[Callable[..., dict]]:
    """Install anomalib if necessary, start a worker script, and yield a request function."""
    python = work_directory / "anomalib/bin/python"
    installed_marker = work_directory / "anomalib/installed"
    if not installed_marker.exists():
        venv.create(work_directory / "anomalib", with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", ANOMALIB], check=True)
        installed_marker.touch()
    with (
        (work_directory / "anomalib.log").open("w") as log,
        subprocess.Popen(
            [python, Path(__file__).resolve().with_name(script_name)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=work_directory,
            env=os.environ | NO_TELEMETRY,
        ) as worker,
    ):

        def send_request(**request: object) -> dict:
            print(json.dumps(request, default=str), file=worker.stdin, flush=True)
            if not (response := worker.stdout.readline()):
                raise SystemExit(f"anomalib failed:\n{Path(log.name).read_text()[-2000:]}")
            return json.loads(response)

        yield send_request


@contextmanager
def start_anomalib_worker(work_directory: Path) -> Iterator[Callable[..., Run]]:
    """Yield a function that scores every `step`-th frame of a video in anomalib."""
    with start_worker(work_directory, "anomalib_worker.py") as send_request:
        yield lambda path, step, **request: Run(
            **send_request(clip=path, step=step, **request), latencies_ms=[]
        )


def create_methods(
    clip: Clip, work_directory: Path, threads: int, send_request: Callable[..., Run]
) -> dict[str, tuple[VideoScorer, int]]:
    """Map each method's name to its scoring function and its frame step."""
    model_path = clip.fit_model(work_directory)
    send_request = partial(
        send_request,
        directory=work_directory / clip.name,
        train_path=clip.train_path,
        fit_frame_count=clip.fit_frame_count,
        threads=threads,
    )

    def create_anomalib_scorer(
        method: str, precision: str, strict_fp32: bool = False
    ) -> VideoScorer:
        return partial(send_request, method=method, precision=precision, strict_fp32=strict_fp32)

    resnet = {}
    if clip.name == "plaza":
        resnet_model_path = clip.fit_model(work_directory, backbone="resnet50", size=256)
        resnet["ood-edge, resnet50 at 256"] = partial(run_ood_edge, resnet_model_path, threads), 1
    return {
        "ood-edge": (partial(run_ood_edge, model_path, threads), 1),
        "DFM INT8": (create_anomalib_scorer("DFM", "INT8"), 1),
        **resnet,
        "DFM FP32": (create_anomalib_scorer("DFM", "FP32"), 1),
        "DFM FP32, without BF16": (
            create_anomalib_scorer("DFM", "FP32", strict_fp32=True),
            SLOW_FRAME_STEP,
        ),
        "PaDiM INT8": (create_anomalib_scorer("PaDiM", "INT8"), SLOW_FRAME_STEP),
        "PaDiM FP32": (create_anomalib_scorer("PaDiM", "FP32"), SLOW_FRAME_STEP),
        "AnomalyDINO FP32": (create_anomalib_scorer("AnomalyDINO", "FP32"), SLOW_FRAME_STEP),
        "eager PyTorch": (partial(run_eager, model_path), SLOW_FRAME_STEP),
    }


def run_methods(
    clip: Clip, methods: dict[str, tuple[VideoScorer, int]], rounds: int
) -> dict[str, list[Run]]:
    """Run the methods interleaved, so that machine noise affects them equally."""
    runs: dict[str, list[Run]] = {name: [] for name in methods}
    for round_index in range(rounds):
        for name, (score_video, step) in methods.items():
            if step == 1 or round_index == rounds // 2:
                video_runs = [score_video(path, step) for path in clip.test_paths]
                scores = [score for run in video_runs for score in run.scores]
                latencies = [ms for run in video_runs for ms in run.latencies_ms]
                runs[name].append(Run(scores, sum(run.seconds for run in video_runs), latencies))
    return runs


def measure_full_pass_ms(clip: Clip, work_directory: Path, threads: int) -> float:
    """Measure the median latency without patch reuse, over 50 frames."""
    detector = Detector(clip.fit_model(work_directory), threads=threads)
    frames = [frame.load() for frame in islice(read_file(clip.test_paths[0]), 50)]
    return statistics.median(detector.score(rgb).latency_ms for rgb in frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("clips", nargs="*")
    parser.add_argument("--work", type=Path, help="directory that caches anomalib and models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    data_directory, threads = arguments.data.resolve(), arguments.threads
    torch.set_num_threads(threads)
    print(f"{describe_machine()}; {threads} threads")
    with (
        open_work_directory(arguments.work) as work_directory,
        start_anomalib_worker(work_directory) as send_request,
    ):
        cameras = load_fixed_camera_clips(data_directory)
        transformed_clips = [
            cameras["plaza"].transform(transform, work_directory)
            for transform in (apply_drift, apply_patrol)
        ]
        for clip in [*cameras.values(), load_ped2(data_directory), *transformed_clips]:
            if arguments.clips and clip.name not in arguments.clips:
                continue
            methods = create_methods(clip, work_directory, threads, send_request)
            runs = run_methods(clip, methods, arguments.rounds)
            speeds = {
                name: [len(r.scores) / r.seconds for r in method_runs]
                for name, method_runs in runs.items()
            }
            print(f"\n{clip.name:<28}frames/s     range   ours is   AUROC")
            for name, (_, step) in methods.items():
                speed = statistics.median(speeds[name])
                speed_range = f"{min(speeds[name]):.0f}-{max(speeds[name]):.0f}"
                print(
                    f"{name:<28}{speed:8.0f}{speed_range:>10}"
                    f"{statistics.median(speeds['ood-edge']) / speed:9.2f}x"
                    f"{clip.compute_auroc(runs[name][0].scores, step):8.1f}"
                )
            p99 = np.quantile([ms for run in runs["ood-edge"] for ms in run.latencies_ms], 0.99)
            ratio = p99 / measure_full_pass_ms(clip, work_directory, threads)
            print(f"our p99 is {p99:.1f} ms: {ratio:.2f}x a full pass", flush=True)


if __name__ == "__main__":
    main()
