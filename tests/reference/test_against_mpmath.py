"""The reference against the textbook formulas in 60-digit arithmetic, and its gradients by gradcheck."""

import math

import mpmath as mp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import uqkernels as uq
from tests.support.calls import CALLS, WITHOUT_GRADIENT, logits, tensors_of
from tests.support.mistakes import dropped_gradients, extreme_inputs

pytestmark = extreme_inputs

mp.mp.dps = 60


def exact(x):
    return [exact(part) for part in x] if x.dim() else mp.mpf(x.item())


def close(actual, wanted, floor=1e-11):
    assert abs(actual.item() - wanted) <= 1e-9 * abs(wanted) + floor


def kl(alpha, beta):
    s = sum(alpha)
    value = mp.loggamma(s) - mp.loggamma(sum(beta))
    for a, b in zip(alpha, beta, strict=True):
        value += mp.loggamma(b) - mp.loggamma(a) + (a - b) * (mp.digamma(a) - mp.digamma(s))
    return value


def normalized(x):
    return [part / sum(x) for part in x]


def product(x, y):
    return [a * b for a, b in zip(x, y, strict=True)]


def mixed(weights, rows):
    return [mp.fdot(weights, column) for column in zip(*rows, strict=True)]


def entropy(p):
    return -sum(x * mp.log(x) for x in p if x)


def softmax(row, temperature=1):
    return normalized([mp.exp(x / temperature) for x in row])


def penalty(alpha, target, masked):
    return kl([1 if masked and c == target else a for c, a in enumerate(alpha)], [1] * len(alpha))


ACTIVATIONS = {
    "exp": lambda u: mp.exp(max(min(u, 30), -30)),
    "softplus": lambda u: mp.log1p(mp.exp(u)),
    "relu": lambda u: max(u, 0),
}


@st.composite
def drawn(draw, *shape, low=-13.8, high=29.9):
    """Uniform in a drawn part of [low, high], which is sometimes one point."""
    start, end = (draw(st.floats(low, high)) for _ in range(2))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    return start + (end - start) * torch.rand(shape, generator=generator, dtype=torch.float64)


@given(drawn(5), drawn(2, 5, high=13.8))
def test_kl(log_alpha, log_pair):
    alpha, (a, b) = log_alpha.exp(), log_pair.exp()
    close(uq.dirichlet_kl(alpha), kl(exact(alpha), [1] * 5))
    close(uq.dirichlet_kl(a, b), kl(exact(a), exact(b)), floor=1e-9)


@pytest.mark.parametrize("alpha", [1e-6, 1.0, 1.001, 31.9, 32.1, 1e13])
@pytest.mark.parametrize("classes", [2, 262_144])
def test_kl_of_a_constant_row(alpha, classes):
    a = mp.mpf(alpha)
    wanted = mp.loggamma(classes * a) - mp.loggamma(classes) - classes * mp.loggamma(a)
    wanted += classes * (a - 1) * (mp.digamma(a) - mp.digamma(classes * a))
    close(uq.dirichlet_kl(torch.full((classes,), alpha, dtype=torch.float64)), wanted, floor=1e-13 * classes)


@given(
    drawn(4, low=-35, high=35),
    drawn(4, low=0.01, high=1),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from([1e-6, 1.0]),
    st.booleans(),
)
def test_evidential_loss(z, gate, activation, prior, masked):
    alpha = [ACTIVATIONS[activation](u) / 4 + mp.mpf(prior) for u in exact(z)]
    p, s = normalized(alpha), sum(alpha)
    gated = normalized(product(p, exact(gate)))

    def brier(q):
        return sum((x - (c == 2)) ** 2 for c, x in enumerate(q))

    options = {
        "activation": activation,
        "prior": prior,
        "scale": z.new_tensor(0.25),
        "kl_mask_target": masked,
    }
    for data_term, used_gate, wanted in [
        ("log", gate, -mp.log(gated[2])),
        ("brier", gate, brier(gated)),
        ("mse", None, brier(p) + sum(x * (1 - x) for x in p) / (s + 1)),
        ("digamma", None, mp.digamma(s) - mp.digamma(alpha[2])),
    ]:
        actual = uq.evidential_loss(z, torch.tensor(2), data_term=data_term, gate=used_gate, **options)
        close(actual, wanted + mp.mpf(0.1) / 4 * penalty(alpha, 2, masked))


