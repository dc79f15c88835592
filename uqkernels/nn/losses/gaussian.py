"""The losses on a Gaussian's mean and variance."""

import copy
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...ops.common import Normalize, Reduction
from ...ops.fisher import fisher8_loss, gaussian_nll
from .base import _Loss


class GaussianNLL(_Loss):
    """`uqkernels.gaussian_nll` as a module. For torch's order of arguments, see `uqkernels.compat.torch`.

        loss = (log_var + (target − mean)² / exp(log_var)) / 2 · exp(beta · log_var.detach())

    Args:
        beta: the power of the detached variance that weighs each point; 0 is the plain NLL.
        full: adds the constant ln(2π) / 2 before weighing.
        reduction: "mean" over the valid points, "sum" or "none".

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.nn.GaussianNLL()(torch.zeros(2), torch.zeros(2), torch.tensor([1.0, 3.0]))
        tensor(2.5000)
    """

    def __init__(self, *, beta: float = 0.0, full: bool = False, reduction: Reduction = "mean") -> None:
        super().__init__(beta=beta, full=full, reduction=reduction)

    def forward(self, mean: Tensor, log_var: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            mean: `[...]`, the predicted means.
            log_var: `[...]`, the logarithms of the predicted variances.
            target: `[...]`; it gets no gradient.
            mask: `[...]`, bool; true where a point is valid.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return gaussian_nll(mean, log_var, target, mask=mask, **self._settings())


class Fisher8Loss(_Loss):
    """`uqkernels.fisher8_loss` as a module: the Gaussian NLL, with normalised natural gradients.

        loss = mean of (log_var + r² / exp(log_var)) / 2        r = target − mean
        grad_mean ∝ −r        grad_log_var ∝ 1 − r² / exp(log_var)

    Args:
        normalize: "batch" scales each natural gradient to unit norm over all points, "point" scales each
            point's pair to unit norm, and "none" leaves them.
        output_dim: with "batch", one norm for each index of this axis.
        full: adds the constant ln(2π) / 2.
        process_group: the norms then span its ranks. Copies of the module share it, and it cannot be pickled.

    Example:
        >>> import torch, uqkernels
        >>> mean = torch.zeros(2, requires_grad=True)
        >>> uqkernels.nn.Fisher8Loss()(mean, torch.zeros(2), torch.tensor([3.0, 4.0])).backward()
        >>> mean.grad
        tensor([-0.6000, -0.8000])
    """

    process_group: "dist.ProcessGroup | None"

    def __init__(
        self,
        *,
        normalize: Normalize = "batch",
        output_dim: int | None = None,
        full: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(normalize=normalize, output_dim=output_dim, full=full, process_group=process_group)

    def forward(self, mean: Tensor, log_var: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """The loss of a batch.

        Args:
            mean: `[...]`, the predicted means.
            log_var: `[...]`, the logarithms of the predicted variances.
            target: `[...]`; it gets no gradient.
            mask: `[...]`, bool; true where a point is valid.

        Returns:
            A 0-d tensor.
        """
        return fisher8_loss(mean, log_var, target, mask=mask, **self._settings())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fisher8Loss":
        memo[id(self.process_group)] = self.process_group
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not None:
            raise TypeError("a process_group cannot be pickled; save the state_dict, or set it to None first")
        return super().__getstate__()
