"""Fuzz the project's parsers: each must return a value or raise OodEdgeError.

Usage: pip install atheris; python tests/fuzz.py TARGET -max_total_time=60
TARGET is times, rates, regions, labels or card. CI does not run this: add a regression test for
each failure.
"""

import math
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import onnx

with atheris.instrument_imports(include=["ood_edge"]):
    from ood_edge.calib.evaluation.labels import check_ranges, read_labels
    from ood_edge.calib.thresholds.false_alarms import parse_false_alarms
    from ood_edge.calib.thresholds.lighting_mode import unpack_lighting_modes
    from ood_edge.runtime import OodEdgeError
    from ood_edge.runtime.model import file as model_file
    from ood_edge.runtime.model.card import ResizeConfig
    from ood_edge.runtime.preprocessing.regions import Regions
    from ood_edge.runtime.streaming.scene_change import SceneChangeDetector
    from ood_edge.runtime.times import format_time, parse_time

MODEL = onnx.load(Path(__file__).parent / "models" / "format-1.onnx")
METADATA = {entry.key: entry.value for entry in MODEL.metadata_props}


def fuzz_times(data, path):
    seconds = parse_time(data.decode(errors="surrogateescape"))
    assert 0 <= seconds < math.inf and format_time(seconds)


def fuzz_rates(data, path):
    assert 0 < parse_false_alarms(data.decode(errors="surrogateescape")).rate <= 0.5


def fuzz_regions(data, path):
    roi, *ignore = data.decode(errors="surrogateescape").split("|")
    Regions.parse(roi, ignore).apply_to((64, 48), ResizeConfig(28, 28))


def fuzz_labels(data, path):
    path.write_bytes(data)
    check_ranges(read_labels(path, Path("a.mp4"), 1), Path("a.mp4"), 100, 10)


def fuzz_card(data, path):
    """Fuzz the model card with a valid checksum, as in a maliciously crafted file."""
    metadata = METADATA | {model_file.CARD_KEY: data.decode(errors="replace")}
    metadata[model_file.CHECKSUM_KEY] = model_file._compute_checksum(
        model_file.compute_graph_sha256(MODEL), metadata
    )
    onnx.helper.set_model_props(MODEL, metadata)
    onnx.save(MODEL, path, "protobuf")
    model = model_file.read_model(path)
    SceneChangeDetector(model.card)
    unpack_lighting_modes(model)


SEEDS = {
    fuzz_times: ["1:02:03.5", "3.8 min"],
    fuzz_rates: ["2/hour", "1e-3", "5%"],
    fuzz_regions: ["0,0,40,40|(5; 5; 9; 9)"],
    fuzz_labels: [
        "start,end,label\n0,0:02,normal\n3s,4,odd",
        '{"a.mp4": {"normal": [[0, 9]], "odd": []}}',
    ],
    fuzz_card: [METADATA[model_file.CARD_KEY]],
}

if __name__ == "__main__":
    (target,) = (function for function in SEEDS if function.__name__ == f"fuzz_{sys.argv[1]}")
    with tempfile.TemporaryDirectory() as directory:
        corpus = Path(directory, "corpus")
        corpus.mkdir()
        for index, seed in enumerate(SEEDS[target]):
            (corpus / str(index)).write_text(seed)

        def run_target(data):
            with suppress(OodEdgeError):
                target(data, Path(directory, "input"))

        atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], run_target)
        atheris.Fuzz()
