"""From a call on logits that are not stored to a `Job`. What an op needs follows from its declaration."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..runtime import dispatch, onnx
from ..runtime.backends.selection import requested
from ..runtime.declaration import Axes, Deferred, Inputs, Kind, Op, Options, is_sharded
from ..runtime.geometry import Geometry
from ..runtime.storage import check_storage
from ..runtime.torch_private import (
    dispatch_mode_count,
    forward_ad_is_active,
    functorch_is_active,
    jit_is_tracing,
)
from . import sharded  # noqa: F401 (it tells `dispatch` where DTensors go)
from .autograd import apply
from .chunks import ROW_FUNCTIONS, Job, common_dtype

FunctionT = TypeVar("FunctionT", bound=Callable[..., Sequence[Tensor]])


class ChunkedLogits(Deferred):
    """Logits that are made a chunk of rows at a time."""

    def _parts(self) -> Any:
        """A `Projection`, or a tuple of members."""
        raise NotImplementedError

    def materialize(self) -> Tensor:
        raise NotImplementedError

    def _run(self, op: Op, inputs: tuple, options: Options) -> Sequence[Tensor]:
        if (
            functorch_is_active() or forward_ad_is_active() or onnx.is_exporting()
        ):  # these must see through the call
            return dispatch.run(op, _materialized(inputs), options)
        stand_ins = tuple(
            [
                x._stand_in() if isinstance(x, ChunkedLogits) and operand.axes is Axes.ALL else x
                for operand, x in zip(op.inputs, inputs, strict=True)
            ]
        )
        dispatch.check_and_warn(op, stand_ins, options)
        geometry, named = Geometry.of(op, stand_ins, options), op.named_options(options)
        check_axes(op, inputs, named, len(geometry.shape))
        values, per_row = [], []
        for operand, x in zip(op.inputs, inputs, strict=True):
            axes = geometry.axes_given(operand, x) if isinstance(x, Tensor) else operand.axes
            if isinstance(x, Tensor):
                x = x if operand.kind is Kind.DIFFERENTIABLE else x.detach()
                if axes.has_rows and axes.has_members and geometry.member_axis is not None:
                    x = x.movedim(0, -2 if axes.has_classes else -1)
            elif axes is Axes.SCALAR and is_compiling():
                x = dispatch.as_tensor_on(stand_ins[0].device, x)
            values.append(x)
            per_row.append(axes.has_rows)
        named["dim"] = -1
        if geometry.member_axis is not None:
            named["member_dim"] = 1
        reduction = named.get("reduction", "none")
        denominator = valid_count(op, stand_ins, named) if reduction == "mean" else None
        outputs = _apply(op.name, values, per_row, tuple(named.values()), reduction != "none", denominator)
        declared = zip(op.enabled_outputs(options), outputs, strict=True)
        return [x if operand.kind is Kind.DIFFERENTIABLE else x.detach() for operand, x in declared]


class Members(ChunkedLogits):
    """Logits of one shape, as if they were stacked along a new first axis."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = members

    def _parts(self) -> tuple:
        return tuple([x._parts() if isinstance(x, ChunkedLogits) else x for x in self.members])

    def _stand_in(self) -> Tensor:
        first = self.members[0]
        number = torch.empty((), dtype=common_dtype(self.members), device=first.device)
        return number.expand(len(self.members), *first.shape)

    def materialize(self) -> Tensor:
        return torch.stack(_materialized(self.members))

    def _is_sharded(self) -> bool:
        return any(is_sharded(x) for x in self.members)


def stack_members(members: Sequence[Any], member_dim: int) -> Tensor | Members:
    """A list that was passed as `logits`."""
    if member_dim != 0:
        raise ValueError(f"member_dim must be 0 when logits is a list of members, got {member_dim}")
    if not members:
        raise ValueError("logits must hold at least one member")
    for index, x in enumerate(members):
        if not isinstance(x, (Tensor, ChunkedLogits)):
            raise TypeError(f"logits[{index}] must be a tensor or LinearLogits, got {type(x).__name__}")
        if isinstance(x, Tensor):
            check_storage(f"logits[{index}]", x)
    first = members[0]
    for index, x in enumerate(members):
        if (x.shape, x.device) != (first.shape, first.device):
            raise ValueError(
                f"logits[{index}] has shape {list(x.shape)} on {x.device}, "
                f"but logits[0] has shape {list(first.shape)} on {first.device}"
            )
    is_stored = all(isinstance(x, Tensor) and is_sharded(x) == is_sharded(first) for x in members)
    return torch.stack(list(members)) if is_stored else Members(members)


