"""What the adapters of evidential regression share."""

import torch
from torch import Tensor


def broadcast_with_target(parameters: list[Tensor], name: str, target: Tensor) -> list[Tensor]:
    """As the originals do, except that `[N]` beside `[N, 1]` does not pair every point with every target."""
    parameters = list(torch.broadcast_tensors(*parameters))
    together = list(torch.broadcast_tensors(*parameters, target))
    if together[0].numel() > max(parameters[0].numel(), target.numel()):
        raise ValueError(
            f"{name} has shape {list(target.shape)} and the parameters have {list(parameters[0].shape)}, "
            f"which would pair every prediction with every target; reshape {name} to match"
        )
    return together
