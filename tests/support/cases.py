"""A call of an op with its error bounds, and the check of a backend against the float64 reference.

A case holds its tensors with rows first and classes last; `check` moves the axes and strides around.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import uqkernels
from tests.support.mistakes import allowing_extreme_inputs

CLASS_SUMS = ("prior", "scale", "member_scale", "weights")


@dataclass
class Input:
    """`axes` has "r" for all the row axes, "k" for members and "c" for classes."""

    values: torch.Tensor
    axes: str
    # Its gradient is checked after multiplying by this, which is the input itself where it is positive.
    sensitivity: torch.Tensor | float | None = None
    layout: str = "contiguous"


@dataclass
class Case:
    op: Callable
    inputs: dict[str, Input]
    options: dict
    # From the exact outputs: for each output, its axes and the error it may have.
    bounds: Callable[[dict], dict]
    gradient_floor: torch.Tensor | float = 0.0  # the absolute part of each row's bound
    # The gradient of `weights` is a difference of the heads' losses, so it keeps this share of their size.
    loss_rounding: float = 0.0
    # The gradients of the inputs in CLASS_SUMS add up a term for every class, and its rounding: this a row.
    class_sum_rounding: float = 0.0
    row_weight: torch.Tensor | float = 1.0  # in a mean
    order: tuple[int, ...] | None = None  # of the first input's axes, as the op sees them
    seed: int = 0
    silent: frozenset = field(default_factory=frozenset)  # outputs that send no gradient back

    def __repr__(self):
        inputs = {k: (list(x.values.shape), x.values.dtype, x.layout) for k, x in self.inputs.items()}
        return f"{self.op.__name__}({inputs}, {self.options}, order={self.order}, seed={self.seed})"

    @property
    def first(self):
        return next(iter(self.inputs.values()))

    @property
    def row_shape(self):
        return self.first.values.shape[: self.first.values.dim() - len(self.first.axes) + 1]


def laid_out(x, layout, generator):
    """The same values with other strides. What lies between them is NaN, or a huge label."""
    if layout == "contiguous" or x.dim() == 0:
        return x.contiguous().clone()
    if layout == "expanded":
        return x[:1].clone().expand(x.shape) if x.numel() and (x[:1] == x).all() else x.contiguous().clone()
    if layout == "permuted":
        order = torch.randperm(x.dim(), generator=generator).tolist()
        return x.permute(order).contiguous().clone().permute([order.index(i) for i in range(x.dim())])
    filler = math.nan if x.is_floating_point() else 111
    if layout == "offset":
        return x.new_full((x.numel() + 1,), filler)[1:].view(x.shape).copy_(x)
    step = {"sliced": 1, "stepped": 2}[layout]
    padded = x.new_full([*(size + 1 for size in x.shape[:-1]), x.shape[-1] * step + 8], filler)
    return padded[(*map(slice, x.shape[:-1]), slice(0, x.shape[-1] * step, step))].copy_(x)


def _permutation(case, axes):
    """Takes an operand from rows-first to the order in which the op sees it."""
    letters = "r" * len(case.row_shape) + case.first.axes[1:]
    own = [i for i, letter in enumerate(letters) if letter in axes]
    return [own.index(i) for i in case.order or range(len(letters)) if i in own]


def _restored(case, axes, x):
    order = _permutation(case, axes)
    return x.permute([order.index(i) for i in range(len(order))]).cpu()


def _named(result):
    if dataclasses.is_dataclass(result):
        return {name: value for name, value in vars(result).items() if value is not None}
    return {"value": result}


def _call(case, tensors, order=None, **overrides):
    order = order or range(case.first.values.dim())
    position = {axis: i for i, axis in enumerate(order)}
    axes = {"dim": position[len(order) - 1]}
    if "k" in case.first.axes:
        axes["member_dim"] = position[len(order) - 2] - len(order)
    return _named(case.op(**tensors, **{**case.options, **overrides}, **axes))


def assert_within(actual, exact, bound, what):
    assert actual.shape == exact.shape, what
    assert torch.equal(actual.isnan(), exact.isnan()), f"{what}: NaN in other places than the reference's"
    error = torch.where((actual == exact) | exact.isnan(), 0.0, (actual.double() - exact).abs())
    excess = torch.where(error == 0, 0.0, error / bound)
    if excess.numel() and not excess.max() <= 1:
        at = excess.argmax()
        pair = f"{actual.flatten()[at].item()!r} for {exact.flatten()[at].item()!r}"
        raise AssertionError(f"{what}: {excess.max():.3g} times the bound ({pair})")


def rounding_of(exact, dtype, backend):
    """What storing `exact` in `dtype` may add to each element's error."""
    info = torch.finfo(dtype)
    ulps = 1 if dtype == torch.bfloat16 and backend.truncates_bfloat16 else 0.5
    return 0 * exact if dtype == torch.float32 else ulps * info.eps * (exact.abs() + info.smallest_normal)


