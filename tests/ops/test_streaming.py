"""`StreamingDecomposition` against `uncertainty_decomposition` of the stacked members, in float64."""

import copy
import io
import math
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import uqkernels
from tests.support import bounds
from tests.support.backends import BY_ID, REFERENCE, activated
from tests.support.calls import logits, tensors_of
from tests.support.cases import assert_within, laid_out
from tests.support.mistakes import extreme_inputs
from tests.support.strategies import DTYPES, LAYOUTS

# A member's shape, and its class axis.
SHAPES = (
    ((7, 10), -1),
    ((5,), 0),
    ((2, 3, 8, 8), 1),
    ((150, 3), 1),
    ((3, 1), 1),
    ((5, 264), 1),
    ((1, 4100), 1),
)
both_kinds = pytest.mark.parametrize("sigmoid", [False, True], ids=["softmax", "sigmoid"])


def streamed(members, weights=None, **options):
    stream = uqkernels.StreamingDecomposition(**options)
    for member, weight in zip(members, weights or [1.0] * len(members), strict=True):
        stream.update(member, weight)
    return stream


def assert_as_stacked(stream, members, weights=None):
    """Within twice the bounds."""
    members = torch.stack([x.cpu().double() for x in members], -1)
    weights = torch.tensor(weights or [1.0] * members.shape[-1], dtype=torch.float64)
    options = {
        "temperature": stream.temperature,
        "from_logits": stream.from_logits,
        "sigmoid": stream.sigmoid,
    }
    dim = stream.dim % max(members.dim() - 1, 1)

    def decomposed(members, weights):
        with uqkernels.use_backend("reference"):
            return uqkernels.uncertainty_decomposition(
                members, weights, **options, return_probs=True, member_dim=-1, dim=dim
            )

    if len(weights) <= 1024:
        wanted = tensors_of(decomposed(members, weights))
    else:  # beyond the op's limit; these members have equal weights
        parts = [decomposed(x, None) for x in members.split(1000, -1)]
        options.update(temperature=1.0, from_logits=False)
        between = decomposed(torch.stack([x.probs for x in parts], -1), None)
        aleatoric, within = (
            torch.stack([x[name] for x in parts]).mean(0) for name in ("aleatoric", "epistemic")
        )
        epistemic = between.epistemic + within
        wanted = [aleatoric + epistemic, aleatoric, epistemic, between.probs]
    limits = (bounds.entropy, bounds.entropy, bounds.jsd, lambda x: bounds.relative(x) + 1e-12)
    for (name, found), value, limit in zip(stream.compute().items(), wanted, limits, strict=True):
        assert found.dtype == torch.float32
        assert not (found < 0).any()
        assert_within(found.cpu(), value, 2 * limit(value), name)


