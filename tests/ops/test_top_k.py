"""A TopK against the divergence of the K + 1 grouped classes, written out in float64."""

import math

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support import bounds
from tests.support.calls import logits, outputs_and_gradient
from tests.support.cases import assert_within
from uqkernels.ops.gather import gather_beside

DIVERGENCES = {
    "forward": uq.kl_divergence,
    "reverse": lambda top, z, **options: uq.kl_divergence(z, top, **options),
    "jsd": lambda top, z, **options: uq.js_divergence(top, z, beta=0.25, **options),
    "swapped jsd": lambda top, z, **options: uq.js_divergence(z, top, beta=0.75, **options),
}
every_divergence = pytest.mark.parametrize("name", DIVERGENCES)


def stored(teacher, k, temperature=1.0):
    log_probs, ids = (teacher.double() / temperature).log_softmax(-1).topk(k)
    return uq.TopK(log_probs.float(), ids)


def textbook(name, top, z, temperature=1.0):
    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    known, all_classes = top.log_probs.double().exp(), (z / temperature).softmax(-1)
    p = torch.cat([known, 1 - known.sum(-1, keepdim=True)], -1)
    rest = all_classes.scatter(-1, top.ids, 0.0).sum(-1, keepdim=True)
    q = torch.cat([all_classes.gather(-1, top.ids), rest], -1)
    mean = 0.25 * p + 0.75 * q
    return {"forward": kl(p, q), "reverse": kl(q, p)}.get(name, 0.25 * kl(p, mean) + 0.75 * kl(q, mean))


@every_divergence
def test_values_and_gradients(backend, name):
    """The rows are unrelated, close, far from the origin, and so confident that 1 - Σ q would round to 0."""
    teacher, noise = 3 * logits(2, 4, 300)
    top = stored(teacher, 8, temperature=2.0)
    z = torch.stack([noise[0], teacher[1] + 1e-3 * noise[1], teacher[2] + noise[2] + 1e4, 20 * teacher[3]])
    on_device = uq.TopK(top.log_probs.to(backend.device), top.ids.to(backend.device))
    (value,), gradient = outputs_and_gradient(
        lambda z: DIVERGENCES[name](on_device, z, temperature=2.0, reduction="none"), z.to(backend.device)
    )
    (exact,), exact_gradient = outputs_and_gradient(lambda z: textbook(name, top, z, 2.0), z.double())
    assert_within(value.cpu(), exact, bounds.jsd(exact), name)
    error = (gradient.cpu() - exact_gradient).norm(dim=-1)
    assert (error <= 1e-4 * exact_gradient.norm(dim=-1) + 1e-6).all()


@every_divergence
def test_the_log_probabilities_get_a_gradient(name):
    top, z = stored(logits(3, 9), 4), logits(3, 9).flip(0).double()
    log_probs = top.log_probs.double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda log_probs, z: DIVERGENCES[name](uq.TopK(log_probs, top.ids), z),
        (log_probs, z.requires_grad_()),
    )


@every_divergence
def test_with_every_class_it_is_the_plain_divergence(name):
    teacher, z = logits(2, 3, 7)
    found, wanted = (
        outputs_and_gradient(lambda z, side=side: DIVERGENCES[name](side, z), z)
        for side in (stored(teacher, 7), teacher)
    )
    assert_close(found, wanted)


def test_no_mass_remains():
    top = uq.TopK(torch.tensor([[0.0, -math.inf]]), torch.tensor([[2, 0]]))
    only_those, all_four = torch.tensor([[0, -math.inf, 0, -math.inf]]), torch.zeros(1, 4)
    (value,), gradient = outputs_and_gradient(lambda z: uq.kl_divergence(top, z), only_those)
    assert_close(
        (value.item(), gradient), (math.log(2), torch.tensor([[0.5, 0, -0.5, 0]])), rtol=0, atol=1e-6
    )
    assert uq.kl_divergence(top, all_four).item() == pytest.approx(math.log(4))
    assert uq.kl_divergence(all_four, top) == math.inf
    assert uq.kl_divergence(uq.TopK(top.log_probs - 1, top.ids), only_those) == math.inf