@given(drawn(2, 4, high=13.8), st.sampled_from([0, -80, 1e4]))
def test_center(z, offset):
    z = z + offset * z.new_tensor([[1.0], [-0.5]])
    z[1, 0] = -math.inf

    def concentrations(u):
        finite = [x for x in u if mp.isfinite(x)]
        return [mp.exp(x - sum(finite) / len(finite)) + 1 for x in u]

    def loss(heads):
        penalties = [penalty(alpha, 2, masked=True) for alpha in heads]
        return -mp.log(sum(normalized(alpha)[2] for alpha in heads) / len(heads)) + sum(penalties) / len(
            heads
        )

    heads, target = [concentrations(u) for u in exact(z)], torch.tensor(2)
    options = {"center": True, "kl_weight": 1.0, "kl_mask_target": True}
    close(uq.evidential_loss(z[1], target, **options), loss(heads[1:]))
    close(uq.mixture_loss(z, None, target, member_dim=0, **options), loss(heads))
    close(uq.dirichlet_uncertainty(z[1], center=True).strength, sum(heads[1]))
    scaled = [concentrations([factor * x for x in exact(z[1])]) for factor in (0.5, 1)]
    actual = uq.mixture_loss(
        z[1:], None, target, member_scale=z.new_tensor([0.5, 1]), member_dim=0, **options
    )
    close(actual, loss(scaled))


@given(
    drawn(2, 4),
    drawn(4, low=-30, high=3),
    drawn(4, low=0.01, high=1),
    st.sampled_from([0.0, 1e-12, 0.1]),
    st.sampled_from([1e-6, 1.0]),
    st.booleans(),
)
def test_soft_labels(z, log_target, gate, smoothing, prior, masked):
    target, weights = log_target.exp(), z.new_tensor([1.0, 3.0])
    y = [(1 - mp.mpf(smoothing)) * x + mp.mpf(smoothing) / 4 for x in normalized(exact(target))]
    heads = [[mp.exp(u) + mp.mpf(prior) for u in head] for head in exact(z)]
    seen = [[x + (1 - x) * a if masked else a for x, a in zip(y, alpha, strict=True)] for alpha in heads]
    penalties = [kl(alpha, [1] * 4) / 2 for alpha in seen]

    def log_loss(p):
        return -mp.fdot(y, map(mp.log, normalized(product(p, exact(gate)))))

    def brier(q):
        return sum((a - b) ** 2 for a, b in zip(y, q, strict=True))

    p, s = normalized(heads[0]), sum(heads[0])
    options = {"prior": prior, "kl_weight": 0.5, "kl_mask_target": masked, "label_smoothing": smoothing}
    for data_term, used_gate, wanted in [
        ("log", gate, log_loss(p)),
        ("brier", gate, brier(normalized(product(p, exact(gate))))),
        ("mse", None, brier(p) + sum(x * (1 - x) for x in p) / (s + 1)),
        ("digamma", None, mp.digamma(s) - mp.fdot(y, map(mp.digamma, heads[0]))),
    ]:
        close(
            uq.evidential_loss(z[0], target, data_term=data_term, gate=used_gate, **options),
            wanted + penalties[0],
        )
    w = normalized(exact(weights))
    wanted = log_loss(mixed(w, map(normalized, heads))) + mp.fdot(w, penalties)
    close(uq.mixture_loss(z, weights, target, gate=gate, member_dim=0, **options), wanted)


def test_class_weights_and_the_mean_follow_cross_entropy():
    z, target, weight = (
        logits(6, 3).double(),
        torch.tensor([0, 2, -100, 1, 2, 2]),
        torch.tensor([1.0, 2, 5]).double(),
    )
    for reduction in ("mean", "sum", "none"):
        actual = uq.evidential_loss(
            z, target, prior=0.0, kl_weight=0.0, class_weight=weight, reduction=reduction
        )
        torch.testing.assert_close(
            actual, torch.nn.functional.cross_entropy(z, target, weight, reduction=reduction)
        )


