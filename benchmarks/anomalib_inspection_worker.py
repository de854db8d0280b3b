"""The anomalib worker of `inspection_peers.py`, which starts it in anomalib's virtual environment.

Each line of standard input is a JSON request; each response is one line of standard output. The
models have anomalib's default architectures with untrained weights, so only their timing is valid.
"""

import json
import os
import sys
import time
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import cv2
import openvino
import timm
import torch
from anomalib.deploy import OpenVINOInferencer
from anomalib.models import Dinomaly, EfficientAd, Patchcore

METHODS = {
    "PatchCore": (Patchcore, 256),
    "EfficientAD-S": (EfficientAd, 256),
    "Dinomaly": (Dinomaly, 392),
}
PATCHCORE_BANK_SHAPE = 0.1 * 32 * 32, 1536  # its coreset's rows per training image, and width


def create_untrained_model(create_model, *arguments, **keywords) -> torch.nn.Module:
    """Call timm's `create_model` without downloading weights."""
    return create_model(*arguments, **keywords | {"pretrained": False})


@cache
def load_inferencer(method: str, training_count: int, threads: int) -> OpenVINOInferencer:
    """Export `method` with a static shape, as fitted on `training_count` images, and load it."""
    model_class, side = METHODS[method]
    path = Path(f"{method}-{training_count}", "static.xml")
    if not path.exists():
        with patch.object(timm, "create_model", partial(create_untrained_model, timm.create_model)):
            model = model_class(
                pre_processor=False, post_processor=False, evaluator=False, visualizer=False
            )
        if method == "PatchCore":
            rows_per_image, width = PATCHCORE_BANK_SHAPE
            model.model.memory_bank = torch.rand(int(rows_per_image * training_count), width)
        exported = openvino.Core().read_model(
            model.eval().to_openvino(path.parent, input_size=(side, side))
        )
        exported.reshape([1, 3, side, side])
        openvino.save_model(exported, path, compress_to_fp16=False)
    return OpenVINOInferencer(path, device="CPU", config={"INFERENCE_NUM_THREADS": threads})


def time_images(method: str, training_count: int, threads: int, paths: list[str]) -> float:
    """Return the seconds to decode, resize and score `paths`, after one warm-up image."""
    side = METHODS[method][1]
    inferencer = load_inferencer(method, training_count * (method == "PatchCore"), threads)
    for index, path in enumerate([paths[0], *paths]):
        if index == 1:
            started = time.perf_counter()
        inferencer.predict(
            cv2.cvtColor(cv2.resize(cv2.imread(path), (side, side)), cv2.COLOR_BGR2RGB)
        )
    return time.perf_counter() - started


def main() -> None:
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirect the libraries' progress output to standard error
    for line in sys.stdin:
        print(json.dumps({"seconds": time_images(**json.loads(line))}), file=responses, flush=True)


if __name__ == "__main__":
    main()
