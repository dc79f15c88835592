"""Three losses and two metrics of torch-uncertainty 0.13.

Each subclasses the original and replaces only its arithmetic. So the constructors and the metrics' states
are the library's own, and its training routine, which checks for its `DECLoss`, passes ours the epoch.
"""

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from .._extras import require
from ..ops.common import Reduction
from ..ops.dirichlet import evidential_loss
from ..ops.jsd import uncertainty_decomposition
from ..ops.regression import evidential_regression_loss
from ..runtime.checks import check_tensor
from ._regression import broadcast_with_target
from .torch import GaussianNLLLoss

require("torch_uncertainty", "torch-uncertainty lightning rich torchvision", __name__)

from torch_uncertainty import losses, metrics  # noqa: E402
from torch_uncertainty.utils.distributions import NormalInverseGamma  # noqa: E402

__all__ = ["BetaNLL", "DECLoss", "DERLoss", "Entropy", "MutualInformation"]


class DECLoss(losses.DECLoss):
    """The evidential loss. Unlike the original it also takes mixup's targets.

        α = relu(evidence) + 1        loss = data term + weight · KL[Dir(y + (1 − y) α) ‖ Dir(1)]

    Args:
        annealing_step: with it the weight is min(1, current_epoch / annealing_step).
        reg_weight: the weight otherwise; None means 0.
        loss_type: the data term, "log", "mse" or "digamma", as in `uqkernels.evidential_loss`.
        reduction: "mean", "sum", or "none" (also None).

    Example:
        >>> import torch
        >>> from uqkernels.compat.torch_uncertainty import DECLoss
        >>> DECLoss()(torch.tensor([[2.0, -1.0]]), torch.tensor([0]))  # ln(4/3)
        tensor(0.2877)
    """

    def forward(self, evidence: Tensor, targets: Tensor, current_epoch: int | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            evidence: `[B, C]`, before the ReLU.
            targets: `[B]`, class indices; or `[B, C]`, floating soft labels.
            current_epoch: needed with `annealing_step`.

        Returns:
            A 0-d tensor, or `[B, 1]` without a reduction.
        """
        check_tensor("evidence", evidence)
        if evidence.dim() != 2:
            raise ValueError(f"evidence must be [batch, classes], got shape {list(evidence.shape)}")
        reduction: Reduction = self.reduction or "none"
        loss = evidential_loss(
            evidence,
            targets,
            data_term=self.loss_type,
            kl_weight=self._kl_weight(current_epoch),
            activation="relu",
            reduction=reduction,
        )
        return loss.unsqueeze(1) if reduction == "none" else loss

    def _kl_weight(self, current_epoch: int | None) -> float:
        """As in the original, annealing ends at 1 whatever `reg_weight` is."""
        if self.annealing_step is None:
            return 0.0 if self.reg_weight is None else self.reg_weight
        if current_epoch is None:
            raise ValueError("current_epoch is needed, since annealing_step is set")
        return min(1.0, current_epoch / self.annealing_step)


class DERLoss(losses.DERLoss):
    """The loss of deep evidential regression. As in the original, the error is summed over axis 1.

        loss = nll + reg_weight · ‖targets − γ‖₁ (2ν + α)

    Two things differ from the original. An ignored point is left out, where there it makes the loss NaN.
    An `Independent` gives one loss a row, where there each row's NLL meets every row's penalty: their means
    are equal, but not their sums.

    Args:
        reg_weight: the penalty's weight.
        reduction: "mean", "sum", or "none" (also None).

    Example:
        >>> import torch
        >>> from torch_uncertainty.utils.distributions import NormalInverseGamma
        >>> from uqkernels.compat.torch_uncertainty import DERLoss
        >>> DERLoss(0.01)(NormalInverseGamma(*torch.ones(4, 3, 1)), torch.ones(3, 1))  # ln 4
        tensor(1.3863)
    """

    def forward(self, dist: Distribution, targets: Tensor, ignore_mask: Tensor | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            dist: a `NormalInverseGamma` of `[B, D, ...]`, or an `Independent` of one.
            targets: `[B, D, ...]`; they get no gradient.
            ignore_mask: of the shape of `dist.log_prob(targets)`, bool; true where a loss is left out.

        Returns:
            A 0-d tensor, or without a reduction the shape of `dist.log_prob(targets)`.
        """
        base = dist.base_dist if isinstance(dist, Independent) else dist
        if not isinstance(base, NormalInverseGamma):
            raise TypeError(f"dist must be a NormalInverseGamma or an Independent of one, got {type(base)}")
        parameters, events = [base.loc, base.lmbda, base.alpha, base.beta], len(dist.event_shape)
        gamma, nu, alpha, beta, targets = broadcast_with_target(parameters, "targets", targets)
        valid = None
        if ignore_mask is not None:
            valid = (~ignore_mask)[(..., *[None] * events)].expand(targets.shape)
        has_outputs = targets.dim() > 1 and targets.shape[1] > 1
        loss = evidential_regression_loss(
            gamma,
            nu,
            alpha,
            beta,
            targets,
            reg_weight=0.0 if has_outputs else self.reg_weight,
            activation="identity",
            mask=valid,
            reduction="none",
        )
        if has_outputs:
            error, evidence = targets.detach() - gamma, 2 * nu + alpha
            if valid is not None:
                error, evidence = torch.where(valid, error, 0.0), torch.where(valid, evidence, 0.0)
            loss = loss + self.reg_weight * error.abs().sum(1, keepdim=True) * evidence
        loss = loss.flatten(-events).sum(-1) if events else loss
        if self.der_reduction == "mean":
            if ignore_mask is None:
                return loss.mean()
            return loss.sum() / (~ignore_mask).expand(loss.shape).sum().clamp(min=1)
        return loss.sum() if self.der_reduction == "sum" else loss


class BetaNLL(losses.BetaNLL):
    """The Gaussian NLL, weighted by a power of the variance. Call it as `(mean, targets, variance)`.

        loss = (ln variance + (targets − mean)² / variance) / 2 · variance.detach() ** beta

    Args:
        beta: from 0, the plain NLL, to 1.
        reduction: "mean", "sum", or "none" (also None).

    Example:
        >>> import torch
        >>> from uqkernels.compat.torch_uncertainty import BetaNLL
        >>> BetaNLL()(torch.zeros(2), torch.tensor([1.0, 3.0]), torch.ones(2))
        tensor(2.5000)
    """

    def __init__(self, beta: float = 0.5, reduction: Reduction | None = "mean") -> None:
        super().__init__(beta, reduction)
        # Not the op's own `beta`: the original weighs by the variance before its clamp.
        self.nll_loss = GaussianNLLLoss(reduction="none")


class Entropy(metrics.Entropy):
    """The metric H(p) = −Σ p ln p, in nats; for several estimators, the mean of their entropies.

    Args:
        reduction: over the inputs: "mean", "sum", or "none" (also None).
        kwargs: those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> from uqkernels.compat.torch_uncertainty import Entropy
        >>> Entropy()(torch.tensor([[0.5, 0.5]]))
        tensor(0.6931)
    """

    def update(self, probs: Tensor) -> None:
        """Adds a batch.

        Args:
            probs: `[B, C]`, or `[B, N, C]` from N estimators.
        """
        alone = uncertainty_decomposition(probs.unsqueeze(-2), from_logits=False, member_dim=-2)
        _accumulate(self, alone.total.mean(1) if probs.dim() == 3 else alone.total)


class MutualInformation(metrics.MutualInformation):
    """The metric H(mean_n p_n) − mean_n H(p_n), in nats: the estimators' Jensen-Shannon divergence.

    Args:
        reduction: over the inputs: "mean", "sum", or "none" (also None).
        kwargs: those of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> from uqkernels.compat.torch_uncertainty import MutualInformation
        >>> MutualInformation()(torch.tensor([[[1.0, 0.0], [0.0, 1.0]]]))
        tensor(0.6931)
    """

    def update(self, probs: Tensor) -> None:
        """Adds a batch.

        Args:
            probs: `[B, N, C]`, from N estimators.
        """
        if probs.dim() != 3:
            raise ValueError(f"probs must be [batch, estimators, classes], got shape {list(probs.shape)}")
        _accumulate(self, uncertainty_decomposition(probs, from_logits=False, member_dim=1).epistemic)


def _accumulate(metric: Entropy | MutualInformation, scores: Tensor) -> None:
    if isinstance(metric.values, list):
        metric.values.append(scores)
    else:
        metric.values += scores.sum()
        metric.total += len(scores)