@given(
    drawn(3, 4),
    drawn(3, low=0.01, high=5),
    drawn(4, low=0.01, high=1),
    st.sampled_from([1e-6, 1.0]),
    st.booleans(),
)
def test_mixture(z, weights, gate, prior, masked):
    heads = [[mp.exp(u) + mp.mpf(prior) for u in head] for head in exact(z)]
    w = normalized(exact(weights))
    mean = mixed(w, map(normalized, heads))
    gated = normalized(product(mean, exact(gate)))
    options = {"gate": gate, "prior": prior, "member_dim": 0}
    loss = uq.mixture_loss(z, weights, torch.tensor(1), kl_weight=0.5, kl_mask_target=masked, **options)
    close(loss, -mp.log(gated[1]) + mp.fdot(w, [penalty(alpha, 1, masked) for alpha in heads]) / 2)

    result = uq.mixture_uncertainty(z, weights, return_probs=True, **options)
    expected_entropies = [
        mp.digamma(sum(alpha) + 1) - mp.fdot(normalized(alpha), [mp.digamma(a + 1) for a in alpha])
        for alpha in heads
    ]
    aleatoric, strength = mp.fdot(w, expected_entropies), mp.fdot(w, map(sum, heads))
    close(result.confidence, max(gated))
    close(result.probs[result.prediction], max(gated))
    close(result.entropy, entropy(gated))
    close(result.total, entropy(mean))
    close(result.aleatoric, aleatoric)
    close(result.epistemic, entropy(mean) - aleatoric, floor=1e-14)
    close(result.strength, strength)
    close(result.vacuity, 4 * mp.mpf(prior) / strength, floor=0)


@given(drawn(1, 4, low=-9, high=9), drawn(3, low=0.1, high=1.4), st.booleans())
def test_target_kl_of_shared_logits(z, factors, reverse):
    heads = [[mp.exp(a * u) + 1 for u in exact(z[0])] for a in exact(factors)]
    wanted = [kl(alpha, [1, 1e4, 1, 1]) if reverse else kl([1, mp.mpf(1e4), 1, 1], alpha) for alpha in heads]
    options = {"concentration": 1e4, "reverse": reverse, "member_scale": factors, "member_dim": 0}
    close(uq.mixture_target_kl(z, torch.tensor(1), **options), sum(wanted) / 3)


@given(drawn(2, 4, low=-60, high=60), drawn(2, low=0.01, high=5), st.sampled_from([0, 1e4]))
def test_softmax_family(z, weights, offset):
    z = z + offset
    members, w = [softmax(row, 2) for row in exact(z)], normalized(exact(weights))
    total, aleatoric = entropy(mixed(w, members)), mp.fdot(w, map(entropy, members))
    close(uq.entropy(z[0], temperature=2.0), entropy(members[0]))
    close(uq.js_divergence(z[0], z[1], beta=float(w[0]), temperature=2.0), total - aleatoric, floor=1e-14)
    for result in (
        uq.uncertainty_decomposition(z, weights, temperature=2.0, member_dim=0),
        uq.uncertainty_decomposition(3 * (z / 2).softmax(1), weights, from_logits=False, member_dim=0),
    ):
        close(result.total, total)
        close(result.aleatoric, aleatoric)
        close(result.epistemic, total - aleatoric, floor=1e-14)
    for target, label in [(torch.tensor(3), 3), (None, z.mean(0).argmax())]:
        for actual, row in zip(uq.fisher_proxy(z, target, member_dim=0), exact(z), strict=True):
            close(actual, sum((p - bool(c == label)) ** 2 for c, p in enumerate(softmax(row))))


