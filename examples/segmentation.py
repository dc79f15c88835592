"""Evidential segmentation: a class and its uncertainty for every pixel, saved to segmentation.png.

The scenes are drawn here: a red and a green disc on a noisy ground. The uncertainty finds the wrong pixels,
along the outlines. It does not find a blue disc, which training never showed: the network extrapolates and
takes it for very sure ground. docs/scores.md says what to use against that.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn

from uqkernels import metrics, plot
from uqkernels.nn import EvidentialHead, KLAnnealing

SIZE, STEPS, BLUE = 32, 150, 3
COLOURS = torch.tensor([[0.4, 0.4, 0.3], [0.9, 0.2, 0.2], [0.2, 0.8, 0.2], [0.3, 0.3, 0.9]])


def scenes(count, discs):
    """Images [N, 3, H, W] and labels [N, H, W]: 0 for the ground, and k for the k-th disc."""
    grid = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE)).view(SIZE, SIZE, 2)
    labels = torch.zeros(count, SIZE, SIZE, dtype=torch.long)
    for disc in range(1, discs + 1):
        centre, radius = 5 + (SIZE - 10) * torch.rand(count, 1, 1, 2), 4 + 3 * torch.rand(count, 1, 1)
        labels[(grid - centre).norm(dim=-1) < radius] = disc
    return COLOURS[labels].permute(0, 3, 1, 2) + 0.2 * torch.randn(count, 3, SIZE, SIZE), labels


torch.manual_seed(0)
head = EvidentialHead(12, num_classes=3, dim=1)
model = nn.Sequential(
    nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1), nn.ReLU(), head
)
annealing = KLAnnealing(STEPS // 2, cap=0.1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(STEPS):
    images, labels = scenes(8, discs=2)
    optimizer.zero_grad()
    head.loss(model(images), labels, kl_weight=annealing()).backward()
    optimizer.step()
    annealing.step()

images, labels = scenes(32, discs=2)
odd_images, odd_labels = scenes(32, discs=3)
with torch.no_grad():
    result, odd = head.uncertainty(model(images)), head.uncertainty(model(odd_images))  # fields are [N, H, W]
wrong, blue = result.prediction != labels, odd_labels == BLUE
print(f"pixel accuracy {1 - wrong.float().mean():.3f}")
print(f"AUROC of entropy on wrong pixels {metrics.auroc(result.entropy[wrong], result.entropy[~wrong]):.3f}")
print(f"AUROC of vacuity on blue pixels {metrics.auroc(odd.vacuity[blue], odd.vacuity[~blue]):.3f}")

figure, axes = plt.subplots(
    2, 4, figsize=(13, 6), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
for row, image, scores in zip(axes, (images[0], odd_images[0]), (result, odd), strict=True):
    row[0].imshow(image.permute(1, 2, 0).clamp(0, 1).numpy())
    row[1].imshow(COLOURS[scores.prediction[0]].numpy())
    plot.uncertainty_map(image, scores.entropy[0], score_name="nats", ax=row[2])
    plot.uncertainty_map(image, scores.vacuity[0], log=True, score_name="", ax=row[3])
for ax, title in zip(axes[0], ("image", "prediction", "entropy", "vacuity"), strict=True):
    ax.set_title(title)
figure.savefig("segmentation.png")
