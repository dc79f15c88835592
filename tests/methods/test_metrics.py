import math
from functools import partial

import numpy as np
import pytest
import torch

from uqkernels import metrics


def test_auroc_is_the_share_of_ordered_pairs():
    generator = torch.Generator().manual_seed(0)
    positive, negative = torch.randint(2, 9, (40,), generator=generator), torch.arange(7)
    difference = (positive[:, None] - negative).double()
    assert metrics.auroc(positive, negative) == pytest.approx((difference.sign().mean().item() + 1) / 2)


@pytest.mark.parametrize(
    ("positive", "negative"), [([30, 31], [20, 21]), ([math.inf, 1e300], [1e299, -math.inf])]
)
def test_large_scores_do_not_saturate(positive, negative):
    assert metrics.auroc(positive, negative) == metrics.aupr(positive, negative) == 1
    assert metrics.fpr_at_tpr(positive, negative) == 0
    assert metrics.auroc(negative, positive) == 0


def test_aupr_averages_the_precision_at_each_positive():
    assert metrics.aupr([4, 2], [3, 1, 0]) == pytest.approx((1 + 2 / 3) / 2)


def test_fpr_uses_the_highest_threshold_that_keeps_enough_positives():
    positive, negative = np.arange(1, 21), [0, 1.5, 2, 30]
    assert metrics.fpr_at_tpr(positive, negative) == 0.5
    assert metrics.fpr_at_tpr(positive, negative, tpr=1) == 0.75


@pytest.mark.parametrize("classes", [2, 5])
def test_nll_and_brier_match_their_definitions_with_absent_classes(classes):
    torch.manual_seed(0)
    probs, target = torch.randn(3, 4, classes, requires_grad=True).softmax(-1), torch.zeros(3, 4).long()
    assert metrics.nll(probs, target) == pytest.approx(-probs[..., 0].log().mean().item())
    error = probs - torch.eye(classes)[0]
    assert metrics.brier(probs, target) == pytest.approx(error.square().sum(-1).mean().item())
    assert metrics.nll(probs.bfloat16(), target) == pytest.approx(metrics.nll(probs, target), rel=1e-2)


def test_ece_weighs_each_bin_by_its_rows():
    probs = [[1.0, 0.0], [0.9, 0.1], [0.4, 0.6]]
    assert metrics.ece(probs, [0, 1, 1], bins=4) == pytest.approx((abs(1 - 1.9) + abs(1 - 0.6)) / 3)


def test_risk_coverage_does_not_depend_on_the_order_of_ties():
    for correct in ([True, True, False, False], [True, False, True, False]):
        curve = metrics.risk_coverage([3, 2, 2, 1], torch.tensor(correct))
        assert curve.coverage == pytest.approx([0.25, 0.5, 0.75, 1])
        assert curve.risk == pytest.approx([0, 1 / 4, 1 / 3, 1 / 2])
        assert curve.area == pytest.approx(13 / 48)


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (metrics.auroc, ([], [1]), "positive is empty"),
        (metrics.aupr, ([1], [math.nan]), "negative holds 1 NaN"),
        (partial(metrics.fpr_at_tpr, tpr=95), ([1], [0]), "tpr must be"),
        (metrics.nll, ([[2.0, -1.0]], [0]), "are they logits"),
        (metrics.nll, ([[0.5, 0.5]], [[0]]), r"\(1, 2\).*\(1, 1\)"),
        (metrics.brier, ([[0.5, 0.5]], [2]), r"integers in \[0, 2\), got 2"),
        (partial(metrics.ece, bins=0), ([[0.5, 0.5]], [0]), "bins must be"),
        (metrics.risk_coverage, ([1, 2], [0, 3]), "correct must be boolean"),
        (metrics.risk_coverage, ([1, 2], [1]), "one shape"),
    ],
)
def test_bad_input_is_named(metric, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric(*arguments)
