"""Problems on which to choose constants: training data alone, with some of its classes held back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.data import Batches, load_images, split_indices, take
from experiments.density import discs
from experiments.etn.tasks import Pair, Sentiment
from experiments.features import resnet18_features
from experiments.gem.models import CNN_FEATURES, small_cnn
from uqkernels import EvidentialUncertainty, dirichlet_uncertainty
from uqkernels.methods.etn.temperature import fit_temperature


@dataclass(frozen=True)
class Rows:
    features: Tensor
    logits: Tensor
    labels: Tensor  # -1 for a class that was held back


@dataclass(frozen=True)
class Problem:
    fitting: Rows
    scored: Rows
    uncertainty: Callable[..., EvidentialUncertainty]  # of logits, with the keywords of the op


def _frozen_classifier(fitting: tuple[Pair, Tensor], scored: tuple[Pair, Tensor]) -> Problem:
    """Its evidence is ETN's at the mode of the prior."""
    temperature = fit_temperature([(fitting[0][0], fitting[1])])
    rows = [Rows(hidden, logits / temperature, labels) for (logits, hidden), labels in (fitting, scored)]
    return Problem(*rows, partial(dirichlet_uncertainty, center=True, prior=0.01, clip=60.0))


def _seven_of_ten(x: Tensor, y: Tensor, backbone: nn.Module, width: int, epochs: int, rows: int) -> Problem:
    """A classifier learns 7 random classes. `rows` of them fit the density, and 2,000 of all 10 score it."""
    y = (torch.randperm(10) - 3).clamp_min(-1)[y]
    scored, rest = torch.randperm(len(y)).split([2000, len(y) - 2000])
    known = rest[y[rest] >= 0]
    head = nn.Linear(width, 7)
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()])
    for _ in range(epochs):
        for inputs, labels in Batches(x[known[rows:]], y[known[rows:]], batch_size=128, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(head(backbone(inputs)), labels).backward()
            optimizer.step()
    with torch.no_grad():
        hidden = [(backbone(x[part]), y[part]) for part in (known[:rows], scored)]
        return _frozen_classifier(*(((head(states), states), labels) for states, labels in hidden))


def cifar(data: Path, cache: Path, seed: int) -> Problem:
    return _seven_of_ten(*resnet18_features(data, "cifar10/train_10k", cache), nn.Identity(), 512, 30, 1400)


def mnist(data: Path, cache: Path, seed: int) -> Problem:
    images, labels = load_images(data, "mnist/train")
    return _seven_of_ten(images[:15_000], labels[:15_000], small_cnn(), CNN_FEATURES, 3, 500)


def segmentation(data: Path, cache: Path, seed: int) -> Problem:
    """The network sees the red disc or the green one, and the other is held back."""
    known, held_back = (discs.RED, discs.GREEN) if seed % 2 else (discs.GREEN, discs.RED)
    backbone, head = discs.trained([known])

    def rows(count: int, colours: list[int]) -> Rows:
        images, labels = discs.scenes(count, colours)
        features = backbone(images)
        flat = (x.movedim(1, -1).flatten(0, -2) for x in (features, head(features)))
        return Rows(*flat, labels.masked_fill(labels == 2, -1).flatten())

    return Problem(rows(32, [known]), rows(8, [known, held_back]), dirichlet_uncertainty)


def sst2(data: Path, cache: Path, seed: int) -> Problem:
    """Two classes leave none to hold back, so it only shows what a setting does to the NLL."""
    fitting = Sentiment(data, cache).outputs().fitting
    return _frozen_classifier(*(take(fitting, rows) for rows in split_indices(len(fitting[1]), 136, seed)))


PROBLEMS = {"cifar": cifar, "mnist": mnist, "segmentation": segmentation, "sst2": sst2}
