"""The command line: outputs, error messages, imports and network access."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
from conftest import COMMAND, run_cli_process
from synthetic_frames import generate_frames, generate_texture, write_image, write_video

from ood_edge.pipelines.demo_clip import INCIDENTS
from ood_edge.runtime.times import parse_time


@pytest.mark.jetpack
@pytest.mark.slow
def test_score_fits_learning_window_and_scores_remaining_frames(tmp_path, cli, clip, weights):
    model_path, events_path = tmp_path / "m.onnx", tmp_path / "events.jsonl"
    run = cli(
        *("score", clip, "--weights", weights, "--format", "jsonl"),
        *("--save-model", model_path, "--events", events_path),
    )
    assert run.status == 0
    model_id = run.records[-1]["model"]
    assert run.records[0] == dict(
        source=str(clip), frame=0, time=0, score=None, status="learning", regions=[], model=model_id
    )
    statuses = ["learning"] * 30 + ["normal"] * 20 + ["ood"] * 15 + ["normal"] * 25
    assert [record["status"] for record in run.records] == statuses
    for expected_message in ("0:00.0 to 0:03.0", "not screened", "p50", "p99", "frames a second"):
        assert expected_message in run.err

    opened, closed = map(json.loads, events_path.read_text().splitlines())
    assert list(opened) == "id kind source start end peak_score peak_time box head model".split()
    assert (opened["start"], opened["end"], closed["end"]) == (5.0, None, 6.4)
    rerun = cli("score", clip, "-m", model_path, "--format", "jsonl", "--start", "3s")
    assert rerun.records == run.records[30:]


def test_table_lists_events(cli, clip, model):
    *_, row = cli("score", clip, "-m", model).out.splitlines()
    assert row.split()[:4] == ["1", "ood", "0:05.0", "0:06.4"]
    assert cli("score", clip, "-m", model, "--end", "4").out == "No events.\n"


def test_file_names_are_escaped_in_csv_and_table(tmp_path, cli, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = '=1+1,"[red]\x1b[2Jé.png'
    write_image(tmp_path / name, next(generate_frames(1, anomalous_indexes=[0])))
    cli("score", name, "-m", model, "-o", "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (row["source"], row["time"], row["status"]) == (f"./{name}", "", "ood")
    assert '=1+1,"[red]\\x1b[2Jé.png' in cli("score", name, "-m", model).out


def test_unreadable_files_yield_error_records_and_scoring_continues(tmp_path, cli, model):
    valid_image = write_image(tmp_path / "good.png", generate_texture(0))
    for name in ("text.jpg", "text.mp4"):
        (tmp_path / name).write_text("not an image")
    sources = [tmp_path / "text.jpg", tmp_path / "missing.mp4", tmp_path / "text.mp4", valid_image]
    run = cli("score", *sources, "-m", model, "--format", "jsonl")
    assert run.status == 1
    assert [record["status"] for record in run.records] == ["error"] * 3 + ["normal"]
    assert all(source.name in run.err for source in sources[:3])


@pytest.mark.slow
def test_multiple_clips_use_separate_learning_windows(tmp_path, cli, clip, weights):
    other_clip = write_video(
        tmp_path / "other.mp4", generate_frames(50, anomalous_indexes=range(40, 50), seed=7)
    )
    short_clip = write_video(tmp_path / "short.mp4", generate_frames(10))
    run = cli("score", clip, short_clip, other_clip, "--learn", "3", "--weights", weights)
    assert run.status == 1
    assert "short.mp4" in run.err
    rows = [line.split() for line in run.out.splitlines()[2:]]
    assert [(row[0], row[2]) for row in rows] == [("1", "0:05.0"), ("2", "0:04.0")]


@pytest.mark.slow
def test_info_describes_fitted_model(tmp_path, cli, clip, weights):
    path = tmp_path / "m.onnx"
    run = cli("fit", clip, "--end", "3", "-o", path, "--weights", weights, "--precision", "fp32")
    assert (run.status, run.out) == (0, "")
    assert "30 frames of a fixed view" in cli("info", path).out
    assert json.loads(cli("info", path, "--json").out)["precision"] == "fp32"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("score missing.mp4", "missing.mp4: no such file"),
        ("score missing.mp4 -m MODEL", "missing.mp4: no such file"),
        ("score notes.mp4", "notes.mp4 is not a video"),
        ("score notes.mp4 -m MODEL", "notes.mp4 is not a video"),
        ("score notes.txt -m MODEL", "notes.txt"),
        ("score empty -m MODEL", "holds no video"),
        ("score short.mp4", "at least 2 s and 20 frames"),
        ("score CLIP --learn 20s", "nothing to screen"),
        ("score CLIP --learn soon", "not a time"),
        ("score CLIP -m MODEL --start 1m", "no frame between"),
        ("score CLIP -m MODEL --start 5 --end 2", "must come after"),
        ("score CLIP -m MODEL --learn 3", "do not apply"),
        ("score CLIP CLIP", "--learn"),
        ("score image.png", "need a model"),
        ("score CLIP -m missing.onnx", "ood-edge fit"),
        ("score CLIP -m notes.mp4", "not an ONNX file"),
        ("score short.mp4 -m MODEL -o short.mp4", "also an input"),
        ("score CLIP -m MODEL -o a --events a", "another output"),
        ("score CLIP -m MODEL -o missing/a.csv", "directory does not exist"),
        ("score CLIP --weights notes.mp4", "safetensors"),
        ("fit missing.mp4 -o m.onnx", "no such file"),
        ("fit notes.mp4 -o m.onnx", "is not a video"),
        ("fit short.mp4 -o m.onnx", "at least 2 s and 20 frames"),
        ("fit short.mp4 -o short.mp4", "also an input"),
        ("fit CLIP -o m.onnx --target cpu --precision fp16", "int8 or fp32"),
        ("fit CLIP -o m.onnx --backbone byol", "--weights"),
        ("info notes.mp4", "not an ONNX file"),
    ],
)
def test_invalid_command_prints_one_line_and_modifies_no_file(
    tmp_path, cli, clip, model, monkeypatch, command, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for name in ("notes.mp4", "notes.txt"):
        (tmp_path / name).write_text("This text file is not a video.\n" * 100)
    write_video(tmp_path / "short.mp4", generate_frames(12))
    write_image(tmp_path / "image.png", generate_texture(0))
    original_files = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    run = cli(
        *({"CLIP": clip, "MODEL": model}.get(argument, argument) for argument in command.split())
    )
    run.assert_error(expected_message)
    assert run.out == ""
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == original_files


def test_resnet_without_torch_names_required_extra(tmp_path, cli, clip, weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "ood_edge.export.backbones.resnet", raising=False)
    run = cli("fit", clip, "-o", tmp_path / "m.onnx", "--backbone", "swav", "--weights", weights)
    run.assert_error("torch", 'pip install ".[torch]"')


@pytest.mark.slow
def test_failed_weights_download_suggests_weights_option(tmp_path, clip):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        endpoint = "http://{}:{}".format(*bound_socket.getsockname())
        run = run_cli_process(
            "score", clip, env=os.environ | dict(HF_HUB_CACHE=tmp_path, HF_ENDPOINT=endpoint)
        )
    run.assert_error("Cannot download", "--weights")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_scoring_with_saved_model_opens_no_connection(tmp_path, clip, model):
    """ONNX Runtime's telemetry is native and disabled under CI, so use strace and a minimal env."""
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    strace = ["strace", "-f", "-o", trace, "-e", "trace=socket", "-e", "inject=socket:error=EPERM"]
    minimal_environment = {"PATH": os.environ["PATH"], "HOME": home}
    run = run_cli_process("score", clip, "-m", model, prefix=strace, env=minimal_environment)
    assert run.status == 0
    assert "exited with 0" in trace.read_text()
    assert "AF_INET" not in trace.read_text()
    assert list(home.iterdir()) == []  # no telemetry ID or upload queue is stored either


