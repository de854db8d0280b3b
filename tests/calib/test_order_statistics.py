"""Thresholds for independent images, and the grouping of duplicates."""

import cv2
import numpy as np
import pytest
from scipy import stats
from synthetic_boards import generate_board

from ood_edge.calib.data.duplicates import group_duplicates
from ood_edge.calib.thresholds.calibration import calibrate_heads, fuse_scores
from ood_edge.calib.thresholds.order_statistics import select_threshold
from ood_edge.runtime.model.card import HeadCard


@pytest.mark.parametrize("count", [10, 30, 100, 300])
@pytest.mark.parametrize("distribution", [stats.chi(20), stats.pareto(8)], ids=["light", "heavy"])
def test_exceedance_rate_is_the_stated_rate(distribution, count):
    rng = np.random.default_rng(0)
    thresholds = [select_threshold(row, 0.02) for row in distribution.rvs((1000, count), rng)]
    expected = max(0.02, 1 / (count + 1))
    assert distribution.sf(thresholds).mean() == pytest.approx(expected, rel=0.2)


def test_threshold_is_not_extrapolated():
    scores = np.linspace(1, 2, 30)
    assert select_threshold(scores, 1e-4) == 2


@pytest.mark.parametrize(
    ("count", "outliers"), [(10, [3]), (30, [3]), (30, [3, 30]), (99, [9] * 3)]
)
def test_mislabeled_images_do_not_set_the_threshold(count, outliers):
    scores = np.random.default_rng(0).lognormal(0, 0.05, count)
    assert select_threshold(np.append(scores, outliers), 0.01) == scores.max()


def test_averaged_heads_detect_joint_and_single_deviations():
    rng = np.random.default_rng(0)
    card = HeadCard("", 1, 0, 0, threshold_offset=0.5, is_averaged=True)
    held_out, test = ([rng.lognormal(m, 0.1, 20_000) for m in (0, 3)] for _ in range(2))
    scales = calibrate_heads(held_out, [card, card], 0.02)
    assert np.mean(fuse_scores(test, scales) > 1) == pytest.approx(0.02, abs=0.004)
    z_scores = np.array([[2, 2], [2, 0], [3.5, -3]]).T
    scores = fuse_scores(list(np.exp([[0], [3]] + 0.1 * z_scores)), scales)
    assert (scores > 1).tolist() == [True, False, True]


def test_copies_are_grouped_with_their_original():
    boards = [generate_board(seed) for seed in range(12)]
    recompressed = cv2.imdecode(cv2.imencode(".jpg", boards[3])[1], cv2.IMREAD_COLOR)
    copies = [boards[0], recompressed, boards[3] // 2, cv2.resize(boards[7], (200, 200))]
    assert group_duplicates(boards + copies, 16).tolist() == [*range(12), 0, 3, 3, 7]
