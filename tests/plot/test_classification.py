"""Each plot is checked by reading its numbers back from the axes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.plot.legends import legend
from tests.support.calls import logits
from uqkernels import metrics, plot


def test_reliability(ax):
    probs = [[0.6, 0.4], [0.25, 0.75], [0.1, 0.9], [0.0, 1.0], [0.8, 0.2]]  # 0.75 closes its bin
    assert plot.reliability_diagram(probs, [0, 0, 1, 1, 0], bins=4, label="ours", ax=ax) is ax
    assert_allclose(ax.collections[0].get_offsets(), [[0.675, 0.5], [0.9, 1.0]])
    assert legend(ax) == ["ours, ECE 0.130"]


def test_the_dots_add_up_to_the_ece(ax):
    probs, target = logits(20, 30, 4).mul(2).softmax(-1).requires_grad_(), torch.arange(600).view(20, 30) % 4
    dots = plot.reliability_diagram(probs, target, ax=ax).collections[0]
    gaps, areas = np.abs(np.diff(dots.get_offsets())).ravel(), dots.get_sizes() - 10
    assert np.average(gaps, weights=areas) == pytest.approx(metrics.ece(probs, target))


@pytest.mark.parametrize(
    ("log", "edges", "in_distribution"), [(False, [1, 50.5, 100], [1, 0]), (True, [1, 10, 100], [0.75, 0.25])]
)
def test_histograms_share_their_bins(ax, log, edges, in_distribution):
    plot.score_histograms([1, 2, 3, 20], torch.tensor([60, 100]).bfloat16(), bins=2, log=log, ax=ax)
    for patch, shares in zip(ax.patches, [in_distribution, [0, 1]], strict=True):
        assert_allclose(patch.get_data().edges, edges)
        assert_allclose(patch.get_data().values, shares)
    assert legend(ax) == ["in distribution", "out of distribution"]
    assert ax.get_xscale() == ("log" if log else "linear")


def test_a_constant_score_still_shows(ax):
    plot.score_histograms([2.0], [2.0, 2.0], log=True, ax=ax)
    assert [patch.get_data().values.sum() for patch in ax.patches] == [1, 1]


def test_risk_coverage_curves_share_axes(ax):
    plot.risk_coverage([0.9, 0.1], [True, False], ax=ax)
    plot.risk_coverage([0.1, 0.9], [True, False], label="reversed", ax=ax)
    assert_allclose([line.get_xydata() for line in ax.lines], [[[0.5, 0], [1, 0.5]], [[0.5, 1], [1, 0.5]]])
    assert legend(ax) == ["area 0.2500", "reversed, area 0.7500"]
    assert ax.get_ylim()[1] >= 1


def test_maps_with_void_labels(ax):
    probs, target = [[[[0.75, 0.0]], [[0.25, 1.0]]]], [[[0, 255]]]
    plot.reliability_diagram(probs, target, dim=1, ignore_index=255, ax=ax)
    plot.risk_coverage([[0.75, 1.0]], [[True, False]], mask=[[True, False]], ax=ax)
    assert legend(ax) == ["ECE 0.250", "area 0.0000"]
