import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import logits, tensors_of


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_head_on_feature_maps_equals_itself_on_vectors(outputs):
    on_maps, on_vectors = (uq.nn.EvidentialRegressionHead(6, outputs, dim=dim) for dim in (1, -1))
    on_vectors.load_state_dict(on_maps.state_dict())
    features, target = logits(2, 6, 4, 5), logits(2, outputs, 4, 5)
    first, second = on_maps(features), on_vectors(features.movedim(1, -1))
    assert_close(on_maps.loss(*first, target), on_vectors.loss(*second, target.movedim(1, -1)))
    fields = [x.movedim(1, -1) for x in tensors_of(on_maps.uncertainty(*first))]
    assert_close(fields, tensors_of(uq.evidential_regression_uncertainty(*second)))


@pytest.mark.parametrize("dim", [1, -1])
def test_one_output_takes_a_target_and_a_mask_without_its_axis(dim):
    head, target = uq.nn.EvidentialRegressionHead(4, dim=dim), logits(4, 4)
    outputs, options = head(logits(4, 4, 4)), {"reg_weight": 0.5, "reduction": "none"}
    wanted = uq.evidential_regression_loss(
        *outputs, target.unsqueeze(dim), mask=target.unsqueeze(dim) > 0, **options
    )
    assert_close(head.loss(*outputs, target, mask=target > 0, **options), wanted)


def test_a_head_learns_the_mean_and_where_the_noise_is():
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 1000).unsqueeze(1)
    y, head = 2 * x + (1.5 * x - 1).exp() * torch.randn_like(x), uq.nn.EvidentialRegressionHead(1)
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        head.loss(*head(x), y).backward()
        optimizer.step()
    result = head.uncertainty(*head(x))
    assert (result.mean - 2 * x).abs().max() < 0.1
    assert result.total[-1] > 20 * result.total[0]