def _check_gradients(case, backend, actual, exact, floor):
    rows = len(case.row_shape)

    def squares(name, x):
        x = (x * case.inputs[name].sensitivity).square()
        return x.reshape(*x.shape[:rows], -1).sum(-1) if "r" in case.inputs[name].axes else x.sum()

    error, size, rounding = {}, {}, {}
    for name, x in exact.items():
        largest = torch.finfo(actual[name].dtype).max
        error[name] = squares(
            name, actual[name].double().clamp(-largest, largest) - x.clamp(-largest, largest)
        )
        if name in CLASS_SUMS:
            summed_rows = math.prod(case.row_shape) if name == "prior" else 1
            error[name] = (error[name].sqrt() - case.class_sum_rounding * summed_rows).clamp(min=0).square()
        size[name] = squares(name, x)
        rounding[name] = squares(name, rounding_of(x, actual[name].dtype, backend))
    per_row = [name for name in exact if "r" in case.inputs[name].axes]
    total_error, total_size, total_rounding = (
        sum(part[name] for name in per_row).sqrt() for part in (error, size, rounding)
    )
    bound = 1e-4 * total_size + floor
    assert_within(total_error, 0 * total_size, bound + total_rounding, f"gradient of {case}")
    for name in exact.keys() - per_row:
        if not total_size.isnan().any():
            # It is a sum over rows and classes, so its error may be the sum of theirs.
            limit = 1e-4 * size[name].sqrt() + bound.sum() + rounding[name].sqrt()
            assert_within(
                error[name].sqrt(), 0 * size[name], limit, f"gradient with respect to {name} of {case}"
            )


@allowing_extreme_inputs()
def check(case, backend):
    generator = torch.Generator().manual_seed(case.seed)
    exact_inputs, inputs = {}, {}
    for name, x in case.inputs.items():
        exact_inputs[name] = x.values.double() if x.values.is_floating_point() else x.values
        moved = x.values.permute(_permutation(case, x.axes)).to(backend.device)
        inputs[name] = laid_out(moved, x.layout, generator)
    variables = [name for name, x in case.inputs.items() if x.sensitivity is not None]
    for name in variables:
        exact_inputs[name].requires_grad_()
        inputs[name].requires_grad_()

    reduction = case.options.get("reduction", "none")
    with uqkernels.use_backend("reference"):
        exact = _call(case, exact_inputs)
        per_row = exact if reduction == "none" else _call(case, exact_inputs, reduction="none")
    bounds = case.bounds({name: x.detach() for name, x in per_row.items()})
    actual = _call(case, inputs, case.order)
    assert actual.keys() == exact.keys()

    divisor = (torch.ones(case.row_shape) * case.row_weight).sum().item() if reduction == "mean" else 1
    upstream = {}
    for name, value in exact.items():
        if name not in bounds:
            continue
        axes, bound = bounds[name]
        if reduction != "none":
            axes, bound = "", bound.sum() / (divisor or 1)
        assert actual[name].dtype == torch.float32
        assert_within(
            _restored(case, axes, actual[name].detach()), value.detach(), bound, f"{name} of {case}"
        )
        if name in ("aleatoric", "epistemic", "entropy", "total", "value"):
            assert not (actual[name] < 0).any()
        assert actual[name].requires_grad == value.requires_grad or not variables
        if value.requires_grad and name not in case.silent:
            gradient = (2 * torch.rand(value.shape, generator=generator) - 1) * divisor
            # The bounds are for outputs of order one, and these two are unbounded.
            scale = value.detach().clamp(min=1).nan_to_num(1) if name in ("strength", "vacuity") else 1
            upstream[name] = (axes, (gradient / scale).float())
    if upstream:
        exact_gradients = torch.autograd.grad(
            [exact[name] for name in upstream],
            [exact_inputs[name] for name in variables],
            [gradient.double() for _, gradient in upstream.values()],
        )
        gradients = torch.autograd.grad(
            [actual[name] for name in upstream],
            [inputs[name] for name in variables],
            [x.permute(_permutation(case, axes)).to(backend.device) for axes, x in upstream.values()],
        )
        found = {
            n: _restored(case, case.inputs[n].axes, x) for n, x in zip(variables, gradients, strict=True)
        }
        assert all(found[name].dtype == inputs[name].dtype for name in variables)
        floor = case.gradient_floor
        if case.loss_rounding and "weights" in variables:
            floor = floor + case.loss_rounding * per_row["value"].detach()
        _check_gradients(case, backend, found, dict(zip(variables, exact_gradients, strict=True)), floor)
    return {name: _restored(case, "r", x) for name, x in actual.items() if name not in bounds}, exact
