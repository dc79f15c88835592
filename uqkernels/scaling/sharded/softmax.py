"""A softmax whose classes are spread over shards: its scores, and the KL between two.

With P the shards' total probabilities and p_s the softmax inside shard s:

    ln p = ln P_s + ln p_s        H(p) = Σ P_s [H(p_s) − ln P_s]
    KL(p ‖ q) = KL(P ‖ Q) + Σ P_s KL(p_s ‖ q_s)
"""

import math
from typing import Any

import torch
from torch import Tensor

from ...reference import scores as reference
from ..largest import largest
from .kernel import IGNORED, Kernel, stat_names
from .shard import ClassShard, Columns, pick, scalars
from .sweeps import step

_ALIGNMENT = 16  # of a copy's rows, in float32 numbers
_COUNTED_PARTS = 16  # so that the count of a row's classes makes no temporary of its size


def log_masses(row_max: Tensor, log_sum: Tensor, temperature: Tensor | float) -> Tensor:
    """The shards' logsumexp, with the largest `row_max` as the origin. One that is all -inf has that too."""
    return (row_max - row_max.amax(-1, keepdim=True)) / temperature + log_sum


def log_shares(log_mass: Tensor) -> Tensor:
    """ln P. It and its gradient keep their digits where one shard has nearly all the mass."""
    return reference.log_softmax(log_mass, log_mass.new_ones(()))[0]


def chained_entropy(log_share: Tensor, entropies: Tensor, classes: int) -> Tensor:
    share, log_share = reference.split_absent(log_share)
    return at_most((share * (entropies - log_share)).sum(-1), math.log(classes))


def at_most(x: Tensor, limit: float) -> Tensor:
    """Takes off a rounding error above the limit without touching any derivative."""
    return x - (x.detach() - limit).clamp(min=0)


def is_absent(logits: Tensor, inv_sum: Tensor) -> Tensor:
    """Which rows are all -inf. To a kernel they are invalid, as are those that hold a NaN."""
    is_invalid = inv_sum.isnan()
    if logits.is_cpu and not is_invalid.any():
        return is_invalid
    return logits.amax(-1) == -math.inf


def with_spare_classes(shape: torch.Size, device: torch.device) -> Tensor:
    """Room for float32 logits of this shape. After them come classes of -inf, at least two."""
    classes = shape[-1]
    buffer = torch.empty(
        (*shape[:-1], classes + 2 + -(classes + 2) % _ALIGNMENT), dtype=torch.float32, device=device
    )
    buffer[..., classes:] = -math.inf
    return buffer


