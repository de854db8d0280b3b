"""The names that users' programs and stored data depend on. A change here is a breaking change.

These tests use only the command line and the documented Python names.
"""

import base64
import dataclasses
import importlib
import inspect
import json
import re
import shutil
from pathlib import Path

import onnx
import pytest
import safetensors.numpy
from process_runner import (
    MqttBroker,
    RtspServer,
    find_free_port,
    http_get,
    read_json_lines,
    wait_until,
)

MODELS = Path(__file__).parent / "models"
EVENT_KEYS = "id kind source start end peak_score peak_time box".split()
RECORD_KEYS = "source frame time score status".split()
CARD_KEYS = {
    "backbone": "name licence weights_sha256",
    "resize": "width height halve_from crop white method",
    "target": "",
    "precision": "",
    "scene": "name reason frame_size ignored",
    "heads": "feature max_clusters shrinkage floor handicap averaged positional min_threshold",
    "kinds": "frames seconds lights moving margin typical smallest_objects",
    "threshold": "asked false_alarms held_out needs extrapolated odd_frames recall",
    "format_version": "",
    "recipe": "",
    "training": "shift epochs held_out bank classes oodness",
    "motion": "threshold power detects_stops",
}
STATISTICS_KEYS = (
    "counts means scatter nuisance nuisance_count held_out held_out_variants position_sums "
    "position_weights position_scales"
)
ORIGIN_KEYS = ["head", "model"]


def read_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def list_array_names(text):
    return set(safetensors.numpy.load(base64.b64decode(text)))


