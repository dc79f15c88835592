import numpy as np
from numpy.testing import assert_allclose

from tests.plot.legends import legend
from uqkernels import plot


def test_bands_follow_sorted_inputs(ax):
    plot.regression_bands([[2], [1]], [20, 10], [2, 1], [21, 9], levels=[0.95], ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[1, 10], [2, 20]])
    corners = np.unique(ax.collections[0].get_paths()[0].vertices, axis=0)
    assert_allclose(corners, [[1, 8.04], [1, 11.96], [2, 16.08], [2, 23.92]], atol=1e-3)
    assert_allclose(ax.collections[1].get_offsets(), [[1, 9], [2, 21]])
    assert legend(ax) == ["mean", "95%", "target"]


def test_coverage_against_level_before_and_after_calibration(ax):
    mean, std, scores = np.zeros(4), np.ones(4), [1, 2, 3, 4]
    target = np.array([[0.5], [-1.5], [2.5], [3.5]])
    plot.interval_coverage(mean, std, target, ax=ax)
    plot.interval_coverage(mean, std, target, calibration_scores=scores, label="calibrated", ax=ax)
    gaussian, conformal = (dict(line.get_xydata()) for line in ax.lines if "gap" in line.get_label())
    assert [gaussian[level] for level in (0.1, 0.5, 0.95, 0.99)] == [0, 0.25, 0.5, 0.75]
    assert [conformal[level] for level in (0.2, 0.21, 0.8)] == [0.25, 0.5, 1]
    assert max(conformal) == 0.8
    assert legend(ax)[1] == "calibrated, mean gap 0.220"


def test_calibrated_bands(ax):
    plot.regression_bands([1], [10], [2], levels=0.5, calibration_scores=[[1], [3], [9]], ax=ax)
    assert_allclose(np.unique(ax.collections[0].get_paths()[0].vertices, axis=0), [[1, 4], [1, 16]])
