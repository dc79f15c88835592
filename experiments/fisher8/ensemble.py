"""Calibrated intervals of one Fisher8 network, and ensembles of five, on the UCI sets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.fisher8.stacked import Rows, Stack, train
from experiments.fisher8.uci import Split, score
from uqkernels import GaussianDecomposition, gaussian_decomposition, metrics
from uqkernels.methods import Fisher8

LEVEL = 0.9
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


def calibration(splits: list[Split], optimizer: str, lr: float, cache: Path) -> list[dict[str, float]]:
    """Each split's test coverage, before and after `calibrate` on the fifth that was held out."""
    stack, results = Stack(len(splits), splits[0].train_x.shape[1]), []
    stack.load_state_dict(cached(cache, lambda: train_singles(splits, optimizer, lr)))
    for index, split in enumerate(splits):
        training, held_out = fold(split, 0, 5)
        model = stack.network(index, *training)
        before = model.predict(split.test_x, level=LEVEL)
        model.calibrate([held_out])
        after = model.predict(split.test_x, level=LEVEL)
        gaussian, calibrated = (
            100 * float(((x.lower <= split.test_y) & (split.test_y <= x.upper)).double().mean())
            for x in (before, after)
        )
        widening = float((after.upper - after.lower).sum() / (before.upper - before.lower).sum())
        results.append({"gaussian": gaussian, "calibrated": calibrated, "widening": widening})
    return results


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


def ensembles(splits: list[Split], loss: str, cache: Path) -> list[dict[str, float]]:
    """Each split's test scores: of the ensemble, of its first member alone, and of finding shifted inputs."""
    weights, choices = cached(cache, lambda: train_ensembles(splits, loss))
    stack, results = Stack(len(splits) * MEMBERS, splits[0].train_x.shape[1]), []
    stack.load_state_dict(weights)
    for index, split in enumerate(splits):
        members = [stack.network(index * MEMBERS + m, *fold(split, m, 10)[0]) for m in range(MEMBERS)]
        whole, first = decompose(members, split.test_x), members[0].predict(split.test_x)
        result = score(whole.mean, whole.total.sqrt(), split.test_y)
        result |= {f"single_{name}": x for name, x in score(first.mean, first.std, split.test_y).items()}
        for shift, x in shifted(split, seed=index).items():
            other = decompose(members, x)
            pairs = {
                "epistemic": (other.epistemic, whole.epistemic),
                "aleatoric": (other.aleatoric, whole.aleatoric),
                "mahalanobis": (mahalanobis(split, x), mahalanobis(split, split.test_x)),
            }
            result |= {f"{shift}_{name}": 100 * metrics.auroc(*pair) for name, pair in pairs.items()}
        results.append({**result, "choice": int(choices[index])})
    return results


def decompose(members: list[Fisher8], x: Tensor) -> GaussianDecomposition:
    outputs = [member.predict(x) for member in members]
    means, stds = torch.stack([y.mean for y in outputs]), torch.stack([y.std for y in outputs])
    return gaussian_decomposition(means, 2 * stds.log(), member_dim=0)


def shifted(split: Split, seed: int) -> dict[str, Tensor]:
    """The test inputs with one column of each row moved by 3 stds, and with each column shuffled apart."""
    x, generator = split.test_x, torch.Generator().manual_seed(seed)
    varying = (split.train_x.std(0) > 0.5).float().expand_as(x)
    column = torch.multinomial(varying, 1, generator=generator)
    step = 6.0 * torch.randint(2, column.shape, generator=generator) - 3
    order = torch.rand(x.shape, generator=generator).argsort(0)
    return {"moved": x.scatter_add(1, column, step), "shuffled": x.gather(0, order)}


def mahalanobis(split: Split, x: Tensor) -> Tensor:
    """The squared distance from the training inputs, whose mean is 0. It needs no network."""
    covariance = split.train_x.double().T.cov() + 1e-6 * torch.eye(x.shape[1])
    return (x.double() * torch.linalg.solve(covariance, x.double().T).T).sum(1)
