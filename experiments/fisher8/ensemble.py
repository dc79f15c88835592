"""Calibrated intervals of one Fisher8 network, and ensembles of five, on the UCI sets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.fisher8.stacked import Rows, Stack, train
from experiments.fisher8.uci import Split

MEMBERS = 5
CANDIDATES = (("sgd", 0.02), ("adam", 0.003), ("adam", 0.01))


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        torch.save(compute(), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path)


def fold(split: Split, index: int, folds: int) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A split's training rows without that fold, and the fold."""
    order = torch.randperm(len(split.train_y), generator=torch.Generator().manual_seed(0))
    size = len(order) // folds
    held, rest = order.roll(-index * size).tensor_split([size])
    return (split.train_x[rest], split.train_y[rest]), (split.train_x[held], split.train_y[held])


def train_singles(splits: list[Split], optimizer: str, lr: float) -> dict[str, Tensor]:
    """A network a split, for all its epochs, on four fifths of the training rows."""
    stack = Stack(len(splits), splits[0].train_x.shape[1])
    train(stack, Rows.of([fold(split, 0, 5)[0] for split in splits]), None, optimizer=optimizer, lr=lr)
    return stack.state_dict()


def train_ensembles(splits: list[Split], loss: str) -> tuple[dict[str, Tensor], Tensor]:
    """The weights of `MEMBERS` networks a split, and each split's choice among `CANDIDATES`.

    Member m stops early on the m-th tenth of the split's training rows, and trains on the rest. The first is
    trained with every candidate, and its validation NLL chooses the one that the others use.
    """
    inputs = splits[0].train_x.shape[1]
    ensembles = Stack(len(splits) * MEMBERS, inputs)

    def trained(networks: list[int], optimizer: str, lr: float) -> tuple[Stack, Tensor]:
        folds = [fold(splits[network // MEMBERS], network % MEMBERS, 10) for network in networks]
        training, validation = map(Rows.of, zip(*folds, strict=True))
        stack = Stack(len(networks), inputs)
        return stack, train(stack, training, validation, optimizer=optimizer, lr=lr, loss=loss)

    def keep(networks: Tensor, stack: Stack, chosen: Tensor | slice = slice(None)) -> None:
        for weight, source in zip(ensembles.parameters(), stack.parameters(), strict=True):
            weight.detach()[networks[chosen]] = source.detach()[chosen]

    networks = torch.arange(len(splits) * MEMBERS).view(-1, MEMBERS)
    firsts = [trained(networks[:, 0].tolist(), *candidate) for candidate in CANDIDATES]
    choices = torch.stack([nll for _, nll in firsts]).argmin(0)
    for choice in choices.unique().tolist():
        keep(networks[:, 0], firsts[choice][0], choices == choice)
        others = networks[choices == choice, 1:].flatten()
        keep(others, trained(others.tolist(), *CANDIDATES[choice])[0])
    return ensembles.state_dict(), choices
