import math

import numpy as np
import pytest
import torch

from uqkernels import UsageWarning, metrics, use_backend
from uqkernels.metrics import (
    interval_coverage,
    interval_half_width,
    regression_ece,
    regression_nll,
    risk_coverage,
    rmse,
    weak_lensing_score,
)

MEAN = torch.tensor([[0.0, 1.0], [2.0, 3.0]])
STD = torch.tensor([[1.0, 2.0], [0.5, 1.0]])
TARGET = torch.tensor([[1.0, 1.0], [0.0, 4.0]])
GAUSSIAN_METRICS = [regression_nll, regression_ece, interval_coverage, weak_lensing_score]


def test_values_worked_out_directly():
    log_likelihood = torch.distributions.Normal(MEAN, STD).log_prob(TARGET).mean()
    assert rmse(MEAN, TARGET) == pytest.approx(math.sqrt(6 / 4))
    assert regression_nll(MEAN, STD, TARGET) == pytest.approx(-float(log_likelihood))
    assert interval_coverage(MEAN, STD, TARGET) == 0.75
    assert interval_coverage(MEAN, STD, TARGET, level=0.68) == 0.25  # just short of one std
    assert regression_ece(MEAN, STD, TARGET) == pytest.approx((0.15 + 0.15 + 0.4 + 7 * 0.1) / 10)
    assert weak_lensing_score(MEAN, STD, TARGET) == pytest.approx(-(18 + 0 + 6000) / 2)
    assert weak_lensing_score(MEAN, 2 * STD, TARGET) == pytest.approx(-3002.25 - 2 * math.log(4))


def test_exact_quantiles_are_calibrated_and_far_targets_land_in_the_end_bins():
    target = torch.special.ndtri((torch.arange(1000) + 0.5) / 1000)
    mean, std = torch.zeros(1000), torch.ones(1000)
    assert regression_ece(mean, std, target) == pytest.approx(0, abs=1e-12)
    assert interval_coverage(mean, std, target, level=0.9) == 0.9
    assert regression_ece(mean, 1e-9 * std, target) == pytest.approx(0.16)


@pytest.mark.parametrize("metric", GAUSSIAN_METRICS)
def test_masked_points_are_left_out_and_lists_and_arrays_work(metric):
    mask = torch.tensor([[True, True], [False, False]])
    masked = metric(MEAN, STD, TARGET.where(mask, math.nan), mask=mask)
    assert masked == metric(MEAN[:1].numpy(), STD[:1].tolist(), TARGET[:1])


@pytest.mark.parametrize("metric", GAUSSIAN_METRICS)
def test_a_vector_goes_with_a_column_and_a_map_with_one_channel(metric):
    assert metric(MEAN[:, 0], STD[:, 0], TARGET[:, :1], mask=[[1], [1]]) == metric(
        MEAN[:, 0], STD[:, 0], TARGET[:, 0]
    )
    assert metric(MEAN[:, None], STD[:, None], TARGET) == metric(MEAN, STD, TARGET)
    assert rmse(TARGET[:, :1], TARGET[:, 0]) == 0


@pytest.mark.parametrize("metric", GAUSSIAN_METRICS)
def test_the_spread_in_last_place_is_noticed(metric):
    torch.manual_seed(0)
    mean, std = 150 + 20 * torch.randn(50), torch.full((50,), 10.0)
    target = mean + std * torch.randn(50)
    for arguments in ((mean, target, std.sqrt()), (target, mean, std)):
        with pytest.warns(UsageWarning, match="std and target look swapped"):
            metric(*arguments)
    metric(mean, std, target + 100)  # a model that is merely biased
    metric(mean, mean * torch.randn(50).mul(0.1).exp(), mean * torch.empty(50).exponential_())


@pytest.mark.parametrize("count", [9, 19, 99, 100])
@pytest.mark.parametrize("percent", [7, 50, 90])
def test_a_conformal_interval_holds_a_left_out_score_just_often_enough(count, percent):
    scores = torch.arange(count + 1.0)
    inside = sum(int(x <= interval_half_width(percent / 100, scores[scores != x])) for x in scores)
    assert inside == -(-(count + 1) * percent // 100)


def test_each_output_has_its_own_conformal_width():
    scores = [[3.0, math.nan], [1.0, 0.5], [2.0, math.nan]]
    assert interval_half_width(0.5, scores).tolist() == [2, 0.5]
    assert interval_coverage(MEAN, STD, TARGET, level=0.5, calibration_scores=scores) == 0.5
    mask = [[True, True], [False, True]]
    assert interval_coverage(MEAN, STD, TARGET, level=0.5, calibration_scores=scores, mask=mask) == 2 / 3


def test_global_defaults_change_no_metric():
    def results():
        return [
            *(metric(MEAN, STD, TARGET) for metric in GAUSSIAN_METRICS),
            *(metric([[0.3, 0.7]], [0]) for metric in (metrics.nll, metrics.brier, metrics.ece)),
            metrics.shot_accuracy(list(range(301)), [0, *range(300)], [50] * 301).overall,
        ]

    expected = results()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast("cpu"), use_backend("cpu"):
            assert results() == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_python_floats_keep_their_precision():
    assert rmse([1e9 + 1], np.array([1e9])) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rmse(torch.zeros(3, 1), torch.zeros(1, 3)), r"\[1, 3\], but mean has shape \[3, 1\]"),
        (lambda: rmse([], []), "no point"),
        (lambda: rmse([1.0], [math.nan]), "target holds NaN"),
        (lambda: rmse([1.0], [1.0], mask=[2]), "mask must be boolean"),
        (lambda: rmse([1.0], [1.0], mask=[0.5]), "mask must be boolean"),
        (lambda: rmse(torch.ones(1, dtype=torch.cfloat), [1.0]), "mean must hold real numbers"),
        (lambda: rmse(risk_coverage([1], [True]), [1.0]), "whole RiskCoverage; pass one of its fields"),
        (lambda: interval_half_width(0.9, range(8)), "at least 9 calibration rows, but there are 8.* 0.8888"),
        (lambda: interval_half_width(0.5, [-1, 1]), "must not be negative"),
        (lambda: interval_half_width(0.5, torch.ones(0, 1)), "has the model been calibrated"),
        (lambda: interval_coverage([0], [1], [0], level=0.5, calibration_scores=STD), "has 2 outputs"),
        (lambda: regression_nll(MEAN, -STD, TARGET), "std must be positive"),
        (lambda: interval_coverage(MEAN, STD, TARGET, level=95), "level"),
        (lambda: regression_ece(MEAN, STD, TARGET, bins=1), "bins"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
