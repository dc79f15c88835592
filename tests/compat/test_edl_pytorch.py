import edl_pytorch
import pytest

from tests.compat.compare import arguments, assert_same_as_peer
from tests.support.calls import logits
from uqkernels.compat.edl_pytorch import evidential_classification


def test_signature():
    assert arguments(evidential_classification) == arguments(edl_pytorch.evidential_classification)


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
