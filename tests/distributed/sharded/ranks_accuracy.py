"""Sharded classes against the float64 reference, within twice the bounds of docs/accuracy.md."""

import dataclasses
import functools
import math
import os
import random

import pytest
import torch
from hypothesis import settings

import uqkernels as uq
from tests.support import bounds, families
from tests.support.backends import BY_ID, Backend, activated
from tests.support.cases import assert_within
from tests.support.strategies import Builder

from .support import randn, spread, whole

CHAINED = (
    families.token_scores,
    families.entropy,
    families.kl_divergence,
    families.js_divergence,
    families.uncertainty_decomposition,
    families.dirichlet_kl,
    families.dirichlet_pair_kl,
    families.evidential_loss,
    families.dirichlet_uncertainty,
)
CPU = Backend("cpu", "cpu", max_elements=10_000)
EXAMPLES = settings().max_examples
FIRST_SEED = int(os.environ.get("UQKERNELS_TEST_SEED", 0))
each_family = pytest.mark.parametrize("family", CHAINED, ids=lambda f: f.__name__)


def on_mesh(case, mesh, roles):
    """`roles` has "c" or "r" for each dimension of the mesh: whether it splits the classes or some rows."""

    @functools.wraps(case.op)
    def op(dim=-1, member_dim=None, **arguments):
        first = arguments[next(iter(case.inputs))]
        axes = {"dim": dim} | ({} if member_dim is None else {"member_dim": member_dim})
        if first.dtype == torch.float64:
            return case.op(**arguments, **axes)
        rows = [a for a in range(first.dim()) if a not in [x % first.dim() for x in axes.values()]]
        for name, x in case.inputs.items():
            if x.axes == case.first.axes:
                dims = [dim if role == "c" else rows[0] if rows else None for role in roles]
                arguments[name] = spread(arguments[name], mesh, *dims)
        return whole(case.op(**arguments, **axes))

    # These two options would move the logits to whole rows.
    options = {name: x for name, x in case.options.items() if name != "return_probs"}
    return dataclasses.replace(
        case,
        op=op,
        options=options,
        bounds=lambda exact: {name: (axes, 2 * x) for name, (axes, x) in case.bounds(exact).items()},
        gradient_floor=2 * case.gradient_floor,
        class_sum_rounding=2 * case.class_sum_rounding,
    )


class SeededBuilder(Builder):
    """Hypothesis does not promise to draw the same cases in every process."""

    def __init__(self, seed, *arguments, **options):
        self._seed, self._random = seed, random.Random(seed)
        super().__init__(self, *arguments, **options)

    def draw(self, strategy):
        """Only the seed and the order of the axes are still drawn this way."""
        if not hasattr(self, "seed"):
            return self._seed
        rank = len(self.shape(self.axes))
        return self._random.sample(range(rank), rank)

    def pick(self, *choices):
        return self._random.choice(choices)

    def chance(self, one_in):
        return self._random.randrange(one_in) == 0


def check_drawn(family, count, mesh, *roles, shape=None):
    for seed in range(FIRST_SEED + 1000 * mesh.size(), FIRST_SEED + 1000 * mesh.size() + count):
        builder = SeededBuilder(seed, CPU, members=family in families.WITH_MEMBERS, shape=shape)
        builder.options |= {"from_logits": True} if family is families.uncertainty_decomposition else {}
        families.check_drawn(lambda b: on_mesh(family(b), mesh, b.pick(*roles)), builder, CPU)


@pytest.fixture
def cpu():
    with activated(CPU) as launched:
        yield
    assert launched


