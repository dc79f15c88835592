"""The declarations agree with the references and the public functions, and no generic layer names an op."""

import inspect
import re
from pathlib import Path
from typing import get_args, get_type_hints
from unittest import mock

import pytest
import torch

import uqkernels as uq
from tests.support.calls import CALLS, logits
from uqkernels.runtime import dispatch
from uqkernels.runtime.declaration import OPS, Axes

every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
CHOICES = [(op, option) for op in OPS.values() for option in op.options if len(option.choices) > 1]


@every_op
def test_the_reference_takes_the_operands_in_their_declared_order(op):
    parameters = inspect.signature(op.reference).parameters.values()
    assert [x.name for x in parameters if x.kind is not x.KEYWORD_ONLY] == [x.name for x in op.inputs]
    # Hard and soft labels share a reference, so it may have an option that only the other op declares.
    sharing = [
        other for other in OPS.values() if inspect.unwrap(other.reference) is inspect.unwrap(op.reference)
    ]
    for x in parameters:
        if x.kind is x.KEYWORD_ONLY:
            owners = [op] if x.default is x.empty else sharing
            assert x.name in {option.name for owner in owners for option in owner.options}


@every_op
def test_the_rules_that_the_runtime_relies_on(op):
    assert op.inputs[0].axes is Axes.ALL
    enabled = [x.enabled_by is not None for x in op.outputs]
    assert enabled == sorted(enabled)
    assert all(x.enabled_by is None for x in (*op.row_stats, *op.member_stats[:-1]))
    for names in (op.row_stat_names, op.member_stat_names):
        assert len(set(names)) == len(names)


@pytest.mark.parametrize("op", [op for op in OPS.values() if hasattr(uq, op.name)], ids=lambda op: op.name)
def test_a_type_checker_sees_the_declared_choices(op):
    hints = get_type_hints(getattr(uq, op.name))
    for option in op.options:
        if len(option.choices) > 1:
            assert get_args(hints[option.name]) == option.choices


@pytest.mark.parametrize(("op", "option"), CHOICES, ids=lambda x: x.name)
def test_no_choice_runs_as_another(backend, op, option):
    """A backend that missed a new choice would send it to the last branch of its list."""
    with mock.patch.object(dispatch, "launcher_for", wraps=dispatch.launcher_for) as launcher_for:
        CALLS[op.name](logits(4, 3, 5, device=backend.device))
    inputs, options = launcher_for.call_args.args[1:3]
    # A prior of 5 keeps "identity" positive, and two data terms take no gate.
    changed = {"prior": 5.0, "gate": None}
    inputs = tuple(changed.get(operand.name, x) for operand, x in zip(op.inputs, inputs, strict=True))
    inputs = (inputs[0].detach().requires_grad_(op.differentiable), *inputs[1:])
    results = set()
    for choice in option.choices:
        output = dispatch.run(
            op, inputs, tuple((op.named_options(options) | {option.name: choice}).values())
        )[-1]
        gradient = torch.autograd.grad(output.sum(), inputs[0])[0] if op.differentiable else output
        assert gradient.isfinite().all()
        results.add((output.shape, round(gradient.norm().item(), 4)))
    assert len(results) == len(option.choices)


def test_no_generic_layer_knows_an_ops_name():
    runtime = Path(dispatch.__file__).parent
    generic = {"target", "mask", "mean", "loss", "other", "total", "weights"}  # also words of plain prose
    operands = {x.name for op in OPS.values() for x in (*op.inputs, *op.outputs)} - generic
    quoted = re.compile(rf"""["']({"|".join([*OPS, *operands])})["']""")
    assert {
        path.name: quoted.findall(path.read_text())
        for path in runtime.rglob("*.py")
        if quoted.search(path.read_text())
    } == {}
