import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Beta, Dirichlet, kl, kl_divergence
from torch.testing import assert_close

from tests.compat.compare import arguments, assert_same_as_peer, value_and_gradients
from tests.support.calls import logits
from uqkernels.compat.torch import GaussianNLLLoss, gaussian_nll_loss, register_kl

MEAN, TARGET, LOG_VAR = logits(3, 4, 3, 2)
VAR = LOG_VAR.exp()


def test_signatures():
    assert arguments(gaussian_nll_loss) == arguments(F.gaussian_nll_loss)
    assert arguments(GaussianNLLLoss) == arguments(torch.nn.GaussianNLLLoss)
    assert arguments(GaussianNLLLoss.forward) == arguments(torch.nn.GaussianNLLLoss.forward)


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none", "full": True}, {"reduction": "sum", "eps": 0.7}]
)
@pytest.mark.parametrize("var", [VAR, VAR[..., 0], VAR[..., :1], VAR[:, :1], 0.3])
@pytest.mark.parametrize("target", [TARGET, TARGET[0], TARGET.mul(3).long()])
def test_gaussian_values_and_gradients(fused, target, var, options):
    assert_same_as_peer(GaussianNLLLoss(**options), torch.nn.GaussianNLLLoss(**options), MEAN, target, var)


def test_a_target_without_gradient_and_a_scalar_input(fused):
    for mean, target, var in [(MEAN, TARGET, VAR), (MEAN[0, 0, 0], TARGET[0, 0, 0], 0.5)]:
        ours, theirs = (
            lambda mean, var, loss=loss, target=target: loss(mean, target, var)
            for loss in (gaussian_nll_loss, F.gaussian_nll_loss)
        )
        assert_same_as_peer(ours, theirs, mean, var)


def test_the_clamp_lets_the_gradient_through(fused):
    inputs = torch.zeros(3), torch.full((3,), 0.01), torch.tensor([0, 1e-9, 1e-6])
    assert_same_as_peer(gaussian_nll_loss, F.gaussian_nll_loss, *inputs)
    assert value_and_gradients(gaussian_nll_loss, *inputs)[-1].max() < -1e6
    assert inputs[2][0] == 0


def test_half_inputs_lose_nothing_more(fused):
    inputs = [x.bfloat16() for x in (MEAN, TARGET, 1e4 * VAR)]
    assert_close(gaussian_nll_loss(*inputs), F.gaussian_nll_loss(*(x.float() for x in inputs)))


@pytest.mark.parametrize("var", [-VAR, -1.0, VAR[0], VAR[:1, :1], VAR[:2]])
def test_what_torch_refuses_is_refused(var):
    for loss in (F.gaussian_nll_loss, gaussian_nll_loss):
        with pytest.raises(ValueError, match=r"^var "):
            loss(MEAN, TARGET, var)


def test_compiled_it_is_one_graph_and_a_negative_variance_is_nan():
    torch.compiler.reset()
    options = {"reduction": "none", "eps": 0.7}
    compiled = torch.compile(GaussianNLLLoss(**options), backend="aot_eager", fullgraph=True)
    assert_same_as_peer(compiled, torch.nn.GaussianNLLLoss(**options), MEAN, TARGET, VAR)
    assert torch.equal(value_and_gradients(compiled, MEAN, TARGET, LOG_VAR)[0].isnan(), LOG_VAR < 0)


@pytest.fixture
def stock_kl(private_kl_registry):
    """Registers the fused KL for one test, and gives the function that it replaced."""
    stock = kl._KL_REGISTRY[Dirichlet, Dirichlet]
    register_kl()
    return stock


@pytest.mark.parametrize(
    ("p", "q"), [((), ()), ((5,), (5,)), ((5,), ()), ((), (5,)), ((2, 1), (3,))], ids=str
)
def test_dirichlet_pairs_broadcast(fused, stock_kl, p, q):
    ours, theirs = (lambda a, b, f=f: f(Dirichlet(a), Dirichlet(b)) for f in (kl_divergence, stock_kl))
    assert_same_as_peer(ours, theirs, logits(*p, 4).exp(), logits(*q, 4).cos() + 1.5, atol=1e-5)


def test_the_registered_kl_is_accurate_and_leaves_other_pairs_alone(fused, stock_kl):
    p, q = Dirichlet(torch.tensor([1e8, 1, 1])), Dirichlet(torch.ones(3))
    assert kl_divergence(p, q) == pytest.approx(34.1482, abs=1e-3)
    assert stock_kl(p, q) != pytest.approx(34.1482, abs=1)
    fused.clear()
    kl_divergence(Beta(1.0, 2.0), Beta(2.0, 1.0))
    assert not fused
    kl_divergence(q, p)
    with pytest.raises(ValueError, match="p has 3 classes, but q has 1"):
        kl_divergence(p, Dirichlet(torch.ones(2, 1)))