@pytest.mark.filterwarnings("ignore::uqkernels.UsageWarning")
@each_family
def test_drawn_cases_on_three_ranks(three, cpu, family):
    check_drawn(family, max(3, EXAMPLES // 3), three, "c")


@pytest.mark.filterwarnings("ignore::uqkernels.UsageWarning")
@each_family
def test_drawn_cases_on_a_grid(grid, cpu, family):
    check_drawn(family, max(3, EXAMPLES // 10), grid, "rc", "cc", "cr", "rr")


@pytest.mark.filterwarnings("ignore::uqkernels.UsageWarning")
@each_family
def test_a_whole_vocabulary(two, cpu, family):
    check_drawn(family, max(2, EXAMPLES // 20), two, "c", shape=((1,), 2, 50_257))


def gradient_of(call, z):
    z = z.detach().requires_grad_()
    return torch.autograd.grad(call(z).sum(), z)[0]


def softmax_call(op, target):
    if op == "log_prob":
        return lambda p, q: uq.token_scores(p, target).log_prob
    if op == "entropy":
        return lambda p, q: uq.entropy(p)
    if op == "kl":
        return lambda p, q: uq.kl_divergence(p, q, reduction="none")
    if isinstance(op, str):
        return lambda p, q: uq.uncertainty_decomposition([p, q], member_dim=0)[op]
    return lambda p, q: uq.js_divergence(p, q, beta=op, reduction="none")


def check_confident_rows(mesh, op, classes):
    """Rows of every margin and noise at once. In half of them the two sides' top classes differ."""
    margin = torch.tensor([6.0, 12, 25, 55]).repeat_interleave(8).unsqueeze(-1)
    noise = torch.tensor([1.0, 1e-2, 1e-5, 4.0]).repeat(8).unsqueeze(-1)
    z = randn(32, classes) + noise * randn(2, 32, classes, seed=1)
    top = torch.randint(classes, (2, 32, 1), generator=torch.Generator().manual_seed(0))
    top[1] = torch.where(torch.arange(32).unsqueeze(-1) % 8 < 4, top[0], top[1])
    z = z.scatter(-1, top, z.logsumexp(-1, keepdim=True) + margin)
    call = softmax_call(op, top[0, :, 0])

    def sharded(z):
        return whole(call(spread(z[0], mesh, -1), spread(z[1], mesh, -1)))

    with uq.use_backend("reference"):
        value, exact = call(*z.double()), gradient_of(lambda z: call(*z), z.double())
    bound = bounds.entropy if op in ("log_prob", "entropy", "total") else bounds.jsd
    assert_within(sharded(z), value, 2 * bound(value), op)
    others = exact.scatter(-1, top, 0).abs().sum(-1, keepdim=True)
    p_rest = z.double().softmax(-1).scatter(-1, top, 0).sum(-1, keepdim=True)
    weights = {"log_prob": 0, "entropy": 0, "total": 0.5, "epistemic": 0.5, "kl": 1}
    bound = bounds.top_gradient(others, p_rest * (weights[op] if op in weights else min(op, 1 - op)))
    found = gradient_of(sharded, z)
    assert_within(found.gather(-1, top), exact.gather(-1, top), 2 * bound, "the top class's gradient")


@pytest.mark.parametrize("classes", [3, 1001])
@pytest.mark.parametrize("op", ["log_prob", "entropy", "total", "epistemic", "kl", 0.5, 0.9, 1e-6, 1 - 1e-6])
def test_confident_rows(three, cpu, op, classes):
    check_confident_rows(three, op, classes)


@pytest.mark.parametrize("threshold", [0.98, 0.875])
@pytest.mark.parametrize("op", ["kl", 0.5, "epistemic"])
def test_rows_on_the_verge_of_having_a_top_class(two, cpu, op, threshold):
    """The two passes must agree on which rows have one, although they sum in different orders."""
    p = randn(2000, 8)
    p[:, 0] = p[:, 1:].logsumexp(-1) + math.log(threshold / (1 - threshold))
    z, call = torch.stack([p, randn(2000, 8, seed=1)]), softmax_call(op, None)
    found = gradient_of(lambda z: whole(call(spread(z[0], two, -1), spread(z[1], two, -1))), z)
    torch.testing.assert_close(found, gradient_of(lambda z: call(*z), z), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("gated", [False, True])
def test_confident_dirichlet_rows_keep_their_order(three, cpu, gated):
    z = torch.zeros(12, 10)
    z[:, 5] = torch.arange(18, 30)
    gate = torch.full_like(z, 0.3) if gated else None
    found = whole(uq.dirichlet_uncertainty(spread(z, three, -1), gate=gate))
    with uq.use_backend("reference"):
        exact = uq.dirichlet_uncertainty(z.double(), gate=gate)
    for name in ("entropy", "aleatoric"):
        assert_within(found[name], exact[name], 2 * bounds.entropy(exact[name]), name)


GPU_CODE = [x for x in ("cuda-emulated", "triton-interpreted") if x in BY_ID]
GPU_CODE = [
    x for x in GPU_CODE if x.startswith(tuple(os.environ.get("UQKERNELS_TEST_BACKENDS", "").split(",")))
]


@pytest.mark.parametrize("name", GPU_CODE)
def test_the_gpu_kernels_take_the_same_statistics(two, name):
    """Each backward kernel gets statistics that its own forward kernel did not write."""
    z = 3 * randn(2, 4, 10)
    z[:, 0, 7], z[0, 1, :5], z[:, 2, 5:] = 25.0, -math.inf, -math.inf
    target, gate = torch.tensor([7, 9, 0, -100]), randn(4, 10, seed=1).sigmoid()
    z, target, gate = (
        z.repeat(1, 17, 1),
        target.repeat(17),
        gate.repeat(17, 1),
    )  # more than the CPU's block of rows
    calls = [softmax_call(op, target) for op in ("log_prob", "kl", 0.5, 0.9, "total")] + [
        lambda p, q: uq.evidential_loss(
            p, target, gate=gate, data_term="brier", kl_weight=0.5, reduction="none"
        ),
        lambda p, q: uq.dirichlet_uncertainty(p, gate=gate, center=True).entropy,
        lambda p, q: uq.dirichlet_kl(p.sigmoid() + 1, q.sigmoid() + 1),
    ]
    for call in calls:
        with activated(BY_ID[name]) as launched:
            variable = z.clone().requires_grad_()
            found = whole(call(spread(variable[0], two, -1), spread(variable[1], two, -1)))
            found.sum().backward()
        assert launched
        expected = call(*z), gradient_of(lambda z: call(*z), z)  # noqa: B023
        torch.testing.assert_close((found, variable.grad), expected, rtol=1e-4, atol=2e-6)