def _count_present(logits: Tensor) -> Tensor:
    classes = logits.shape[-1]
    if logits.is_cpu and (logits.amin(-1) > -math.inf).all():
        return logits.new_full(logits.shape[:-1], classes, dtype=torch.int32)
    parts = logits.split(-(-classes // _COUNTED_PARTS), -1)
    return torch.stack([(part != -math.inf).sum(-1, dtype=torch.int32) for part in parts]).sum(0)


def _without(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """A copy that lacks the classes `ids`, and their logits. Another shard's id is the number of classes."""
    rest = with_spare_classes(logits.shape, logits.device)
    rest[..., : logits.shape[-1]] = logits
    picked = rest.gather(-1, ids)
    return rest.scatter_(-1, ids, -math.inf), picked


@step
def _measure_scores(
    logits: Tensor, target: Tensor, ids: Tensor | None, temperature: Any, top_k: int, counts: bool
) -> Columns:
    found = {}
    if top_k:
        kept = min(top_k, logits.shape[-1])
        for name, x, fill in zip(
            ("top_logits", "top_ids"), largest(logits, kept), (-math.inf, 0), strict=True
        ):
            found[name] = torch.nn.functional.pad(x, (0, top_k - kept), value=fill)
    if ids is not None:
        logits, found["picked"] = _without(logits, ids)
    outputs, stats = Kernel("token_scores", logits=logits, temperature=temperature, target=target).forward()
    if counts:
        found["count"] = _count_present(logits)
    absent = found["count"] == 0 if counts else is_absent(logits, stats["inv_sum"])
    absent &= target != IGNORED
    for name, x in outputs.items():
        found[name] = x.masked_fill(absent, -math.inf if name in ("log_prob", "row_max") else 0.0)
    return found | {f"saved_{name}": x for name, x in stats.items()}


@step
def _scores_gradient(
    logits: Tensor,
    target: Tensor,
    ids: Tensor | None,
    temperature: Any,
    upstream: Columns,
    grads: Columns,
    **saved: Tensor,
) -> None:
    stats, grad_logits = {name.removeprefix("saved_"): x for name, x in saved.items()}, grads["logits"]
    if ids is not None:
        logits = _without(logits, ids)[0]
        grads = {"logits": torch.empty_like(logits)}
    Kernel("token_scores", logits=logits, temperature=temperature, target=target).backward(
        stats, upstream, grads
    )
    if ids is not None:
        grads["logits"].scatter_add_(-1, ids, upstream["picked"].float())
        grad_logits.copy_(grads["logits"][..., : grad_logits.shape[-1]])


class Softmax:
    """One exchange of the shards' scores. Each of the `ids`, if given, counts as a shard of its own.

    Attributes:
        log_share: ln P, first for the ids and then for the shards without them.
    """

    def __init__(
        self,
        shard: ClassShard,
        logits: Any,
        temperature: Tensor | float,
        *,
        is_valid: Tensor | None = None,
        target: Tensor | None = None,
        ids: Tensor | None = None,
        top_k: int = 0,
        counts: bool = False,
    ) -> None:
        """`ids` are distinct, or else out of range. Without `counts` there is no `mean_logit`."""
        self._shard, self._temperature, self._top_k = shard, temperature, top_k
        label = torch.zeros(logits.shape[:-1], dtype=torch.int64, device=logits.device)
        if target is not None:  # a shard that lacks the target scores its first class, to no effect
            label = torch.where(shard.holds(target), target - shard.start, 0)
        if is_valid is not None:
            label = label.masked_fill(~is_valid, IGNORED)
        linked, constant = scalars("log_sum entropy"), scalars("row_max")
        if target is not None:
            linked |= scalars("log_prob")
        if ids is not None:
            linked |= {"picked": ids.shape[-1]}
            ids = torch.where(shard.holds(ids), ids - shard.start, shard.size)
        if counts:
            constant |= scalars("varentropy mean_logit count")
        if top_k:
            constant |= {"top_logits": top_k, "top_ids": top_k}
        saved = {f"saved_{name}": 0 for name in stat_names("token_scores").split()}

        rows, shared = {"logits": logits, "target": label, "ids": ids}, {"temperature": temperature}
        own = shard.measure(
            _measure_scores,
            linked | constant | saved,
            rows,
            shared | {"top_k": top_k, "counts": counts},
            copies=ids is not None or top_k > 0,
        )
        rows["target"] = label.masked_fill((own["row_max"] == -math.inf), IGNORED)
        rows |= {name: own[name] for name in saved}
        values = {name: own[name] for name in linked}
        columns = shard.link(_scores_gradient, values, rows, shared, copies=ids is not None)
        columns |= {name: own[name] for name in constant}
        if target is not None:  # another shard's is above every log-probability
            columns["log_prob"] = columns["log_prob"].masked_fill(~shard.holds(target), 1.0)
        if top_k:
            columns["top_ids"] = columns["top_ids"] + shard.start  # float32 holds every id
        if ids is not None and is_valid is not None:
            columns["picked"] = columns["picked"].masked_fill(~is_valid.unsqueeze(-1), 0.0)
        self._table = table = shard.gather(columns)

        row_max, log_sum = table["row_max"], table["log_sum"]
        if ids is not None:
            picked = table.pop("picked").max(-1).values
            self._prepend(picked)
            row_max, log_sum = torch.cat([picked, row_max], -1), table["log_sum"]
        self._origin = row_max.detach().amax(-1, keepdim=True)
        self._log_mass = (row_max - self._origin) / temperature + log_sum
        self.log_share = log_shares(self._log_mass)

    def _prepend(self, picked: Tensor) -> None:
        """The scores of a shard that has one class."""
        picked, table = picked.detach(), self._table
        zero, count = torch.zeros_like(picked), (picked != -math.inf).double()
        mean = picked.masked_fill(picked == -math.inf, 0.0) / self._temperature
        for name, x in {
            "log_sum": zero,
            "entropy": zero,
            "varentropy": zero,
            "mean_logit": mean,
            "count": count,
        }.items():
            if name in table:
                table[name] = torch.cat([x, table[name]], -1)

    def log_prob(self) -> Tensor:
        within = self._table["log_prob"]
        log_prob = (self.log_share + within).masked_fill(within > 0, 0.0).sum(-1)
        return without_gradient_at_infinity(log_prob)

    def entropy(self) -> Tensor:
        return chained_entropy(self.log_share, self._table["entropy"], self._shard.classes)

    def logsumexp(self) -> Tensor:
        return self._origin.squeeze(-1) / self._temperature + self._log_mass.logsumexp(-1)

    def varentropy(self, entropy: Tensor) -> Tensor:
        """The mean of the shards' variances of −ln p, plus the variance of their means."""
        share, log_share = reference.split_absent(self.log_share.detach())
        spread = self._table["entropy"].detach() - log_share - entropy.detach().unsqueeze(-1)
        return (share * (self._table["varentropy"] + spread.square())).sum(-1).detach()

    def mean_logit(self) -> Tensor:
        count, nan_if_invalid = self._table["count"], 0.0 * self._log_mass.amax(-1)
        return ((count * self._table["mean_logit"]).sum(-1) / count.sum(-1) + nan_if_invalid).detach()

    def top_classes(self) -> tuple[Tensor, Tensor]:
        """The largest logits and their ids. Candidates that tie are in the order of their ids."""
        k = self._top_k
        values, ids = (
            torch.cat(
                [self._table[name][..., : min(k, size), s] for s, size in enumerate(self._shard.sizes)], -1
            )
            for name in ("top_logits", "top_ids")
        )
        values, order = values.detach().sort(dim=-1, descending=True, stable=True)
        return values[..., :k], ids.detach().gather(-1, order[..., :k]).nan_to_num(0.0).long()


def without_gradient_at_infinity(log_prob: Tensor) -> Tensor:
    return log_prob.masked_fill(log_prob == -math.inf, -math.inf)


def entropy(shard: ClassShard, logits: Any, temperature: Tensor | float, **_: Any) -> list[Tensor]:
    return [Softmax(shard, logits, temperature).entropy()]


@step
def _measure_kl(**arguments: Any) -> Columns:
    stats = Kernel("kl_divergence", **arguments).forward()[1]
    for side in "pq":
        absent = is_absent(arguments[f"{side}_logits"], stats[f"{side}_inv_sum"])
        fills = {
            f"{side}_max": -math.inf,
            f"{side}_inv_sum": 1,
            "log_sum_ratio": 0,
            "kl": 0,
            "top_centered": 0,
        }
        for name, fill in fills.items():
            stats[name].masked_fill_(absent, fill)
    return stats


@step
def _kl_gradient(
    p_logits: Tensor,
    q_logits: Tensor,
    mask: Tensor | None,
    temperature: Any,
    upstream: Columns,
    grads: Columns,
    **stats: Tensor,
) -> None:
    kernel = Kernel("kl_divergence", p_logits=p_logits, q_logits=q_logits, mask=mask, temperature=temperature)
    kernel.backward(stats, upstream, grads)


def kl_divergence(
    shard: ClassShard,
    p_logits: Any,
    q_logits: Any,
    mask: Tensor | None,
    temperature: Tensor | float,
    **_: Any,
) -> list[Tensor]:
    """The backward kernel gets the statistics of the whole row, and so writes its gradient at once."""
    rows, shared = {"p_logits": p_logits, "q_logits": q_logits}, {"temperature": temperature}
    stats = shard.measure(_measure_kl, scalars(stat_names("kl_divergence")), rows, shared)
    table = shard.gather(pick(stats, "p_max p_inv_sum q_max q_inv_sum kl"))
    p_mass, q_mass = (log_masses(table[f"{x}_max"], -table[f"{x}_inv_sum"].log(), temperature) for x in "pq")
    (p, log_p), (q, log_q) = (reference.split_absent(log_shares(x)) for x in (p_mass, q_mass))
    within, log_ratio, own = table["kl"], log_p - log_q, shard.index
    kl = reference.kl_divergence(p_mass, p.new_ones(()), q_mass, None)[0]
    kl = kl + torch.where(within == math.inf, math.inf, p * within).sum(-1)

    # The mean of ln(p / q) in this shard, less its mean over the row. Summed so, it does not cancel.
    means = log_ratio + within
    excess = (p * (means[..., own, None] - means)).sum(-1)
    stats |= {"kl": kl, "top_centered": stats["top_centered"] + excess}
    stats["log_sum_ratio"] = stats["log_sum_ratio"] - log_ratio[..., own]
    for side, share in (("p", p), ("q", q)):
        stats[f"{side}_max"] = stats[f"{side}_max"].nan_to_num(neginf=0.0)
        stats[f"{side}_inv_sum"] = stats[f"{side}_inv_sum"] * share[..., own]
    loss = kl if mask is None else kl.masked_fill(~mask, 0.0)
    return [shard.link(_kl_gradient, {"loss": loss}, rows | {"mask": mask} | stats, shared)["loss"]]
