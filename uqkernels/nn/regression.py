"""Evidential regression as a loss module and as an output layer."""

from typing import Any

from torch import Tensor, nn

from .._state import KeepsSettings
from ..ops.common import Reduction, RegressionActivation
from ..ops.regression import evidential_regression_loss, evidential_regression_uncertainty
from ..ops.results import GaussianDecomposition
from ..runtime.checks import integer
from .heads import _along_dim
from .losses import _Loss


class EvidentialRegressionLoss(_Loss):
    """`uqkernels.evidential_regression_loss` as a module.

        loss = the NLL of a normal-inverse-gamma + reg_weight · |target − γ| (2ν + α)

    Args:
        reg_weight: a number of at least 0, or a 0-d tensor, which becomes a buffer.
        activation: "softplus" takes a network's raw outputs, and "identity" ν, α and β as they are.
        reduction: "mean" over the valid points, "sum" or "none".

    Example:
        >>> import torch, uqkernels
        >>> criterion = uqkernels.nn.EvidentialRegressionLoss(activation="identity")
        >>> criterion(*torch.ones(5, 3))  # ln 4
        tensor(1.3863)
    """

    def __init__(
        self,
        *,
        reg_weight: Tensor | float = 0.01,
        activation: RegressionActivation = "softplus",
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reg_weight=reg_weight, activation=activation, reduction=reduction)

    def forward(
        self,
        gamma: Tensor,
        nu: Tensor,
        alpha: Tensor,
        beta: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The loss of a batch.

        Args:
            gamma: `[...]`, the predicted means.
            nu, alpha, beta: `[...]`, the other parameters, before the activation.
            target: `[...]`; it gets no gradient.
            mask: `[...]`, bool; true where a point is valid.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return evidential_regression_loss(gamma, nu, alpha, beta, target, mask=mask, **self._settings())


class EvidentialRegressionHead(KeepsSettings):
    """A linear layer to the four raw parameters of a normal-inverse-gamma for each output.

    Args:
        in_features: F, the number of features.
        num_outputs: D, the number of targets.
        dim: the axis of the features, and then of the outputs: 1 for `[N, F, H, W]`. It is shown last.

    Example:
        >>> import torch, uqkernels
        >>> head = uqkernels.nn.EvidentialRegressionHead(16)
        >>> outputs = head(torch.randn(4, 16))
        >>> head.loss(*outputs, torch.randn(4, 1)).backward()
        >>> head.uncertainty(*outputs).epistemic.shape
        torch.Size([4, 1])
    """

    _UNCOMPARED = ("dim",)

    def __init__(self, in_features: int, num_outputs: int = 1, *, dim: int = -1) -> None:
        super().__init__()
        self.in_features = integer("in_features", in_features, least=1)
        self.num_outputs = integer("num_outputs", num_outputs, least=1)
        self.dim = dim
        self.linear = nn.Linear(self.in_features, 4 * self.num_outputs)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """γ, and ν, α and β before their softplus.

        Args:
            features: `[..., F]`.

        Returns:
            Four tensors of `[..., D]`.
        """
        outputs = _along_dim(self.linear, features, self.in_features, self.dim)
        gamma, nu, alpha, beta = outputs.split(self.num_outputs, self.dim)
        return gamma, nu, alpha, beta

    def loss(
        self,
        gamma: Tensor,
        nu: Tensor,
        alpha: Tensor,
        beta: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`uqkernels.evidential_regression_loss` of this head's outputs.

        Args:
            gamma, nu, alpha, beta: `[..., D]`, from this head.
            target: `[..., D]`; or `[...]`, if there is one output.
            mask: likewise, bool; true where a point is valid.
            options: the function's `reg_weight` and `reduction`.

        Returns:
            A 0-d tensor, or `[..., D]` with `reduction="none"`.
        """

        def with_output_axis(x: Any) -> Any:
            lacks_it = self.num_outputs == 1 and isinstance(x, Tensor) and x.dim() == gamma.dim() - 1
            return x.unsqueeze(self.dim) if lacks_it else x

        target, mask = with_output_axis(target), with_output_axis(mask)
        return evidential_regression_loss(
            gamma, nu, alpha, beta, target, activation="softplus", mask=mask, **options
        )

    def uncertainty(self, gamma: Tensor, nu: Tensor, alpha: Tensor, beta: Tensor) -> GaussianDecomposition:
        """`uqkernels.evidential_regression_uncertainty` of this head's outputs.

        Args:
            gamma, nu, alpha, beta: `[..., D]`, from this head.

        Returns:
            A `GaussianDecomposition`. Each field is `[..., D]`.
        """
        return evidential_regression_uncertainty(gamma, nu, alpha, beta)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
