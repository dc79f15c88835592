import math

import numpy as np
import pytest

from uqkernels.metrics import shot_accuracy


def test_shot_groups_and_their_borders():
    counts, target = [101, 100, 20, 19], [0, 0, 1, 1, 1, 1, 2, 3]
    report = shot_accuracy([0, 1, 1, 0, 0, 0, 2, 0], np.array(target, dtype=np.uint8), counts)
    assert (report.many, report.medium, report.few) == (0.5, 0.625, 0.0)
    assert report.overall == 1.75 / 4


def test_a_prior_weighs_the_classes_and_untested_ones_are_left_out():
    report = shot_accuracy([0, 0], [0, 1], [500, 200, 5], prior=[3, 1, 6])
    assert report.overall == pytest.approx(0.75)
    assert math.isnan(report.medium)
    assert math.isnan(report.few)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shot_accuracy([0], [0, 1], [3, 1]), r"prediction has shape \[1\]"),
        (lambda: shot_accuracy([0], [2], [3, 1]), "target holds class 2"),
        (lambda: shot_accuracy([0], [0], [3, 1], prior=[1.0]), r"prior must have shape \[2\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_maps_columns_and_void_labels():
    target = np.array([[[0, 255], [1, 1]]], dtype=np.uint8)
    report = shot_accuracy([[[[0, 9], [1, 0]]]], target, [500, 5], ignore_index=255)
    assert (report.many, report.few) == (1, 0.5)
