"""Each plot is checked by reading its numbers back from the axes."""

import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.support.calls import logits
from uqkernels import metrics, plot


@pytest.fixture
def ax():
    from matplotlib.figure import Figure

    return Figure().subplots()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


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
    ("log", "edges", "familiar"), [(False, [1, 50.5, 100], [1, 0]), (True, [1, 10, 100], [0.75, 0.25])]
)
def test_histograms_share_their_bins(ax, log, edges, familiar):
    plot.score_histograms([1, 2, 3, 20], torch.tensor([60, 100]).bfloat16(), bins=2, log=log, ax=ax)
    for patch, shares in zip(ax.patches, [familiar, [0, 1]], strict=True):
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


def test_bands_follow_sorted_inputs(ax):
    plot.regression_bands([[2], [1]], [20, 10], [2, 1], [21, 9], levels=[0.95], ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[1, 10], [2, 20]])
    corners = np.unique(ax.collections[0].get_paths()[0].vertices, axis=0)
    assert_allclose(corners, [[1, 8.04], [1, 11.96], [2, 16.08], [2, 23.92]], atol=1e-3)
    assert_allclose(ax.collections[1].get_offsets(), [[1, 9], [2, 21]])
    assert legend(ax) == ["mean", "95%", "target"]


GREY = logits(4, 6)


@pytest.mark.parametrize("image", [GREY, GREY[None], GREY.expand(3, 4, 6), GREY[..., None].expand(4, 6, 3)])
def test_a_coarse_map_covers_the_image(ax, image):
    scores = [[1, 2, 3], [4, 5, 600]]
    picture, overlay = plot.uncertainty_map(image, scores, log=True, score_name="vacuity", ax=ax).images
    assert_allclose(picture.get_array(), GREY)
    assert_allclose(overlay.get_array(), scores)
    assert overlay.get_extent() == picture.get_extent()
    assert (overlay.colorbar.ax.get_ylabel(), overlay.colorbar.ax.get_yscale()) == ("vacuity", "log")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: plot.reliability_diagram([[2.0, -1.0]], [0], ax=ax), "are they logits"),
        (lambda ax: plot.score_histograms([1], [np.inf], ax=ax), "out_of_distribution holds infinite"),
        (lambda ax: plot.score_histograms([0], [1], log=True, ax=ax), "in_distribution must be positive"),
        (lambda ax: plot.score_histograms([], [1], ax=ax), "in_distribution is empty"),
        (lambda ax: plot.score_histograms([0], [1], bins=0, ax=ax), "bins must be"),
        (lambda ax: plot.risk_coverage([1, 2], [3, 1], ax=ax), "correct must be boolean"),
        (lambda ax: plot.regression_bands([1, 2], [1], [1, 1], ax=ax), "mean has 1 points, but x has 2"),
        (lambda ax: plot.regression_bands([[1, 2]], [1], [1], ax=ax), r"x must be \[N\] or \[N, 1\]"),
        (lambda ax: plot.regression_bands([1], [1], [-1], ax=ax), "std must not be negative"),
        (lambda ax: plot.regression_bands([1], [1], [1], levels=[95], ax=ax), "level must be between"),
        (lambda ax: plot.uncertainty_map(torch.ones(2, 4, 4), GREY, ax=ax), "image must be"),
        (lambda ax: plot.uncertainty_map(GREY, GREY[None], ax=ax), "one image's map"),
        (lambda ax: plot.uncertainty_map(GREY, GREY.log(), ax=ax), "uncertainty holds .* NaN"),
    ],
)
def test_bad_input_draws_nothing(ax, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(ax)
    assert not ax.has_data()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: plot.reliability_diagram(None, [0], ax=ax), "probs is None.*return_probs"),
        (
            lambda ax: plot.score_histograms([torch.ones(2), torch.ones(1)], [1], ax=ax),
            "in_distribution does",
        ),
        (lambda ax: plot.score_histograms([1], {"vacuity": 1}, ax=ax), "out_of_distribution must hold real"),
        (lambda ax: plot.risk_coverage([1], [True], ax=[ax]), "ax must be one matplotlib Axes"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(ax, draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw(ax)


def test_a_numpy_count_of_bins_and_a_single_level(ax):
    plot.score_histograms([1], [2], bins=np.int64(3), ax=ax)
    plot.regression_bands([1, 2], [1, 2], [1, 1], levels=0.9, ax=ax)
    assert len(ax.patches[0].get_data().values) == 3
    assert [band.get_label() for band in ax.collections] == ["90%"]


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.risk_coverage([1], [True])
