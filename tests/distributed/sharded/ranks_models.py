"""`LinearLogits` and torch's parallel layers, compiler and checkpointing, against one process."""

import copy
import runpy
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import settings
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import uqkernels as uq
from bench.measure import peak_bytes
from bench.sharded import Collectives
from tests.support.backends import Backend, activated
from tests.test_docs import ROOT
from uqkernels.registry import tensors_of

from .support import assert_same, chained_calls, randn, spread, whole

TARGET = torch.tensor([[0, 10, -100], [5, 7, 3], [4, 8, 1]])
LINEAR = {name: call for name, call in chained_calls(TARGET, 11).items() if not name.endswith("_kl")}
LAYERS = randn(3, 4, 5), randn(13, 5, seed=1), randn(13, seed=2), randn(3, 4, 6, seed=3), randn(11, 6, seed=4)


def two_sides(call, place_hidden, place_weight, chunk_rows):
    """Their widths differ, and so does the padding of their vocabularies."""

    def run(hidden, weight, bias, other_hidden, other_weight):
        options = {"softcap": 5.0, "logit_scale": 0.7, "chunk_rows": chunk_rows}
        p = uq.LinearLogits(place_hidden(hidden), place_weight(weight), place_weight(bias), **options)
        q = uq.LinearLogits(place_hidden(other_hidden), place_weight(other_weight))
        return call(p[:, :-1, :11], q[:, 1:])

    return run


def same(x):
    return x


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("chunk_rows", [2, None])
def test_tensor_parallel_logits(grid, three, name, chunk_rows):
    sharded = two_sides(
        LINEAR[name], lambda x: spread(x, three, None), lambda x: spread(x, three, 0), chunk_rows
    )
    assert_same(sharded, two_sides(LINEAR[name], same, same, None), *LAYERS)


@pytest.mark.parametrize("name", ["token_scores", "js_divergence", "kl_from_top_k", "evidential_center"])
@pytest.mark.parametrize(
    ("rows", "classes"), [((0, None), (None, 0)), ((0, 0), (None, None)), ((0, 0), (None, 0))]
)
def test_sharded_rows_of_hidden_states(grid, name, rows, classes):
    """With split rows alone the last rank has none. The third layout is sequence parallelism's."""
    sharded = two_sides(
        LINEAR[name], lambda x: spread(x, grid, *rows), lambda x: spread(x, grid, *classes), 2
    )
    assert_same(sharded, two_sides(LINEAR[name], same, same, None), *LAYERS)


def test_an_option_without_a_chain_rule_gathers_the_weight(two):
    def call(p, q):
        return uq.evidential_loss(p, TARGET, label_smoothing=0.1)

    sharded = two_sides(call, lambda x: spread(x, two, None), lambda x: spread(x, two, 0), 2)
    assert_same(sharded, two_sides(call, same, same, None), *LAYERS)


def test_an_empty_shard_of_the_weight_and_rows_picked_by_a_mask(three):
    def call(hidden, weight):
        return uq.evidential_loss(
            uq.LinearLogits(hidden, weight, chunk_rows=2)[TARGET > 0], TARGET[TARGET > 0] % 4
        )

    assert_same(
        lambda h, w: call(spread(h, three, None), spread(w, three, 0)), call, randn(3, 3, 5), randn(4, 5)
    )


@pytest.mark.parametrize("name", ["token_scores", "js_divergence", "evidential_center"])
def test_the_collectives_depend_on_neither_the_vocabulary_nor_the_chunks(two, name):
    def collectives(classes, chunk_rows):
        hidden, weight = (
            spread(randn(3, 3, 4), two, None).detach(),
            spread(randn(classes + 3, 4), two, 0).detach(),
        )
        with Collectives() as forward:
            logits = uq.LinearLogits(hidden.requires_grad_(), weight.requires_grad_(), chunk_rows=chunk_rows)
            logits = logits[..., :classes]
            loss = tensors_of(LINEAR[name](logits, logits.detach()))[0].to_local().sum()
        with Collectives() as backward:
            loss.backward()
        return forward.calls, backward.calls

    forward, backward = collectives(11, 2)
    assert (forward, backward) == collectives(1001, None)
    assert 1 <= len(forward) <= 3
    assert backward[-1] == ("all_reduce", 3 * 3 * 4 * 4)  # the hidden states' gradient


