"""Calls as other libraries and global settings shape them: each gives the right result or a clear error."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import CALLS, logits, outputs_and_gradient, tensors_of, total_of
from uqkernels.compat import liger, trl
from uqkernels.compat.torch import gaussian_nll_loss
from uqkernels.runtime import launcher

FREED = "cannot be read: its storage has been freed or has shrunk"


def linear(z):
    return uq.LinearLogits(z, torch.eye(z.shape[-1], dtype=z.dtype, device=z.device), chunk_rows=3)


#: Calls that hand their tensors straight to the package: two of logits `[N, C]`, labels and a mask `[N]`,
#: and a TopK. They include the ways that run PyTorch code around the kernels.
DIRECT = {
    "entropy": lambda p, **_: uq.entropy(p),
    "evidential_loss": lambda p, y, **_: uq.evidential_loss(p, y),
    "smoothed": lambda p, y, **_: uq.evidential_loss(p, y, label_smoothing=0.1, center=True),
    "dirichlet_uncertainty": lambda p, **_: uq.dirichlet_uncertainty(p, return_probs=True),
    "mixture_uncertainty": lambda p, **_: uq.mixture_uncertainty(p, member_dim=0),
    "members": lambda p, q, **_: uq.uncertainty_decomposition([p, q], member_dim=0),
    "js_divergence": lambda p, q, mask, **_: uq.js_divergence(q, p, mask=mask),
    "kl_divergence": lambda p, q, mask, **_: uq.kl_divergence(q, p, mask=mask, reduction="none"),
    "token_scores": lambda p, y, **_: uq.token_scores(p, y, top_k=2),
    "several ids": lambda p, top, **_: uq.token_scores(p, top.ids),
    "TopK": lambda p, top, mask, **_: uq.kl_divergence(top, p, mask=mask),
    "gaussian_nll": lambda p, q, **_: uq.gaussian_nll(p, p, q),
    "fisher8_loss": lambda p, q, **_: uq.fisher8_loss(p, p, q),
    "gaussian_decomposition": lambda p, q, **_: uq.gaussian_decomposition(p, q, member_dim=0),
    "linear loss": lambda p, y, **_: uq.evidential_loss(linear(p), y),
    "linear divergence": lambda p, q, mask, **_: uq.js_divergence(linear(q), linear(p), mask=mask),
    "linear scores": lambda p, y, **_: uq.token_scores(linear(p), y, top_k=2),
    "linear TopK": lambda p, top, mask, **_: uq.js_divergence(top, linear(p), mask=mask),
    "trl": lambda p, q, **_: trl.generalized_jsd_loss(p, q),
    "liger": lambda p, q, **_: liger.LigerJSD()(p, q),
    "torch": lambda p, q, **_: gaussian_nll_loss(p, q, 2.0),
}
every_direct_call = pytest.mark.parametrize("name", DIRECT)
direct_calls = st.sampled_from(list(DIRECT))
backends = st.sampled_from(["cpu", "reference"])


def operands(rows=5, classes=4, seed=0):
    p, q = torch.randn(2, rows, classes, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)
    y, mask = torch.arange(rows) % 2, torch.arange(rows) % 3 != 1
    return {"p": p.clone(), "q": q.clone(), "y": y, "mask": mask, "top": uq.TopK(*q.topk(2))}


def results(name, given):
    return outputs_and_gradient(lambda p: DIRECT[name](**given | {"p": p}), given["p"])


drawn_operands = st.builds(operands, st.integers(1, 70), st.integers(3, 20), st.integers(0, 2**31))


def at_offset(x, offset):
    return torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view(x.shape)


@given(
    direct_calls,
    backends,
    drawn_operands,
    st.sampled_from(["p", "q", "y", "mask", "ids", "log_probs"]),
    st.sampled_from([0, 1, 64, 100_000]),
    st.sampled_from([0.0, 0.5, 0.999]),
    st.booleans(),
)
def test_a_view_of_freed_storage_is_refused(name, backend, given, which, offset, share, is_remembered):
    with uq.use_backend(backend):
        wanted = tensors_of(DIRECT[name](**given))
        if not is_remembered:
            launcher.cache.clear()
        fields = vars(given["top"]) if which in given["top"] else given
        fields[which] = at_offset(fields[which], offset)
        storage = fields[which].untyped_storage()
        storage.resize_(int(storage.nbytes() * share))
        try:
            found = tensors_of(DIRECT[name](**given))
        except ValueError as error:
            found = error
    if isinstance(found, ValueError):
        assert FREED in str(found)
    else:
        assert which != "p"
        assert_close(found, wanted, rtol=0, atol=0)  # the call does not take that operand


MOVES = {
    "freed": lambda x: x.untyped_storage().resize_(0),
    "shrunk": lambda x: x.untyped_storage().resize_(x.untyped_storage().nbytes() - 1),
    "other values": lambda x: setattr(x, "data", x.detach().flip(0)),
    "smaller": lambda x: setattr(x, "data", x.detach()[:1].clone()),
    "narrower": lambda x: setattr(
        x, "data", x.detach().to(torch.half if x.is_floating_point() else torch.int8)
    ),
    "expanded": lambda x: setattr(x, "data", x.new_zeros(()).expand(x.shape)),
}
FUSED = [name for name in DIRECT if name.endswith(("entropy", "loss", "uncertainty", "divergence", "nll"))]


@given(
    st.sampled_from([name for name in FUSED if "linear" not in name]),
    backends,
    drawn_operands,
    st.sampled_from(["p", "q", "y", "mask"]),
    st.sampled_from(list(MOVES)),
    st.booleans(),
)
def test_memory_that_moves_before_the_backward_pass(name, backend, given, which, move, create_graph):
    with uq.use_backend(backend):
        wanted = results(name, given)[1]
        leaf = given["p"].requires_grad_()
        given |= {"p": torch.cat([leaf.new_zeros(64), leaf.flatten()])[64:].view(leaf.shape)}
        total = total_of(DIRECT[name](**given))
    MOVES[move](given[which])
    try:
        (found,) = torch.autograd.grad(total, leaf, create_graph=create_graph)
    except (ValueError, RuntimeError) as error:
        found = error
    if isinstance(found, Exception):
        assert FREED in str(found) or "between the forward and the backward pass" in str(found)
    else:
        assert_close(found, wanted, rtol=0, atol=0)


def test_no_kernel_reads_freed_memory(backend):
    z = at_offset(logits(4, 6, device=backend.device), 64).requires_grad_()
    upstream, result = at_offset(z.new_ones(4), 64), uq.entropy(z)
    torch.autograd.grad(result, z, upstream, retain_graph=True)
    upstream.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"the gradient of entropy {FREED}"):
        torch.autograd.grad(result, z, upstream, retain_graph=True)
    z.untyped_storage().resize_(0)
    for call in (lambda: uq.entropy(z), result.sum().backward):
        with pytest.raises(ValueError, match=f"logits {FREED}"):
            call()


def test_a_heads_weight_that_is_freed_before_either_pass_is_refused():
    weight = at_offset(logits(6, 4), 64)
    head = uq.LinearLogits(logits(3, 4).requires_grad_(), weight)
    total = uq.entropy(head).sum()
    weight.untyped_storage().resize_(0)
    for call in (lambda: uq.entropy(head), total.backward):
        with pytest.raises(ValueError, match=f"LinearLogits {FREED}"):
            call()


@pytest.mark.parametrize("hooks", [False, True])
def test_storage_that_is_freed_and_restored_is_read(hooks):
    """As FSDP and offloading do."""
    z = logits(4, 6).requires_grad_()
    wanted, values = outputs_and_gradient(uq.entropy, z)[1], z.detach().clone()
    with torch.autograd.graph.save_on_cpu() if hooks else contextlib.nullcontext():
        total = uq.entropy(z).sum()
    z.untyped_storage().resize_(0)
    z.untyped_storage().resize_(values.nbytes)
    z.data.copy_(values)
    assert_close(torch.autograd.grad(total, z)[0], wanted, rtol=0, atol=0)


@every_direct_call
@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
def test_a_teacher_and_labels_from_inference_mode_train(name, backend_name):
    with torch.inference_mode():
        frozen = operands()
    with uq.use_backend(backend_name):
        assert_close(
            results(name, frozen | {"p": operands()["p"]}), results(name, operands()), rtol=0, atol=0
        )


def test_a_teachers_buffer_may_be_reused_before_the_backward_pass(backend):
    student = logits(4, 6, device=backend.device).requires_grad_()
    wanted = outputs_and_gradient(lambda z: uq.kl_divergence(-student.detach(), z), student)[1]
    with torch.inference_mode():
        teacher = -student
    loss = uq.kl_divergence(teacher, student)
    with torch.inference_mode():
        teacher.zero_()
    assert_close(torch.autograd.grad(loss, student)[0], wanted)


@every_direct_call
def test_integer_masks_bool_labels_and_a_class_axis_of_one(name):
    given, wanted = operands(), results(name, operands())
    packed = given["mask"] * torch.arange(1, 6)  # as the attention mask of packed sequences
    assert_close(results(name, given | {"mask": packed, "y": given["y"].bool()}), wanted, rtol=0, atol=0)
    if "scores" not in name:  # there a column is K = 1 ids
        columns = {"mask": given["mask"].to(torch.uint8)[:, None], "y": given["y"][:, None]}
        assert_close(results(name, given | columns), wanted, rtol=0, atol=0)


def test_the_ecosystems_habits_on_every_backend(backend):
    z, heads = logits(2, 3, 4, 5, device=backend.device), logits(2, 6, 3, 4, 5, device=backend.device)

    def calls(y, mask):
        return (
            uq.evidential_loss(z, y, dim=1),
            uq.mixture_loss(heads, None, y, member_dim=1, dim=2, label_smoothing=0.1),
            uq.fisher_proxy(heads.transpose(1, 2), y, member_dim=2, dim=1),
            uq.js_divergence(z, -z, mask=mask, dim=1),
            uq.gaussian_nll(z[:, :1], z[:, 1:2], z[:, 2:], mask=mask.view(2, 1, 4, 5)),
        )

    y = z[:, :1] > 0
    assert_close(calls(y, y.long()), calls(y[:, 0].long(), y[:, 0]), rtol=0, atol=0)


OPTIONS = [
    (lambda p, y, _, **o: uq.evidential_loss(p, y, **o), {"ignore_index": 1, "dim": 1, "center": True}),
    (lambda p, y, _, **o: uq.evidential_loss(p, y, **o), {"clip": 20.0, "prior": 0.5, "kl_weight": 0.25}),
    (lambda p, y, _, **o: uq.nn.EvidentialLoss(**o)(p, y), {"reduction": "sum", "label_smoothing": 0.5}),
    (
        lambda p, y, _, **o: uq.evidential_loss(linear(p), y, **o),
        {"ignore_index": 1, "kl_mask_target": False},
    ),
    (lambda p, y, _, **o: uq.mixture_uncertainty(p, **o), {"member_dim": 0, "return_probs": True}),
    (lambda p, y, _, **o: uq.uncertainty_decomposition([p, -p], **o), {"member_dim": 0, "from_logits": True}),
    (lambda p, y, _, **o: uq.token_scores(p, y, **o), {"top_k": 2, "ignore_index": 1, "temperature": 2.0}),
    (lambda p, y, top, **o: uq.token_scores(p, top.ids, **o), {"dim": 1, "ignore_index": 1}),
    (lambda p, y, _, **o: uq.token_scores(linear(p), y, **o), {"top_k": 2, "ignore_index": 1, "dim": 1}),
    (lambda p, y, top, **o: uq.js_divergence(top, p, **o), {"beta": 0.25, "dim": 1, "temperature": 2.0}),
    (lambda p, y, _, **o: uq.fisher8_loss(p, p, -p, **o), {"output_dim": 1, "full": True}),
    (lambda p, y, _, **o: uq.gaussian_decomposition(p, p, **o), {"member_dim": 1}),
]
NUMPY = {int: [np.int64, np.int32, np.uint8], float: [np.float64, np.float32, np.float16]}
NUMPY |= {bool: [np.bool_], str: [np.str_]}


@given(st.sampled_from(OPTIONS), backends, drawn_operands, st.booleans(), st.data())
def test_numpy_scalars_are_their_numbers(case, backend, given, is_remembered, data):
    (call, options), arguments = case, (given["p"], given["y"], given["top"])
    from_numpy = {name: data.draw(st.sampled_from(NUMPY[type(x)]))(x) for name, x in options.items()}
    with uq.use_backend(backend):
        wanted = call(*arguments, **options)
        if not is_remembered:
            launcher.cache.clear()
        assert_close(call(*arguments, **from_numpy), wanted, rtol=0, atol=0)


def test_a_narrow_numpy_integer_overflows_nothing():
    z = logits(3, 18)
    assert_close(uq.token_scores(z, top_k=np.uint8(2)), uq.token_scores(z, top_k=2))


@pytest.mark.parametrize(
    ("good", "bad"),
    [({"dim": 1}, {"dim": 1.0}), ({"dim": 1}, {"dim": True}), ({"center": True}, {"center": 1})],
)
def test_an_equal_option_of_another_type_is_refused_whatever_ran_before(good, bad):
    uq.dirichlet_uncertainty(logits(4, 6), **good)
    with pytest.raises(TypeError, match=f"{next(iter(bad))} must be"):
        uq.dirichlet_uncertainty(logits(4, 6), **bad)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def anomaly_detection():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Anomaly Detection")
        with torch.autograd.detect_anomaly():
            yield


class PassingFunctions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


MODES = {
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "float16": lambda: default_dtype(torch.float16),
    "another default device": lambda: torch.device("meta"),
    "autocast": lambda: torch.autocast("cpu"),
    "anomaly detection": anomaly_detection,
    "offloading": torch.autograd.graph.save_on_cpu,
    "mutation allowed": torch.autograd.graph.allow_mutation_on_saved_tensors,
    "function mode": PassingFunctions,
    "forward-mode level": torch.autograd.forward_ad.dual_level,
}
GRADIENT_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@given(
    direct_calls,
    backends,
    drawn_operands,
    st.lists(st.sampled_from(list(MODES)), min_size=1, max_size=3, unique=True),
    st.sampled_from(GRADIENT_MODES),
    st.booleans(),
)
def test_global_modes_change_nothing(name, backend, given, modes, gradient_mode, is_remembered):
    if "linear" in name:  # it follows autocast, as F.linear does
        modes = [mode for mode in modes if mode != "autocast"]
    if gradient_mode is torch.inference_mode:  # torch's own in-place ops refuse the two together
        modes = [mode for mode in modes if mode != "mutation allowed"]
    with uq.use_backend(backend):
        wanted = results(name, given)
        if not is_remembered:
            launcher.cache.clear()
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(MODES[mode]())
            with gradient_mode():
                outputs = tensors_of(DIRECT[name](**given))
            found = results(name, given)
        assert_close((outputs, found), (wanted[0], wanted), rtol=1e-4, atol=1e-4)
        assert_close(results(name, given), wanted, rtol=1e-4, atol=1e-4)  # no launcher keeps a mode


@pytest.mark.parametrize("name", ["several ids", "TopK", "members", "trl", "torch", "liger"])
def test_second_derivatives_pass_the_code_around_the_kernels(name):
    def gradient(p, given, **options):
        return torch.autograd.grad(
            total_of([x for x in tensors_of(call(p, given)) if x.requires_grad]), p, **options
        )

    def call(p, given):
        return DIRECT[name](**given | {"p": p.log_softmax(-1)})

    given = operands()
    p, direction = given["p"].requires_grad_(), logits(5, 4).cos()
    (found,) = torch.autograd.grad(gradient(p, given, create_graph=True), p, direction)
    wide = given | {"q": given["q"].double(), "top": given["top"].to(torch.float64)}
    after, before = (gradient(p.double() + step * direction.double(), wide)[0] for step in (1e-5, -1e-5))
    assert_close(found, ((after - before) / 2e-5).float(), rtol=1e-3, atol=1e-5)


def test_no_limit_becomes_a_guard_on_a_dynamic_batch():
    class Everything(torch.nn.Module):
        def forward(self, z, given):
            calls = [call(z) for call in CALLS.values()] + [call(**given) for call in DIRECT.values()]
            return [x for result in calls for x in tensors_of(result)]

    def arguments(rows):
        return logits(rows, 3, 4), operands(rows)

    batch = {0: torch.export.Dim("batch")}
    shapes = batch, {name: [batch, batch] if name == "top" else batch for name in operands()}
    program = torch.export.export(Everything(), arguments(5), dynamic_shapes=shapes).module()
    assert_close(program(*arguments(9)), Everything()(*arguments(9)))


def test_an_exported_program_still_checks_the_limits():
    module, dims = uq.nn.DirichletKL(), {0: torch.export.Dim("batch"), 1: torch.export.Dim("classes")}
    program = torch.export.export(module, (torch.ones(2, 3),), dynamic_shapes=(dims,)).module()
    with pytest.raises(ValueError, match="1 to 16777216 classes"):
        program(torch.ones(1, 1).expand(2, 2**24 + 1))


def test_the_habits_compile_without_a_break():
    def function(z, y, mask):
        return criterion(z, y) + uq.js_divergence(z, -z, mask=mask, dim=1)

    criterion, z = uq.nn.EvidentialLoss(dim=np.int64(1), ignore_index=np.uint8(255)), logits(2, 3, 4, 5)
    arguments = z, z[:, :1] > 0, z[:, 1:2].gt(0).long()
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    assert_close(compiled(*arguments), function(*arguments))