def row_function(function: FunctionT) -> FunctionT:
    """Lets `map_rows` run it. A compiled graph finds it by its name."""
    ROW_FUNCTIONS[function.__name__] = function
    return function


def map_rows(
    function: Callable[..., Sequence[Tensor]],
    row_inputs: tuple,
    shared_inputs: tuple,
    options: Options,
    *,
    reduced: bool = False,
    denominator: Tensor | None = None,
) -> Sequence[Tensor]:
    """`function(*row_inputs, *shared_inputs, *options)`, a chunk of rows at a time.

    It serves PyTorch code around an op. The caller has checked the shapes. Each output has a row axis first,
    or is a sum over the rows if `reduced`; `denominator`, a count of rows, then divides it.
    """
    if functorch_is_active() or forward_ad_is_active() or onnx.is_exporting():
        outputs = function(*_materialized(row_inputs), *shared_inputs, *options)
        return outputs if denominator is None else [outputs[0] / denominator.clamp_min(1)]
    per_row = [True] * len(row_inputs) + [False] * len(shared_inputs)
    return _apply(function.__name__, [*row_inputs, *shared_inputs], per_row, options, reduced, denominator)


def check_classes_last(name: str, dim: int, rank: int) -> None:
    if dim not in (-1, rank - 1):
        raise ValueError(f"dim must be the last axis when {name} is LinearLogits, got dim={dim}")


def check_axes(op: Op, inputs: tuple, named: dict[str, Any], rank: int) -> None:
    for operand, x in zip(op.inputs, inputs, strict=True):
        if not isinstance(x, ChunkedLogits):
            continue
        if op.pointwise:
            raise TypeError(f"{operand.name} must be a tensor, got LinearLogits")
        check_classes_last(operand.name, named["dim"], rank)
        if named.get("member_dim") is not None and not isinstance(x, Members):
            raise TypeError(
                f"{operand.name} cannot be one LinearLogits with an axis of members; "
                "uncertainty_decomposition takes a list of them, with member_dim=0"
            )


def _materialized(values: Sequence[Any]) -> tuple:
    return tuple([x.materialize() if isinstance(x, ChunkedLogits) else x for x in values])


def _apply(
    name: str, inputs: list, per_row: list[bool], options: Options, reduced: bool, denominator: Tensor | None
) -> list[Tensor]:
    parts = tuple([x._parts() if isinstance(x, ChunkedLogits) else x for x in inputs])
    compiling = is_compiling()
    job = Job(name, parts, tuple(per_row), options, reduced, denominator, requested(compiling))
    traced = (
        compiling or dispatch_mode_count() or jit_is_tracing() or job.projections[0].device.type == "meta"
    )
    return apply(job, bool(traced))


def valid_count(op: Op, inputs: Inputs, named: dict[str, Any]) -> Tensor:
    """What a mean divides by: the valid rows, each with its label's class weight if there are any."""
    given = [(operand, x) for operand, x in zip(op.inputs, inputs, strict=True) if isinstance(x, Tensor)]
    logits = given[0][1]
    weights = [x.detach().double() for operand, x in given if operand.axes is Axes.CLASS]
    for operand, x in given:
        if operand.kind is Kind.MASK:
            return count_rows(logits, x)
        if operand.kind is Kind.LABEL and x.is_floating_point():
            mass = x.detach().sum(-1)
            row_weight = (x.detach() @ weights[0].to(x.dtype)).double() / mass if weights else 1
            return torch.where(mass != 0, row_weight, 0).sum()
        if operand.kind is Kind.LABEL:
            row_weight = weights[0][x.long().clamp(0, logits.shape[-1] - 1)] if weights else 1
            return torch.where(x.long() != named["ignore_index"], row_weight, 0).sum()
    return count_rows(logits, None)


def count_rows(logits: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        return mask.sum()
    return torch.ones((), dtype=torch.int64, device=logits.device) * logits[..., 0].numel()
