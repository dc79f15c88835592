"""The divergences between two softmaxes."""

from torch import Tensor

from ...ops.common import Reduction
from ...ops.jsd import js_divergence, kl_divergence
from ...ops.top_k import TopK
from .base import _Loss


class JSDivergence(_Loss):
    """`uqkernels.js_divergence` as a module.

        p = softmax(p_logits / temperature)        q = softmax(q_logits / temperature)
        m = beta · p + (1 − beta) · q              loss = beta · KL(p ‖ m) + (1 − beta) · KL(q ‖ m)

    Args:
        beta: the weight of p, strictly between 0 and 1.
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.nn.JSDivergence()(torch.tensor([[30.0, 0.0]]), torch.tensor([[0.0, 30.0]]))  # ln 2
        tensor(0.6931)
    """

    def __init__(
        self,
        *,
        beta: float = 0.5,
        temperature: Tensor | float = 1.0,
        reduction: Reduction = "mean",
        dim: int = -1,
    ) -> None:
        super().__init__(beta=beta, temperature=temperature, reduction=reduction, dim=dim)

    def forward(
        self, p_logits: Tensor | TopK, q_logits: Tensor | TopK, *, mask: Tensor | None = None
    ) -> Tensor:
        """The divergence of a batch, in nats.

        Args:
            p_logits, q_logits: `[..., C]`, or one of them a `TopK`; both get gradients.
            mask: `[...]`, bool; true where a row is valid.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return js_divergence(p_logits, q_logits, mask=mask, **self._settings())


class KLDivergence(_Loss):
    """`uqkernels.kl_divergence` as a module.

        p = softmax(p_logits / temperature)        q = softmax(q_logits / temperature)
        loss = Σ p ln(p / q)

    Args:
        temperature: a positive number or a 0-d tensor, which gets no gradient.
        reduction: "mean" over the valid rows, "sum" or "none".
        dim: the class axis, shown last in the shapes of `forward`.

    Example:
        >>> import torch, uqkernels
        >>> uqkernels.nn.KLDivergence()(torch.tensor([[30.0, 0.0]]), torch.tensor([[0.0, 0.0]]))  # ln 2
        tensor(0.6931)
    """

    def __init__(
        self, *, temperature: Tensor | float = 1.0, reduction: Reduction = "mean", dim: int = -1
    ) -> None:
        super().__init__(temperature=temperature, reduction=reduction, dim=dim)

    def forward(
        self, p_logits: Tensor | TopK, q_logits: Tensor | TopK, *, mask: Tensor | None = None
    ) -> Tensor:
        """The divergence of a batch, in nats.

        Args:
            p_logits, q_logits: `[..., C]`, or one of them a `TopK`; both get gradients.
            mask: `[...]`, bool; true where a row is valid.

        Returns:
            A 0-d tensor, or `[...]` with `reduction="none"`.
        """
        return kl_divergence(p_logits, q_logits, mask=mask, **self._settings())
