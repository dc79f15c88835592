"""A distribution of which only K entries a row are known, and its reduction to K + 1 classes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check_tensor
from ..runtime.coercion import coerced
from ..runtime.declaration import OPS, Inputs, Op, Options, is_sharded
from ..runtime.dispatch import can_read, check_and_warn, run
from ..runtime.result import Result, register_result
from ..runtime.storage import check_storage
from ..scaling.chunked import check_classes_last, count_rows, map_rows, row_function
from ..scaling.linear_logits import LinearLogits
from .gather import gather_beside
from .scores import TOKEN_SCORES, check_ids, constant, widened

_MOST_MASS = 1.1  # rounding log-probabilities to bfloat16 adds less than this to a sum of 1


@register_result
@dataclass(frozen=True, eq=False)
class TopK(Result):
    """K known entries of each row's distribution, such as a stored teacher's.

    `kl_divergence` and `js_divergence` take it in place of either side's logits. All other classes then
    count as one, on both sides, with the remaining mass. Their `temperature` applies to the logits alone,
    so store the log-probabilities at that temperature.

    Attributes:
        log_probs: `[..., K]`, with K along the op's `dim`; normalised over all classes, not over these K.
        ids: their classes, of the same shape; distinct within a row.

    Example:
        >>> import torch, uqkernels
        >>> teacher = uqkernels.TopK(torch.tensor([[0.5, 0.25]]).log(), torch.tensor([[3, 0]]))
        >>> uqkernels.kl_divergence(teacher, torch.zeros(1, 4))
        tensor(0.1733)
    """

    log_probs: Tensor
    ids: Tensor


def divergence(
    op: Op,
    p: Tensor | LinearLogits | TopK,
    temperature: Tensor | float,
    q: Tensor | LinearLogits | TopK,
    mask: Tensor | None,
    options: Options,
) -> Tensor:
    """Runs an op of two sides, either of which may be a TopK. The first option is `dim`."""
    if isinstance(p, TopK):
        if isinstance(q, TopK):
            raise TypeError("p_logits and q_logits are both a TopK; one of them must be logits")
        (*_, mask), options = coerced(op, (q, temperature, q, mask), options)
        if is_sharded(q):
            return _of_sharded(op, p, q, True, temperature, mask, options)
        if isinstance(q, LinearLogits):
            return _of_linear_logits(op, p, q, True, temperature, mask, options)
        p, q = _grouped(op, "p_logits", p, "q_logits", q, temperature, mask, options)
        temperature = 1.0
    elif isinstance(q, TopK):
        (*_, mask), options = coerced(op, (p, temperature, p, mask), options)
        if is_sharded(p):
            return _of_sharded(op, q, p, False, temperature, mask, options)
        if isinstance(p, LinearLogits):
            return _of_linear_logits(op, q, p, False, temperature, mask, options)
        q, p = _grouped(op, "q_logits", q, "p_logits", p, temperature, mask, options)
        temperature = 1.0
    return run(op, (p, temperature, q, mask), options)[0]


def _of_sharded(*arguments: Any) -> Tensor:
    from . import sharded

    return sharded.divergence(*arguments)


def _of_linear_logits(
    op: Op,
    top: TopK,
    logits: LinearLogits,
    top_is_p: bool,
    temperature: Tensor | float,
    mask: Tensor | None,
    options: Options,
) -> Tensor:
    """The options run from `dim` to `reduction`."""
    name, logits_name = ("p_logits", "q_logits") if top_is_p else ("q_logits", "p_logits")
    stand_in, (dim, *others, reduction) = logits._stand_in(), options
    check_and_warn(op, (stand_in, temperature, stand_in, mask), options)
    check_classes_last(logits_name, dim, logits.ndim)
    checked_entries(name, top, logits_name, stand_in, mask, dim)
    return map_rows(
        _divergence_of_chunk,
        (logits, top.log_probs, top.ids, mask),
        (constant(temperature),),
        (op.name, top_is_p, -1, *others, "none" if reduction == "none" else "sum"),
        reduced=reduction != "none",
        denominator=count_rows(stand_in, mask) if reduction == "mean" else None,
    )[0]


@row_function
def _divergence_of_chunk(
    logits: Tensor,
    log_probs: Tensor,
    ids: Tensor,
    mask: Tensor | None,
    temperature: Tensor | float,
    op_name: str,
    top_is_p: bool,
    *options: Any,
) -> list[Tensor]:
    top, op = TopK(log_probs, ids), OPS[op_name]
    if top_is_p:
        return [divergence(op, top, temperature, logits, mask, options)]
    return [divergence(op, logits, temperature, top, mask, options)]


def _grouped(
    op: Op,
    name: str,
    top: TopK,
    logits_name: str,
    logits: Tensor,
    temperature: Tensor | float,
    mask: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """The logits of the two sides over the same K + 1 classes, the TopK's first."""
    check_tensor(logits_name, logits)
    inputs: Inputs = (logits, temperature, logits, mask)
    check_and_warn(op, inputs, options)
    dim = options[0]
    ids, log_probs = checked_entries(name, top, logits_name, logits, mask, dim)
    known = with_remaining_mass(log_probs, dim) if ids.shape[dim] < logits.shape[dim] else log_probs
    return known, group_logits(logits, ids, temperature, mask, dim)


