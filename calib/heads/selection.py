"""Head selection by AUROC on a few known anomalous frames."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs
from sklearn.metrics import roc_auc_score

from ood_edge.calib.fit_context import FitContext
from ood_edge.calib.heads.scene_configs import SceneConfig, create_scene_config
from ood_edge.calib.thresholds.lighting_mode import LightingMode
from ood_edge.runtime.model.card import HeadCard

# With few anomalous frames, a smaller AUROC gain is as likely to be sampling noise.
MIN_AUROC_GAIN = 0.02
_FALSE_ALARM_RATE = 0.01


def list_candidate_heads(scene_config: SceneConfig) -> tuple[HeadCard, ...]:
    """Return the scene's heads, plus those of the "parts" scene whose feature it does not use."""
    used_features = {head.feature for head in scene_config.heads}
    return scene_config.heads + tuple(
        structs.replace(head, is_averaged=False)
        for head in create_scene_config("parts").heads
        if head.feature not in used_features
    )


def select_heads(
    context: FitContext,
    default_heads: Sequence[HeadCard],
    mode: LightingMode,
    anomalous_slots: Sequence[int],
) -> tuple[tuple[HeadCard, ...], str]:
    """Return the heads with the best AUROC, and the reason for the choice.

    The anomalous frames never affect the threshold, and a default head is never dropped, only
    given a threshold offset: the next anomaly may be of another type.

    Args:
        context: Holds the features.
        default_heads: The scene's heads, returned unless others gain MIN_AUROC_GAIN.
        mode: All candidate heads, fitted on all normal frames.
        anomalous_slots: The feature store's slots of the anomalous frames.
    """
    fitted = {head.card.feature: head for head in mode.heads}
    anomalous_distances = {
        feature: context.validator.compute_distances(head.build_graph(), anomalous_slots)
        for feature, head in fitted.items()
    }

    def compute_auroc(cards: Sequence[HeadCard]) -> float:
        heads = tuple(replace(fitted[card.feature], card=card) for card in cards)
        distances = [[*head.held_out, *anomalous_distances[head.card.feature]] for head in heads]
        scores = replace(mode, heads=heads).compute_scores(
            list(map(np.array, distances)), _FALSE_ALARM_RATE
        )
        return float(roc_auc_score([0] * mode.held_out_count + [1] * len(anomalous_slots), scores))

    cards_without_offset = tuple(
        structs.replace(head.card, threshold_offset=0, is_averaged=False) for head in mode.heads
    )
    candidates = [cards_without_offset] + [
        (
            primary,
            *(
                structs.replace(card, threshold_offset=2, is_averaged=False)
                for card in default_heads
                if card.feature != primary.feature
            ),
        )
        for primary in cards_without_offset
    ]
    default_auroc, best = compute_auroc(default_heads), max(candidates, key=compute_auroc)
    frames_text = f"{len(anomalous_slots)} odd frames"
    if compute_auroc(best) < default_auroc + MIN_AUROC_GAIN:
        reason = f"no other heads found the {frames_text} better (AUROC {100 * default_auroc:.1f})"
        return tuple(default_heads), reason
    comparison = f"AUROC {100 * compute_auroc(best):.1f}, from {100 * default_auroc:.1f}"
    return best, f"the {frames_text} chose the heads ({comparison})"
