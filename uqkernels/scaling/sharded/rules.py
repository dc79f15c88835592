"""Runs an op on `DTensor`s: by its chain rule if the classes are sharded, and otherwise on whole rows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...runtime import dispatch
from ...runtime.declaration import REDUCTION, Op, Options
from . import dirichlet, jsd, softmax
from .call import ShardedCall

#: Each takes the shard and the op's arguments by name, and returns the op's results for each row.
CHAIN_RULES: dict[str, Callable[..., list[Tensor]]] = {
    "entropy": softmax.entropy,
    "kl_divergence": softmax.kl_divergence,
    "js_divergence": jsd.js_divergence,
    "uncertainty_decomposition": jsd.uncertainty_decomposition,
    "dirichlet_kl": dirichlet.dirichlet_kl,
    "dirichlet_pair_kl": dirichlet.dirichlet_pair_kl,
    "evidential_loss": dirichlet.evidential_loss,
    "mixture_uncertainty": dirichlet.mixture_uncertainty,
}


def _has_chain_rule(op: Op, named: dict[str, Any]) -> bool:
    is_mixture = op.name == "mixture_uncertainty" and named["member_dim"] is not None
    return (
        op.name in CHAIN_RULES
        and not (is_mixture or named.get("return_probs"))
        and named.get("from_logits", True)
    )


def run(op: Op, inputs: tuple, options: Options) -> list[Tensor]:
    named = op.named_options(options)
    call = ShardedCall(op, inputs, options, has_chain_rule=_has_chain_rule(op, named))
    if call.shard is not None:
        return call.finish(CHAIN_RULES[op.name](call.shard, **call.shard.stored_if_small(call.arguments)))
    if named.get("reduction") == "mean" and REDUCTION not in op.options:  # it has no sum, and is never split
        return [call.replicated(dispatch.run(op, call.inputs(), call.options())[0])]
    summed = {"reduction": "sum"} if named.get("reduction") == "mean" else {}
    return call.finish(dispatch.run(op, call.inputs(), call.options(**summed)))
