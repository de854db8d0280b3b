"""The report, annotated video and snapshot writers. The first two are tested in a real browser."""

import html
import json
import re
import shutil

import cv2
import numpy as np
import pytest
from synthetic_frames import ANOMALY_BOX, generate_frames, write_image, write_video

from ood_edge.pipelines.writers.report.page import MAX_IMAGE_COUNT, ReportWriter
from ood_edge.pipelines.writers.summary import Summary
from ood_edge.runtime import Event, Result
from ood_edge.runtime.results import Box, Snapshot
from ood_edge.runtime.sources import read_file


@pytest.fixture
def evaluate_in_browser(tmp_path, browser):
    """Return a function that loads `markup` and evaluates a JavaScript `expression`."""

    def evaluate_expression(markup, expression):
        script = f"onload = () => document.title = JSON.stringify({expression})"
        (tmp_path / "harness.html").write_text(f"<title></title>{markup}<script>{script}</script>")
        page = browser("harness.html", "--allow-file-access-from-files")
        return json.loads(html.unescape(re.search("<title>(.*?)</title>", page)[1]))

    return evaluate_expression


@pytest.mark.jetpack
@pytest.mark.slow
def test_report_renders_in_browser(tmp_path, cli, clip, model, evaluate_in_browser):
    markup_named_clip = shutil.copy(clip, tmp_path / "<script>alert(1)<b>{{7*7}}.mp4")
    image_path = write_image(
        tmp_path / "image.png", next(generate_frames(1, anomalous_indexes=[0]))
    )
    cli(
        "score",
        markup_named_clip,
        image_path,
        tmp_path / "missing.jpg",
        "-m",
        model,
        "--report",
        tmp_path / "r.html",
    )
    page = evaluate_in_browser(
        "<iframe src=r.html width=1200 height=2000></iframe>",
        """(d => ({
            text: d.body.textContent,
            scripts: d.scripts.length,
            externalLinks: [...d.querySelectorAll('[src],[href]')].filter(e =>
                !/^(data:|#)/.test(e.getAttribute('src') ?? e.getAttribute('href'))).length,
            widths: [...d.images].map(image => image.naturalWidth),
            target: d.querySelector(d.querySelector('a').getAttribute('href')).textContent,
            boxes: ['.chart', '.ood', '.threshold', 'path'].map(
                name => d.querySelector(name).getBoundingClientRect()),
        }))(frames[0].document)""",
    )
    assert markup_named_clip.name in page["text"]
    assert "missing.jpg: no such file" in page["text"]
    assert (page["scripts"], page["externalLinks"], page["widths"]) == (0, 0, [320] * 4)
    assert "0:05.0 to 0:06.4" in page["target"]
    chart, event, threshold, line = page["boxes"]
    assert (event["left"] - chart["left"]) / chart["width"] == pytest.approx(5 / 8.9, abs=0.01)
    assert line["top"] < threshold["top"] < line["bottom"]


@pytest.mark.jetpack
@pytest.mark.slow
def test_annotated_video_plays_in_browser(tmp_path, cli, clip, model, evaluate_in_browser):
    cli("score", clip, "-m", model, "--annotate", tmp_path / "a.mp4")
    video = evaluate_in_browser(
        "<video id=v src=a.mp4 preload=auto></video>",
        "[v.error, v.readyState >= 2, v.videoWidth, Math.round(v.duration)]",
    )
    assert video == [None, True, 320, 9]


def compute_red_mask(rgb):
    return cv2.inRange(rgb, (190, 0, 0), (255, 90, 90))


def test_annotated_video_preserves_timestamps_and_marks_anomalies(tmp_path, cli, model):
    timestamps_ms = [0, 100, 150, 1000, 1040]
    frames = (rgb[:239, :319] for rgb in generate_frames(5, anomalous_indexes=[3]))
    clip = write_video(
        tmp_path / "in.mkv", frames, codec="ffv1", pix_fmt="bgr0", timestamps_ms=timestamps_ms
    )
    cli("score", clip, "-m", model, "--annotate", tmp_path / "a.mp4")
    frames = list(read_file(tmp_path / "a.mp4"))
    assert [frame.time_s * 1000 for frame in frames] == pytest.approx(timestamps_ms)
    assert [compute_red_mask(frame.load())[:12, :40].any() for frame in frames] == [0, 0, 0, 1, 0]


def test_snapshots_show_peak_frame_and_never_overwrite(tmp_path, cli, clip, coarse_model):
    for _ in range(2):
        cli("score", clip, "-m", coarse_model, "--snapshots", tmp_path / "new" / "snapshots")
    first_snapshot, _ = sorted((tmp_path / "new" / "snapshots").glob("clip-event1-*.jpg"))
    rgb = next(read_file(first_snapshot)).load()
    assert cv2.boundingRect(compute_red_mask(rgb)) == pytest.approx(ANOMALY_BOX, abs=25)


@pytest.mark.slow
@pytest.mark.jetpack
def test_one_hour_report_is_bounded_and_shows_single_frame_peak(tmp_path):
    summary = Summary()
    report = ReportWriter(tmp_path / "r.html", summary)
    snapshot = Snapshot(next(generate_frames(1)), np.ones((16, 16)), Box(0, 0, 320, 240))
    for index in range(36_000):
        time_s, score = index / 10, 7.7 if index == 12_345 else 0.5
        event = Event(index, "ood", "a", time_s, time_s, 1 + index / 1e5, time_s, None, snapshot)
        result = Result(
            "normal", score, events=(event,) * (index % 120 == 0), source="a", time_s=time_s
        )
        summary.write(result, None)
        report.write(result, None)
    report.close()
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<figure"), page.count("<img")) == (300, 2 * MAX_IMAGE_COUNT)
    assert len(re.search(r'<path d="(.*?)"', page)[1]) < 40_000
    assert ">7.7</text>" in page
