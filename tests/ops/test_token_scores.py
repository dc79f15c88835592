"""What the drawn cases leave out: confident rows, several ids a row, and the top k."""

import math

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support import bounds
from tests.support.calls import logits, outputs_and_gradient
from tests.support.cases import assert_within


def exactly(call, z):
    with uq.use_backend("reference"):
        return outputs_and_gradient(call, z.double().cpu())


def textbook_log_prob(z, ids, temperature=1.0):
    found = (z / temperature).log_softmax(-1).gather(-1, ids.clamp(min=0))
    return found.masked_fill(ids == -100, 0.0)


@pytest.mark.parametrize("several", [False, True])
def test_confident_rows_keep_their_digits(backend, several):
    lead = torch.tensor([7.0, 12, 20, 40, 60])
    z = torch.zeros(5, 10).index_copy(1, torch.tensor([3]), lead[:, None]).to(backend.device)
    target = torch.tensor([[5, 3]] * 5 if several else [3] * 5, device=backend.device)

    def top(z):
        log_prob = uq.token_scores(z, target).log_prob
        return log_prob[:, 1] if several else log_prob

    (value,), gradient = outputs_and_gradient(top, z)
    odds = 9 * (-lead.double()).exp()
    assert_close(value.double().cpu(), -odds.log1p(), rtol=1e-5, atol=0)
    assert_close(gradient[:, 3].double().cpu(), odds / (1 + odds), rtol=1e-5, atol=0)


def test_a_target_far_below_the_rest(backend):
    lowest = torch.finfo(torch.float32).min
    z = torch.tensor([[0, -1e4], [0, lowest], [0, -math.inf]], device=backend.device)
    target = torch.ones(3, dtype=torch.long, device=backend.device)
    (value,), gradient = outputs_and_gradient(lambda z: uq.token_scores(z, target).log_prob, z)
    assert value.tolist() == [-1e4, lowest, -math.inf]
    assert gradient.tolist() == [[-1, 1], [-1, 1], [0, 0]]


def test_the_mean_of_a_row_that_is_masked_with_the_lowest_float(backend):
    z = torch.full((1, 300), torch.finfo(torch.float32).min, device=backend.device)
    z[0, :100], z[0, 100:200] = 0, -math.inf
    assert uq.token_scores(z).mean_logit.item() == pytest.approx(z[0, -1].item() / 2, rel=1e-5)


@pytest.mark.parametrize("span", [1e-2, 8.0, 3000.0])
def test_the_varentropy_of_a_row_that_only_rises(backend, span):
    z = torch.linspace(0, span, 600, device=backend.device).repeat(32, 1).T.contiguous().T
    with uq.use_backend("reference"):
        exact = uq.token_scores(z.double().cpu())
    bound = bounds.varentropy(exact.varentropy, exact.entropy)
    assert_within(uq.token_scores(z).varentropy.cpu(), exact.varentropy, bound, "varentropy")


@pytest.mark.parametrize("dim", [1, -1])
def test_several_ids(backend, dim):
    """With a repeated id, an ignored one, and a row of nothing else."""
    z, ids = 3 * logits(2, 2, 40) + 1000, torch.tensor([[[4, 9, 4], [0, -100, 39]], [[-100] * 3, [7, 8, 9]]])
    weights = logits(2, 2, 3)

    def scores(z):
        found = uq.token_scores(
            z.movedim(-1, dim), ids.movedim(-1, dim).to(z.device), temperature=2.0, dim=dim
        )
        return found.log_prob.movedim(dim, -1) * weights.to(z.device), found.entropy

    def textbook(z):
        return textbook_log_prob(z, ids, 2.0) * weights, torch.special.entr((z / 2).softmax(-1)).sum(-1)

    found = outputs_and_gradient(scores, z.to(backend.device))
    assert_close(found, exactly(textbook, z), rtol=1e-5, atol=1e-6, check_dtype=False, check_device=False)


