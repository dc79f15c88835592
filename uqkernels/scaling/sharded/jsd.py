"""The JSD and an ensemble's decomposition, over shards of the classes.

The members' mean needs their whole sums, so a first exchange finds those. Each shard then runs the kernel on
its own classes and one more, which holds all other shards' mass. That JSD exceeds the one between the two
groups alone by the shard's term in the chain rule

    JSD(p) = JSD(P) + Σ_s M_s JSD(p_s),    where the members of JSD(p_s) have the weights w P_s / M_s

A second exchange adds these terms up, and each member's KL to the mean, which the backward kernel needs.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...reference.rows import member_weights, mix
from ...reference.special import categorical_kl, safe_log
from .kernel import Kernel
from .shard import ClassShard, Columns, pick
from .softmax import at_most, chained_entropy, is_absent, log_masses, log_shares, with_spare_classes
from .sweeps import step

_SURELY_TOP = 0.985  # above this probability a class is its row's top class on every backend
_PERHAPS_TOP = 0.8  # and below this, on none
_FAR_LESS = 4.0  # in nats, for a member of little weight


def _kernel(sides: list[Tensor], beta: float | None, **arguments: Any) -> Kernel:
    if beta is None:
        return Kernel("uncertainty_decomposition", logits=sides[0], member_dim=-2, **arguments)
    return Kernel("js_divergence", p_logits=sides[0], q_logits=sides[1], beta=beta, **arguments)


def _left_out(kernel: Kernel, inv_sum: Tensor, beta: float | None) -> Tensor | float:
    """What a member's saved `baseline` holds besides its KL: `SplitLog::left_out` of csrc/ops/jsd.h."""
    is_skewed = beta is not None and np.float32(beta) != np.float32(1 - beta)
    return 0.0 if kernel.backend != "cpu" or is_skewed else (inv_sum[..., :1].double() / inv_sum).log()


def _members(logits: Tensor | None, p_logits: Tensor | None, q_logits: Tensor | None) -> list[Tensor]:
    """Each is `[..., k, C]`."""
    return [x if x is logits else x.unsqueeze(-2) for x in (logits, p_logits, q_logits) if x is not None]


@step
def _measure_members(
    temperature: Any,
    logits: Tensor | None = None,
    p_logits: Tensor | None = None,
    q_logits: Tensor | None = None,
) -> Columns:
    fills, found = {"row_max": -math.inf, "inv_sum": 1.0, "mean_exponent": 0.0, "entropy": 0.0}, []
    for members in _members(logits, p_logits, q_logits):
        outputs, stats = Kernel("entropy", logits=members, temperature=temperature).forward()
        absent = is_absent(members, stats["inv_sum"])
        found.append(
            {name: (outputs | stats)[name].masked_fill(absent, fill) for name, fill in fills.items()}
        )
    return {name: torch.cat([x[name] for x in found], -1) for name in fills}


@step
def _measure_beside_the_rest(
    origin: Tensor,
    rest_logits: Tensor,
    weights: Tensor,
    temperature: Any,
    beta: float | None,
    logits: Tensor | None = None,
    p_logits: Tensor | None = None,
    q_logits: Tensor | None = None,
) -> Columns:
    members = _members(logits, p_logits, q_logits)
    classes = members[0].shape[-1]
    block = with_spare_classes(torch.Size([*origin.shape, classes]), origin.device)
    parts = [x.tensor_split(len(members), -2) for x in (origin.float().unsqueeze(-1), block[..., :classes])]
    for x, offset, out in zip(members, *parts, strict=True):
        out.copy_(x).sub_(offset)
    block[..., classes : classes + 2] = rest_logits
    sides = [block] if beta is None else list(block.unbind(-2))
    kernel = _kernel(sides, beta, temperature=temperature, weights=weights.float())
    outputs, stats = kernel.forward()
    kl = stats["baseline"] - _left_out(kernel, stats["inv_sum"], beta)
    return stats | {"kl": kl, "divergence": outputs["epistemic" if beta is None else "loss"]}


@step
def _divergence_gradient(
    weights: Tensor,
    mask: Tensor | None,
    temperature: Any,
    beta: float | None,
    upstream: Columns,
    grads: Columns,
    kl: Tensor,
    logits: Tensor | None = None,
    p_logits: Tensor | None = None,
    q_logits: Tensor | None = None,
    **stats: Tensor,
) -> None:
    sides = [x for x in (logits, p_logits, q_logits) if x is not None]
    kernel = _kernel(sides, beta, temperature=temperature, weights=weights.float(), mask=mask)
    baseline = kl + _left_out(kernel, stats["inv_sum"], beta)
    kernel.backward(stats | {"weight": weights, "baseline": baseline}, upstream, grads)


def _log_ratio(p: Tensor, mean: Tensor) -> Tensor:
    return safe_log(p / torch.where(mean == 0, 1.0, mean))


def _rest_logits(log_rest: Tensor, log_mass: Tensor, weights: Tensor) -> Tensor:
    """`[..., K, 2]`: each member's mass in the other shards, in one of two classes and -inf in the other.

    A member with far less there than the mean takes the second. In the first its ln(p / m) would be large,
    and the rounding of that term would drown the gradient of its top class.
    """
    rest = (log_rest - log_mass.logsumexp(-1)).exp()
    is_apart = _log_ratio(rest, (weights * rest).sum(-1, keepdim=True)) < -_FAR_LESS * (1 - weights)
    return torch.stack(
        [log_rest.masked_fill(is_apart, -math.inf), log_rest.masked_fill(~is_apart, -math.inf)], -1
    )