def test_a_rank_stores_no_more_than_a_chunk_of_its_logits(two):
    hidden, weight = (
        spread(randn(256, 4), two, None),
        spread(randn(8192, 4), two, 0).detach().requires_grad_(),
    )

    def step():
        logits = uq.LinearLogits(hidden, weight, chunk_rows=16)
        uq.js_divergence(logits.detach(), logits).backward()

    assert peak_bytes(step, "cpu") < 256 * 4096 * 4 / 2


@pytest.mark.parametrize("context", [nullcontext, loss_parallel])
@pytest.mark.parametrize("output", [Shard(-1), Replicate()])
def test_a_colwise_parallel_head(three, context, output):
    """A head with a replicated output returns a plain tensor, or a collective's pending one."""
    torch.manual_seed(0)
    head, hidden, target = nn.Linear(5, 11), randn(9, 5), TARGET.flatten()
    plan = ColwiseParallel(output_layouts=output, use_local_output=output == Replicate())
    parallel = parallelize_module(copy.deepcopy(head), three, plan)
    for layer in (head, parallel):
        with context():
            logits = layer(hidden)
            loss = uq.evidential_loss(logits, target) - uq.token_scores(logits, target).log_prob.mean()
            if context is loss_parallel:
                loss = loss + nn.functional.cross_entropy(logits, target)
            loss.backward()
    assert_close([whole(x.grad) for x in parallel.parameters()], [x.grad for x in head.parameters()])


def test_a_collectives_pending_result_runs_on_the_kernels(two):
    z = randn(3, 6)
    pending = all_reduce(z / 2, "sum", two)
    assert type(pending).__name__ == "AsyncCollectiveTensor"
    with activated(Backend("cpu", "cpu")) as launched:
        found = uq.entropy(pending), uq.entropy(uq.LinearLogits(pending, torch.eye(6)))
    assert len(launched) == 2
    assert_close(found, (uq.entropy(z),) * 2)


def test_a_sequence_parallel_head(two):
    torch.manual_seed(0)
    head, hidden = nn.Linear(5, 11), randn(2, 4, 5)
    parallel = parallelize_module(copy.deepcopy(head), two, ColwiseParallel(input_layouts=Shard(1)))
    assert_same(
        lambda x: uq.entropy(uq.LinearLogits.from_module(spread(x, two, 1).to_local(), parallel)),
        lambda x: uq.entropy(head(x)),
        hidden,
    )


def test_a_users_hook_on_a_parallel_head_is_refused(two):
    head = distribute_module(nn.Linear(5, 11), two, output_fn=lambda module, logits, mesh: 2 * logits)
    with pytest.raises(ValueError, match="has hooks"):
        uq.LinearLogits.from_module(randn(2, 5), head)


