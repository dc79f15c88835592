"""Stored logits on a mesh, against one process."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import uqkernels as uq
from bench import sharded as benchmark
from bench.measure import peak_bytes
from bench.sharded import Collectives
from uqkernels.ops import dirichlet, fisher, jsd, mixture, regression
from uqkernels.registry import CALLS, tensors_of

from .support import assert_same, chained_calls, randn, results_and_gradients, spread, whole

INF = math.inf
NAMES = list(chained_calls(torch.zeros(1, dtype=torch.int64), 11))
each_call = pytest.mark.parametrize("name", NAMES)


def assert_same_on(mesh, dims, call, z, **tolerance):
    assert_same(lambda z: call(*(spread(x, mesh, *dims) for x in z)), lambda z: call(*z), z, **tolerance)


@each_call
def test_uneven_shards_with_the_target_on_each_and_ignored_rows(three, name):
    """The rows are: plain; a shard of -inf; all but one shard so; masked by the lowest float; ignored NaN."""
    z, target = 3 * randn(2, 9, 11), torch.tensor([0, 5, 10, 3, 9, 4, 7, -100, -100])
    z[:, 3, 4:8], z[:, 4, :8], z[:, 8, 2] = -INF, -INF, math.nan
    if "center" not in name:
        z[:, 5, 8:] = torch.finfo(torch.float32).min
    assert_same_on(three, [-1], chained_calls(target, 11)[name], z)


@each_call
def test_an_empty_shard_and_ranks_without_rows(grid, three, name):
    call = chained_calls(torch.tensor([3, 0]), 4)[name]
    assert_same_on(three, [-1], call, randn(2, 2, 4))
    assert_same_on(three, [0], call, randn(2, 2, 4))


@each_call
def test_rows_and_classes_on_a_grid(grid, name):
    for rows in (5, 1, 0):
        call = chained_calls(torch.tensor([6, -100, 0, 3, 4])[:rows], 7)[name]
        assert_same_on(grid, [0, -1], call, randn(2, rows, 7))


def test_a_shard_that_only_one_side_lacks(two):
    z = randn(2, 3, 6)
    z[0, 0, :3], z[1, 1, :3], z[:, 2] = -INF, -INF, -INF
    for op in (uq.kl_divergence, uq.js_divergence):
        assert_same_on(two, [-1], lambda p, q: op(p, q, reduction="none"), z)  # noqa: B023
    assert whole(uq.kl_divergence(*(spread(x[1], two, -1) for x in z))) == INF


def test_a_gate_that_shuts_a_shard(two):
    z, gate, target = randn(3, 6), randn(3, 6, seed=1).sigmoid(), torch.tensor([4, 0, 1])
    gate[0, :3] = 0
    for op in (
        lambda z, gate: uq.dirichlet_uncertainty(z, gate=gate),
        lambda z, gate: uq.evidential_loss(z, target, gate=gate, data_term="brier"),
    ):
        assert_same(lambda z: op(spread(z, two, -1), spread(gate, two, -1)), lambda z: op(z, gate), z)  # noqa: B023


@pytest.mark.filterwarnings("ignore:every logit")
def test_ties_between_shards_go_as_in_one_process(three):
    z = torch.tensor([[1.0, 0, 0, 1, 1, 0], [0, 0, 2, 0, 2, 0], [-INF] * 5 + [0.0], [0, 31, 0, 40, 35, 0]])
    found = whole(uq.token_scores(spread(z, three, -1), top_k=4)).top_ids
    assert found.tolist() == [[0, 3, 4, 1], [2, 4, 0, 1], [5, 0, 1, 2], [3, 4, 1, 0]]
    assert whole(uq.dirichlet_uncertainty(spread(z, three, -1))).prediction.tolist() == [0, 2, 5, 3]


def test_classes_along_another_axis_of_sliced_logits(grid):
    target, ids = torch.arange(12).view(2, 2, 3) % 5, torch.arange(24).view(2, 2, 2, 3) % 5
    for call in (
        lambda z: uq.token_scores(z[:, :, 1:], target, top_k=2, dim=1),
        lambda z: uq.token_scores(z[:, :, 1:], ids, dim=1),
        lambda z: uq.evidential_loss(z[:, :, 1:], target, center=True, dim=1),
        lambda z: uq.uncertainty_decomposition(z, member_dim=2, dim=1),
    ):
        assert_same(lambda z: call(spread(z, grid, 0, 1)), call, randn(2, 5, 3, 3))  # noqa: B023


def test_inputs_that_are_placed_differently(two):
    z, mask = randn(2, 6, 9), torch.arange(6) != 2
    for place in (lambda x: x, lambda x: spread(x, two, None), lambda x: spread(x, two, 0)):
        assert_same(
            lambda z: uq.js_divergence(place(z[0].detach()), spread(z[1], two, 1), mask=place(mask)),  # noqa: B023
            lambda z: uq.js_divergence(z[0].detach(), z[1], mask=mask),
            z,
        )
    half = DTensor.from_local(z[0] / 2, two, [Partial()])
    assert_close(whole(uq.entropy(half)), uq.entropy(z[0]))


def test_results_are_placed_as_the_rows_are(grid):
    z, target = spread(randn(6, 8), grid, 0, 1), torch.arange(6)
    assert uq.entropy(z).placements == (Shard(0), Replicate())
    assert uq.token_scores(z, top_k=2).top_ids.placements == (Shard(0), Replicate())
    assert uq.evidential_loss(z, target).placements == (Replicate(), Replicate())
    by_rows = uq.dirichlet_uncertainty(z, return_probs=True)
    assert (by_rows.entropy.placements, by_rows.probs.placements) == ((Shard(0), Replicate()), z.placements)


@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (0, None)])
def test_the_gradients_of_small_inputs_are_summed_once(grid, dims):
    ids, target = torch.tensor([[0, 5], [3, 1], [6, 2]]), torch.tensor([0, 6, 3])

    def call(z, log_probs, scale, prior):
        loss = uq.evidential_loss(z, target, scale=scale, prior=prior, kl_weight=0.5)
        return loss, uq.kl_divergence(uq.TopK(log_probs, ids), z)

    small = randn(3, 2).sigmoid().log() - 1, randn(3).exp(), torch.tensor(1.5)
    assert_same(lambda z, *small: call(spread(z, grid, *dims), *small), call, randn(3, 7), *small)


def test_a_mesh_dimension_of_one_rank():
    mesh = init_device_mesh("cpu", (4, 1))
    for name in ("top_k", "js_to_top_k", "evidential_center"):
        assert_same_on(mesh, (0, 1), chained_calls(torch.arange(5), 7)[name], randn(2, 5, 7))


def test_a_teacher_from_inference_mode(two):
    with torch.inference_mode():
        teacher = spread(randn(3, 6, seed=1), two, -1)
    plain = randn(3, 6, seed=1)
    assert_same(
        lambda z: uq.kl_divergence(teacher, spread(z, two, -1)),
        lambda z: uq.kl_divergence(plain, z),
        randn(3, 6),
    )


def sharded_copy_of(name, mesh, dims, monkeypatch):
    """The registry's call, with each floating input that has the first one's shape put on the mesh."""
    ran = []

    def run(op, inputs, options):
        shape, places = inputs[0].shape, [dim % inputs[0].dim() for dim in dims]
        is_spread = [torch.is_tensor(x) and x.shape == shape for x in inputs]
        inputs = [
            spread(x, mesh, *places) if chosen else x for x, chosen in zip(inputs, is_spread, strict=True)
        ]
        ran.append(op)
        return [whole(x) for x in uq.runtime.dispatch.run(op, tuple(inputs), options)]

    for module in (dirichlet, fisher, jsd, mixture, regression):
        monkeypatch.setattr(module, "run", run)
    return ran


@pytest.mark.parametrize("dims", [(0, -1), (-2, 0)])
def test_every_op_takes_dtensors(grid, monkeypatch, dims):
    """With sharded classes or members, those that have no chain rule get whole rows."""
    z, ran = randn(5, 3, 7), set()
    for name, call in CALLS.items():
        expected = results_and_gradients(call, z)
        with monkeypatch.context() as patch:
            ops = sharded_copy_of(name, grid, dims, patch)
            assert_close(results_and_gradients(call, z), expected, rtol=2e-5, atol=2e-6, msg=name)
        ran |= set(ops)
    assert len(ran) >= 18


def test_sigmoid_scores_keep_their_shards(grid):
    z = spread(randn(3, 4, 6), grid, 1, 2)
    with Collectives() as collectives:
        found = uq.uncertainty_decomposition(z, sigmoid=True, member_dim=0), uq.entropy(z, sigmoid=True)
    assert not collectives.calls
    assert_close(
        whole(found[0]).total, uq.uncertainty_decomposition(whole(z), sigmoid=True, member_dim=0).total
    )
    assert_close(whole(found[1]), uq.entropy(whole(z), sigmoid=True))


def test_negative_tensors_make_the_same_rows_nan(two):
    z, target, minus = randn(3, 6), torch.tensor([0, 5, -100]), torch.tensor(-0.1)
    weights = torch.tensor([-0.1, 1, 1, 1, 1, 1])
    for given in ({"kl_weight": minus}, {"prior": minus}, {"class_weight": weights}, {"scale": weights[:3]}):
        loss = partial(uq.evidential_loss, target=target, reduction="none", **given)
        assert_close(whole(loss(spread(z, two, -1))), loss(z), equal_nan=True)
        assert loss(z)[0].isnan()


def test_float64_gets_the_reference_on_whole_rows(two):
    call = chained_calls(torch.arange(4), 5)["kl_divergence"]
    assert_same_on(two, [-1], call, randn(2, 4, 5).double(), rtol=1e-12, atol=1e-14)


def collectives_of(call, mesh, dims, classes):
    sides = [spread(x, mesh, *dims).detach().requires_grad_() for x in randn(2, 8, classes)]
    with Collectives() as forward:
        results = [x.to_local() for x in tensors_of(call(*sides)) if x.requires_grad]
    with Collectives() as backward:
        torch.autograd.grad([x.sum() for x in results], sides, allow_unused=True)
    return forward.calls, backward.calls


@each_call
def test_at_most_three_collectives_whose_bytes_do_not_depend_on_the_vocabulary(grid, name):
    small, large = (
        collectives_of(chained_calls(torch.arange(8), n)[name], grid, (0, 1), n) for n in (16, 1001)
    )
    assert small == large
    forward, backward = small
    assert 1 <= len(forward) <= 3
    assert len(backward) == ("center" in name)
    assert sum(size for _, size in forward + backward) <= 4 * 128  # this rank has four rows


@each_call
def test_a_rank_needs_its_own_gradient_and_little_more(two, name):
    """Some steps copy a sixteenth of the rows at a time into float32, which weighs most beside bfloat16."""
    shape = (2, 32, 16_384)
    p, q = (DTensor.from_local(torch.full(shape, x, dtype=torch.bfloat16), two, [Shard(2)]) for x in (1, 2))
    calls = chained_calls(torch.arange(64).view(2, 32), 2 * shape[-1], as_they_are=True)
    calls["decomposition"] = lambda p, q: uq.uncertainty_decomposition(p, member_dim=0)
    p.requires_grad_()

    def step():
        results = [x.to_local() for x in tensors_of(calls[name](p, q)) if x.requires_grad]
        torch.autograd.grad([x.sum() for x in results], p)

    copies = name in ("several_ids", "kl_from_top_k", "js_to_top_k", "dirichlet_pair_kl") or "center" in name
    assert 1 <= peak_bytes(step, "cpu") / p.to_local().nbytes < (1.4 if copies else 1.02)


@pytest.mark.parametrize("dims", [(None, -1), (0, -1), (0, 0)])
def test_a_bad_label_or_a_nan_on_one_rank_hangs_no_other(grid, dims):
    """Only the last rank has them. It warns once all the collectives of the forward pass are done."""
    is_last, z = torch.distributed.get_rank() == 3, randn(2, 4, 6)
    for name in ("evidential_center", "token_scores", "several_ids"):
        target = torch.tensor([0, 1, 2, 6 if is_last else 3])
        logits = spread(z[0], grid, *dims).detach().requires_grad_()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = tensors_of(chained_calls(target, 6)[name](logits, None))[0]
        assert [str(x.message)[:25] for x in caught] == ["a label is out of range, "] * is_last
        result.to_local().sum().backward()
        if dims[0] == 0 or grid.get_local_rank("dp") == 1:
            assert whole(result).flatten()[-1].isnan()
            assert result.dim() == 0 or not whole(result)[:3].isnan().any()
    z[0, 3, 5] = math.nan
    for name in ("js_divergence", "evidential_center"):
        assert_same_on(grid, dims, chained_calls(torch.arange(4), 6)[name], z)


@pytest.mark.parametrize("dim", [0, -1])
def test_a_faulty_top_k_is_nan_and_hangs_no_rank(two, dim):
    top = uq.TopK(torch.full((2, 2), -2.0), torch.tensor([[0, 1], [4, 4]]))
    found = whole(uq.kl_divergence(top, spread(randn(2, 6), two, dim), reduction="none"))
    assert found.isnan().tolist() == [False, True]


def test_errors_are_those_of_one_process(two, grid):
    z = spread(randn(4, 6), two, -1)
    with pytest.raises(ValueError, match=r"target must have shape \[4\] to go with logits of shape \[4, 6\]"):
        uq.evidential_loss(z, torch.arange(3))
    with pytest.raises(ValueError, match="top_k must be at most the 6 classes"):
        uq.token_scores(z, top_k=7)
    with pytest.raises(ValueError, match=r"q_logits is on DeviceMesh.*, but p_logits is on"):
        uq.kl_divergence(z, spread(randn(4, 6), grid, None, None))
    z = z.detach().requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True does not work with sharded classes"):
        torch.autograd.grad(uq.entropy(z).sum(), z, create_graph=True)


def test_the_benchmarks_traffic_is_what_it_counts(two):
    """Gathering sends a rank's shard to seven others. The last row all-reduces 8192 × 4096 × 2 bytes."""
    counted = {"collectives": benchmark.collectives_of(two, 8, 32), "counted_rows": 8}
    rows = [line.split(" | ")[1:3] for line in benchmark.traffic_table(counted).splitlines()[2:]]
    assert [count for count, _ in rows] == list("31113121")
    assert (rows[1][1], rows[-1][1]) == (f"{7 * 8192 * 32_768 * 2 / 1e6:,.1f}", "117.4")
