"""Evidential segmentation: a class and its uncertainty for every pixel, saved to segmentation.png.

The scenes are drawn here: a red and a green disc on a noisy ground. The entropy finds the wrong pixels, along
the outlines. A blue disc, which training never showed, gets the most evidence of all, since the network
extrapolates. The density of the features takes that evidence away.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn

from uqkernels import metrics, plot
from uqkernels.nn import EvidentialHead, FeatureDensity, KLAnnealing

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
backbone = nn.Sequential(
    nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1), nn.ReLU()
)
model = nn.Sequential(backbone, head)
annealing = KLAnnealing(STEPS // 2, cap=0.1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(STEPS):
    images, labels = scenes(8, discs=2)
    optimizer.zero_grad()
    head.loss(model(images), labels, kl_weight=annealing()).backward()
    optimizer.step()
    annealing.step()

model.requires_grad_(False)
images, labels = scenes(64, discs=2)
features = backbone(images)
density = FeatureDensity(12, num_classes=3, dim=1)
density.fit([(features, labels, head.uncertainty(head(features)).strength)])


def predict(images):
    """The head's own scores, and those with the density. Their fields are [N, H, W]."""
    features = backbone(images)
    logits = head(features)
    alone = head.uncertainty(logits)
    return alone, head.uncertainty(logits, scale=density(features, alone.strength))


images, labels = scenes(32, discs=2)
odd_images, odd_labels = scenes(32, discs=3)
results, odd_results, blue = predict(images), predict(odd_images), odd_labels == BLUE
for name, result, odd in zip(("head alone", "with the density"), results, odd_results, strict=True):
    right, entropy = result.prediction == labels, result.entropy
    print(f"{name}: pixel accuracy {right.float().mean():.3f}")
    print(f"  AUROC of entropy on wrong pixels {metrics.auroc(entropy[~right], entropy[right]):.3f}")
    print(f"  AUROC of vacuity on blue pixels {metrics.auroc(odd.vacuity[blue], odd.vacuity[~blue]):.3f}")

figure, axes = plt.subplots(
    2, 5, figsize=(16, 6), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
for row, image, (alone, scaled) in zip(axes, (images[0], odd_images[0]), (results, odd_results), strict=True):
    row[0].imshow(image.permute(1, 2, 0).clamp(0, 1).numpy())
    row[1].imshow(COLOURS[scaled.prediction[0]].numpy())
    plot.uncertainty_map(image, alone.entropy[0], vmin=0, vmax=1.1, score_name="nats", ax=row[2])
    for ax, scores in zip(row[3:], (alone, scaled), strict=True):
        plot.uncertainty_map(image, scores.vacuity[0], log=True, vmin=1e-4, vmax=1, score_name="", ax=ax)
titles = "image", "prediction", "entropy, head alone", "vacuity, head alone", "vacuity, with the density"
for ax, title in zip(axes[0], titles, strict=True):
    ax.set_title(title)
figure.savefig("segmentation.png")