def list_imported_packages(*arguments):
    run = run_cli_process(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.status == 0
    return {line.split("|")[-1].strip().split(".")[0] for line in run.err.splitlines()}


@pytest.mark.slow
def test_commands_import_only_required_packages(tmp_path, clip, model, weights):
    assert not list_imported_packages("--help") & {"onnxruntime", "onnx", "cv2", "av"}
    scoring_imports = list_imported_packages("score", clip, "-m", model, "--end", "1")
    assert "onnxruntime" in scoring_imports
    assert not scoring_imports & {"torch", "sklearn", "scipy", "huggingface_hub", "ml_dtypes"}
    assert "torch" not in list_imported_packages(
        "fit", clip, "-o", tmp_path / "m.onnx", "--weights", weights
    )


@pytest.mark.slow
def test_closed_pipe_prints_no_traceback(clip, model):
    command = [*COMMAND, "score", *[clip] * 20, "-m", model, "--format", "jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["frame"] == 0
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.slow
def test_progress_bar_is_shown_only_on_terminal(clip, model):
    terminal_environment = os.environ | {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm"}
    assert "Scoring" in run_cli_process("score", clip, "-m", model, env=terminal_environment).err
    assert "Scoring" not in run_cli_process("score", clip, "-m", model).err


@pytest.mark.slow
def test_demo_detects_incidents_with_pretrained_backbone(tmp_path, cli):
    run = cli("demo", "-o", tmp_path)
    rows = [line.split() for line in run.out.splitlines()[2:]]
    assert len(rows) == len(INCIDENTS)
    for row, incident in zip(rows, INCIDENTS, strict=True):
        times = parse_time(row[2]), parse_time(row[3])
        assert times == pytest.approx((incident.start_s, incident.end_s), abs=0.5)