def _exchange(
    shard: ClassShard, sides: dict[str, Any], weights: Tensor, temperature: Tensor | float, beta: float | None
) -> tuple[Tensor, Tensor, Columns]:
    """The JSD, the members' mean entropy (0 with a `beta`) and the whole rows' statistics."""
    members, is_own, shared = weights.shape[-1], shard.is_own(weights), {"temperature": temperature}
    names = "row_max inv_sum" + (" mean_exponent entropy" if beta is None else "")
    table = shard.gather(shard.measure(_measure_members, {x: members for x in names.split()}, sides, shared))  # noqa: C420
    origin = table["row_max"].amax(-1)
    log_mass = log_masses(table["row_max"], -table["inv_sum"].log(), temperature)
    log_share = log_shares(log_mass)
    share = log_share.exp()
    mean = mix(weights, share).unsqueeze(-2)

    rest_logits = _rest_logits(log_mass.masked_fill(is_own, -math.inf).logsumexp(-1), log_mass, weights)
    rest_logits = (rest_logits * temperature).float().double()  # as the kernel will see them
    own = shard.measure(
        _measure_beside_the_rest,
        {"divergence": 0, "kl": members, "top_centered": members, "row_max": members, "inv_sum": members},
        sides | {"origin": origin, "rest_logits": rest_logits, "weights": weights},
        shared | {"beta": beta},
        copies=True,
    )
    groups = torch.cat([log_mass[..., shard.index, None], rest_logits / temperature], -1).softmax(-1)
    group_mean = mix(weights, groups).unsqueeze(-2)
    log_ratio = _log_ratio(groups, group_mean)
    rest_term = (groups * log_ratio)[..., 1:].sum(-1)
    # Where the other shards are the top class, `top_centered` has the digits that the KL has lost.
    precise = groups[..., 0] * log_ratio[..., 1] - own["top_centered"]
    parts = shard.gather(
        {
            "divergence": own["divergence"] - (weights * categorical_kl(groups, group_mean)).sum(-1),
            "kl": torch.where(groups[..., 1] > _SURELY_TOP, precise, own["kl"] - rest_term),  # Σ p ln(p / m)
        }
    )

    divergence = (weights * categorical_kl(share, mean)).sum(-1) + parts["divergence"].sum(-1)
    divergence = divergence.clamp(min=0)
    # The backward kernel must find a top class in just those rows in which the forward kernel did.
    has_top = (own["row_max"] == 0) & (own["inv_sum"] > _PERHAPS_TOP)
    stats = {
        "row_max": origin,
        "inv_sum": torch.where(has_top, own["inv_sum"], (-log_mass.logsumexp(-1)).exp()),
        "kl": parts["kl"].sum(-1),
        "top_centered": own["top_centered"] + rest_term - parts["kl"].masked_fill(is_own, 0.0).sum(-1),
    }
    if beta is not None:
        return divergence, torch.zeros_like(divergence), stats
    bits = (table["row_max"] - origin.unsqueeze(-1)).nan_to_num(neginf=0.0) / (temperature * math.log(2))
    stats["mean_exponent"] = (share * (table["mean_exponent"] + bits)).sum(-1)
    return divergence, (weights * chained_entropy(log_share, table["entropy"], shard.classes)).sum(-1), stats


def js_divergence(
    shard: ClassShard, mask: Tensor | None, temperature: Any, beta: float, **arguments: Any
) -> list[Tensor]:
    sides = pick(arguments, "p_logits q_logits")
    one = torch.ones(sides["p_logits"].shape[:-1], dtype=torch.float64, device=sides["p_logits"].device)
    weights = torch.stack([one * beta, one * (1 - beta)], -1)
    loss, _, stats = _exchange(shard, sides, weights, temperature, beta)
    values = {"loss": loss if mask is None else loss.masked_fill(~mask, 0.0)}
    rows, shared = (
        sides | stats | {"weights": weights, "mask": mask},
        {"temperature": temperature, "beta": beta},
    )
    return [shard.link(_divergence_gradient, values, rows, shared)["loss"]]


def uncertainty_decomposition(
    shard: ClassShard, logits: Any, weights: Tensor | None, temperature: Any, **_: Any
) -> list[Tensor]:
    stand_in = logits if isinstance(logits, Tensor) else logits._stand_in()
    members = torch.empty((), dtype=torch.float64, device=stand_in.device).expand(
        stand_in.movedim(0, -2).shape
    )
    weights = member_weights(None if weights is None else weights.movedim(0, -1).double(), members)
    sides = {"logits": logits.movedim(0, -2) if isinstance(logits, Tensor) else logits}
    epistemic, aleatoric, stats = _exchange(shard, sides, weights, temperature, None)
    rows, shared = (
        sides | stats | {"weights": weights, "mask": None},
        {"temperature": temperature, "beta": None},
    )
    linked = shard.link(_divergence_gradient, {"aleatoric": aleatoric, "epistemic": epistemic}, rows, shared)
    total = at_most(linked["aleatoric"] + linked["epistemic"], math.log(shard.classes))
    return [total, linked["aleatoric"], linked["epistemic"]]
