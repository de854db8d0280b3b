"""The C++ scorer. `make native` builds it."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import CliResult
from msgspec import structs
from synthetic_frames import generate_frames, generate_texture, write_image, write_video

from ood_edge.runtime.model.file import read_model

EXECUTABLE_PATH = Path(__file__).parent.parent / "build" / "native" / "ood-edge-score"
pytestmark = pytest.mark.skipif(not EXECUTABLE_PATH.exists(), reason="needs `make native`")


def run_native(*arguments):
    process = subprocess.run(
        [EXECUTABLE_PATH, *arguments], capture_output=True, text=True, timeout=60
    )
    return CliResult(process.returncode, process.stdout, process.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("crop", [(0, 0, 1, 1), (0.11, 0.2, 0.93, 0.9)])
def test_native_records_match_python_on_lossless_input(tmp_path, cli, model, crop):
    model_file = read_model(model)
    card = structs.replace(
        model_file.card, resize=structs.replace(model_file.card.resize, crop=crop)
    )
    replace(model_file, card=card).write(tmp_path / "m.onnx")
    noise = np.random.default_rng(0).integers(0, 40, (1501, 2001, 3), np.uint8)
    sources = [
        write_video(
            tmp_path / "a.mkv",
            generate_frames(6, anomalous_indexes=[4]),
            codec="ffv1",
            pix_fmt="bgr0",
        ),
        write_image(tmp_path / 'large "é".png', generate_texture(0, 2001, 1501) // 2 + noise),
        write_image(tmp_path / "small.png", generate_texture(0, 100, 75)),
    ]
    native_run = run_native(tmp_path / "m.onnx", *sources)
    python_run = cli("score", *sources, "-m", tmp_path / "m.onnx", "--exact", "--format", "jsonl")
    assert (native_run.status, len(native_run.records)) == (0, 8)
    for actual, expected in zip(native_run.records, python_run.records, strict=True):
        del expected["regions"], expected["model"]  # the C++ scorer has neither
        assert list(actual) == list(expected)
        assert actual == expected | {"score": pytest.approx(expected["score"], rel=0.01)}


def test_native_scores_trained_model_and_rejects_bicubic_resize(tmp_path, cli):
    model_directory = Path(__file__).parent / "models"
    image = write_image(tmp_path / "a.png", generate_texture(0))
    (actual,) = run_native(model_directory / "format-3-csi.onnx", image).records
    (expected,) = cli(
        "score", image, "-m", model_directory / "format-3-csi.onnx", "--format", "jsonl"
    ).records
    assert actual["score"] == pytest.approx(expected["score"], rel=0.01)
    run_native(model_directory / "format-3-recipe.onnx", image).assert_error("bicubic")


@pytest.mark.slow
def test_native_reports_invalid_sources_and_models(tmp_path, model, clip):
    (tmp_path / "text.jpg").write_text("not an image")
    run = run_native(model, tmp_path / "text.jpg", clip)
    assert (run.status, run.records[0]["status"], len(run.records)) == (1, "error", 91)
    run_native(model, tmp_path / "gone.mp4").assert_error("not a file")
    run_native(tmp_path / "text.jpg", clip).assert_error("ood-edge fit")
