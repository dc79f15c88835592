"""The terms of GEM's loss, each with its weight."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.common import Reduction
from ...ops.dirichlet import evidential_loss
from ...ops.mixture import fisher_proxy, mixture_loss
from ..base import IGNORE_INDEX, row_mean
from .readout import Readout, evidence
from .settings import Settings, Variant

_ENERGY_CLIP = 50.0


@dataclass(frozen=True)
class Rows:
    """A batch's N labels, and what its rows and the M outliers after them weigh in a mean."""

    target: Tensor  # [N], with IGNORE_INDEX
    by_class: Tensor | None  # [N], for the terms that use labels; None leaves their mean to the op
    counted: Tensor | None  # [N], for the other terms; None counts every row
    outliers: Tensor  # [M]

    def weights_by_part(self) -> dict[str, Tensor]:
        """Of the parts that are not means over the counted rows."""
        labelled = self.target != IGNORE_INDEX if self.by_class is None else self.by_class
        return {
            **dict.fromkeys(("evidential", "heads"), labelled),
            **dict.fromkeys(("outlier_energy", "outlier_entropy"), self.outliers),
        }


def loss_parts(
    settings: Settings, variant: Variant, training: bool, everything: Readout, rows: Rows
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The terms that add up to the loss, and the figures that are only for watching."""
    batch = everything.first(rows.target.shape[0])
    weights = usage = batch.routing.softmax(1)
    terms = {}
    if variant == "fi":
        labels = rows.target if settings.fisher_labels == "true" else None
        fisher = fisher_proxy(batch.logits, labels, member_dim=1)
        if training:
            share = fisher / fisher.sum(1, keepdim=True).clamp_min(1e-30)
            weights = (batch.routing + settings.fisher_weight * (1 - share)).softmax(1)
        terms["fisher"] = settings.fisher_weight * _mean((weights * fisher).sum(1), rows.counted)
        terms |= _energy_and_entropy_terms(settings, everything, weights, rows)
    terms["evidential"] = _evidential_term(settings, variant, batch, weights, rows)
    if settings.head_weight:
        terms["heads"] = settings.head_weight * _heads_nll(settings, batch, rows)
    if settings.balance_weight and (heads := usage.shape[1]) > 1:
        # KL[uniform ‖ w]. Left alone, the router picks one head, and the mixture is that head.
        imbalance = -_mean(batch.routing.float().log_softmax(1).mean(1) + math.log(heads), rows.counted)
        terms["balance"] = settings.balance_weight * imbalance

    clipped = (batch.logits.abs() > settings.clip).float().mean((1, 2))
    figures = {f"head_usage_{head}": mean for head, mean in enumerate(_mean(usage, rows.counted))}
    return terms, {"clipped": _mean(clipped, rows.counted), **figures}


def _mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Over the first axis; 0 if no row has any weight."""
    if weights is None:
        return row_mean(values)
    return (values.movedim(0, -1) * (weights / weights.sum().clamp_min(1e-30))).sum(-1)


def _evidential_term(
    settings: Settings, variant: Variant, batch: Readout, weights: Tensor, rows: Rows
) -> Tensor:
    options = {"gate": batch.gate, "kl_weight": settings.kl_weight, **evidence(settings, batch.rho)}
    options["reduction"] = "mean" if rows.by_class is None else "none"
    if variant == "core":
        loss = evidential_loss(
            batch.logits[:, 0], rows.target, data_term="brier", kl_mask_target=False, **options
        )
    else:
        loss = mixture_loss(batch.logits, weights, rows.target, member_dim=1, **options)
    return loss if rows.by_class is None else _mean(loss, rows.by_class)


def _heads_nll(settings: Settings, batch: Readout, rows: Rows) -> Tensor:
    """mean_k −ln p_k,y: every head learns every input, not only those routed to it."""
    rho = None if batch.rho is None else batch.rho[:, None].expand_as(batch.routing)
    targets = rows.target[:, None].expand_as(batch.routing)
    reduction: Reduction = "mean" if rows.by_class is None else "none"
    loss = evidential_loss(
        batch.logits, targets, kl_weight=0.0, reduction=reduction, **evidence(settings, rho)
    )
    return loss if rows.by_class is None else _mean(loss.mean(1), rows.by_class)


def _energy_and_entropy_terms(
    settings: Settings, everything: Readout, batch_weights: Tensor, rows: Rows
) -> dict[str, Tensor]:
    size = batch_weights.shape[0]
    weights = torch.cat([batch_weights, everything.routing[size:].softmax(1)])
    entropy = everything.scores(settings, weights).entropy
    energy = everything.energy.clamp(-_ENERGY_CLIP, _ENERGY_CLIP)
    shortfall = _mean(F.softplus(settings.energy_margin - energy[size:]), rows.outliers)
    return {
        "energy": settings.energy_weight * _mean(F.softplus(energy[:size]), rows.counted),
        "outlier_energy": settings.energy_weight * settings.outlier_energy_weight * shortfall,
        "entropy": settings.entropy_weight * _mean(entropy[:size], rows.counted),
        "outlier_entropy": -settings.outlier_entropy_weight * _mean(entropy[size:], rows.outliers),
    }
