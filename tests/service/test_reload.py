"""Reloading of a running service on SIGHUP, and the stored reference image."""

import json
import shutil
import signal

import cv2
import numpy as np
import pytest
from process_runner import RtspServer, find_free_port, http_get, read_json_lines, wait_until
from synthetic_frames import generate_frames, write_video

from ood_edge.calib import fit
from ood_edge.runtime import Detector


def fetch_status(port):
    return json.loads(http_get(f"http://127.0.0.1:{port}/status")[1] or "[{}]")[0]


@pytest.mark.slow
def test_hangup_reloads_settings_and_model_without_dropping_the_stream(
    runner, model, anomalous_clip
):
    url, port = RtspServer(runner).start(cam=anomalous_clip).url(), find_free_port()
    config, model_path = (
        runner.directory / "c.toml",
        shutil.copy(model, runner.directory / "m.onnx"),
    )
    text = f"serve = {port}\n[cameras.a]\nsource = '{url}'\nmodel = 'm.onnx'\nevents = 'e'\n"
    config.write_text(text)
    process = runner.start_ood_edge("watch", config)
    wait_until(lambda: fetch_status(port).get("alarm"))

    def reload(extra_text, expected_message):
        config.write_text(text + extra_text)
        count = process.log.read_text().count(expected_message)
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: process.log.read_text().count(expected_message) > count)

    reload("threshold = 0", "Nothing was reloaded")
    reload("ignore = [0, 0, 999, 10]", "a was not reloaded")
    reload("timeout = 9", "Restart for the other changes")
    assert fetch_status(port)["alarm"]
    reload("threshold = 50", "reloaded, with model")
    wait_until(lambda: not fetch_status(port)["alarm"])
    fit(anomalous_clip, model_path, update=model_path, end=1)
    reload("", Detector(model_path).model_id)
    wait_until(lambda: fetch_status(port)["model"] == Detector(model_path).model_id)
    wait_until(lambda: fetch_status(port)["score"] < 1.2)  # from about 2
    events = read_json_lines(runner.directory / "e")
    assert {event["kind"] for event in events} == {"ood"}
    assert [(event["id"], event["model"]) for event in events[:2]] == [
        (1, Detector(model).model_id)
    ] * 2


@pytest.mark.slow
def test_stored_reference_corrects_a_camera_that_moved_while_stopped(
    runner, model, normal_clip, ffmpeg
):
    shift = np.array([[1.0, 0, 44], [0, 1, 0]])
    frames = (cv2.warpAffine(rgb, shift, (320, 240)) for rgb in generate_frames(100))
    moved_clip = runner.directory / "moved.mp4"
    plain_clip = write_video(runner.directory / "plain.mp4", frames)
    ffmpeg("-i", plain_clip, "-g", 10, "-bf", 0, "-crf", 16, moved_clip)
    server, port = RtspServer(runner).start(cam=normal_clip, moved=moved_clip), find_free_port()
    options = "-m", model, "--name", "a", "--state", "state"
    process = runner.start_ood_edge("score", server.url(), *options)
    (reference,) = wait_until(lambda: list(runner.directory.glob("state/a/reference.png")))
    process.terminate()
    process.wait()

    process = runner.start_ood_edge("score", server.url("moved"), *options, "--serve", port)
    adaptation = wait_until(lambda: fetch_status(port).get("adaptation"))
    assert adaptation["shift"] == pytest.approx([44, 0], abs=1)
    assert fetch_status(port)["state"] == "screening"
    reference.unlink()
    process.send_signal(signal.SIGHUP)
    wait_until(lambda: fetch_status(port)["adaptation"] is None)
