"""The classification loss of edl-pytorch, which need not be installed."""

from torch import Tensor

from ..ops.dirichlet import evidential_loss

__all__ = ["evidential_classification"]


def evidential_classification(alpha: Tensor, y: Tensor, lamb: Tensor | float = 1.0) -> Tensor:
    """The mean expected squared error under Dir(alpha), plus `lamb` times the KL of the wrong evidence.

    Args:
        alpha: concentrations, with the classes last.
        y: class indices, shaped like `alpha` without the classes.
    """
    return evidential_loss(alpha, y, data_term="mse", kl_weight=lamb, activation="identity", prior=0.0)
