"""Fixtures and command-line helpers that all tests share."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import onnx
import pytest
from hypothesis import settings
from process_runner import ProcessRunner, require_program
from safetensors.numpy import save_file
from synthetic_frames import generate_frames, write_video
from tiny_dinov2 import generate_dinov2_tensors

from ood_edge.calib import fit
from ood_edge.calib.heads.registry import HEADS
from ood_edge.cli.app import main
from ood_edge.export.backbone_graph import add_features
from ood_edge.export.backbones import find_backbone
from ood_edge.export.backbones.download import locate_weights
from ood_edge.runtime import Detector
from ood_edge.runtime.backends.tensorrt.library import TensorRtLibrary
from ood_edge.runtime.progress import Progress

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

COMMAND = [sys.executable, "-m", "ood_edge.cli"]


@pytest.fixture(scope="session")
def weights(create_shared_file):
    """The path of a tiny DINOv2 checkpoint with random weights."""
    return create_shared_file("tiny.safetensors", partial(save_file, generate_dinov2_tensors()))


@pytest.fixture(scope="session")
def clip(create_shared_file):
    """A 9 s video at 10 frames per second, with an anomaly from 5.0 to 6.4 s."""
    return create_shared_file(
        "clip.mp4",
        partial(write_video, frames=generate_frames(90, anomalous_indexes=range(50, 65))),
    )


def write_camera_clip(anomalous_indexes, path):
    """Write a 30 s video encoded like a camera stream: one keyframe per second, no B-frames."""
    source_path = write_video(path.with_name("plain.mp4"), generate_frames(300, anomalous_indexes))
    options = "-v", "error", "-i", source_path, "-g", "10", "-bf", "0", "-crf", "16"
    subprocess.run([require_program("ffmpeg"), *options, path], check=True)


@pytest.fixture(scope="session")
def normal_clip(create_shared_file):
    """A camera stream in which every frame is normal."""
    return create_shared_file("calm.mp4", partial(write_camera_clip, ()))


@pytest.fixture(scope="session")
def anomalous_clip(create_shared_file):
    """A camera stream in which every frame is anomalous."""
    return create_shared_file("intruder.mp4", partial(write_camera_clip, range(300)))


@pytest.fixture(scope="session")
def model(create_shared_file, clip, weights):
    """The path of a model fitted on the first 4 s of `clip`."""
    return create_shared_file("view.onnx", partial(fit, clip, end=4, weights=weights))


@pytest.fixture(scope="session")
def coarse_model(create_shared_file, clip, weights):
    """Like `model`, with fewer patches than clusters, so that an anomaly's patches score evenly."""
    return create_shared_file("coarse.onnx", partial(fit, clip, end=4, weights=weights, size=154))


@pytest.fixture(scope="session")
def detector(model):
    return Detector(model)


@pytest.fixture(scope="session")
def gpu_model(create_shared_file, clip, weights):
    """Like `model`, but fitted for the TensorRT target."""
    write = partial(fit, clip, end=4, weights=weights, target="tensorrt")
    return create_shared_file("gpu.onnx", write)


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    """Give each test an empty cache directory."""
    monkeypatch.setenv("OOD_EDGE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def builder():
    """TensorRT for RTX: NVIDIA's real parser and builder, which need no GPU."""
    return TensorRtLibrary(pytest.importorskip("tensorrt_rtx_bindings"))


@pytest.fixture(scope="session")
def simclr_weights(create_shared_file):
    import torch
    from resnet_checkpoints import generate_simclr_tensors

    return create_shared_file(
        "r50_1x_sk1.pth", lambda path: torch.save(generate_simclr_tensors(), path)
    )


@pytest.fixture(scope="session")
def load_backbone_graph(create_shared_file):
    """Load a backbone's FP32 graph. Its outputs are its taps, or else every head's feature."""

    def load_graph(name, weights=None, pixel_mask=None, with_features=True):
        def export_graph(path):
            backbone = find_backbone(name)
            onnx.save(
                backbone.to_onnx(backbone, locate_weights(backbone, weights, Progress())), path
            )

        graph = onnx.load(
            create_shared_file(f"{name}-{weights and weights.stem}.onnx", export_graph)
        )
        features = [head.feature for head in HEADS]
        return add_features(graph, features, pixel_mask) if with_features else graph

    return load_graph


@pytest.fixture
def ffmpeg():
    """A function that runs the ffmpeg program, as an encoder independent of the product."""
    path = require_program("ffmpeg")
    return lambda *arguments: subprocess.run(
        [path, "-v", "error", *map(str, arguments)], check=True
    )


@pytest.fixture
def browser(tmp_path):
    """A function that loads a page in headless Chromium and returns the resulting DOM."""
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking "
        "--disable-sync --disable-component-update --dump-dom"
    ).split() + ["--no-sandbox"] * (os.geteuid() == 0)
    command = [require_program("chromium"), *flags, f"--user-data-dir={tmp_path}/profile"]

    def dump_dom(*arguments):
        completed = subprocess.run(
            [*command, *arguments], cwd=tmp_path, capture_output=True, timeout=120
        )
        return completed.stdout.decode()

    return dump_dom


@pytest.fixture
def runner(tmp_path):
    """A `ProcessRunner` whose processes are killed when the test ends."""
    with ExitStack() as stack:
        yield ProcessRunner(tmp_path, stack)


@dataclass
class CliResult:
    """The exit status, standard output and standard error of a command."""

    status: int
    out: str
    err: str

    @property
    def records(self):
        """Standard output, parsed as JSON Lines."""
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_error(self, *expected_phrases):
        """Assert exit status 2 and a one-line error that contains all `expected_phrases`."""
        assert self.status == 2, self.err
        (line,) = self.err.splitlines()
        for phrase in expected_phrases:
            assert phrase in line


@pytest.fixture
def cli(capsys, monkeypatch):
    """A function that runs the command line in this process and returns a `CliResult`."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["ood-edge", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CliResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_cli


def run_cli_process(*arguments, prefix=(), **keywords):
    """Run the command line in a subprocess, under the wrapper command `prefix`."""
    command = [*map(str, prefix), *COMMAND, *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)
    return CliResult(completed.returncode, completed.stdout, completed.stderr)
