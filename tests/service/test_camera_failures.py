"""Tests that camera failures are isolated, and that a shutdown loses no record."""

import json
import re
import shutil
import sys

import pytest
from process_runner import RtspServer, find_free_port, http_get, read_json_lines, wait_until
from safetensors.numpy import save_file
from tiny_dinov2 import generate_dinov2_tensors


@pytest.mark.slow
def test_camera_startup_failure_does_not_stop_other_cameras(
    runner, model, gpu_model, weights, normal_clip
):
    url, port = RtspServer(runner).start(cam=normal_clip).url(), find_free_port()
    (runner.directory / "state/damaged").mkdir(parents=True)
    (runner.directory / "state/damaged/state.json").write_text('{"last_id": 4, "op')
    (runner.directory / "state/unwritable").touch()
    settings = {
        "good": f"model = '{model}'",
        "damaged": f"model = '{model}'",
        "unwritable": f"model = '{model}'",
        "no-tensorrt": f"model = '{gpu_model}'",
        "no-torch": f"backbone = 'swav'\nweights = '{weights}'\nlearn = 2",
    }
    tables = "".join(f"[cameras.{name}]\n{keys}\n" for name, keys in settings.items())
    (runner.directory / "c.toml").write_text(
        f"state = 'state'\nserve = {port}\nsource = '{url}'\n{tables}"
    )
    script = (
        "import sys\nclass Blocker:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'torch': raise ModuleNotFoundError(name, name=name)\n"
        "sys.meta_path.insert(0, Blocker)\nfrom ood_edge.cli.app import main; main()"
    )
    process = runner.start(sys.executable, "-c", script, "watch", "c.toml")
    expected = dict.fromkeys(settings, "failed") | {"good": "screening"}
    wait_until(
        lambda: json.loads(http_get(f"http://127.0.0.1:{port}/healthz")[1] or "{}") == expected
    )
    wait_until(lambda: process.log.read_text().count("has failed") == 4)
    for cause in ("state.json cannot be read", "TensorRT cannot be imported", '".[torch]"'):
        assert cause in process.log.read_text()
    assert (runner.directory / "state/damaged/state.json").read_text() == '{"last_id": 4, "op'


@pytest.mark.slow
def test_saved_model_is_rejected_when_weights_change(tmp_path, cli, model, weights):
    (tmp_path / "a").mkdir()
    shutil.copy(model, tmp_path / "a/model.onnx")
    moved_weights, other_weights = shutil.copy(weights, tmp_path / "moved"), tmp_path / "other"
    save_file(generate_dinov2_tensors(seed=1), other_weights)
    command = "score", "/dev/video987", "--name", "a", "--state", tmp_path, "--end", 0.2
    for options, is_rejected in [
        (["--weights", other_weights], True),
        (["--weights", moved_weights], False),
        ([], True),
        (["--weights", weights], False),
    ]:
        assert ("fitted with other weights" in cli(*command, *options).err) == is_rejected
    assert (tmp_path / "a/model.onnx").read_bytes() == model.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [2, 15])
def test_shutdown_writes_frame_in_progress(runner, model, anomalous_clip, signal_number):
    script = f"""
import os, time
from ood_edge.cli.app import main
from ood_edge.runtime.streaming.stream import Stream

score_frame, count = Stream._score_frame, 0

def score_slowly(*arguments):
    global count
    print("frame", count := count + 1, flush=True)
    if count == 5:
        os.kill(os.getpid(), {signal_number})
        time.sleep(1)
    return score_frame(*arguments)

Stream._score_frame = score_slowly
main()
"""
    url = RtspServer(runner).start(cam=anomalous_clip).url()
    outputs = "-o", "r.jsonl", "--events", "e.jsonl"
    process = runner.start(sys.executable, "-c", script, "score", url, "-m", model, *outputs)
    assert process.wait(60) == 128 + signal_number
    records = [
        record for record in read_json_lines(runner.directory / "r.jsonl") if record["score"]
    ]
    assert len(records) == len(re.findall(r"frame \d", process.log.read_text())) >= 5
    opened, closed = (
        event for event in read_json_lines(runner.directory / "e.jsonl") if event["kind"] == "ood"
    )
    assert (opened["end"], closed["end"]) == (None, records[-1]["time"])
