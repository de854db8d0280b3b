"""Compare inspection latency with anomalib's PatchCore, EfficientAD-S and Dinomaly, in one run.

anomalib (6 GB with its torch) is installed into a virtual environment in the work directory.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

from measure import open_work_directory
from peers import start_worker

from ood_edge.pipelines.benchmark.machine import describe_machine
from ood_edge.runtime import Detector
from ood_edge.runtime.sources import list_files

PEERS = "PatchCore", "EfficientAD-S", "Dinomaly"
IMAGE_COUNT = 10


def time_detector(detector: Detector, paths: list[str]) -> dict[str, float]:
    """Decode, resize and score `paths`, and return the elapsed seconds as the worker does."""
    started = time.perf_counter()
    list(detector.scan(paths))
    return {"seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="fitted on the same training images")
    parser.add_argument("--work", type=Path, help="directory that caches anomalib and its exports")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    paths = [str(path.resolve()) for path in list_files([arguments.images])][:IMAGE_COUNT]
    detectors = {path.name: Detector(path, threads=arguments.threads) for path in arguments.models}
    request = {
        "training_count": next(iter(detectors.values())).card.frames,
        "threads": arguments.threads,
    }
    with (
        open_work_directory(arguments.work) as work_directory,
        start_worker(work_directory, "anomalib_inspection_worker.py") as send_request,
    ):
        methods = {name: partial(time_detector, detector) for name, detector in detectors.items()}
        methods |= {name: partial(send_request, method=name, **request) for name in PEERS}
        rounds = [
            {name: method(paths=paths)["seconds"] for name, method in methods.items()}
            for _ in range(arguments.rounds)
        ]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in methods}
    print(f"{describe_machine()}; {arguments.threads} threads")
    for name, elapsed_s in seconds.items():
        ratio = min(seconds[peer] for peer in PEERS) / elapsed_s
        print(f"{name:<24}{1000 * elapsed_s / len(paths):6.0f} ms{ratio:7.2f}x the fastest peer")


if __name__ == "__main__":
    main()
