"""Calls that are legal and probably mistakes keep their result and warn. Their healthy neighbours do not."""

import linecache
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import CALLS, logits
from tests.support.cases import laid_out
from uqkernels.compat import liger, trl
from uqkernels.runtime import watch
from uqkernels.runtime.declaration import OPS

Z, Y = logits(6, 5), torch.arange(6) % 5
LINEAR = uq.LinearLogits(Z, torch.eye(5))
TOP = uq.TopK(*Z.log_softmax(-1).topk(2))


def warns(message):
    return pytest.warns(uq.UsageWarning, match=message)


EVIDENTIAL = {
    "evidential_loss": lambda z, **options: uq.evidential_loss(z, Y.to(z.device), **options),
    "soft labels": lambda z, **options: uq.evidential_loss(z, Z.softmax(-1).to(z.device), **options),
    "dirichlet_uncertainty": uq.dirichlet_uncertainty,
    "mixture_loss": lambda z, **options: uq.mixture_loss(
        z.expand(2, 6, 5), None, Y.to(z.device), member_dim=0, **options
    ),
    "mixture_target_kl": lambda z, **options: uq.mixture_target_kl(
        z[None], Y.to(z.device), concentration=9, member_scale=z.new_ones(2, 6), member_dim=0, **options
    ),
    "mixture_uncertainty": lambda z, **options: uq.mixture_uncertainty(
        z.T[None], member_dim=0, dim=1, **options
    ),
}


def test_no_evidence_keeps_its_value(backend):
    z = torch.tensor([[-80.0, -70.0, -75.0]], device=backend.device, requires_grad=True)
    target = torch.tensor([2], device=backend.device)
    if backend.device != "cpu":
        pytest.skip("a GPU reports it in a later call")
    uq.evidential_loss(z + 75, target)  # a remembered good call must not hide it
    with warns(r"every logit is far below 0 or beyond clip=30 .* center=True .* raise clip") as shown:
        loss = uq.evidential_loss(z, target)
    assert shown[0].filename == __file__
    assert loss.item() == pytest.approx(math.log(3))
    assert not torch.autograd.grad(loss, z)[0].any()


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("call", EVIDENTIAL.values(), ids=EVIDENTIAL)
def test_no_evidence_in_every_op(call, dtype, name):
    z, first = Z.to(dtype), torch.tensor([True] + [False] * 4)
    with uq.use_backend(name):
        for faulty, options in [
            (z - 22, {}),
            (z + 40, {}),
            (z + 14, {"clip": 10}),
            (z - 80, {"activation": "softplus"}),
            (z - 80, {"activation": "relu"}),
            ((z - 80).masked_fill(first, -math.inf), {}),
        ]:
            with warns("every logit"):
                call(faulty, **options)
        call(z - 80, center=True)
        call(z - 12)  # as far from the training data
        call(z - 22, prior=0.0)
        call(z + 40, activation="softplus")
        call(torch.where(first, 40, z - 40))  # confident
        call(torch.cat([z[:2] - 80, z[2:]]))


@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=5),
    st.sampled_from([2, 3, 70, 1500]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from(["contiguous", "permuted", "offset", "sliced", "stepped"]),
    st.sampled_from([-1e4, -80.0, -25.0, -8.0, 0.0, 20.0, 38.0, 1e4]),
    st.booleans(),
    st.data(),
)
def test_an_offset_warns_exactly_if_it_costs_the_evidence(
    shape, classes, dtype, layout, offset, center, data
):
    dim, member_dim = data.draw(st.permutations(range(len(shape))))[:2]
    shape[dim] = classes
    z = (logits(*shape).clamp(-4, 4) + offset).to(dtype)
    z = laid_out(z, layout, torch.Generator().manual_seed(data.draw(st.integers(0, 100))))
    with warnings.catch_warnings(record=True) as shown, uq.use_backend("cpu"):
        warnings.simplefilter("always")
        uq.mixture_uncertainty(z, center=center, member_dim=member_dim, dim=dim)
    assert bool(shown) == (not center and not -17 < offset < 30)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_a_loss_that_is_clipped_on_both_sides(name):
    masked = F.pad(Z, (0, 1), value=-1e9)
    with uq.use_backend(name):
        with warns("every logit"):
            uq.evidential_loss(Z.sort().values.add(1).sign() * 100, Y)
        with warns("Mask classes with -inf"):
            uq.evidential_loss(masked, Y, center=True)
        uq.evidential_loss(masked, Y)
        is_padding = torch.arange(6) != 2
        uq.evidential_loss(Z.masked_fill(is_padding[:, None], -1e4), Y.masked_fill(is_padding, -100))


