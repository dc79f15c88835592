"""An ensemble of Gaussians, against torch's own mixture in float64."""

import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, Normal
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import logits, tensors_of


@pytest.mark.parametrize("member_dim", [0, 1, -1])
@pytest.mark.parametrize("weighted", ["no", "members", "points"])
@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (1e6, 0.1)])
def test_the_moments_of_the_mixture(member_dim, weighted, offset, spread):
    mean, log_var, weights = logits(3, 6, 2, 5)
    mean, weights = offset + spread * mean, weights.exp()
    weights = {"no": None, "members": weights[0, 0], "points": weights}[weighted]
    w = (torch.ones(5) if weights is None else weights).double().expand(6, 2, 5)
    mixture = MixtureSameFamily(Categorical(w), Normal(mean.double(), (log_var.double() / 2).exp()))
    aleatoric = (w * log_var.double().exp()).sum(-1) / w.sum(-1)
    wanted = [mixture.mean, mixture.variance, aleatoric, mixture.variance - aleatoric]

    moved = [x if x is None or x.dim() == 1 else x.movedim(-1, member_dim) for x in (mean, log_var, weights)]
    result = uq.gaussian_decomposition(*moved, member_dim=member_dim)
    assert_close(tensors_of(result), [x.float() for x in wanted], rtol=2e-6, atol=1e-7 * (offset == 0))


def test_gradients():
    def call(mean, log_var, log_weights):
        return tuple(tensors_of(uq.gaussian_decomposition(mean, log_var, log_weights.exp(), member_dim=1)))

    assert torch.autograd.gradcheck(call, [x.double().requires_grad_() for x in logits(3, 2, 4)])


def test_half_precision_gives_float32_and_equal_members_no_epistemic_part():
    mean = logits(7, dtype=torch.float16).expand(3, 7)
    result = uq.gaussian_decomposition(mean, torch.full_like(mean, 20), member_dim=0)
    assert_close(result.aleatoric, torch.full((7,), 20.0).exp())
    assert result.epistemic.max() < 1e-25


def test_a_members_variance_may_be_out_of_range_if_its_share_is_not():
    mean, log_var, weights = torch.tensor([[0.0, 1e20], [0.0, 90.0], [1.0, 1e-10]])
    result = uq.gaussian_decomposition(mean, log_var, weights, member_dim=0)
    assert (result.aleatoric.item(), result.epistemic.item()) == pytest.approx((1.220403e29, 1e30), rel=1e-5)


@pytest.mark.parametrize("bad", [[0.0, 0.0], [-1.0, 2.0], [float("inf"), 1.0]])
def test_bad_weights_make_their_point_nan(bad):
    result = uq.gaussian_decomposition(*logits(2, 2, 2), torch.tensor([bad, [1.0, 3.0]]), member_dim=1)
    assert all(x.isnan().tolist() == [True, False] for x in tensors_of(result))


def test_it_compiles_with_any_batch():
    compiled = torch.compile(uq.gaussian_decomposition, backend="eager", fullgraph=True, dynamic=True)
    arguments = (*logits(2, 3, 5), torch.ones(3))
    assert_close(*(tensors_of(f(*arguments, member_dim=0)) for f in (compiled, uq.gaussian_decomposition)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3, 4), torch.ones(3, 4, 1)), r"log_var must have the shape of mean, \[3, 4\]"),
        ((torch.ones(3, 4), torch.ones(3, 4), torch.ones(4)), r"weights must have shape \[3, 4\] or \[3\]"),
        ((torch.ones(0, 4), torch.ones(0, 4)), "at least one member"),
        ((torch.ones(3, dtype=torch.int64), torch.ones(3)), "mean must be float32"),
        (([torch.ones(3)], torch.ones(3)), "mean must be a tensor"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        uq.gaussian_decomposition(*arguments, member_dim=0)
