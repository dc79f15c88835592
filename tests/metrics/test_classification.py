import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import brier_score_loss, log_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from uqkernels import metrics
from uqkernels.metrics import _probs

every_metric = pytest.mark.parametrize("metric", [metrics.nll, metrics.brier, metrics.ece])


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


def test_nll_and_brier_agree_with_scikit_learn():
    probs, target = [[0.0, 1.0, 0.0], [0.2, 0.3, 0.5], [0.6, 0.3, 0.1]], [0, 2, 1]
    assert metrics.nll(probs, target) == pytest.approx(log_loss(target, probs))
    assert metrics.brier(probs, target) == pytest.approx(brier_score_loss(target, probs, scale_by_half=False))


@every_metric
@pytest.mark.parametrize("chunk", [2, 7, 50, 1000])
def test_maps_with_void_labels_score_as_their_labelled_pixels(metric, chunk, monkeypatch):
    torch.manual_seed(0)
    probs, target = torch.randn(2, 3, 4, 5).softmax(1), torch.randint(3, (2, 4, 5), dtype=torch.uint8)
    target[0, :2], probs[0, :, 0] = 255, torch.nan
    expected = pytest.approx(metric(probs.movedim(1, -1)[target != 255], target[target != 255]))
    monkeypatch.setattr(_probs, "_CHUNK", chunk)
    assert metric(probs, target, dim=1, ignore_index=255) == expected
    assert metric(probs, target.long().masked_fill(target == 255, -100)[:, None], dim=-3) == expected
    assert metric(probs.numpy()[::-1], target.numpy()[::-1], dim=np.int64(1), ignore_index=255) == expected


@every_metric
def test_a_column_of_labels_and_a_byte_that_wraps_to_the_ignored_index(metric):
    probs = torch.arange(200.0).softmax(0).expand(2, 200)
    assert metric(probs, torch.tensor([[156], [199]], dtype=torch.uint8)) == metric(probs, [156, 199])


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.bytes = max([self.bytes, *(x.nbytes for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@every_metric
@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.numpy])
def test_the_probabilities_are_never_copied_whole(metric, kind, monkeypatch):
    monkeypatch.setattr(_probs, "_CHUNK", 1 << 15)
    probs, target = kind(torch.full((1, 64, 128, 128), 1 / 64)), torch.zeros(1, 128, 128, dtype=torch.uint8)
    with LargestAllocation() as largest:
        metric(probs, target, dim=1)
    tracemalloc.start()  # which sees NumPy's allocations, and not torch's
    try:
        metric(probs, target, dim=1)
        numpy_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < largest.bytes < probs.nbytes / 4 > numpy_peak


def test_risk_coverage_leaves_masked_pixels_out():
    curve = metrics.risk_coverage([[[0.9, torch.nan, 0.1]]], [[True, False, False]], mask=[[1, 0, 1]])
    assert curve.risk.tolist() == [0, 0.5]


def test_risk_coverage_does_not_depend_on_the_order_of_ties():
    for correct in ([True, True, False, False], [True, False, True, False]):
        curve = metrics.risk_coverage([3, 2, 2, 1], torch.tensor(correct))
        assert curve.coverage == pytest.approx([0.25, 0.5, 0.75, 1])
        assert curve.risk == pytest.approx([0, 1 / 4, 1 / 3, 1 / 2])
        assert curve.area == pytest.approx(13 / 48)


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (metrics.nll, ([[2.0, -1.0]], [0]), "are they logits"),
        (metrics.nll, ([[0.5, 0.5]], [0, 1, 0]), r"\(1, 2\).*\(3,\)"),
        (metrics.nll, ([0, 1, 0], [[0.5, 0.5]] * 3), "probs comes first"),
        (metrics.brier, ([0.9, 0.2], [1, 0]), r"torch.stack\(\[1 - p, p\]"),
        (metrics.brier, ([[0.9], [0.2]], [1, 0]), r"torch.stack\(\[1 - p, p\]"),
        (metrics.nll, ([[0.5, 0.5]], [[0, 1]]), "argmax"),
        (metrics.ece, (torch.full((1, 2, 3, 3), 0.5), torch.zeros(1, 3, 3)), "pass dim=1"),
        (metrics.ece, (torch.eye(2)[0, :, None].expand(1, 2, 2), torch.zeros(1, 2)), "wrong axis"),
        (metrics.ece, ([[0.5, 0.5]], [255]), "got 255; name a void label as ignore_index"),
        (metrics.ece, ([[0.5, 0.5]], [-100]), "every target is ignore_index"),
        (metrics.nll, ([[0.5, torch.nan]], [0]), "probs holds NaN"),
        (metrics.nll, ([[0.5, 0.5]], [torch.nan]), "target must hold integers"),
        (metrics.nll, (torch.ones(0, 2), []), "probs is empty"),
        (metrics.nll, (np.ma.masked_equal([[1.0, 0.0]], 0), [0]), "masked array"),
        (partial(metrics.nll, dim=2), ([[0.5, 0.5]], [0]), "dim=2 is not an axis"),
        (metrics.risk_coverage, ([1, 0], [0.9, 0.2]), "confidence comes first"),
        (metrics.brier, ([[0.5, 0.5]], [2]), r"integers in \[0, 2\), got 2"),
        (partial(metrics.ece, bins=0), ([[0.5, 0.5]], [0]), "bins must be"),
        (metrics.risk_coverage, ([1, 2], [0, 3]), "correct must be boolean"),
        (metrics.risk_coverage, ([1, 2], [1]), "one shape"),
    ],
)
def test_bad_input_is_named(metric, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric(*arguments)
