"""The alarm settings, through Python and the command line."""

import json

import numpy as np
import pytest
from process_runner import read_json_lines
from synthetic_frames import write_image

from ood_edge.runtime import OodEdgeError


def list_closed_events(results):
    return [event for result in results for event in result.events if event.end is not None]


def test_threshold_changes_the_verdict_and_not_the_score(detector, clip):
    results = list(detector.scan(clip, start=4))
    (event,) = list_closed_events(results)
    for factor, expected_peaks in ((0.7, [event.peak_score]), (1.1, [])):
        threshold = factor * event.peak_score
        changed = list(detector.scan(clip, start=4, threshold=threshold))
        assert [result.score for result in changed] == [result.score for result in results]
        assert all((result.status == "ood") == (result.score > threshold) for result in changed)
        assert [e.peak_score for e in list_closed_events(changed)] == pytest.approx(expected_peaks)


@pytest.mark.parametrize(
    ("options", "event_count"),
    [
        (["--min-duration", "1s"], 1),
        (["--min-duration", "2s"], 0),
        (["--min-area", "0.1%"], 1),
        (["--min-area", "20%"], 0),
        (["--min-area", "16000"], 0),
        (["--ignore", "0,0,100,240"], 1),
        (["--ignore", "190,50,90,110"], 0),
        (["--threshold", "50"], 0),
    ],
)
def test_option_filters_events(tmp_path, cli, clip, model, options, event_count):
    run = cli("score", clip, "-m", model, "--start", 4, "--events", tmp_path / "e", *options)
    assert run.status == 0, run.err
    assert len(read_json_lines(tmp_path / "e")) == 2 * event_count


@pytest.mark.slow
def test_workers_apply_a_mask_image_and_name_the_model(tmp_path, cli, clip, model, detector):
    mask = np.zeros((240, 320, 3), np.uint8)
    mask[50:160, 190:280] = 255
    options = "-m", model, "--format", "jsonl", "--ignore", write_image(tmp_path / "m.png", mask)
    records = cli("score", clip, *options, "--workers", 1).records
    assert records == cli("score", clip, *options).records
    assert {(r["status"], r["model"]) for r in records} == {("normal", detector.model_id)}
    assert detector.model_id in cli("info", model).out
    assert json.loads(cli("info", model, "--json").out)["motion"] is None


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"threshold": 0}, "--threshold"),
        ({"threshold": float("nan")}, "--threshold"),
        ({"min_duration": -1}, "not a time"),
        ({"min_area": "150%"}, "--min-area"),
        ({"min_area": -3}, "--min-area"),
        ({"ignore": "0,0,999,10"}, "not inside the 320x240 frame"),
        ({"ignore": "0,0,320,230"}, "whole frame"),
        ({"min_area": 80_000}, "76,800 scored pixels"),
    ],
)
def test_invalid_setting_is_rejected(detector, clip, keywords, expected_message):
    with pytest.raises(OodEdgeError, match=expected_message):
        list(detector.scan(clip, end=1, **keywords))
