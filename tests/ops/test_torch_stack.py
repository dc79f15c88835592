"""The ops under torch's compiler, exporter and transforms. These also pin every private call we make."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from tests.support.calls import (
    CALLS,
    every_call,
    every_differentiable_call,
    logits,
    outputs_and_gradient,
    tensors_of,
    total_of,
)
from tests.support.concurrency import in_forked_worker, in_threads

Z = logits(6, 3, 5)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "uqkernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, z):
        return self.call(z)


@every_call
def test_opcheck(call):
    with Recorder() as recorder:
        assert_close(outputs_and_gradient(call, Z)[0], tensors_of(call(Z)))
    op, args = recorder.calls[0]
    floating = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in args]
    torch.library.opcheck(
        op, [x.detach().requires_grad_() if f else x for x, f in zip(args, floating, strict=True)]
    )
    for op, args in recorder.calls[1:]:
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@every_call
def test_one_graph_serves_every_shape(call):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, backend=counter, fullgraph=True, dynamic=True)
    assert_close(outputs_and_gradient(compiled, Z), outputs_and_gradient(call, Z))
    with torch.compiler.set_stance("fail_on_recompile"):
        other = logits(9, 4, 7)
        assert_close(outputs_and_gradient(compiled, other), outputs_and_gradient(call, other))
    assert "uqkernels" in counter.graphs[-1].code


def test_inductor_keeps_the_layouts_that_the_ops_promise():
    def call(z):
        z = z.transpose(0, 2) * 2
        return uq.mixture_uncertainty(z, member_dim=1, return_probs=True).probs.square(), CALLS[
            "mixture_loss"
        ](z)

    assert_close(outputs_and_gradient(torch.compile(call, fullgraph=True), Z), outputs_and_gradient(call, Z))


@pytest.mark.parametrize(
    ("name", "wrap", "dynamic", "graphs"),
    [
        ("cpu", float, None, 2),
        ("cpu", torch.tensor, True, 1),
        ("reference", float, None, 2),
        ("reference", torch.tensor, None, 1),
    ],
)
def test_annealing_does_not_recompile(name, wrap, dynamic, graphs):
    def call(z, weight, temperature):
        loss = uq.evidential_loss(z[:, 0], torch.arange(6) % 5, kl_weight=weight)
        if name == "cpu":  # the reference takes long to trace, and handles its scalars in one place
            loss += uq.mixture_loss(z, None, torch.arange(6) % 5, kl_weight=weight, member_dim=1)
            loss += uq.js_divergence(z[:, 0], z[:, 1], temperature=temperature)
            loss += uq.uncertainty_decomposition(z, temperature=temperature, member_dim=1).epistemic.sum()
        return loss + uq.entropy(z, temperature=temperature).sum()

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with uq.use_backend(name):
        for step, weight in enumerate((0.0, 0.1, 0.2, 0.0, 0.7)):
            arguments = (Z, wrap(weight), wrap(weight + 1))
            with torch.compiler.set_stance("default" if step < graphs else "fail_on_recompile"):
                assert_close(compiled(*arguments), call(*arguments))


@every_call
def test_export_keeps_the_gradients(call):
    program = torch.export.export(Model(call), (Z,))
    assert "uqkernels" in str(program.graph)
    assert_close(outputs_and_gradient(program.module(), 2 * Z), outputs_and_gradient(call, 2 * Z))


def test_an_exported_file_serves_other_batch_sizes():
    def call(z):
        return [each(z) for each in CALLS.values()]

    def run(module, z):
        return outputs_and_gradient(lambda z: [x for result in module(z) for x in tensors_of(result)], z)

    file, other = io.BytesIO(), logits(9, 3, 5)
    torch.export.save(
        torch.export.export(Model(call), (Z,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]), file
    )
    assert_close(run(torch.export.load(file).module(), other), run(call, other))


@every_differentiable_call
def test_func_transforms(call):
    def total(z):
        return sum(x.sum() for x in tensors_of(call(z))[-1:])

    batch = torch.stack([Z, -Z])
    wanted = torch.stack([outputs_and_gradient(total, z)[1] for z in batch])
    assert_close(torch.func.vmap(torch.func.grad(total))(batch), wanted, rtol=1e-4, atol=1e-4)


def test_forward_mode_tangents_are_not_dropped():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(Z, Z.cos())
        tangent = torch.autograd.forward_ad.unpack_dual(uq.entropy(dual).sum()).tangent
    assert_close(tangent, (outputs_and_gradient(uq.entropy, Z)[1] * Z.cos()).sum())


def test_batched_upstream_gradients():
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(uq.entropy, Z, vectorize=True), jacobian(uq.entropy, Z))


@every_differentiable_call
@pytest.mark.parametrize(("first", "second"), [("cpu", "reference"), ("reference", "cpu")])
def test_checkpointing_may_recompute_on_another_backend(call, first, second):
    z = Z.clone().requires_grad_()
    with uq.use_backend(first):
        wanted = outputs_and_gradient(call, Z)[1]
        total = checkpoint(lambda z: total_of(call(z)), z, use_reentrant=False)
    with uq.use_backend(second):
        assert_close(torch.autograd.grad(total, z)[0], wanted, rtol=0, atol=0)


@every_call
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_autocast_and_inference_mode_change_nothing(call, name):
    with uq.use_backend(name):
        wanted = tensors_of(call(Z))
        with torch.autocast("cpu"), torch.inference_mode():
            assert_close(tensors_of(call(Z)), wanted, rtol=0, atol=0)


@every_differentiable_call
def test_reentrant_checkpointing(call):
    z = Z.clone().requires_grad_()
    checkpoint(lambda z: total_of(call(z)), z, use_reentrant=True).backward()
    assert_close(z.grad, outputs_and_gradient(call, Z)[1], rtol=0, atol=0)


@every_differentiable_call
def test_a_grad_scaler_skips_an_overflow_and_is_otherwise_invisible(call):
    def step(scale):
        z = Z.clone().requires_grad_()
        scaler, optimizer = torch.amp.GradScaler("cpu", scale), torch.optim.SGD([z], lr=1)
        with torch.autocast("cpu", torch.float16):
            total = total_of(call(z @ torch.eye(5)))
        scaler.scale(total).backward()
        scaler.step(optimizer)
        return Z - z.detach()

    assert_close(step(16.0), outputs_and_gradient(call, Z.half())[1].float(), rtol=1e-2, atol=1e-2)
    assert not step(2.0**40).any()


def test_threads_share_plans_but_neither_memory_nor_their_backend():
    def on(backend, z):
        with uq.use_backend(backend):
            return [outputs_and_gradient(call, z) for call in CALLS.values()]

    z = logits(301, 3, 37)  # a shape of its own, so that the threads also race to make the plans
    jobs = [("cpu", z), ("cpu", -z), ("cpu", z / 2), ("reference", Z)]
    assert_close(in_threads(on, jobs), [on(*job) for job in jobs], rtol=0, atol=0)


def test_a_forked_worker_runs_the_ops_after_openmp_has():
    """Forward only: torch itself may refuse a backward pass after a fork."""
    z = logits(2048, 3, 37)
    results = in_forked_worker(lambda: [tensors_of(call(z)) for call in CALLS.values()])
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_results_and_functions_can_be_copied(clone):
    for call in CALLS.values():
        assert_close(tensors_of(clone(call(Z))), tensors_of(call(Z)))
    assert_close(clone(Model(uq.entropy))(Z), uq.entropy(Z))


@every_call
def test_meta_tensors_give_shapes(call):
    assert [x.shape for x in tensors_of(call(Z.to("meta")))] == [x.shape for x in tensors_of(call(Z))]


def test_a_subclass_never_reaches_a_pointer():
    from torch.testing._internal.two_tensor import TwoTensor

    result = uq.entropy(TwoTensor(Z, 2 * Z))
    assert_close((result.a, result.b), (uq.entropy(Z), uq.entropy(2 * Z)))


def test_a_kept_loss_does_not_keep_the_saved_numbers():
    loss = uq.evidential_loss(Z[:, 0].requires_grad_(), torch.arange(6) % 5)
    saved = weakref.ref(loss.grad_fn.state[1])
    loss.backward()
    assert saved() is None
