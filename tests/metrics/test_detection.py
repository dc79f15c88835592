import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from uqkernels import UsageWarning, metrics, plot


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


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (metrics.auroc, ([], [1]), "positive is empty"),
        (metrics.aupr, ([1], [math.nan]), "negative holds 1 NaN"),
        (partial(metrics.fpr_at_tpr, tpr=95), ([1], [0]), "tpr must be"),
    ],
)
def test_bad_input_is_named(metric, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric(*arguments)


SCORES = [0.9, 0.8, 0.2, 0.1]
every_comparison = pytest.mark.parametrize(
    "compare", [metrics.auroc, metrics.aupr, metrics.fpr_at_tpr, plot.score_histograms]
)


@pytest.fixture(autouse=True)
def _no_figure(monkeypatch):
    monkeypatch.setattr(plot.classification, "axes_or_new", lambda _: mock.Mock())


@every_comparison
@pytest.mark.parametrize(
    "arguments",
    [
        ([1, 1, 0, 0], SCORES),
        (SCORES, torch.tensor([[1.0], [1.0], [0.0], [0.0]])),
        ([1, 1, -1, -1], [9, 8, 2, 1]),
        (torch.eye(3).softmax(1), torch.arange(3)),
    ],
)
def test_labels_beside_scores_are_told_the_right_call(compare, arguments):
    with pytest.warns(UsageWarning, match=rf"looks like labels.*{compare.__name__}\(scores\[labels == 1\]"):
        compare(*arguments)


@every_comparison
def test_boolean_labels_are_refused(compare):
    for arguments in (([True, True, False, False], SCORES), (SCORES, torch.arange(4) < 2)):
        with pytest.raises(TypeError, match="is boolean, as labels are"):
            compare(*arguments)


def test_saturated_and_binary_scores_are_scores():
    assert metrics.auroc([1.0] * 4, SCORES) == 1
    assert metrics.auroc([True, True, False], [False, False]) == pytest.approx(5 / 6)
