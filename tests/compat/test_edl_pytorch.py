import edl_pytorch
import pytest
import torch

from tests.compat.compare import arguments, assert_same_as_peer
from tests.support.calls import logits
from uqkernels.compat.edl_pytorch import evidential_classification, evidential_regression


def test_signature():
    assert arguments(evidential_classification) == arguments(edl_pytorch.evidential_classification)
    assert arguments(evidential_regression) == arguments(edl_pytorch.evidential_regression)


def test_soft_labels(fused):
    soft, terms = logits(9, 7).cos().softmax(-1), edl_pytorch.loss
    assert_same_as_peer(
        lambda alpha: evidential_classification(alpha, soft),
        lambda alpha: terms.dirichlet_mse(alpha, soft) + terms.dirichlet_reg(alpha, soft),
        logits(9, 7).exp() + 1,
    )


@pytest.mark.parametrize("lamb", [(), (0,), (0.01,)])
@pytest.mark.parametrize("rows", [(), (9,), (4, 3)])
def test_values_and_gradients(fused, rows, lamb):
    alpha = logits(*rows, 7).mul(2).exp() + 0.1
    y = logits(*rows, 7).cos().argmax(-1)
    assert_same_as_peer(evidential_classification, edl_pytorch.evidential_classification, alpha, y, *lamb)


@pytest.mark.parametrize("lamb", [(), (0,), (0.01,)])
@pytest.mark.parametrize(("outputs", "rows"), [(1, 9), (3, 9), (3, 1)])
def test_regression_through_the_peers_layer(fused, outputs, rows, lamb):
    layer, y = edl_pytorch.NormalInvGamma(1, outputs), logits(9, outputs)
    layer.dense = torch.nn.Identity()
    ours, theirs = (
        lambda raw, loss=loss: loss(layer(raw), y, *lamb)
        for loss in (evidential_regression, edl_pytorch.evidential_regression)
    )
    assert_same_as_peer(ours, theirs, 2 * logits(rows, 4 * outputs))


def test_regression_refuses_targets_that_would_pair_with_every_row():
    with pytest.raises(ValueError, match=r"y has shape \[9\] and the parameters have \[9, 1\]"):
        evidential_regression(torch.ones(4, 9, 1), torch.ones(9))
