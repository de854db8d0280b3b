"""Export, quantization and loading of the backbone that extracts features for a fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx

from ood_edge.calib.heads.registry import HEADS
from ood_edge.calib.options import FitOptions
from ood_edge.export.backbone_graph import add_features
from ood_edge.export.backbones import find_backbone
from ood_edge.export.backbones.download import locate_weights
from ood_edge.export.backbones.masking import mask_input
from ood_edge.export.backbones.record import Input
from ood_edge.export.backbones.tiling import Tiling, tile_backbone
from ood_edge.export.heads.pooled import RAW_POOLED
from ood_edge.export.quantization.calibration import Calibration
from ood_edge.export.quantization.precision import reduce_precision
from ood_edge.runtime.arrays import Arrays, Mask, Pixels
from ood_edge.runtime.backends import Backend
from ood_edge.runtime.backends.devices import choose_default_target, find_device_error, open_backend
from ood_edge.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from ood_edge.runtime.errors import OptionError, require_extra
from ood_edge.runtime.files import compute_sha256
from ood_edge.runtime.model.card import BackboneCard, Precision, ResizeConfig, Target
from ood_edge.runtime.model.file import IMAGE, compute_graph_sha256
from ood_edge.runtime.model.probes import check_probes, generate_probe_images, record_probes
from ood_edge.runtime.progress import Progress

CALIBRATION_FRAMES = 8


@dataclass(frozen=True)
class PreparedBackbone:
    """A backbone graph at its final precision, with a backend that runs it."""

    graph: onnx.ModelProto
    card: BackboneCard
    target: Target
    precision: Precision
    device: Target  # where `backend` runs: the target if this machine has it, else the CPU
    backend: Backend
    probes: dict[str, Arrays]  # for each output of `graph`, recorded on the CPU
    fp32_outputs: Sequence[Arrays]  # the FP32 graph's outputs for the calibration images


def create_resize_config(options: FitOptions, tiling: Tiling | None = None) -> ResizeConfig:
    """Return the resize for the backbone's input size, with the recipe's crop if there is one."""
    input_spec = Input(size=tiling.size) if tiling else _resolve_input(options)
    if options.recipe:  # equivalent to a resize to 256 and a center crop of 224
        return ResizeConfig(
            input_spec.width,
            input_spec.height,
            crop=(1 / 16, 1 / 16, 15 / 16, 15 / 16),
            white=None,
            method="bicubic",
        )
    return ResizeConfig(input_spec.width, input_spec.height, white=None)


def choose_precision(options: FitOptions, progress: Progress) -> tuple[Target, Precision]:
    """Return the target and the precision, with defaults for those that `options` omits.

    Raises:
        OptionError: If FP16 is requested for the CPU.
    """
    target = options.target or choose_default_target(progress)
    precision = options.precision or ("int8" if target == "cpu" else "fp16")
    if (target, precision) == ("cpu", "fp16"):
        raise OptionError("FP16 is no faster on a CPU. Choose int8 or fp32, or another --target.")
    return target, precision


def prepare_backbone(
    options: FitOptions,
    images: Sequence[Pixels],
    pixel_mask: Mask | None,
    progress: Progress,
    *,
    raw: bool = False,
    tiling: Tiling | None = None,
) -> PreparedBackbone:
    """Download, export and quantize the backbone.

    Args:
        options: Selects the backbone, the target and the precision.
        images: A few resized normal frames, to calibrate the quantization.
        pixel_mask: Shape (height, width). The graph masks the pixels where it is False.
        progress: Receives stages and warnings.
        raw: Whether the graph outputs only the pooled feature, without normalization.
        tiling: Replaces the backbone's input size with a grid of tiles.
    """
    target, precision = choose_precision(options, progress)
    backbone_graph, card = _export_backbone(options, tiling, progress)
    if pixel_mask is not None:
        backbone_graph = mask_input(backbone_graph, pixel_mask)
    features = [RAW_POOLED] if raw else [head.feature for head in HEADS]
    backbone_graph = add_features(backbone_graph, features, pixel_mask)
    fp32_outputs: Sequence[Arrays] = ()
    if precision != "fp32" and not raw:
        fp32_outputs = _run_backbone(backbone_graph, images, options.threads)
    resize = create_resize_config(options, tiling)
    # The probe images widen the activation ranges, since `images` may be nearly identical.
    calibration = Calibration([*images, *generate_probe_images(resize)], options.threads)
    backbone_graph = reduce_precision(backbone_graph, target, precision, calibration)
    return open_backbone(
        backbone_graph, card, target, precision, resize, options.threads, progress, fp32_outputs
    )


def open_backbone(
    backbone_graph: onnx.ModelProto,
    card: BackboneCard,
    target: Target,
    precision: Precision,
    resize: ResizeConfig,
    threads: int | None,
    progress: Progress,
    fp32_outputs: Sequence[Arrays] = (),
) -> PreparedBackbone:
    """Record the graph's probes and open it on `target`, or on the CPU if that is unavailable."""
    # Probes are always recorded on the CPU, as an independent reference for the GPU.
    backend: Backend = OnnxRuntimeBackend(backbone_graph, threads=threads)
    features = [output.name for output in backbone_graph.graph.output]
    probes = record_probes(backend, features, resize)
    device: Target = "cpu"
    if find_device_error(target) is not None:
        progress.warn(f"This machine has no working {target}, so the fit runs on its CPU.")
    elif target != "cpu":
        device, backend = target, open_backend(backbone_graph, target, threads, progress)
        for feature in features:
            check_probes(backend, probes[feature], feature)
    return PreparedBackbone(
        backbone_graph, card, target, precision, device, backend, probes, fp32_outputs
    )


def _resolve_input(options: FitOptions) -> Input:
    if isinstance(options.backbone, str):
        default_input = find_backbone(options.backbone).input
    else:
        default_input = options.module_input or Input()
    return replace(default_input, size=options.size or default_input.size)


def _export_backbone(
    options: FitOptions, tiling: Tiling | None, progress: Progress
) -> tuple[onnx.ModelProto, BackboneCard]:
    if not isinstance(options.backbone, str):
        with require_extra("torch", "A custom backbone"):
            from ood_edge.export.backbones.torch_export import export_module
        progress.update("Preparing the backbone")
        backbone_graph = export_module(options.backbone, _resolve_input(options))
        name = type(options.backbone).__name__
        return backbone_graph, BackboneCard(
            name, "the module's own", compute_graph_sha256(backbone_graph)
        )
    spec = _resolve_input(options)
    backbone = replace(
        find_backbone(options.backbone), input=tiling.create_tile_input(spec) if tiling else spec
    )
    weights = locate_weights(backbone, options.weights_path, progress)
    progress.update("Preparing the backbone")
    backbone_graph = backbone.export(weights)
    if tiling:
        backbone_graph = tile_backbone(backbone_graph, tiling)
    return backbone_graph, BackboneCard(
        backbone.name, backbone.license_name, compute_sha256(weights)
    )


def _run_backbone(
    backbone_graph: onnx.ModelProto, images: Sequence[Pixels], threads: int | None
) -> list[Arrays]:
    backend = OnnxRuntimeBackend(backbone_graph, threads=threads)
    return [backend.run({IMAGE: image[None]}) for image in images]
