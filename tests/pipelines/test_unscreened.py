"""Frames that were not screened are never reported as normal."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat

import av
import numpy as np
import pytest
from synthetic_frames import (
    add_anomaly,
    generate_frames,
    generate_texture,
    write_image,
    write_video,
)

from ood_edge.runtime.results import Event, Result
from ood_edge.runtime.sources import list_files, read_file
from ood_edge.service.health import CameraHealth


def list_error_indexes(path):
    return [frame.index for frame in read_file(path) if frame.is_error]


@pytest.fixture(scope="module")
def small_clip(tmp_path_factory):
    frames = (np.roll(generate_texture(0, 96, 64), 2 * index, 1) for index in range(40))
    return write_video(tmp_path_factory.mktemp("small") / "a.mp4", frames)


AUDIO_OPTIONS = "-f lavfi -i sine=d=6:r=44100"


@pytest.mark.parametrize(
    ("options", "cut_positions"),
    [
        ("a.flv", "between inside"),
        (f"{AUDIO_OPTIONS} a.flv", "between inside"),
        ("-c copy -flvflags no_duration_filesize a.flv", "inside"),
        ("a.wmv", "between inside"),
        (f"{AUDIO_OPTIONS} a.wmv", "between inside"),
        ("-c copy a.mkv", "between inside"),
        ("-c copy -live 1 a.mkv", "between inside"),
        ("-c:v libvpx -deadline realtime -live 1 a.webm", "between inside"),
        ("-c copy -movflags faststart a.mp4", "between inside"),
        ("-c copy -movflags frag_keyframe+empty_moov a.mp4", "between inside"),
        ("a.avi", "between inside"),
        ("-seekable 0 a.avi", "inside"),
        (f"{AUDIO_OPTIONS} -seekable 0 a.wmv", "inside"),
        ("a.ogv", "between inside"),
        ("a.gif", "between inside"),
        ("-c copy a.ts", "inside"),
        ("-c copy a.m2ts", "inside"),
        ("a.y4m", "inside"),
    ],
)
def test_truncation_near_end_of_file_is_reported(
    tmp_path, ffmpeg, small_clip, options, cut_positions
):
    *options, name = options.split()
    path = tmp_path / name
    ffmpeg("-i", small_clip, *options, "-g", 10, path)
    assert list_error_indexes(path) == []
    with av.open(path) as container:
        offset = [packet.pos for packet in container.demux(video=0) if packet.pos][-3]
    content = path.read_bytes()
    for cut_position in cut_positions.split():
        path.write_bytes(content[: offset + (cut_position == "inside") * 9])
        assert list_error_indexes(path), cut_position


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "ts", "gif"])
def test_trailing_bytes_are_not_reported_as_truncation(tmp_path, ffmpeg, small_clip, suffix):
    path = tmp_path / f"a.{suffix}"
    ffmpeg("-i", small_clip, path)
    content = path.read_bytes()
    for trailer in (bytes(100), b"\xa3\x20" * 50, b"Exported by a recorder\n"):
        path.write_bytes(content + trailer)
        assert list_error_indexes(path) == []


def test_truncated_recording_exits_with_status_1(tmp_path, ffmpeg, cli, clip, model):
    path = tmp_path / "a.mkv"
    ffmpeg("-i", clip, "-t", 4, "-c", "copy", "-live", 1, path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    run = cli("score", path, "-m", model)
    assert run.status == 1
    assert "a.mkv is cut short" in run.err and "No events" not in run.out


@pytest.fixture(scope="module")
def frozen_clip(tmp_path_factory):
    """Frozen from 2 s, until an anomaly appears at 10 s."""
    frames = list(generate_frames(31, anomalous_indexes=range(21, 31)))
    frames[20:21] = [frames[20]] * 80
    return write_video(
        tmp_path_factory.mktemp("frozen") / "a.mkv", frames, codec="mjpeg", pix_fmt="yuvj420p"
    )


@pytest.mark.slow
@pytest.mark.jetpack
def test_frozen_recording_yields_event_and_error_records(tmp_path, cli, model, frozen_clip):
    output_options = "--events", tmp_path / "e.jsonl", "--report", tmp_path / "r.html"
    run = cli("score", frozen_clip, "-m", model, "--format", "jsonl", *output_options)
    statuses = [record["status"] for record in run.records]
    first_error_index = statuses.index("error")
    assert (run.status, first_error_index) == (1, pytest.approx(70, abs=2))
    assert statuses[first_error_index:] == ["error"] * (100 - first_error_index) + ["ood"] * 10
    events = list(map(json.loads, (tmp_path / "e.jsonl").read_text().splitlines()))
    assert [(event["kind"], event["end"]) for event in events] == [
        ("frozen", None),
        ("frozen", 10),
        ("ood", None),
        ("ood", 10.9),
    ]
    assert events[0]["start"] == pytest.approx(2, abs=0.2)
    assert "frozen, so it was not screening for 8 s" in (tmp_path / "r.html").read_text()
    assert "frozen" in cli("score", frozen_clip, "-m", model).out


@pytest.mark.slow
@pytest.mark.jetpack
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "codec", ["libx264 -crf 23", "libx264 -crf 38", "mpeg4 -q 20", "mjpeg -q 25"]
)
def test_freeze_is_distinguished_from_compressed_static_scene(tmp_path, ffmpeg, codec, is_frozen):
    rng, scene = np.random.default_rng(0), generate_texture(0, 160, 120)
    frames = [
        np.uint8(scene + rng.normal(0, 2, scene.shape)) for _ in range(20 if is_frozen else 140)
    ]
    frames += [frames[-1]] * (140 - len(frames))
    lossless = write_video(tmp_path / "a.mkv", frames, codec="ffv1")
    ffmpeg("-i", lossless, "-g", 10, "-c:v", *codec.split(), tmp_path / "b.mkv")
    assert list_error_indexes(tmp_path / "b.mkv")[-30:] == (
        list(range(110, 140)) if is_frozen else []
    )


@pytest.fixture(scope="module")
def changed_clip(tmp_path_factory):
    """An anomaly from 1 s, and a different scene from 2 s to 5 s."""
    frames = chain(
        generate_frames(20, anomalous_indexes=range(10, 20)),
        (rgb // 128 * 255 for rgb in generate_frames(30, seed=5)),
        generate_frames(25),
    )
    return write_video(tmp_path_factory.mktemp("changed") / "a.mp4", frames)


@pytest.mark.jetpack
@pytest.mark.slow
def test_scene_change_is_anomalous_and_keeps_alarm_active(detector, changed_clip):
    results, health, alarms = list(detector.scan(changed_clip)), CameraHealth("a", 3), []
    for result in results:
        health.write(result, None)
        alarms.append(health.alarm)
    assert [event.kind for result in results for event in result.events] == [
        "ood",
        "scene_changed",
        "scene_changed",
        "ood",
    ]
    assert all(result.status == "ood" and result.score for result in results[10:50])
    assert all(alarms[17:50])
    assert (results[-1].status, alarms[-1]) == ("normal", False)


def test_shifted_view_is_anomalous_below_threshold(detector, monkeypatch):
    frames = [
        *generate_frames(5),
        *(np.roll(rgb, (120, 160), (0, 1)) for rgb in generate_frames(30)),
    ]
    monkeypatch.setattr(detector, "run_graph", lambda *_: Result("normal", 0.5))
    stream = detector.stream()
    results = [stream.push(rgb, index / 10) for index, rgb in enumerate(frames)]
    assert [(r.status, r.score) for r in results] == [("normal", 0.5)] * 5 + [("ood", 0.5)] * 30


def test_lost_stream_does_not_clear_alarm():
    health, event = CameraHealth("a", 3), Event(1, "ood", "a", 0, None, 2, 0, None)
    health.write(Result("ood", 2, events=(event,)), None)
    closed = Event(1, "ood", "a", 0, 1, 2, 0, None)
    health.write(Result("error", events=(closed,)), None)
    assert health.alarm
    health.write(Result("normal", 0.5), None)
    assert not health.alarm


def test_eval_reports_scene_changes_and_freezes_separately(cli, model, changed_clip, frozen_clip):
    options = "-m", model, "--format", "json"
    run = cli("eval", "--odd", changed_clip, "--start", 2, *options)
    metrics = json.loads(run.out)
    assert run.status == 0
    assert (metrics["events_found"], metrics["events"], metrics["scene_changes"]) == (0, 0, 1)
    assert metrics["scene_changed_seconds"] == pytest.approx(2.9)
    metrics = json.loads(cli("eval", "--normal", frozen_clip, "--end", 10, *options).out)
    assert (metrics["false_events"], metrics["freezes"]) == (0, 1)


@pytest.mark.jetpack
@pytest.mark.slow
@pytest.mark.parametrize(("anomalous", "is_unlike"), [(range(45), True), (range(40, 50), False)])
def test_summary_starts_with_learning_window_notice(tmp_path, cli, weights, anomalous, is_unlike):
    clip = write_video(tmp_path / "a.mp4", generate_frames(90, anomalous_indexes=anomalous))
    run = cli("score", clip, "--weights", weights)
    assert "0:00.0 to 0:03.0 was not screened" in run.err.splitlines()[0]
    assert ("unlike the rest" in run.err) == is_unlike


def test_directory_files_are_detected_by_content_and_skips_are_counted(tmp_path, cli, model):
    source = tmp_path / "recorder"
    write_image(source / "a.png", generate_texture(0)).rename(source / "image")
    write_video(source / "a.mp4", generate_frames(3)).rename(source / "channel2")
    write_video(source / "a.h264", generate_frames(4)).rename(source / "channel3.dat")
    jpeg = write_image(tmp_path / "a.jpg", generate_texture(0)).read_bytes()
    (source / "stream.bin").write_bytes(jpeg * 5)
    (source / "notes.txt").write_text("The camera was cleaned.\n" * 100)
    (source / "index").write_bytes(np.random.default_rng(0).bytes(10_000))
    for name in ("Thumbs.db", ".DS_Store"):
        (source / name).touch()
    run = cli("score", source, "-m", model, "--format", "jsonl")
    names = [record["source"].split("/")[-1] for record in run.records]
    assert names == ["channel2"] * 3 + ["channel3.dat"] * 4 + ["image"] + ["stream.bin"] * 5
    assert (run.status, run.records[7]["time"]) == (0, None)
    assert "Skipped 2 files" in run.err and "notes.txt" in run.err
    (source / "channel2").write_bytes((source / "channel2").read_bytes()[:2000])
    assert cli("score", source, "-m", model).status == 1


@pytest.mark.slow
@pytest.mark.jetpack
def test_previous_outputs_in_source_directory_are_not_scored(tmp_path, cli, clip, model):
    shutil.copy(clip, tmp_path / "a.mp4")
    snapshots = tmp_path / "snapshots"
    options = "-m", model, "--start", 4, "--end", 6, "--snapshots", snapshots
    cli("score", tmp_path / "a.mp4", *options, "--annotate", tmp_path / "b.mp4")
    write_image(snapshots / "mine-odd.jpg", add_anomaly(generate_texture(0)))
    runs = [cli("score", tmp_path, *options, "--format", "jsonl") for _ in range(2)]
    assert runs[0].records == runs[1].records
    assert {record["source"].split("/")[-1] for record in runs[1].records} == {
        "a.mp4",
        "mine-odd.jpg",
    }
    assert list(list_files([tmp_path / "a.mp4", snapshots / "a-*"])) == [tmp_path / "a.mp4"]
    assert len(list_files([snapshots / "a-*"])) == 3  # included when no other source is specified


@pytest.mark.jetpack
@pytest.mark.slow
def test_concurrent_pushes_match_serial_scores_in_same_order(detector):
    frames = [*generate_frames(2, anomalous_indexes=[1])] * 40
    stream, barrier = detector.stream(), threading.Barrier(4)

    def push_frames(first_index):
        barrier.wait()
        return [(stream.push(rgb, 0), rgb) for rgb in frames[first_index : first_index + 40]]

    with ThreadPoolExecutor(4) as executor:
        pushed = sorted(chain(*executor.map(push_frames, range(4))), key=lambda pair: pair[0].frame)
    serial_stream = detector.stream()
    expected = list(map(serial_stream.push, (rgb for _, rgb in pushed), repeat(0)))
    assert [result.score for result, _ in pushed] == [result.score for result in expected]