def test_several_ids_in_bfloat16_round_their_gradient_once():
    z, ids = logits(3, 100, dtype=torch.bfloat16), torch.arange(64).expand(3, -1)
    found = outputs_and_gradient(lambda z: uq.token_scores(z, ids).log_prob, z)[1]
    wanted = exactly(lambda z: textbook_log_prob(z, ids), z)[1]
    assert_close(found.double(), wanted, rtol=2**-8, atol=1e-5)


def test_several_ids_in_absent_classes_and_invalid_rows():
    z = torch.tensor([[0, -math.inf, 0], [0, -math.inf, -math.inf], [math.nan, -math.inf, 0]])
    ids = torch.tensor([[1, 2]] * 3)
    (value,), gradient = outputs_and_gradient(lambda z: uq.token_scores(z, ids).log_prob, z)
    wanted = torch.tensor([[-math.inf, -math.log(2)], [-math.inf] * 2, [math.nan] * 2])
    assert_close(value, wanted, equal_nan=True)
    assert_close(gradient[:2], torch.tensor([[-0.5, 0, 0.5], [0, 0, 0]]))


@pytest.mark.parametrize(
    ("classes", "k"), [(5, 5), (300, 1), (1000, 7), (9001, 64), (16_384, 100), (9001, 20)]
)
@pytest.mark.parametrize("dim", [0, 1])
def test_the_top_k_breaks_ties_to_the_lower_id(classes, k, dim):
    z = logits(4, classes).mul(2).round().bfloat16()
    z[1], z[2, :-2], z[3, -1] = 1, -math.inf, 50
    values, ids = z.float().sort(descending=True, stable=True)
    found = uq.token_scores(z.movedim(1, dim).requires_grad_(), top_k=k, temperature=2.0, dim=dim)
    assert torch.equal(found.top_ids.movedim(dim, 1), ids[:, :k])
    assert torch.equal(found.top_logits.movedim(dim, 1), values[:, :k] / 2)
    assert not found.top_logits.requires_grad


def test_ignored_and_invalid_rows_in_every_field(backend):
    z = logits(3, 6, device=backend.device)
    z[:2, 4] = math.nan
    target = torch.tensor([-100, 1, 1], device=backend.device)
    (*floats, ids), gradient = outputs_and_gradient(lambda z: uq.token_scores(z, target, top_k=2), z)
    assert len(floats) == 6
    assert all(not x[0].any() and x[1].isnan().all() and x[2].isfinite().all() for x in floats)
    assert not ids[:2].any()
    assert not gradient[0].any()


def test_fields_that_were_not_asked_for_are_none():
    found = uq.token_scores(logits(2, 5))
    assert (found.log_prob, found.top_logits, found.top_ids) == (None, None, None)


class Scores(torch.nn.Module):
    def forward(self, z):
        return uq.token_scores(z, torch.arange(3).expand(z.shape[0], -1), top_k=2, temperature=2.0)


def test_several_ids_and_the_top_k_compile_and_export():
    torch.compiler.reset()
    z, other = logits(4, 300), logits(6, 300)
    compiled = torch.compile(Scores(), backend="aot_eager", fullgraph=True, dynamic=True)
    exported = torch.export.export(Scores(), (z,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
    for traced in (compiled, exported):
        assert_close(outputs_and_gradient(traced, other), outputs_and_gradient(Scores(), other))
    assert_close(
        torch.func.grad(lambda z: Scores()(z).log_prob.sum())(z),
        outputs_and_gradient(lambda z: Scores()(z).log_prob, z)[1],
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": torch.tensor([[0, 5], [1, 2]])}, ValueError, "target holds 5"),
        ({"target": torch.zeros(3, 2, dtype=torch.long)}, ValueError, r"target must have shape \[2, K\]"),
        ({"target": torch.zeros(2, 0, dtype=torch.long)}, ValueError, "K at least 1"),
        ({"target": torch.zeros(2, 5)}, TypeError, "target must hold integer class indices"),
        ({"top_k": 6}, ValueError, "top_k must be at most the 5 classes"),
        ({"top_k": -1}, ValueError, "top_k must be at least 0"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        uq.token_scores(logits(2, 5), **arguments)
