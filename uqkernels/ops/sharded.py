"""`token_scores` and the divergences from a `TopK` on `DTensor`s, which need more than their ops."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import integer
from ..runtime.coercion import python_scalar
from ..runtime.declaration import Axes, Op, Options
from ..runtime.dispatch import run
from ..scaling.sharded.call import ShardedCall
from ..scaling.sharded.softmax import Softmax, without_gradient_at_infinity
from . import scores, top_k
from .results import TokenScores


def token_scores(
    logits: Any, target: Tensor | None, k: int, temperature: Tensor | float, ignore_index: int, dim: int
) -> TokenScores:
    dim, ignore_index = python_scalar(dim), python_scalar(ignore_index)
    has_several_ids = isinstance(target, Tensor) and target.dim() == logits.ndim
    inputs = (logits, temperature, None if has_several_ids else target)
    call = ShardedCall(scores.TOKEN_SCORES, inputs, (dim, ignore_index), has_chain_rule=True)
    scores.check_top_k(integer("top_k", k, least=0), logits.shape[dim])
    arguments: dict[str, Any] = call.arguments | {"top_k": int(k)}
    if target is not None and has_several_ids:
        scores.check_ids("target", target, "logits", call.stand_in, dim)
        arguments["target"] = call.labels("target", call.local(target, Axes.ROW_CLASS))
    if call.shard is None:
        local = scores.token_scores(**arguments)
    else:
        local = _chained_scores(call.shard, **call.shard.stored_if_small(arguments))
    fields: dict[str, Any] = {"log_prob": None}
    for name, x in local.items():
        has_ids = x.dim() == logits.ndim
        fields[name] = call.result(x, Axes.ROW_CLASS if has_ids else Axes.ROW, has_ids=has_ids)
    call.warn_of_bad_labels()
    return TokenScores(**fields)


def _chained_scores(
    shard: Any, logits: Any, target: Tensor | None, top_k: int, temperature: Any, ignore_index: int, dim: int
) -> TokenScores:
    is_valid = log_prob = None
    if target is not None and target.dim() == logits.ndim:
        # An id that is repeated is scored at its first place.
        ordered, places = target.contiguous().sort(dim=-1, stable=True)
        first = places.gather(-1, torch.searchsorted(ordered, target.contiguous()))
        is_scored = (first == torch.arange(target.shape[-1], device=target.device)) & (target != ignore_index)
        softmax = Softmax(
            shard, logits, temperature, ids=target.masked_fill(~is_scored, -1), top_k=top_k, counts=True
        )
        log_prob = without_gradient_at_infinity(softmax.log_share.gather(-1, first))
        log_prob = log_prob.masked_fill(target == ignore_index, 0.0)
    else:
        is_valid = None if target is None else target != ignore_index
        softmax = Softmax(
            shard, logits, temperature, is_valid=is_valid, target=target, top_k=top_k, counts=True
        )
        log_prob = None if target is None else softmax.log_prob()
    entropy = softmax.entropy()
    fields: list[Any] = [
        log_prob,
        entropy,
        softmax.logsumexp(),
        softmax.varentropy(entropy),
        softmax.mean_logit(),
    ]
    if is_valid is not None:
        fields = [x.masked_fill(~is_valid, 0.0) for x in fields]
    if top_k:
        values, ids = softmax.top_classes()
        fields += scores.finish_top_classes(values.float(), ids, temperature, -1, fields[1], is_valid)
    return TokenScores(*fields)


def divergence(
    op: Op,
    top: top_k.TopK,
    logits: Any,
    top_is_p: bool,
    temperature: Any,
    mask: Tensor | None,
    options: Options,
) -> Tensor:
    name, logits_name = ("p_logits", "q_logits") if top_is_p else ("q_logits", "p_logits")
    call = ShardedCall(op, (logits, temperature, logits, mask), options, has_chain_rule=True, skips=name)
    top_k.check_shapes(name, top, logits_name, call.stand_in, options[0])
    logits, temperature, mask = (call.arguments[key] for key in (logits_name, "temperature", "mask"))
    classes = call.stand_in.shape[options[0]]
    top = top_k.TopK(*[call.local(x, Axes.ROW_CLASS, is_shared=True) for x in (top.log_probs, top.ids)])
    ids, log_probs = top_k.admitted_entries(name, top, classes, mask, -1, raises=False)

    options = call.options(reduction="none" if call.arguments["reduction"] == "none" else "sum")
    if call.shard is None:
        # A faulty row is NaN by now, and gets ids that raise nothing.
        spare = torch.arange(ids.shape[-1], device=ids.device)
        sides = [
            top_k.TopK(log_probs, torch.where(log_probs.isnan().any(-1, keepdim=True), spare, ids)),
            logits,
        ]
        p, q = sides if top_is_p else sides[::-1]
        return call.finish([top_k.divergence(op, p, temperature, q, mask, options)])[0]

    logits = call.shard.stored_if_small({"logits": logits})["logits"]
    log_share = Softmax(call.shard, logits, temperature, is_valid=mask, ids=ids).log_share
    grouped, others = log_share.split([ids.shape[-1], len(call.shard.sizes)], -1)
    if ids.shape[-1] < classes:
        is_empty = others.amax(-1, keepdim=True) == -math.inf
        rest = others.masked_fill(is_empty, 0.0).logsumexp(-1, keepdim=True).masked_fill(is_empty, -math.inf)
        grouped, log_probs = torch.cat([grouped, rest], -1), top_k.with_remaining_mass(log_probs, -1)
    p, q = (log_probs, grouped.to(log_probs.dtype)) if top_is_p else (grouped.to(log_probs.dtype), log_probs)
    return call.finish(run(op, (p, 1.0, q, mask), options))[0]
