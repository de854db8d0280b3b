"""Threshold estimation and head calibration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ood_edge.calib.thresholds.calibration import (
    calibrate_heads,
    estimate_augmented_threshold,
    estimate_threshold,
)
from ood_edge.runtime.model.card import HeadCard


@pytest.mark.parametrize("false_alarm_rate", [0.2, 0.05, 0.01])
def test_exceedance_rate_matches_requested_rate(false_alarm_rate):
    distribution, rng = stats.chi(20), np.random.default_rng(0)
    rates = [
        distribution.sf(estimate_threshold(distribution.rvs(1000, rng), false_alarm_rate))
        for _ in range(300)
    ]
    assert np.mean(rates) == pytest.approx(false_alarm_rate, rel=0.1)


def test_extrapolation_is_accurate_for_power_tail_and_conservative_for_light_tail():
    rng = np.random.default_rng(0)
    heavy_tail_rate, light_tail_rate = (
        np.median(
            [
                distribution.sf(estimate_threshold(distribution.rvs(500, rng), 1e-4))
                for _ in range(200)
            ]
        )
        for distribution in (stats.pareto(8), stats.chi(20))
    )
    assert 0.5e-4 < heavy_tail_rate < 2e-4
    assert light_tail_rate < 1e-4


@given(
    st.lists(st.floats(1e-3, 1e3), min_size=2, max_size=200),
    st.lists(st.floats(1e-9, 0.5), min_size=2, max_size=2),
)
def test_threshold_is_monotonic_in_false_alarm_rate(values, rates):
    strict, lenient = (
        estimate_threshold(np.array(values), false_alarm_rate) for false_alarm_rate in sorted(rates)
    )
    assert strict >= lenient * (1 - 1e-9)


def test_augmentations_raise_threshold_without_inflating_tail():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(1, 0.01, 1500), rng.normal(3, 0.01, 96)])
    assert 3 < estimate_augmented_threshold(values, 1500, 1e-5) < 3.1


def test_heads_have_equal_false_alarm_rates_at_any_scale():
    rng = np.random.default_rng(0)
    held_out, test_distances = (
        [rng.lognormal(3, 0.05, 20_000), rng.lognormal(-2, 0.7, 20_000)] for _ in range(2)
    )
    scales = calibrate_heads(held_out, [HeadCard("", 1, 0, 0)] * 2, 0.05)
    scores = np.array(
        [(d / s.threshold) ** s.power for d, s in zip(test_distances, scales, strict=True)]
    )
    assert (scores.max(axis=0) > 1).mean() == pytest.approx(0.05, abs=0.006)
    assert (scores > 1).mean(axis=1) == pytest.approx([0.025, 0.025], abs=0.006)
    assert np.median(scores[0]) == pytest.approx(np.median(scores[1]), rel=0.01)
