"""The pipelined kernels on the emulator: which calls get them, and their results."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import uqkernels as uq
from tests.cuda import emulator
from tests.cuda.exercise import PIPELINED
from tests.support import families
from tests.support.backends import EMULATED_CUDA, activated
from tests.support.calls import logits, outputs_and_gradient
from tests.support.cases import check
from tests.support.mistakes import extreme_inputs
from tests.support.strategies import Builder
from uqkernels.reference.dirichlet import centered

pytestmark = extreme_inputs

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Rows, members and classes. Between them: one step and many, a remainder of each length, and split rows.
SHAPES = {
    "aligned_rows": [((37,), 3, 8), ((9,), 2, 1000), ((2,), 5, 20_000), ((300,), 1, 64)],
    "unaligned_rows": [((9,), 3, 513), ((5,), 2, 519), ((3,), 7, 1031), ((1,), 2, 50_257)],
    "planes": [((2, 64), 3, 19), ((1, 32), 2, 3), ((1, 32), 2, 601), ((3, 96), 5, 8)],
}


def accesses(launched):
    return [emulator.schedule_of(call)["access"] for call in launched]


class Usual(Builder):
    """Draws one dtype, contiguous tensors, and none of the options that the pipelined kernels lack."""

    def __init__(self, data, access, members):
        rows, count, classes = data.draw(st.sampled_from(SHAPES[access]))
        super().__init__(data, EMULATED_CUDA, members=members, shape=(rows, count if members else 1, classes))
        self.dtype, self.access = self.pick(*DTYPES), access
        self.options["from_logits"] = True

    def evidence(self):
        center = self.chance(2)
        values = self.with_absent_classes(self.pattern("rc", -35, 35)) + (self.offset() if center else 0)
        values = self.add("logits", values, "rc", gradient="plain")
        self.options.update(prior=self.pick(1.0, 2**-10), clip=self.pick(30.0, 2.0), center=center)
        if center:
            self.avoid_kinks(centered(values))

    def gate(self):
        pass

    def silent(self, *outputs):
        return super().silent(*outputs) | {"probs"}

    def case(self, op, bounds, **fields):
        case = super().case(op, bounds, **fields)
        if op is not uq.uncertainty_decomposition:
            del case.options["from_logits"]
        rank = len(self.shape(self.axes))
        case.order = (0, *range(2, rank), 1) if self.access == "planes" else None
        return case


@pytest.mark.parametrize("access", SHAPES)
@pytest.mark.parametrize("name", PIPELINED)
@settings(max_examples=max(3, settings().max_examples // 3))
@given(data=st.data())
def test_drawn_cases(name, access, data):
    family = getattr(families, name)
    case = family(Usual(data, access, members=family in families.WITH_MEMBERS))
    with activated(EMULATED_CUDA) as launched:
        check(case, EMULATED_CUDA)
    if len({x.values.dtype for x in case.inputs.values() if x.axes in ("rc", "rkc")}) == 1:
        assert set(accesses(launched)) == {access}


@pytest.mark.parametrize(("classes", "access"), [(50_257, "unaligned_rows"), (1024, "aligned_rows")])
def test_a_centered_loss_is_a_usual_call(classes, access):
    z = (3 * logits(2, 1, classes) - 80).bfloat16()

    def call(z):
        return uq.evidential_loss(z[:, 0], torch.tensor([1, classes - 1]), center=True)

    with activated(EMULATED_CUDA) as launched:
        found = outputs_and_gradient(call, z)
    assert accesses(launched) == [access] * 2
    with uq.use_backend("reference"):
        torch.testing.assert_close(found, outputs_and_gradient(call, z), rtol=2**-7, atol=1e-8)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", PIPELINED)
def test_each_operand_may_be_misaligned_in_its_own_way(name, dtype):
    """As `logits[:, :-1]` and its gradient are."""
    for offset in range(1, 8):
        z = logits(2 * 3 * 3 * 531 + offset, dtype=dtype)[offset:].view(2, 3, 3, 531)[:, :-1]
        with activated(EMULATED_CUDA) as launched:
            found, wanted = (outputs_and_gradient(PIPELINED[name], x) for x in (z, z.contiguous()))
        assert set(accesses(launched)) == {"unaligned_rows"}
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda z, y: uq.evidential_loss(z[:, 0], y, activation="softplus"),
        lambda z, y: uq.evidential_loss(z[:, 0], y, gate=z[:, 1].sigmoid()),
        lambda z, y: uq.evidential_loss(z[:, 0], y, scale=z[:, 1, 0].exp()),
        lambda z, y: uq.js_divergence(z[:, 0], z[:, 1].bfloat16()),
        lambda z, y: uq.uncertainty_decomposition(z.exp(), from_logits=False, member_dim=1),
        lambda z, y: uq.uncertainty_decomposition(z.repeat(1, 20, 1), member_dim=1),
    ],
    ids=["softplus", "a gate", "a scale", "two dtypes", "probabilities", "many members"],
)
def test_other_calls_get_the_general_kernels(call):
    with activated(EMULATED_CUDA) as launched:
        call(logits(4, 2, 64), torch.arange(4))
    assert accesses(launched) in (["float4"], ["packed8"])
