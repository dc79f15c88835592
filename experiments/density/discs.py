"""The scenes and the network of examples/segmentation.py, with a choice of the discs' colours."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uqkernels.nn import EvidentialHead, KLAnnealing

SIZE, STEPS, FEATURES = 32, 150, 12
RED, GREEN, BLUE = 1, 2, 3
COLOURS = torch.tensor([[0.4, 0.4, 0.3], [0.9, 0.2, 0.2], [0.2, 0.8, 0.2], [0.3, 0.3, 0.9]])


def scenes(count: int, discs: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Images [N, 3, H, W] and labels [N, H, W]: 0 for the ground, and k for the k-th of `discs`."""
    grid = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)).view(SIZE, SIZE, 2)
    labels = torch.zeros(count, SIZE, SIZE, dtype=torch.long)
    for disc in range(1, len(discs) + 1):
        centre, radius = 5 + (SIZE - 10) * torch.rand(count, 1, 1, 2), 4 + 3 * torch.rand(count, 1, 1)
        labels[(grid - centre).norm(dim=-1) < radius] = disc
    colours = COLOURS[[0, *discs]][labels].permute(0, 3, 1, 2)
    return colours + 0.2 * torch.randn(count, 3, SIZE, SIZE), labels


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, FEATURES, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(FEATURES, FEATURES, 3, padding=1),
        nn.ReLU(),
    )


def trained(discs: Sequence[int]) -> tuple[nn.Module, EvidentialHead]:
    backbone, head = network(), EvidentialHead(FEATURES, len(discs) + 1, dim=1)
    annealing = KLAnnealing(STEPS // 2, cap=0.1)
    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], 1e-2)
    for _ in range(STEPS):
        images, labels = scenes(8, discs)
        optimizer.zero_grad()
        head.loss(head(backbone(images)), labels, kl_weight=annealing()).backward()
        optimizer.step()
        annealing.step()
    return backbone.requires_grad_(False), head.requires_grad_(False)
