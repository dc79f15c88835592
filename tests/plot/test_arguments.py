import sys

import numpy as np
import pytest
import torch

from tests.support.calls import logits
from uqkernels import plot

GREY = logits(4, 6)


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
        (lambda ax: plot.uncertainty_map(GREY, GREY.expand(2, 4, 6), ax=ax), "one image's map"),
        (lambda ax: plot.uncertainty_map(GREY, GREY, mask=GREY.T > 0, ax=ax), "mask has shape"),
        (lambda ax: plot.uncertainty_map(GREY, GREY, vmin=1, vmax=1, ax=ax), "vmax must be .* above 1"),
        (lambda ax: plot.uncertainty_map(GREY, GREY, vmin=0, log=True, ax=ax), "vmin must be .* above 0"),
        (lambda ax: plot.interval_coverage([1], [0], [1], ax=ax), "std must be positive"),
        (lambda ax: plot.regression_bands([1], [1], [1], calibration_scores=[1], ax=ax), "at least 19"),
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