def assert_contains(actual, expected):
    """`actual` may have more keys than `expected`, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def assert_card_keys(card):
    assert list(card) == list(CARD_KEYS)
    for key, value in card.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                assert list(item) == CARD_KEYS[key].split()


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_every_stored_card_value_is_read(cli, path):
    card = json.loads(cli("info", path, "--json").out)
    assert_contains(card, json.loads(read_metadata(path)["ood_edge"]))
    assert_card_keys(card)


def test_the_keys_of_a_new_model(model):
    metadata, graph = read_metadata(model), onnx.load(model).graph
    assert list(metadata) == [
        "ood_edge",
        *(f"ood_edge.{key}" for key in ("probes", "statistics", "partial", "sha256")),
    ]
    assert_card_keys(json.loads(metadata["ood_edge"]))
    assert list_array_names(metadata["ood_edge.probes"]) == {"image", "features"}
    assert list_array_names(metadata["ood_edge.statistics"]) == {
        f"0.patches.{key}" for key in STATISTICS_KEYS.split()
    }
    names = [value.name for value in (*graph.input, *graph.output)]
    assert names == ["image", "score", "features", "heatmap"]


def test_the_keys_of_records_events_and_metrics(tmp_path, cli, clip, model):
    options = "-m", model, "--start", 4.8, "--end", 5.3
    run = cli("score", clip, "missing", *options, "--format", "jsonl", "--events", tmp_path / "e")
    assert [list(run.records[index]) for index in (0, -1)] == [
        [*RECORD_KEYS, "regions", "model"],
        [*RECORD_KEYS, "regions", "model", "error"],
    ]
    assert [list(event) for event in read_json_lines(tmp_path / "e")] == [
        EVENT_KEYS + ORIGIN_KEYS
    ] * 2
    assert cli("score", clip, *options, "--format", "csv").out.split()[0] == ",".join(RECORD_KEYS)
    assert " ".join(json.loads(cli("eval", "--odd", clip, *options, "--format", "json").out)) == (
        "normal_frames odd_frames auroc average_precision false_alarm_rate detection_rate "
        "odd_stretches events_found events false_events normal_seconds false_events_per_hour "
        "scene_changes scene_changed_seconds freezes frozen_seconds"
    )


@pytest.mark.slow
def test_the_keys_of_a_benchmark(cli, clip, model):
    benchmark = json.loads(cli("bench", clip, "-m", model, "--frames", 5, "--format", "json").out)
    row = benchmark["rows"][0]
    levels = benchmark, row, row["timing"], row["timing"]["stages_ms"]
    assert [" ".join(level) for level in (*levels, levels[-1]["loop"])] == [
        "machine source threads rows",
        "model precision exact first_score_s timing",
        "backend frames stages_ms frames_a_second recomputed peak_mb",
        "decode resize inference loop",
        "p50 p95 p99",
    ]


def test_the_keys_of_the_configuration_file(tmp_path, cli):
    (tmp_path / "c.toml").write_text("[cameras.a]\nzzz = 1")
    assert cli("watch", tmp_path / "c.toml").err.split("Keys: ")[1].replace(",", "") == (
        "source model learn roi ignore false_alarms backbone weights threshold min_duration "
        "min_area exact device threads deadline timeout udp insecure state output events "
        "snapshots max_mb mqtt webhook.\n"
    )


def test_a_released_state_directory_is_read_and_written(tmp_path, cli, model):
    event = dict(zip(EVENT_KEYS, [7, "ood", "a", 1.0, None, 2.0, 1.0, [1, 2, 3, 4]], strict=True))
    event |= {"start_utc": "2027-01-04T09:30:12.482Z", "end_utc": None}
    state = {
        "last_id": 7,
        "open": {"7": event},
        "waiting": {"mqtt": [json.dumps(event)]},
        "lost": {"mqtt": 3},
        # Of the default options.
        "learned_with": "cef2cac74c1da322c84ed8db2c4da2ef3bb692bdc1131b54057d3bd7b980f49c",
    }
    (tmp_path / "a").mkdir()
    (tmp_path / "a/state.json").write_text(json.dumps(state))
    shutil.copy(model, tmp_path / "a/model.onnx")
    run = cli("score", "/dev/video987", "--name", "a", "--state", tmp_path, "--end", 0.2)
    assert "learn" not in run.err
    saved = json.loads((tmp_path / "a/state.json").read_text())
    assert not saved.pop("has_custom_weights", False)
    assert saved == state | {"last_id": 8, "open": {}}
    assert read_json_lines(tmp_path / "a/events.jsonl")[0] == event | {
        "end": 1.0,
        "end_utc": event["start_utc"],
        "head": None,
        "model": None,
    }
    names = sorted(path.name for path in (tmp_path / "a").iterdir())
    assert names == ["events.jsonl", "lock", "model.onnx", "snapshots", "state.json"]


@pytest.mark.slow
def test_a_cameras_topics_metrics_and_records(runner, model, anomalous_clip):
    broker, port, url = (
        MqttBroker(runner),
        find_free_port(),
        RtspServer(runner).start(cam=anomalous_clip).url(),
    )
    options = "--name", "a", "--mqtt", broker.url, "--serve", port, "-o", "r.jsonl"
    runner.start_ood_edge("score", url, "-m", model, *options)
    wait_until(lambda: broker.on("ood-edge/a/events"))
    assert {topic for topic, _ in broker.messages} == {
        "homeassistant/binary_sensor/ood-edge_a/config",
        *(f"ood-edge/a/{name}" for name in ("events", "state", "availability")),
    }
    event, state = (json.loads(broker.on(f"ood-edge/a/{name}")[0]) for name in ("events", "state"))
    assert (list(event), list(state)) == (
        [*EVENT_KEYS, "start_utc", "end_utc", *ORIGIN_KEYS],
        ["alarm", "state"],
    )
    record = wait_until(
        lambda: [r for r in read_json_lines(runner.directory / "r.jsonl") if r["score"]]
    )[0]
    assert list(record) == [*RECORD_KEYS, "utc", "dropped", "regions", "model"]
    metrics = http_get(f"http://127.0.0.1:{port}/metrics")[1].decode()
    assert set(re.findall(r"# TYPE ood_edge_(\w+)", metrics)) == set(
        "screening alarm adapted score frames_total frames_dropped_total events_total "
        "events_waiting events_lost_total writes_failed_total frame_age_seconds "
        "frame_age_seconds_created".split()
    )


def list_names(value):
    """A callable's parameters, or a dataclass's fields."""
    if dataclasses.is_dataclass(value):
        return {field.name for field in dataclasses.fields(value)}
    return set(inspect.signature(value).parameters)


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("runtime:Detector", "model device threads"),
        ("runtime:Detector.score", "rgb"),
        ("runtime:Detector.stream", "source exact"),
        ("runtime:Detector.scan", "sources start end exact"),
        ("runtime:Stream.push", "rgb time_s"),
        ("runtime:Stream.reset_adaptation", "self"),
        ("runtime:Stream.close", "self"),
        (
            "runtime:Result",
            "status score heatmap box events source frame time_s error recomputed label confidence "
            "utc dropped model adaptation",
        ),
        ("runtime:Event", " ".join([*EVENT_KEYS, *ORIGIN_KEYS, "snapshot start_utc end_utc"])),
        ("calib:fit", "normal output start end odd update same_camera overwrite"),
        ("calib:train", "normal output start end odd overwrite"),
        ("export.backbones.record:Input", "mean std size"),
    ],
)
def test_the_documented_python_names(path, names):
    module, _, attributes = path.partition(":")
    value = importlib.import_module(f"ood_edge.{module}")
    for attribute in attributes.split("."):
        value = getattr(value, attribute)
    assert set(names.split()) <= list_names(value)


def test_the_documented_keywords_and_report_of_fit(tmp_path, clip, weights):
    from ood_edge.calib import fit
    from ood_edge.runtime import OodEdgeError

    keywords = dict(backbone="dinov2-small", weights=weights, size=56, target="cpu", threads=1)
    keywords |= dict(precision="fp32", false_alarms="5%", scene="view", roi="0,0,300,200")
    keywords |= dict(ignore="0,0,20,20", module_input=None, recipe=None, clusters=None)
    report = fit(clip, tmp_path / "m.onnx", end=2.5, **keywords)
    assert (report.frames, report.unreadable, report.unusual[0].source) == (25, (), str(clip))
    with pytest.raises(OodEdgeError):
        fit("missing.mp4", tmp_path / "m.onnx")