class Model(nn.Module):
    def __init__(self, tied, returns_logits):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.body, self.head = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 11)
        self.returns_logits = returns_logits
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        hidden = self.body(self.embedding(ids))
        return uq.LinearLogits.from_module(hidden, self.head, chunk_rows=2) if self.returns_logits else hidden

    def loss(self, ids):
        logits = self(ids)
        logits = (
            logits if self.returns_logits else uq.LinearLogits.from_module(logits, self.head, chunk_rows=2)
        )
        return uq.evidential_loss(logits[:, :-1], ids[:, 1:])


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(
    ("unit", "returns_logits"),
    [*product(["head", "root", "tied"], [False, True]), ("tied, resharded", False)],
)
def test_fully_shard(three, unit, returns_logits):
    """The head is a unit of its own, or belongs to the root; and is read inside or after the forward pass."""
    plain, model = (Model("tied" in unit, returns_logits) for _ in range(2))
    for module in (model.body, model.head) if unit == "head" else (model.body,):
        fully_shard(module, mesh=three)
    fully_shard(model, mesh=three, **{"reshard_after_forward": True} if "resharded" in unit else {})
    for ids in torch.randint(
        11, (2, 3, 2, 4), generator=torch.Generator().manual_seed(0)
    ):  # two micro-batches
        plain.loss(ids.flatten(0, 1)).backward()
        loss = model.loss(ids[three.get_local_rank()])
        assert not isinstance(loss, DTensor)
        loss.backward()
    assert_close([whole(x.grad) for x in model.parameters()], [x.grad for x in plain.parameters()])


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_fully_shard_gathers_the_weight_once_in_the_policys_dtype(two):
    model, ids = Model(False, False), torch.arange(8).view(2, 4)
    for module in (model.head, model):
        fully_shard(module, mesh=two, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    hidden = model(ids).detach()
    with Collectives() as collectives:
        logits = uq.LinearLogits(hidden, model.head.weight, chunk_rows=2)
        (uq.entropy(logits).mean() + uq.evidential_loss(logits[:, :-1], ids[:, 1:])).backward()
    assert collectives.calls == [("all_gather_into_tensor", 6 * 8 * 2), ("reduce_scatter_tensor", 12 * 8 * 2)]
    assert model.head.weight.grad.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_a_weight_that_fsdp_has_freed_raises(two):
    model = fully_shard(Model(True, True), mesh=two, reshard_after_forward=True)
    with pytest.raises(ValueError, match="its storage has been freed"):
        uq.entropy(model(TARGET.abs() % 11))


def test_the_example_has_the_losses_of_one_process(grid):
    distil = partial(runpy.run_path(str(ROOT / "examples/sharded_distillation.py"))["distil"], steps=3)
    expected = distil()
    assert expected[-1] < expected[0]
    for meshes in ((grid["tp"], None), (None, grid["dp"]), (grid["tp"], grid["dp"])):
        assert_close(distil(*meshes), expected, rtol=1e-5, atol=0)


def many_losses(p, q, names):
    return tuple(x for name in names for x in tensors_of(LINEAR[name](p, q)))


# Tracing takes seconds, so only a long run traces every call.
@pytest.mark.parametrize("name", LINEAR if settings().max_examples >= 100 else ["kl_divergence"])
def test_compiled_tensor_parallel_logits(two, name):
    def call(hidden, weight):
        logits = uq.LinearLogits(hidden, weight, chunk_rows=2)[:, :-1, :11]
        return LINEAR[name](logits, uq.LinearLogits(2 * hidden, weight)[:, 1:, :11].detach())

    torch._dynamo.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_same(lambda h, w: compiled(spread(h, two, None), spread(w, two, 0)), call, *LAYERS[:2])


def test_compiled_logits_of_any_number_of_rows(two):
    def call(logits, target):
        return uq.token_scores(logits, target).log_prob

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, backend=counter)
    for rows in (3, 5):
        target = torch.arange(rows)

        def sharded(z, target=target):
            logits = spread(z, two, -1)
            for x in (logits, target):
                torch._dynamo.mark_dynamic(x, 0)
            return compiled(logits, target)

        assert_same(sharded, partial(call, target=target), randn(rows, 11))
    assert counter.frame_count == 1


@pytest.mark.parametrize("saved", ["nothing", "collectives", "everything"])
def test_selective_checkpointing(two, saved):
    def policy(context, op, *arguments, **keywords):
        is_saved = saved == "everything" or (saved == "collectives" and "all_gather" in str(op))
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    call = partial(many_losses, names=["token_scores", "js_divergence", "evidential_center"])
    sharded = two_sides(call, lambda x: spread(x, two, None), lambda x: spread(x, two, 0), 2)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    assert_same(
        lambda *layers: checkpoint(sharded, *layers, use_reentrant=False, context_fn=contexts),
        two_sides(call, same, same, None),
        *LAYERS,
    )