@extreme_inputs
@settings(max_examples=max(3, settings().max_examples // 2))
@given(data=st.data(), shape_and_dim=st.sampled_from(SHAPES), count=st.sampled_from([3, 1, 2, 5]))
def test_drawn_members(backend, data, shape_and_dim, count):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    (shape, dim), generator = shape_and_dim, torch.Generator().manual_seed(data.draw(st.integers(0, 2**31)))
    sigmoid, from_logits = pick(False, False, True), pick(True, True, False)
    z = pick(3, 15, 60) * (2 * torch.rand(shape, generator=generator) - 1)
    z = z + pick(1, 0, 1e-4, 1e-2, 20) * torch.randn(count, *shape, generator=generator)
    if not from_logits:
        z = z.sigmoid() if sigmoid else z.softmax(dim % len(shape) + 1)
        z = z * (z > 1e-30)
    members = [laid_out(x.to(backend.device, pick(*DTYPES)), pick(*LAYOUTS), generator) for x in z]
    weights = [pick(1.0, 1.0, 0.1, 1e-9, 1e6) for _ in members]
    temperature = pick(1.0, 0.25, torch.tensor(4.0)) if from_logits else 1.0
    options = {"temperature": temperature, "from_logits": from_logits, "sigmoid": sigmoid, "dim": dim}
    split = pick(count, count, count // 2)
    stream = streamed(members[:split], weights[:split], **options)
    stream.merge(streamed(members[split:], weights[split:], **options))
    assert (stream.count, stream.weight) == (count, pytest.approx(sum(weights)))
    assert_as_stacked(stream, members, weights)


@both_kinds
def test_a_light_stream_keeps_its_share_of_a_merge(backend, sigmoid):
    members = torch.tensor([[0.0, 0.0], [40.0, -40.0]], device=backend.device).unbind()
    stream = streamed(members[:1], [1e-7], sigmoid=sigmoid)
    stream.merge(streamed(members[1:], sigmoid=sigmoid))
    assert_as_stacked(stream, members, [1e-7, 1.0])


@pytest.mark.parametrize("before", range(1, 5))
def test_a_negligible_member_does_not_round_a_mean_of_one_down(backend, before):
    """Whichever dither it meets."""
    sure, less_sure = torch.tensor([[60.0], [16.0]], device=backend.device)
    members, weights = [*[sure] * before, less_sure, sure], [*[1.0] * before, 1e-12, 1e6]
    assert_as_stacked(streamed(members, weights, sigmoid=True), members, weights)


def many_members(count):
    """Each row is a regime: members that differ at random, drift, or change once, from barely to wholly."""
    generator = torch.Generator().manual_seed(0)
    time = torch.linspace(0, 1, count).view(-1, 1, 1)
    changes = [torch.randn(count, 1, 5, generator=generator), time * logits(5), (time > 0.5) * logits(5)]
    rows = [
        base + size * change
        for base in (logits(5), torch.zeros(5), torch.tensor([25.0, 0, 1, -2, 3]))
        for change in changes
        for size in (0, 1e-5, 3e-4, 1e-2, 3)
    ]
    return list(torch.cat(rows, 1))


@both_kinds
def test_ten_thousand_members(sigmoid):
    members = many_members(10_000)
    with activated(BY_ID["cpu-baseline"]) as launched:
        stream = streamed(members, sigmoid=sigmoid)
    assert len(launched) == 10_000
    assert_as_stacked(stream, members)


@both_kinds
def test_steps_of_under_half_an_ulp_add_up(backend, sigmoid):
    """As the last of ten thousand members do, on every backend. Rounded to nearest, none would count."""
    first, later = logits(2, 64), logits(2, 64) + 1e-3 * logits(64)
    members = [x.to(backend.device) for x in [first, *[later] * 30]]
    weights = [1e5, *[1.0] * 30]
    before = streamed(members[:1], sigmoid=sigmoid).compute().probs.double()
    after, goal = (
        streamed(x, w, sigmoid=sigmoid).compute().probs for x, w in [(members, weights), (members[1:2], None)]
    )
    wanted = (goal - before) * 30 / sum(weights)
    assert ((after - before) * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.15)


@both_kinds
def test_equal_members_have_no_epistemic_part(backend, sigmoid):
    member = torch.tensor([[40.0, 0.0, 0.0], [0.0, 0.0, -math.inf], [1.0, 2.0, 3.0]], device=backend.device)
    stream = streamed([member] * 6, sigmoid=sigmoid)
    assert stream.compute().epistemic.max() < 1e-14
    assert_as_stacked(stream, [member] * 6)


@both_kinds
def test_an_invalid_row_stays_nan_and_no_other(backend, sigmoid):
    members = logits(3, 2, 4, device=backend.device)
    members[1, 0] = math.nan
    for field in tensors_of(streamed(members, sigmoid=sigmoid).compute()):
        assert field[0].isnan().all()
        assert field[1].isfinite().all()


@both_kinds
def test_an_update_is_one_kernel_and_allocates_nothing(backend, sigmoid):
    if backend is REFERENCE:
        pytest.skip("the reference copies to float64")
    members = logits(2, 2, 5, 4, 8, device=backend.device, dtype=torch.bfloat16)
    stream = streamed(members[:1], sigmoid=sigmoid, dim=1)
    with activated(backend) as launched:
        stream.update(members[1])
    assert len(launched) == 1
    if backend.name == "cpu":
        with torch.profiler.profile(profile_memory=True) as profile:
            stream.update(members[1])
        assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == 0
    held = sum(x.nbytes for x in stream.state_dict().values() if x.dim())
    assert held == 4 * members[0].numel() * (4 if sigmoid else 1 + 2 / 5)


@pytest.mark.parametrize("shape", [(1, 70_001), (3000, 19), (2, 3, 9000)])
@both_kinds
def test_threads_that_share_a_row_or_a_tile(shape, sigmoid):
    members, previous = list(logits(3, *shape)), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        with uqkernels.use_backend("cpu"):
            stream = streamed(members, sigmoid=sigmoid, dim=1)
    finally:
        torch.set_num_threads(previous)
    assert_as_stacked(stream, members)


def _through_torch_save(stream):
    file = io.BytesIO()
    torch.save(stream.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def _through_safetensors(stream):
    return safetensors.torch.load(safetensors.torch.save(stream.state_dict()))


@both_kinds
@pytest.mark.parametrize("saved_after", [0, 2])
def test_a_saved_stream_goes_on(sigmoid, saved_after):
    members = [x.contiguous(memory_format=torch.channels_last) for x in logits(4, 2, 3, 4, 4)]
    options = {"sigmoid": sigmoid, "dim": 1, "temperature": 0.7}
    stream = streamed(members[:saved_after], **options)
    copies = [copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))]
    for save in (_through_torch_save, _through_safetensors):
        copies.append(streamed(logits(1, 9, 9), **options))
        copies[-1].load_state_dict(save(stream))
    wanted = tensors_of(streamed(members, **options).compute())
    for each in copies:
        for member in members[saved_after:]:
            each.update(member)
        assert_close(tensors_of(each.compute()), wanted, rtol=0, atol=2e-7)
        assert each.count == 4


def test_nothing_that_a_stream_hands_out_or_takes_in_changes_later():
    members = logits(3, 4, 5).requires_grad_()
    first, second = streamed(members[:1]), uqkernels.StreamingDecomposition()
    result, saved = first.compute(), first.state_dict()
    before = copy.deepcopy((tensors_of(result), saved))
    second.merge(first)
    second.update(members[1])
    assert_close(tensors_of(first.compute()), before[0], rtol=0, atol=0)
    second.load_state_dict(saved)
    for stream in (first, second):
        stream.update(members[2])
    assert_close((tensors_of(result), saved, members.detach()), (*before, logits(3, 4, 5)), rtol=0, atol=0)
    assert not result.total.requires_grad


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_global_modes_change_nothing(name):
    members, stream = logits(3, 4, 5), uqkernels.StreamingDecomposition()
    with uqkernels.use_backend(name):
        try:
            torch.set_default_dtype(torch.float64)
            with torch.inference_mode(), torch.autocast("cpu"):
                stream.update(members[0].clone())
        finally:
            torch.set_default_dtype(torch.float32)
        stream.update(members[1])
        stream.update(torch.full((4, 5), math.nan), weight=0)
        stream.update(members[2])
    assert_as_stacked(stream, list(members))


def test_a_compiled_step_that_updates_is_not_compiled_for_each_member():
    members, stream = logits(5, 4, 3), uqkernels.StreamingDecomposition()
    step = torch.compile(lambda x: stream.update(2 * x), backend="eager")
    step(members[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for member in members[1:]:
            step(member)
    assert_as_stacked(stream, list(2 * members))


def test_float64_members_give_float64():
    members = logits(4, 3, 5).double()
    wanted = uqkernels.uncertainty_decomposition(members, return_probs=True, member_dim=0)
    assert_close(tensors_of(streamed(members).compute()), tensors_of(wanted), rtol=1e-12, atol=0)


def test_reset_and_mistakes():
    stream = streamed(logits(2, 4, 5))
    before = stream.state_dict()
    for mistake, message in [
        (lambda: stream.update(logits(3, 5)), r"shape \[3, 5\], but .* \[4, 5\]; call reset"),
        (lambda: stream.update(logits(4, 5), -1), "weight must be a finite number of at least 0"),
        (lambda: stream.update(logits(4, 5).long()), "logits must be float32"),
        (lambda: stream.update([0.0]), "logits must be a tensor"),
        (lambda: stream.merge(streamed(logits(1, 4, 5), dim=0)), "classes along dim=0"),
        (lambda: stream.merge(streamed(logits(1, 4, 5), sigmoid=True)), "other has sigmoid=True"),
        (lambda: stream.merge(streamed(logits(1, 3, 5))), r"other has shape \[3, 5\]"),
        (lambda: stream.merge(stream.compute()), "other must be a StreamingDecomposition"),
        (lambda: stream.load_state_dict({"weight": logits(2)}), "it lacks count"),
        (lambda: stream.load_state_dict(streamed(logits(1, 4), sigmoid=True).state_dict()), "sigmoid=True"),
        (lambda: streamed(logits(1, 4), dim=1), "dim=1 is not an axis of logits"),
        (lambda: streamed([], from_logits=False, temperature=2), "temperature must be the number 1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
    assert_close(stream.state_dict(), before, rtol=0, atol=0)
    with pytest.warns(uqkernels.UsageWarning, match="temperature was 1.0 and is 2.0"):
        uqkernels.StreamingDecomposition(temperature=2).load_state_dict(before)
    with pytest.warns(uqkernels.UsageWarning, match="only one class.*pass sigmoid=True"):
        streamed(logits(1, 2, 1, 4, 4), dim=1)
    stream.reset()
    with pytest.raises(RuntimeError, match="there is no member yet"):
        stream.compute()
    stream.update(logits(7))
    assert stream.compute(return_probs=False).probs is None