def test_no_evidence_in_chunks_modules_and_compiled_graphs():
    compiled = torch.compile(uq.evidential_loss, backend="eager", fullgraph=True)
    compiled(Z, Y)
    for call in (
        lambda: uq.evidential_loss(uq.LinearLogits(Z, torch.eye(5), torch.full((5,), -80.0)), Y),
        lambda: uq.nn.EvidentialLoss()(Z - 80, Y),
        lambda: uq.nn.EvidentialHead(3, 5).uncertainty(Z - 80),
        lambda: compiled(Z - 80, Y),
    ):
        with warns("every logit") as shown:
            call()
        assert shown[0].filename == __file__


def test_a_gpu_is_never_waited_for(monkeypatch):
    """CPU tensors and mock events stand in for it."""
    event, capturing = mock.Mock(), mock.Mock(return_value=True)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", capturing)
    inputs, options = (Z - 80, None, 1.0, None, None, None), (-1, None, "exp", 30.0, False, False)
    look = watch.Watch(OPS["mixture_uncertainty"], inputs, options, kernel_glances=False)
    look._on_gpu, event.query.return_value = True, False

    look(inputs)
    assert not event.mock_calls
    capturing.return_value = False
    with mock.patch.object(torch.Tensor, "__bool__", side_effect=AssertionError("it waited")):
        for _ in range(50):
            look(inputs)
    event.query.return_value = True
    with warns("every logit"):
        look(inputs)
    assert event.record.call_count == 1
    assert {call[0] for call in event.mock_calls} == {"record", "query"}
    assert not watch._in_flight


@pytest.mark.parametrize("name", [name for name in CALLS if "sigmoid" not in name])
def test_one_class_in_every_op(name):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        CALLS[name](logits(4, 3, 1))
    has_classes = not any(x in name for x in ("fisher8", "fisher_precondition", "gaussian", "regression"))
    assert any(str(x.message).startswith("only one class") for x in shown) == has_classes


def test_one_logit_for_two_classes_shows_the_binary_call():
    z, mask = logits(2, 1, 4, 4), logits(2, 1, 4, 4).flip(0).gt(0).float()
    with warns(r"only one class.*two logits.*torch.cat\(\[-z, z\], dim\) / 2"):
        assert uq.evidential_loss(z, mask, dim=1) == 0
    assert uq.evidential_loss(torch.cat([-z, z], 1) / 2, mask.long(), dim=1) > 0
    assert_close((torch.cat([-z, z], 1) / 2).softmax(1)[:, 1:], z.sigmoid())
    with warns("only one class.*sigmoid=True"):
        uq.uncertainty_decomposition(torch.stack([z, -z]), member_dim=0, dim=2)
    with warns("only one class.*sigmoid=True"):
        uq.entropy(uq.LinearLogits(Z, Z[:1]))
    with warns("the class axis looks wrong.*two logits"):
        uq.evidential_loss(z, mask)
    with warns("the class axis looks wrong.*two logits"):
        uq.evidential_loss(z.flatten(), mask.flatten())
    with pytest.raises(ValueError, match="two logits"):
        uq.evidential_loss(z.reshape(-1, 1), mask.flatten())