def checked_entries(
    name: str, top: TopK, logits_name: str, logits: Tensor, mask: Tensor | None, dim: int
) -> tuple[Tensor, Tensor]:
    """Its ids, all in range, and its log-probabilities. A faulty row raises on the CPU, or else is NaN."""
    check_shapes(name, top, logits_name, logits, dim)
    return admitted_entries(name, top, logits.shape[dim], mask, dim, raises=True)


def check_shapes(name: str, top: TopK, logits_name: str, logits: Tensor, dim: int) -> None:
    check_tensor(f"{name}.log_probs", top.log_probs)
    check_storage(f"{name}.log_probs", top.log_probs)
    check_tensor(f"{name}.ids", top.ids)
    check_ids(f"{name}.ids", top.ids, logits_name, logits, dim)
    if not top.log_probs.is_floating_point():
        raise TypeError(f"{name}.log_probs must be floating, got {top.log_probs.dtype}")
    if top.log_probs.shape != top.ids.shape or top.log_probs.device != top.ids.device:
        raise ValueError(
            f"{name}.log_probs must have the shape and device of its ids, {list(top.ids.shape)} on "
            f"{top.ids.device}, got {list(top.log_probs.shape)} on {top.log_probs.device}"
        )


def admitted_entries(
    name: str, top: TopK, classes: int, mask: Tensor | None, dim: int, *, raises: bool
) -> tuple[Tensor, Tensor]:
    given, log_probs = top.ids.long(), widened(top.log_probs)
    ids = given.clamp(0, classes - 1)
    faults = {
        f"{name}.ids must be classes in [0, {classes})": (ids != given).any(dim),
        f"{name}.ids must be distinct within a row": (given.sort(dim).values.diff(dim=dim) == 0).any(dim),
        f"{name}.log_probs must be log-probabilities, but a row's probabilities sum to more than 1": (
            log_probs.detach().exp().sum(dim) > _MOST_MASS
        ),
    }
    for message, is_faulty in faults.items():
        if raises and can_read(is_faulty) and (is_faulty if mask is None else is_faulty & mask).any():
            raise ValueError(message)
        log_probs = log_probs + torch.where(is_faulty, math.nan, 0.0).to(log_probs.dtype).unsqueeze(dim)
    return ids, log_probs if mask is None else log_probs.masked_fill(~mask.unsqueeze(dim), -math.inf)


def with_remaining_mass(log_probs: Tensor, dim: int) -> Tensor:
    """Appends ln(1 − Σ p), or -inf if rounding has left nothing."""
    # The difference cancels, so it is taken in float64 where the device has that.
    precise = log_probs if log_probs.device.type == "mps" else log_probs.double()
    largest, place = precise.max(dim, keepdim=True)
    rest = -largest.expm1() - precise.exp().scatter(dim, place, 0.0).sum(dim, keepdim=True)
    is_empty = rest <= 0
    log_rest = rest.masked_fill(is_empty, 1.0).log().masked_fill(is_empty, -math.inf)
    return torch.cat([log_probs, log_rest.to(log_probs.dtype)], dim)


def group_logits(
    logits: Tensor, ids: Tensor, temperature: Tensor | float, mask: Tensor | None, dim: int
) -> Tensor:
    """Logits at a temperature of 1 for the K classes and, if there are others, for those as one.

    The others are summed apart: 1 minus the K probabilities would lose all of a small remainder.
    """
    divisor = constant(temperature)
    if ids.shape[dim] >= logits.shape[dim]:
        picked = widened(logits.gather(dim, ids))
        return (picked - picked.detach().amax(dim, keepdim=True)) / divisor
    # With -inf in their places, a row that has no other class would be an invalid one.
    lowest = torch.finfo(logits.dtype).min
    picked, others = gather_beside(logits, dim, ids, lowest)
    picked = widened(picked)
    target = None if mask is None else mask.long() - 1  # only to have the masked rows ignored
    outputs = run(TOKEN_SCORES, (others, temperature, target), (dim, -1))
    rest_max, log_sum = outputs[-2].unsqueeze(dim), outputs[-1].unsqueeze(dim)
    origin = torch.maximum(picked.detach().amax(dim, keepdim=True), rest_max)
    rest = ((rest_max - origin) / divisor + log_sum).masked_fill(rest_max == lowest, -math.inf)
    return torch.cat([(picked - origin) / divisor, rest], dim)
