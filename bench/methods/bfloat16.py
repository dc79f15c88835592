"""Mixed precision for a part of a model."""

import torch
from torch import Tensor, nn


class InBfloat16(nn.Sequential):
    """Layers under autocast, channels last: several times faster where the processor has bfloat16."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x)