@given(drawn(2, 5, low=-300, high=300), st.sampled_from([0, 1e4]))
def test_scores_and_the_categorical_kl(z, offset):
    z = z + offset
    with mp.workdps(200):  # 1 - p may be as small as exp(-300)
        (p, q), row = [softmax(row, 2) for row in exact(z)], [x / 2 for x in exact(z[0])]
        top, h = z[0].argmax(), entropy(p)
        scores = uq.token_scores(z[0], top, temperature=2.0)
        close(scores.log_prob, mp.log(p[top]), floor=0)
        close(scores.entropy, h, floor=0)
        close(scores.logsumexp, mp.log(sum(map(mp.exp, row))))
        close(scores.varentropy, sum(x * (mp.log(x) + h) ** 2 for x in p), floor=1e-15 * h**2)
        close(scores.mean_logit, sum(row) / 5)
        wanted = sum(a * mp.log(a / b) for a, b in zip(p, q, strict=True))
        close(uq.kl_divergence(*z, temperature=2.0), wanted, floor=1e-14 * mp.sqrt(abs(wanted)) + 1e-28)


@given(drawn(4, low=-27.6, high=27.6), st.sampled_from([1.0, -1.0, 0.0]))
def test_the_normal_inverse_gamma(raw, sign):
    raw = torch.cat([torch.where(raw[:3] > 0, raw[:3].exp(), raw[:3]), sign * raw[3:].exp()])
    *positive, r = exact(raw)
    nu, excess, beta = (mp.log1p(mp.exp(x)) for x in positive)
    alpha, omega, zero = 1 + excess, 2 * beta * (1 + nu), 0 * raw[3]
    nll = mp.log(mp.pi / nu) / 2 - alpha * mp.log(omega) + (alpha + 0.5) * mp.log(nu * r**2 + omega)
    nll += mp.loggamma(alpha) - mp.loggamma(alpha + 0.5)
    close(uq.evidential_regression_loss(zero, *raw, reg_weight=0), nll)
    close(uq.evidential_regression_loss(zero, *raw, reg_weight=0.5), nll + abs(r) * (2 * nu + alpha) / 2)
    result = uq.evidential_regression_uncertainty(zero, *raw[:3])
    close(result.aleatoric, beta / excess, floor=0)
    close(result.epistemic, beta / (nu * excess), floor=0)
    close(result.total, beta * (1 + nu) / (nu * excess), floor=0)


@dropped_gradients
def test_gaussian_family():
    mean, log_var, target = (x.requires_grad_() for x in logits(3, 6, 2).double())
    nll = -torch.distributions.Normal(mean, (log_var / 2).exp()).log_prob(target)
    close_to = torch.testing.assert_close
    close_to(uq.gaussian_nll(mean, log_var, target, full=True, reduction="none"), nll)
    close_to(uq.fisher8_loss(mean, log_var, target), nll.mean() - math.log(2 * math.pi) / 2)

    grad_mean, grad_log_var = torch.autograd.grad(nll.sum(), [mean, log_var])
    weighted = uq.gaussian_nll(mean, log_var, target, beta=0.5, reduction="sum")
    close_to(torch.autograd.grad(weighted, log_var)[0], grad_log_var * (log_var / 2).exp())
    u, v = grad_mean * log_var.exp(), 2 * grad_log_var
    for options, wanted in [
        ({"normalize": "none"}, (u, v)),
        ({"normalize": "point"}, (u / u.hypot(v), v / u.hypot(v))),
        ({}, (u / u.norm(), v / v.norm())),
        ({"output_dim": 1}, (u / u.norm(dim=0), v / v.norm(dim=0))),
    ]:
        close_to(uq.fisher_precondition(mean, log_var, target, **options), wanted)
        close_to(
            torch.autograd.grad(uq.fisher8_loss(mean, log_var, target, **options), [mean, log_var]), wanted
        )


# The Gaussian losses' gradients are by design not those of their values; the test above covers them.
@pytest.mark.parametrize("name", sorted(CALLS.keys() - {*WITHOUT_GRADIENT, "fisher8_loss", "gaussian_nll"}))
def test_first_and_second_derivatives(name):
    def differentiable(z):
        outputs = tensors_of(CALLS[name](z))
        if name == "token_scores":
            return tuple(outputs[:3])
        return tuple(outputs[2:] if outputs[0].dtype == torch.int64 else outputs)

    z = (2 * logits(2, 3, 3)).double().requires_grad_()
    assert torch.autograd.gradcheck(differentiable, z, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(differentiable, z, fast_mode=True)
