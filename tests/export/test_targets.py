"""Every backbone architecture, in every precision, through fit, save, load and score."""

import numpy as np
import onnx
import pytest
from synthetic_frames import add_anomaly, generate_frames
from tensorrt_checks import assert_engine_builds

from ood_edge.calib import fit
from ood_edge.calib.heads import scene_configs
from ood_edge.export.backbones.record import Backbone
from ood_edge.runtime import Detector
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.model.file import read_model
from ood_edge.runtime.model.probes import check_probes

TARGETS_AND_PRECISIONS = [
    ("cpu", "int8"),
    ("tensorrt", "fp32"),
    ("tensorrt", "fp16"),
    ("tensorrt", "int8"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "precision"), TARGETS_AND_PRECISIONS)
@pytest.mark.parametrize("name", ["dinov2-small", "resnet50", "simclrv2"])
def test_backbone_works_in_each_target_and_precision(
    tmp_path, monkeypatch, request, builder, load_backbone_graph, name, target, precision
):
    if name != "dinov2-small":
        pytest.importorskip("torch")
    weights = request.getfixturevalue("simclr_weights") if name == "simclrv2" else None
    backbone_graph = load_backbone_graph(name, weights, with_features=False)
    reference = OnnxRuntimeBackend(load_backbone_graph(name, weights))
    monkeypatch.setattr(Backbone, "export", lambda *_: backbone_graph)  # exported once, for speed
    all_heads_config = scene_configs.SceneConfig(
        scene_configs.create_scene_config("parts").heads, 20, 10
    )
    monkeypatch.setattr("ood_edge.calib.fit_plan.create_scene_config", lambda _: all_heads_config)
    monkeypatch.setattr("ood_edge.calib.data.feature_store.NOISY_FRAMES", 5)
    # A backbone with random weights may flag none of the pasted objects.
    monkeypatch.setattr("ood_edge.calib.initial_fit.measure_sensitivity", lambda _, mode, *__: mode)
    *frames, test_frame = generate_frames(21)
    path = tmp_path / "m.onnx"
    fit(frames, path, backbone=name, weights=weights, target=target, precision=precision)

    onnx.checker.check_model(path, full_check=True)
    detector = Detector(path, device="cpu")
    assert detector.score(test_frame).score < min(
        1, detector.score(add_anomaly(test_frame)).score / 1.2
    )

    model_file = read_model(path)
    backend = OnnxRuntimeBackend(model_file.onnx)
    # An anomalous frame may exceed the INT8 ranges, which were calibrated on normal frames.
    for rgb, min_similarity in ((test_frame, 0.98), (add_anomaly(test_frame), 0.95)):
        inputs = {"image": detector.preprocess(rgb).image[None]}
        actual, expected = backend.run(inputs)["features"], reference.run(inputs)["details"]
        norms = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
        cosines = (actual * expected).sum(axis=-1) / norms
        assert cosines.mean() > (min_similarity if precision == "int8" else 0.9995)

    # Simulate other hardware's rounding by changing a few pixels by one level.
    perturbed = model_file.probes["image"].copy()
    perturbed[:, ::40, ::40] ^= 1
    check_probes(backend, model_file.probes | {"image": perturbed})

    if target == "tensorrt":
        assert_engine_builds(builder, model_file.onnx, precision)


@pytest.mark.jetpack
@pytest.mark.slow
def test_masked_model_with_two_lighting_modes_builds_on_tensorrt(tmp_path, builder, weights):
    frames = [*generate_frames(20), *(rgb // 4 for rgb in generate_frames(20))]
    options = dict(weights=weights, target="tensorrt", ignore="0,0,100,60")
    assert len(fit(frames, tmp_path / "m.onnx", **options).card.lighting_modes) == 2
    assert_engine_builds(builder, read_model(tmp_path / "m.onnx").onnx, "fp16")


@pytest.mark.slow
def test_catalogue_model_builds_on_tensorrt(tmp_path, builder, weights):
    options = dict(weights=weights, target="tensorrt", scene="catalogue", ignore="0,0,100,60")
    fit(generate_frames(20), tmp_path / "m.onnx", **options)
    assert_engine_builds(builder, read_model(tmp_path / "m.onnx").onnx, "fp16")