def test_the_class_axis_forgotten():
    z, labels = logits(2, 3, 4, 5), torch.arange(40).reshape(2, 4, 5) // 7 % 3
    one_hot = F.one_hot(labels).movedim(-1, 1).float()
    for _ in range(2):
        for call in (
            lambda: uq.evidential_loss(z, one_hot),
            lambda: uq.nn.EvidentialLoss()(z, z.softmax(1)),
            lambda: uq.mixture_loss(z[None], None, one_hot, member_dim=0),
        ):
            with warns("sums to 1 along axis 1.*Pass dim=1"):
                call()
    uq.evidential_loss(z, one_hot, dim=1)
    uq.evidential_loss(z.movedim(1, -1), one_hot.movedim(1, -1))
    uq.evidential_loss(z[0], 10 * z[0].exp())  # counts
    for indices in (labels, labels[:, None]):
        with pytest.raises(ValueError, match="if the classes lie along axis 1, pass dim=1"):
            uq.evidential_loss(z, indices)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("target", lambda: uq.evidential_loss(Z, Z.double().softmax(-1))),
        ("target", lambda: uq.evidential_loss(LINEAR, Z.double().softmax(-1))),
        ("target", lambda: uq.gaussian_nll(Z, Z, Z.double())),
        ("scale", lambda: uq.dirichlet_uncertainty(Z, scale=Z[:, 0].double().exp())),
        ("p_logits", lambda: uq.kl_divergence(Z.double(), Z.half())),
        ("p_logits", lambda: uq.js_divergence(TOP.to(torch.float64), Z)),
        ("weights", lambda: uq.uncertainty_decomposition(Z, torch.ones(6).double(), member_dim=0)),
    ],
)
def test_one_float64_operand(name, call):
    with warns(rf"float64 beside a narrower dtype: .* Pass {name}\.float\(\)"):
        call()


def test_float64_on_purpose_or_without_rows():
    uq.evidential_loss(Z.double(), Z.softmax(-1))
    uq.gaussian_nll(Z.double(), Z.double(), Z)
    assert uq.evidential_loss(Z, Y, class_weight=torch.ones(5).double()).dtype == torch.float32


LEARNED = [
    ("temperature", lambda x: uq.entropy(Z, temperature=x)),
    ("temperature", lambda x: uq.entropy(LINEAR, temperature=x)),
    ("temperature", lambda x: uq.uncertainty_decomposition(Z, temperature=x, member_dim=0)),
    ("temperature", lambda x: uq.token_scores(Z, TOP.ids, temperature=x)),
    ("temperature", lambda x: uq.token_scores(LINEAR, top_k=2, temperature=x)),
    ("temperature", lambda x: uq.kl_divergence(TOP, Z, temperature=x)),
    ("temperature", lambda x: uq.kl_divergence(TOP.cat([TOP]), LINEAR, temperature=x)),
    ("temperature", lambda x: uq.kl_divergence(uq.TopK(*Z.log_softmax(-1).topk(5)), Z, temperature=x)),
    ("temperature", lambda x: uq.nn.JSDivergence(temperature=x)(Z, -Z)),
    ("temperature", lambda x: trl.selective_log_softmax(Z, Y, temperature=x)),
    ("kl_weight", lambda x: uq.evidential_loss(Z, Y, kl_weight=x)),
    ("class_weight", lambda x: uq.evidential_loss(Z, Y, class_weight=x * torch.ones(5))),
    ("target", lambda x: uq.gaussian_nll(Z, Z, x * Z)),
    ("target", lambda x: uq.fisher8_loss(Z, Z, x * Z)),
]


@pytest.mark.parametrize(("name", "call"), LEARNED)
def test_a_gradient_dropped(name, call):
    parameter = torch.nn.Parameter(torch.tensor(2.0))
    with warns(rf"no gradient for {name}: .* Pass {name}\.detach\(\), or to learn it, \w"):
        call(parameter)
    call(parameter.detach())
    with torch.no_grad():
        call(parameter)


def test_a_compiled_graph_warns_as_it_is_traced_and_stays_whole():
    def function(z, temperature):
        return uq.entropy(z, temperature=temperature)

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    with warns("no gradient for temperature") as shown:
        found = compiled(Z, torch.tensor(2.0, requires_grad=True))
    assert shown[0].filename == __file__
    assert_close(found, function(Z, 2.0))


def test_ligers_teacher_may_require_a_gradient():
    """Liger documents that it gets none."""
    assert liger.LigerJSD()(Z.log_softmax(-1), (-Z).requires_grad_().log_softmax(-1)) > 0


def test_a_tensor_subclass_is_watched_too():
    """As MONAI's MetaTensor is."""

    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    with warns("every logit") as shown:
        uq.evidential_loss((Z - 80).as_subclass(Tagged), Y[:, None])
    assert "uq.evidential_loss" in linecache.getline(shown[0].filename, shown[0].lineno)
