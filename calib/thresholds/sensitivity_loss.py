"""The limit on how much sensitivity an update may cost."""

from collections.abc import Mapping, Sequence

import numpy as np

from ood_edge.calib.thresholds.cross_validation import CrossValidator
from ood_edge.calib.thresholds.lighting_mode import LightingMode
from ood_edge.runtime.arrays import Arrays
from ood_edge.runtime.errors import DatasetError
from ood_edge.runtime.model.file import FEATURES, HEATMAP, SCORE

MAX_SENSITIVITY_LOSS = 1 / 3


def check_sensitivity_loss(
    validator: CrossValidator,
    probes: Mapping[str, Arrays],
    old_modes: Sequence[LightingMode],
    new_modes: Sequence[LightingMode],
    false_alarm_rate: float,
) -> None:
    """Raise DatasetError if a mode would lose more than MAX_SENSITIVITY_LOSS.

    A mode's sensitivity is its mean score on the patches of the probe images, which are unlike any
    scene, so no original frame is needed. An added mode is compared with the least sensitive one.

    Args:
        validator: Runs the heads.
        probes: The backbone's probes, by feature.
        old_modes: The modes before the update.
        new_modes: The same modes after it, then any added ones.
        false_alarm_rate: The rate at which both are calibrated.
    """

    def compute_sensitivity(mode: LightingMode) -> float:
        head = mode.build_scaled_heads(false_alarm_rate)[0]
        backend, feature = validator.open_head(head), head.graph.feature
        outputs = (backend.run({feature: f.astype(np.float32)}) for f in probes[feature][FEATURES])
        return float(np.mean([output.get(HEATMAP, output[SCORE]) for output in outputs]))

    baselines = list(map(compute_sensitivity, old_modes))
    baselines += [min(baselines)] * (len(new_modes) - len(old_modes))
    pairs = zip(new_modes, baselines, strict=True)
    loss = max(1 - compute_sensitivity(mode) / baseline for mode, baseline in pairs)
    if loss > MAX_SENSITIVITY_LOSS:
        raise DatasetError(
            f"The update would cost {loss:.0%} of the model's sensitivity, and the limit is "
            f"{MAX_SENSITIVITY_LOSS:.0%}, so the model is unchanged. Select frames without "
            "anomalies with --start and --end, or fit again on all the normal frames."
        )
