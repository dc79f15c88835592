"""The scores of a softmax, as a language model needs them for each token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference import scores as reference
from ..runtime.checks import check_call, integer, scalar
from ..runtime.declaration import DIM, IGNORE_INDEX, Axes, Kind, Op, Operand, Stats, is_sharded
from ..runtime.dispatch import check_and_warn, run
from ..runtime.registration import register
from ..runtime.storage import check_storage
from ..scaling.chunked import check_classes_last, map_rows, row_function
from ..scaling.largest import largest
from ..scaling.linear_logits import LinearLogits
from .common import LOGITS, SOFTMAX_STATS, TEMPERATURE, per_row
from .gather import gather_beside
from .results import TokenScores

TOKEN_SCORES = register(
    Op(
        reference.token_scores,
        inputs=(LOGITS, TEMPERATURE, Operand("target", Axes.ROW, Kind.LABEL, optional=True)),
        outputs=(
            *per_row("log_prob", "entropy", "logsumexp"),
            Operand("varentropy", Axes.ROW, Kind.CONSTANT),
            Operand("mean_logit", Axes.ROW, Kind.CONSTANT),
            # logsumexp = row_max / temperature + log_sum, for callers that need the digits of both. The
            # first is a logit at or near the largest, and the second has the whole gradient.
            Operand("row_max", Axes.ROW, Kind.CONSTANT),
            Operand("log_sum", Axes.ROW),
        ),
        options=(DIM, IGNORE_INDEX),
        row_stats=(SOFTMAX_STATS, Stats("TargetStats", "target_logit p_rest")),
        light=True,
    )
)


def token_scores(
    logits: Tensor | LinearLogits,
    target: Tensor | None = None,
    *,
    top_k: int = 0,
    temperature: Tensor | float = 1.0,
    ignore_index: int = -100,
    dim: int = -1,
) -> TokenScores:
    """The log-probability, entropy and other scores of each row's softmax, from one read of the row.

        z = logits / temperature        p = softmax(z)

    A `DTensor` may be sharded along its rows, its classes or both.

    Args:
        logits: `[..., C]`, a tensor or `LinearLogits`. A logit of `-inf` has probability 0.
        target: the classes whose `log_prob` is wanted: `[...]` for one a row, or `[..., K]` for K of them.
        top_k: how many of the largest z to return, at most C. Finding them reads the row once more.
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        ignore_index: a row whose one id is this gives 0 in every field, and no gradient. Among K ids,
            this one gives a `log_prob` of 0.
        dim: the class axis, shown last in these shapes.

    Returns:
        A `TokenScores`.

    Example:
        >>> import torch, uqkernels
        >>> scores = uqkernels.token_scores(torch.tensor([[0.0, 3.0, 1.0]]), torch.tensor([2]), top_k=2)
        >>> scores.log_prob, scores.entropy, scores.top_ids
        (tensor([-2.1698]), tensor([0.5243]), tensor([[1, 2]]))
    """
    temperature = scalar("temperature", temperature, above=0)
    if type(logits) is not Tensor and is_sharded(logits):
        from . import sharded

        return sharded.token_scores(logits, target, top_k, temperature, ignore_index, dim)
    if isinstance(logits, LinearLogits):
        return _of_linear_logits(logits, target, top_k, temperature, ignore_index, dim)
    if isinstance(target, Tensor) and isinstance(logits, Tensor) and target.dim() == logits.dim():
        outputs, target = _with_several_ids(logits, temperature, target, dim, ignore_index), None
        log_prob: Tensor | None = outputs[0]
    else:
        outputs = run(TOKEN_SCORES, (logits, temperature, target), (dim, ignore_index))
        log_prob = None if target is None else outputs[0]
    entropy, logsumexp, varentropy, mean_logit = outputs[1:5]
    top_logits, top_ids = top_classes(logits, temperature, top_k, dim, entropy, target, ignore_index)
    return TokenScores(log_prob, entropy, logsumexp, varentropy, mean_logit, top_logits, top_ids)


def _of_linear_logits(
    logits: LinearLogits,
    target: Tensor | None,
    top_k: int,
    temperature: Tensor | float,
    ignore_index: int,
    dim: int,
) -> TokenScores:
    has_several_ids = isinstance(target, Tensor) and target.dim() == logits.ndim
    if integer("top_k", top_k, least=0) == 0 and not has_several_ids:
        outputs = run(TOKEN_SCORES, (logits, temperature, target), (dim, ignore_index))
    else:
        stand_in = logits._stand_in()
        check_and_warn(
            TOKEN_SCORES, (stand_in, temperature, None if has_several_ids else target), (dim, ignore_index)
        )
        check_classes_last("logits", dim, logits.ndim)
        if target is not None and has_several_ids:
            check_ids("target", target, "logits", stand_in, dim)
        outputs = map_rows(
            _scores_of_chunk, (logits, target), (constant(temperature),), (int(top_k), ignore_index)
        )
    log_prob, entropy, logsumexp, varentropy, mean_logit = outputs[:5]
    top_logits, top_ids = (outputs[5].detach(), outputs[6]) if top_k else (None, None)
    constants = varentropy.detach(), mean_logit.detach(), top_logits, top_ids
    return TokenScores(None if target is None else log_prob, entropy, logsumexp, *constants)


@row_function
def _scores_of_chunk(
    logits: Tensor, target: Tensor | None, temperature: Tensor | float, top_k: int, ignore_index: int
) -> list[Tensor]:
    x = token_scores(logits, target, top_k=top_k, temperature=temperature, ignore_index=ignore_index)
    log_prob = torch.zeros_like(x.entropy) if x.log_prob is None else x.log_prob
    outputs = log_prob, x.entropy, x.logsumexp, x.varentropy, x.mean_logit, x.top_logits, x.top_ids
    return [output for output in outputs if output is not None]


def check_ids(name: str, ids: Tensor, logits_name: str, logits: Tensor, dim: int) -> None:
    """Of several ids a row, which lie along the class axis of the logits."""
    if ids.is_floating_point() or ids.is_complex():
        raise TypeError(f"{name} must hold integer class indices, got {ids.dtype}")
    check_storage(name, ids)
    dim %= logits.dim()
    rows, own_rows = ([*x.shape[:dim], *x.shape[dim + 1 :]] for x in (logits, ids))
    if ids.dim() != logits.dim() or own_rows != rows or ids.shape[dim] == 0:
        wanted = ", ".join(map(str, [*rows[:dim], "K", *rows[dim:]]))
        raise ValueError(
            f"{name} must have shape [{wanted}], with K at least 1, to go with {logits_name} of shape "
            f"{list(logits.shape)}, got {list(ids.shape)}"
        )
    if ids.device != logits.device:
        raise ValueError(f"{name} is on {ids.device}, but {logits_name} is on {logits.device}")


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _with_several_ids(
    logits: Tensor, temperature: Tensor | float, target: Tensor, dim: int, ignore_index: int
) -> Sequence[Tensor]:
    """The kernel scores a row's most probable id. Each other's ln p is that one's plus a gap of logits.

    Neither part is positive, so nothing cancels, and a top class among the ids gets the kernel's gradient.
    """
    check_call(TOKEN_SCORES, (logits, temperature, None), (dim, ignore_index))
    check_ids("target", target, "logits", logits, dim)
    if logits.requires_grad and torch.is_grad_enabled():
        logits = widened(logits)  # the two parts' gradients cancel, and must meet before they are rounded
    target, classes = target.long(), logits.shape[dim]
    index, is_ignored = target.clamp(0, classes - 1), target == ignore_index
    picked, logits = gather_beside(logits, dim, index)
    picked = widened(picked)
    # An id out of range comes first, so that the kernel deals with it as with any other.
    rank = picked.detach().masked_fill(index != target, math.inf).masked_fill(is_ignored, -math.inf)
    place = rank.argmax(dim, keepdim=True)
    best = target.gather(dim, place)
    is_best = target == best
    best = best.masked_fill(best == ignore_index, int(ignore_index == 0 and classes > 1))
    log_prob, *others = run(TOKEN_SCORES, (logits, temperature, best.squeeze(dim)), (dim, ignore_index))

    is_absent = picked == -math.inf
    gap = (picked - picked.gather(dim, place)).masked_fill(is_best | is_absent | is_ignored, 0.0)
    log_prob = log_prob.unsqueeze(dim) + gap / constant(temperature)
    log_prob = log_prob.masked_fill(is_absent & ~log_prob.isnan(), -math.inf)
    return [log_prob.masked_fill(is_ignored, 0.0), *others]


def constant(temperature: Tensor | float) -> Tensor | float:
    return temperature.detach() if isinstance(temperature, Tensor) else temperature


def top_classes(
    logits: Tensor,
    temperature: Tensor | float,
    top_k: int,
    dim: int,
    entropy: Tensor,
    target: Tensor | None,
    ignore_index: int,
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`top_logits` and `top_ids`. The `entropy` tells the invalid rows, and `target` the ignored ones."""
    if (top_k := integer("top_k", top_k, least=0)) == 0:
        return None, None
    check_top_k(top_k, logits.shape[dim])
    values, ids = (x.movedim(-1, dim) for x in largest(logits.detach().movedim(dim, -1), top_k))
    is_valid = None if target is None else target.long() != ignore_index
    return finish_top_classes(values, ids, temperature, dim, entropy, is_valid)


def check_top_k(top_k: int, classes: int) -> None:
    if top_k > classes:
        raise ValueError(f"top_k must be at most the {classes} classes of logits, got {top_k}")


def finish_top_classes(
    values: Tensor,
    ids: Tensor,
    temperature: Tensor | float,
    dim: int,
    entropy: Tensor,
    is_valid: Tensor | None,
) -> tuple[Tensor, Tensor]:
    is_blank = entropy.isnan().unsqueeze(dim)
    values = (widened(values) / constant(temperature)).masked_fill(is_blank, math.nan)
    if is_valid is not None:
        is_ignored = ~is_valid.unsqueeze(dim)
        values, is_blank = values.masked_fill(is_ignored, 0.0), is_blank | is_ignored
    return values, ids.masked_fill(is_blank, 0)
