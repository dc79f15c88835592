"""A schedule for the weight of the KL term."""

import torch
from torch import Tensor

from .._state import KeepsSettings
from ..runtime.checks import integer, number


class KLAnnealing(KeepsSettings):
    """A weight that rises linearly from 0 to `cap` over `steps` calls of `step`, and stays there.

        weight = cap · min(position / steps, 1)

    Give it to a loss module as `kl_weight`, or call it for the weight as a 0-d tensor. Its `position` is a
    buffer, so a step recompiles nothing and a `state_dict` resumes it.

    Args:
        steps: the length of the rise, in batches or in epochs: whichever `step` follows.
        cap: the final weight. It has no default, since the customary 1 stalls training on many classes.
            Without a schedule the losses use 0.1 / C.

    Example:
        >>> import uqkernels
        >>> annealing = uqkernels.nn.KLAnnealing(steps=4, cap=0.1)
        >>> criterion = uqkernels.nn.EvidentialLoss(kl_weight=annealing)
        >>> annealing.step()
        >>> annealing()
        tensor(0.0250)
    """

    position: Tensor

    def __init__(self, steps: int, *, cap: float) -> None:
        super().__init__()
        self.steps = integer("steps", steps, least=1)
        self.cap = number("cap", cap, least=0)
        # An integer, so that `model.half()` leaves it exact.
        self.register_buffer("position", torch.tensor(0))

    def step(self) -> None:
        """Advances by one. Call it after the backward pass, as for a learning-rate scheduler."""
        self.position.add_(1)

    def seek(self, position: int) -> None:
        """Jumps to a position, for trainers that keep the count themselves.

        Args:
            position: the number of steps taken so far.
        """
        self.position.fill_(integer("position", position, least=0))

    def forward(self) -> Tensor:
        """The present weight.

        Returns:
            A 0-d float32 tensor.
        """
        return self.position.clamp(max=self.steps).float() * (self.cap / self.steps)

    def extra_repr(self) -> str:
        return f"steps={self.steps}, cap={self.cap}"
