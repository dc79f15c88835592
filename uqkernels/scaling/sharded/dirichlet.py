"""The Dirichlet ops over shards of the classes.

The shards' strengths S_s follow a Dirichlet of their own, and are independent of the shares inside each:

    KL[Dir(α) ‖ Dir(β)] = KL[Dir(S) ‖ Dir(B)] + Σ KL[Dir(α_s) ‖ Dir(β_s)],    B_s = Σ β_s

So each op runs on this rank's classes, and once more with the shards for classes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ...reference import dirichlet as reference
from ...reference.rows import blank, blank_optional, nan_unless
from ...runtime import dispatch
from ...runtime.declaration import OPS
from .centering import differentiates_centered, measures_centered, summarize
from .kernel import IGNORED, Kernel, options_of, stat_names
from .shard import ClassShard, Columns, pick, scalars
from .softmax import at_most, chained_entropy, log_shares
from .sweeps import step

# With this `kl_weight` a loss is its KL term, to the last digit of a float32.
_ONLY_KL = 2.0**24
_AS_THEY_ARE = {"activation": "identity", "prior": 0.0, "clip": 30.0}  # the logits are the concentrations


def _run(name: str, **arguments: Any) -> list[Tensor]:
    """An op on a few groups of classes, through autograd."""
    inputs = tuple([arguments.get(x.name) for x in OPS[name].inputs])
    return [x.double() for x in dispatch.run(OPS[name], inputs, options_of(name, arguments))]


def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(-1, index.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def _put(x: Tensor, index: Tensor, values: Tensor) -> None:
    """As integers: to scatter half-precision floats, the CPU first makes a float32 copy of all of `x`."""
    bits = torch.int16 if x.element_size() == 2 else torch.int32
    x.view(bits).scatter_(-1, index.clamp(min=0).unsqueeze(-1), values.to(x.dtype).view(bits).unsqueeze(-1))


def _unsaved(arguments: dict[str, Any]) -> Columns:
    return {
        name.removeprefix("saved_"): arguments.pop(name)
        for name in list(arguments)
        if name.startswith("saved_")
    }


def _loss_kernel(logits: Tensor, pivot: Tensor, **arguments: Any) -> Kernel:
    return Kernel(
        "evidential_loss",
        **{"data_term": "log"} | arguments,
        logits=logits,
        target=pivot,
        kl_mask_target=True,
    )


@measures_centered
def _measure_rest(
    logits: Tensor, pivot: Tensor, gate: Tensor | None, kl_weight: Any, squares: bool, **evidence: Any
) -> Columns:
    """Sums over the classes other than the pivot: of α, of α · gate, and of the squares of that."""

    def run(**arguments: Any) -> tuple[Tensor, Tensor, Tensor, Columns]:
        outputs, stats = _loss_kernel(logits, pivot, **evidence, **arguments).forward()
        total = stats["inv_total"].double().reciprocal()
        rest = torch.where(total == 0, 0.0, -stats["target_grad_log_alpha"] * total)  # p_rest, for "log"
        return outputs["loss"].double(), total, rest, stats

    loss, _, rest, stats = run(kl_weight=_ONLY_KL if isinstance(kl_weight, Tensor) or kl_weight else 0.0)
    found = stats | {"kl": loss / _ONLY_KL, "rest": rest, "gated_rest": rest, "logit": _take(logits, pivot)}
    if gate is not None:
        found |= {"gated_rest": run(gate=gate, kl_weight=0.0)[2], "gate": _take(gate, pivot)}
    if squares:
        brier, total, *_ = run(gate=gate, kl_weight=0.0, data_term="brier")
        found["squares"] = torch.where(total == 0, 0.0, brier * total.square()) - found["gated_rest"].square()
    return found


@differentiates_centered
def _rest_gradient(
    logits: Tensor,
    pivot: Tensor,
    kl_weight: Any,
    squares: bool,
    upstream: Columns,
    grads: Columns,
    **arguments: Any,
) -> None:
    """Off its target, and with q = α · gate · inv_total, the kernel writes

        α ∂L/∂α = upstream · [q (linear + quadratic q) + kl_weight · α (h'(α) + kl_common_term)]

    With the right statistics that is the gradient of any function of the sums.
    """
    stats, grad_kl = _unsaved(arguments), upstream["kl"]
    weight = torch.zeros_like(grad_kl) + kl_weight
    factor = torch.where(weight == 0, 1.0, grad_kl / weight)
    inverse, total = torch.where(factor == 0, 0.0, 1 / factor), 1 / stats["inv_total"]
    stats["linear"] = upstream["gated_rest"] * total * inverse
    stats["kl_common_term"] = stats["kl_common_term"] + torch.where(
        grad_kl == 0, 0.0, upstream["rest"] / grad_kl
    )
    if squares:
        stats["quadratic"] = 2 * upstream["squares"] * total.square() * inverse
    _loss_kernel(logits, pivot, kl_weight=kl_weight, **arguments).backward(stats, {"loss": factor}, grads)
    for name, column in (("logits", "logit"), ("gate", "gate")):
        if name in grads:  # the kernel has left 0 there
            _put(grads[name], pivot, upstream[column])


def _kl_to_uniform(strengths: Tensor, sizes: list[int]) -> Tensor:
    """Between the Dirichlets of groups that have these strengths, and these numbers of classes."""
    other = torch.stack([strengths.new_ones((), dtype=torch.float32) * size for size in sizes])
    return _run("dirichlet_pair_kl", alpha=strengths.float(), other=other)[0]


def _concentration(logit: Tensor, scale: Tensor | None, prior: Any, activation: str, clip: float) -> Tensor:
    scale = None if scale is None else scale.double()
    return reference.concentration_of(logit, scale, logit.new_ones(()) * prior, activation, clip)


def _exchange_sums(
    shard: ClassShard,
    rows: dict[str, Any],
    shared: dict[str, Any],
    is_valid: Tensor,
    is_target: Tensor,
    *,
    masks_target: bool,
    center: bool,
) -> tuple[Columns, Tensor | None]:
    """The whole rows' α · gate at the `target`, its sum over the `rest` and their `squares`; and the KL.

    The kernel needs a label, so each shard has a pivot: the target if it holds that, or else its first class.
    The kernel sums over the other classes, and the pivot joins them here.
    """
    has_gate, has_squares = rows["gate"] is not None, shared["squares"]
    linked = "logit rest gated_rest kl" + " gate" * has_gate + " squares" * has_squares
    steps, saved = (_measure_rest, _rest_gradient), "inv_total kl_common_term"
    own = summarize(shard, steps, rows, shared, linked=linked, saved=saved, center=center)
    counts = is_valid & (shard.size > 0)
    own = {name: blank(counts, own[name]) for name in linked.split()}
    evidence = pick(shared, "prior activation clip")
    alpha = _concentration(own["logit"], blank_optional(counts, rows["scale"]), **evidence)
    gated = alpha * nan_unless(own["gate"] >= 0, own["gate"]) if has_gate else alpha

    stray = gated.masked_fill(is_target, 0.0)
    columns = {"target": gated.masked_fill(~is_target, 0.0), "rest": own["gated_rest"] + stray}
    if has_squares:
        columns["squares"] = own["squares"] + stray.square()
    has_kl = isinstance(shared["kl_weight"], Tensor) or shared["kl_weight"] != 0
    if has_kl:
        seen = alpha.masked_fill(is_target, 1.0) if masks_target else alpha
        columns |= {"strength": own["rest"] + seen, "kl": own["kl"]}
        if shard.size > 1:  # the kernel's KL has 1 in the pivot's place
            pivots = torch.stack([seen, torch.ones_like(seen)], -1)
            groups = torch.stack([pivots, own["rest"].unsqueeze(-1).expand_as(pivots)], -1)
            wanted, measured = _kl_to_uniform(groups, [1, shard.size - 1]).unbind(-1)
            columns["kl"] = own["kl"] + (wanted - measured)
    table = shard.gather(columns, torch.float64)
    sums = {name: x.sum(-1) for name, x in table.items()}
    if not has_kl:
        return sums, None
    kl = sums["kl"] + _kl_to_uniform(table["strength"], shard.sizes)
    return sums, kl - kl.detach().clamp(max=0)


def dirichlet_kl(shard: ClassShard, alpha: Tensor, **_: Any) -> list[Any]:
    pivot = torch.zeros(alpha.shape[:-1], dtype=torch.int64, device=alpha.device)
    rows = {"logits": alpha, "pivot": pivot, "scale": None, "gate": None}
    shared = _AS_THEY_ARE | {"kl_weight": 1.0, "squares": False}
    return [_exchange_sums(shard, rows, shared, pivot == 0, pivot != 0, masks_target=False, center=False)[1]]


def evidential_loss(
    shard: ClassShard,
    target: Tensor,
    class_weight: Tensor | None,
    data_term: str,
    kl_mask_target: bool,
    ignore_index: int,
    center: bool,
    **arguments: Any,
) -> list[Tensor]:
    is_valid, is_target = target != ignore_index, shard.holds(target)
    pivot = torch.where(is_target, target - shard.start, 0).masked_fill(~is_valid, IGNORED)
    rows = pick(arguments, "logits scale gate") | {"pivot": pivot}
    shared = pick(arguments, "prior activation clip kl_weight") | {"squares": data_term in ("brier", "mse")}
    sums, kl = _exchange_sums(
        shard, rows, shared, is_valid, is_target, masks_target=kl_mask_target, center=center
    )

    # The data term of two classes: the target, and all the others as one.
    pair = blank(is_valid, torch.stack([sums["target"], sums["rest"]], -1))
    groups = {"logits": pair.float().clamp(min=torch.finfo(torch.float32).tiny)}
    if rows["gate"] is not None:  # which may be 0
        groups = {"logits": torch.ones_like(groups["logits"]), "gate": pair.float()}
    options = {"data_term": data_term, "kl_weight": 0.0, "kl_mask_target": True}
    loss = _run("evidential_loss", target=torch.zeros_like(target), **groups, **options, **_AS_THEY_ARE)[0]
    if shared["squares"]:  # that has squared the others' sum, and not each of them
        total = pair.sum(-1)
        surplus = (pair[..., 1].square() - sums["squares"]) / total.square()
        loss = loss - (surplus if data_term == "brier" else surplus * total / (total + 1))
    if kl is not None:
        weight = kl.new_ones(()) * shared["kl_weight"]
        loss = loss + nan_unless(weight >= 0, weight) * kl.masked_fill(weight == 0, 0.0)
    if class_weight is not None:
        weight = class_weight[target.clamp(0, shard.classes - 1).unsqueeze(-1)].squeeze(-1).double()
        loss = loss * nan_unless((weight >= 0) | ~is_valid, weight)
    return [loss.masked_fill(~is_valid, 0.0)]


def _pair_kernel(alpha: Tensor, other: Tensor) -> Kernel:
    return Kernel("dirichlet_pair_kl", alpha=alpha.float(), other=other.float().expand_as(alpha))


@step
def _measure_pair(alpha: Tensor, other: Tensor) -> Columns:
    outputs, stats = _pair_kernel(alpha, other).forward()
    # In float64, since the KL between the strengths is the small difference of their large ratios.
    sums = {"alpha": alpha.sum(-1, dtype=torch.float64), "other": other.sum(-1, dtype=torch.float64)}
    return stats | outputs | sums


@step
def _pair_gradient(alpha: Tensor, other: Tensor, upstream: Columns, grads: Columns, **stats: Tensor) -> None:
    within = {name: torch.empty_like(alpha, dtype=torch.float32) for name in grads}
    _pair_kernel(alpha, other).backward(stats, upstream, within)
    for name, gradient in grads.items():
        gradient.copy_(within[name].add_(upstream[name].float().unsqueeze(-1)).sum_to_size(gradient.shape))


def dirichlet_pair_kl(shard: ClassShard, alpha: Any, other: Any, **_: Any) -> list[Tensor]:
    rows: dict[str, Any] = {"alpha": alpha}
    shared: dict[str, Any] = {}
    (rows if other.ndim == alpha.ndim else shared)["other"] = other
    saved = stat_names("dirichlet_pair_kl")
    own = shard.measure(_measure_pair, scalars(f"kl alpha other {saved}"), rows, shared, copies=True)
    linked = shard.link(
        _pair_gradient, pick(own, "kl alpha other"), rows | pick(own, saved), shared, copies=True
    )
    table = shard.gather(linked, torch.float64)
    return [reference.dirichlet_pair_kl(table["alpha"], table["other"])[0] + table["kl"].sum(-1)]


def _uncertainty_kernel(logits: Tensor, gate: Tensor | None, **evidence: Any) -> tuple[Kernel, Tensor | None]:
    """Also tells the rows whose gate is 0 throughout the shard. The kernel gets ones there."""
    is_shut = None
    if gate is not None:
        is_shut = (gate.amax(-1) == 0) & (gate.amin(-1) == 0)
        gate = gate.masked_fill(is_shut.unsqueeze(-1), 1.0)
    return Kernel("mixture_uncertainty", logits=logits, gate=gate, **evidence), is_shut


@measures_centered
def _measure_uncertainty(logits: Tensor, gate: Tensor | None, **evidence: Any) -> Columns:
    kernel, is_shut = _uncertainty_kernel(logits, gate, **evidence)
    outputs, stats = kernel.forward()
    found = stats | outputs | {"logit": _take(logits, outputs["prediction"])}
    if gate is not None and is_shut is not None:
        log_gated = outputs["strength"].double().log() - stats["inv_gated"].double().log()
        found |= {
            "log_gated": log_gated.masked_fill(is_shut, -math.inf),
            "gate": _take(gate, outputs["prediction"]),
        }
    return found


@differentiates_centered
def _uncertainty_gradient(logits: Tensor, upstream: Columns, grads: Columns, **arguments: Any) -> None:
    stats = _unsaved(arguments)
    if "log_gated" in upstream:
        # Its gradient is q. Lowering the saved entropy by x adds x (q − p) to the entropy's gradient, and
        # that of ln S is p.
        grad_mass, grad_entropy = upstream["log_gated"], upstream["entropy"].float()
        stats["entropy"] = stats["entropy"] - torch.where(grad_entropy == 0, 0.0, grad_mass / grad_entropy)
        upstream = upstream | {"strength": upstream["strength"] + grad_mass / stats["strength"]}
    _uncertainty_kernel(logits, **arguments)[0].backward(stats, upstream, grads)


def mixture_uncertainty(shard: ClassShard, center: bool, **arguments: Any) -> list[Tensor]:
    """Of one head. Each part of the entropy is the shards' own, plus its mean inside them."""
    rows, shared = pick(arguments, "logits scale gate"), pick(arguments, "prior activation clip")
    has_gate = rows["gate"] is not None
    linked = "aleatoric epistemic strength vacuity" + " entropy log_gated" * has_gate
    own = summarize(
        shard,
        (_measure_uncertainty, _uncertainty_gradient),
        rows,
        shared,
        linked=linked,
        saved=stat_names("mixture_uncertainty"),
        constant="prediction confidence logit" + " gate" * has_gate,
        center=center,
        copies=has_gate,
    )
    own["prediction"] = own["prediction"] + shard.start
    if has_gate:
        own["gated"] = (_concentration(own["logit"], rows["scale"], **shared) * own["gate"]).detach()
    table = shard.gather(
        pick(own, f"{linked} prediction confidence logit" + " gated" * has_gate), torch.float64
    )

    strength = table["strength"].sum(-1)
    share = table["strength"] / strength.unsqueeze(-1)
    between = _run("mixture_uncertainty", logits=table["strength"].float(), **_AS_THEY_ARE)
    aleatoric = between[4] + (share * table["aleatoric"]).sum(-1)
    epistemic = between[5] + (share * table["epistemic"]).sum(-1)
    vacuity = (share * table["vacuity"]).sum(-1)
    entropy = total = at_most(aleatoric + epistemic, math.log(shard.classes))

    # Of the shards' predictions the likeliest wins; of those that tie, the largest logit, and then the first.
    logit = table["logit"].detach().clamp(min=torch.finfo(torch.float64).min)
    if has_gate:
        log_share = log_shares(table["log_gated"])
        share, entropy = log_share.exp(), chained_entropy(log_share, table["entropy"], shard.classes)
        gated = table["gated"].detach()
        logit = logit.masked_fill(gated < gated.amax(-1, keepdim=True), -math.inf)
    winner, is_valid = logit.argmax(-1), ~entropy.isnan()
    prediction = _take(table["prediction"].detach(), winner).masked_fill(~is_valid, 0.0).long()
    confidence = _take(share * table["confidence"], winner).detach().clamp(max=1)
    scores = (confidence, entropy, total, aleatoric, epistemic, strength, vacuity)
    return [prediction, *[nan_unless(is_valid, x) for x in scores]]
