"""The two losses of edl-pytorch, which need not be installed."""

from collections.abc import Sequence

from torch import Tensor

from ..ops.dirichlet import evidential_loss
from ..ops.regression import evidential_regression_loss
from ._regression import broadcast_with_target

__all__ = ["evidential_classification", "evidential_regression"]


def evidential_classification(alpha: Tensor, y: Tensor, lamb: Tensor | float = 1.0) -> Tensor:
    """The mean expected squared error under Dir(alpha), plus `lamb` times the KL of the wrong evidence.

        S = Σ α        p = α / S        e = one_hot(y)
        loss = ‖e − p‖² + Σ p (1 − p) / (S + 1) + lamb · KL[Dir(e + (1 − e) α) ‖ Dir(1)]

    Args:
        alpha: `[..., C]`, positive concentrations.
        y: `[...]`, class indices.
        lamb: the KL's weight, a number or a 0-d tensor.

    Returns:
        A 0-d tensor, the mean over the rows.

    Example:
        >>> import torch
        >>> from uqkernels.compat.edl_pytorch import evidential_classification
        >>> evidential_classification(torch.tensor([[3.0, 1.0]]), torch.tensor([0]))
        tensor(0.2000)
    """
    return evidential_loss(alpha, y, data_term="mse", kl_weight=lamb, activation="identity", prior=0.0)


def evidential_regression(dist_params: Sequence[Tensor], y: Tensor, lamb: Tensor | float = 1.0) -> Tensor:
    """The mean NLL of a normal-inverse-gamma, plus `lamb` times the evidence that an error had.

        loss = nll + lamb · |y − γ| (2ν + α)

    Args:
        dist_params: γ, ν, α and β, each `[...]`, as the library's `NormalInvGamma` returns them.
        y: `[...]`, the targets; they get no gradient.
        lamb: the penalty's weight, a number or a 0-d tensor.

    Returns:
        A 0-d tensor, the mean over the points.

    Example:
        >>> import torch
        >>> from uqkernels.compat.edl_pytorch import evidential_regression
        >>> evidential_regression(torch.ones(4, 3), torch.ones(3))  # ln 4
        tensor(1.3863)
    """
    gamma, nu, alpha, beta, y = broadcast_with_target(list(dist_params), "y", y)
    return evidential_regression_loss(gamma, nu, alpha, beta, y, reg_weight=lamb, activation="identity")