@every_divergence
def test_masked_rows_may_hold_anything(name):
    teacher, z = logits(2, 3, 20)
    top, mask = stored(teacher, 4), torch.tensor([True, False, True])
    wanted = outputs_and_gradient(
        lambda z: DIVERGENCES[name](uq.TopK(top.log_probs[mask], top.ids[mask]), z[mask]), z
    )
    top.ids[1], top.log_probs[1], z[1] = -100, math.nan, math.nan
    assert_close(outputs_and_gradient(lambda z: DIVERGENCES[name](top, z, mask=mask), z), wanted)


def test_another_class_axis_and_dtype():
    teacher, z = logits(2, 2, 3, 20).bfloat16()
    top = stored(teacher, 4)
    moved = uq.TopK(top.log_probs.transpose(1, 2), top.ids.transpose(1, 2).int())
    (value,), gradient = outputs_and_gradient(lambda z: uq.kl_divergence(moved, z.transpose(1, 2), dim=1), z)
    (exact,), exact_gradient = outputs_and_gradient(lambda z: textbook("forward", top, z).mean(), z.double())
    assert value.item() == pytest.approx(exact.item(), rel=1e-5)
    assert_close(gradient.double(), exact_gradient, rtol=2**-8, atol=1e-7)


class Distillation(torch.nn.Module):
    def forward(self, top, z):
        return uq.kl_divergence(top, z, temperature=2.0, reduction="none")


def test_compile_and_export_where_a_faulty_row_is_nan():
    torch.compiler.reset()
    teacher, z = logits(2, 3, 20)
    top = stored(teacher, 4)
    wanted = outputs_and_gradient(lambda z: Distillation()(top, z), z)
    repeated = uq.TopK(top.log_probs, top.ids.index_fill(0, torch.tensor(1), 5))
    compiled = torch.compile(Distillation(), backend="aot_eager", fullgraph=True, dynamic=True)
    for traced in (compiled, torch.export.export(Distillation(), (top, z)).module()):
        assert_close(outputs_and_gradient(lambda z, traced=traced: traced(top, z), z), wanted)
        assert traced(repeated, z).isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("fill", [None, -5.0])
def test_gathering_beside_an_op_has_the_derivatives_of_plain_pytorch(fill):
    def scores(z):
        picked, rest = gather_beside(z, 1, torch.tensor([[0, 2], [3, 1]]), fill)
        return picked.square().sum(1) * uq.entropy(rest)

    z = logits(2, 5).double().requires_grad_()
    assert torch.autograd.gradcheck(scores, z, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(scores, z)


LOG_PROBS, IDS = torch.full((2, 2), -1.0), torch.tensor([[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("log_probs", "ids", "error", "message"),
    [
        (LOG_PROBS, IDS + 2, ValueError, r"p_logits.ids must be classes in \[0, 5\)"),
        (LOG_PROBS, IDS // 2, ValueError, "p_logits.ids must be distinct"),
        (LOG_PROBS + 3, IDS, ValueError, "p_logits.log_probs must be log-probabilities"),
        (LOG_PROBS[:1], IDS[:1], ValueError, r"p_logits.ids must have shape \[2, K\]"),
        (LOG_PROBS[:, :1], IDS, ValueError, "p_logits.log_probs must have the shape"),
        (IDS, LOG_PROBS, TypeError, "p_logits.ids must hold integer class indices"),
    ],
)
def test_bad_entries(log_probs, ids, error, message):
    with pytest.raises(error, match=message):
        uq.kl_divergence(uq.TopK(log_probs, ids), logits(2, 5))


def test_one_side_must_be_logits():
    with pytest.raises(TypeError, match="both a TopK"):
        uq.js_divergence(uq.TopK(LOG_PROBS, IDS), uq.TopK(LOG_PROBS, IDS))
