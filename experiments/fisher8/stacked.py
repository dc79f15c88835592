"""Many small Fisher8 networks, trained as one batch of matmuls, with early stopping.

Alone, a step of such a network is nearly all Python overhead. Here each has its own rows, target moments,
gradient norms and best epoch, so it ends with the weights that `fit` would give it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from experiments.fisher8.uci import WIDTH
from uqkernels import fisher8_loss, gaussian_nll
from uqkernels.methods import Fisher8

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}
EPOCHS = 100
MAX_STEPS_AN_EPOCH = 64


class Rows(NamedTuple):
    """Each network's own data."""

    x: Tensor  # [networks, N, inputs]
    y: Tensor  # [networks, N]

    @staticmethod
    def of(pairs: Sequence[tuple[Tensor, Tensor]]) -> "Rows":
        return Rows(*(torch.stack(field) for field in zip(*pairs, strict=True)))


class Stack(nn.Module):
    """Networks of two hidden ReLU layers, which start as nn.Linear does."""

    def __init__(self, networks: int, inputs: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in ((inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, 2)):
            bound = fan_in**-0.5
            self.weights.append(torch.empty(networks, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(networks, 1, fan_out).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The means and log-variances, each [networks, N]."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu_() if layer else x, weight)
        return x.unbind(-1)

    def network(self, index: int, x: Tensor, y: Tensor) -> Fisher8:
        """One of them as a model of its own, with the moments of its training targets `y`."""
        first, second = nn.Linear(x.shape[1], WIDTH), nn.Linear(WIDTH, WIDTH)
        model = Fisher8(nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), WIDTH)
        model.fit_targets([(x, y)])
        *weights, heads = (weight[index].detach().T for weight in self.weights)
        *biases, head_biases = (bias[index, 0].detach() for bias in self.biases)
        layers = (first, second, model.mean_head, model.log_var_head)
        values = zip([*weights, *heads.split(1)], [*biases, *head_biases.split(1)], strict=True)
        for layer, (weight, bias) in zip(layers, values, strict=True):
            layer.load_state_dict({"weight": weight, "bias": bias})
        return model.eval()


def batch_size_for(rows: int) -> int:
    """32, doubled until an epoch has at most `MAX_STEPS_AN_EPOCH` steps."""
    return 32 * 2 ** max(math.ceil(math.log2(rows / 32 / MAX_STEPS_AN_EPOCH)), 0)


def shuffled(rows: int) -> Sequence[Tensor]:
    """One epoch's batches, all of nearly one size: a last batch of a few rows would bias σ."""
    return torch.randperm(rows).tensor_split(math.ceil(rows / batch_size_for(rows)))


def train(
    stack: Stack,
    training: Rows,
    validation: Rows | None,
    *,
    optimizer: str,
    lr: float,
    loss: str = "fisher8",
    epochs: Sequence[Sequence[Tensor]] | None = None,
) -> Tensor:
    """Trains with a cosine decay. With `validation`, each network keeps its epoch of the lowest NLL there.

    Returns that NLL, on standardised targets. `epochs` replaces the random batches of row indices.
    """
    mean, std = training.y.mean(1, keepdim=True), training.y.std(1, keepdim=True, correction=0)
    targets = (training.y - mean) / std
    plan = epochs or [shuffled(targets.shape[1]) for _ in range(EPOCHS)]
    steps = OPTIMIZERS[optimizer](stack.parameters(), lr, fused=True)
    decay = CosineAnnealingLR(steps, sum(map(len, plan)))
    weights = [parameter.detach() for parameter in stack.parameters()]
    best, lowest = [weight.clone() for weight in weights], torch.full((len(targets),), math.inf)
    for batches in plan:
        for rows in batches:
            outputs, target = stack(training.x.index_select(1, rows)), targets.index_select(1, rows)
            steps.zero_grad()
            if loss == "fisher8":
                fisher8_loss(*outputs, target, output_dim=0).backward()
            else:
                (len(target) * gaussian_nll(*outputs, target)).backward()  # each network's own mean
            steps.step()
            decay.step()
        if validation is not None:
            with torch.no_grad():
                nll = gaussian_nll(*stack(validation.x), (validation.y - mean) / std, reduction="none").mean(
                    1
                )
            improved = nll < lowest  # never true of a network that has diverged
            lowest[improved] = nll[improved]
            for kept, weight in zip(best, weights, strict=True):
                kept[improved] = weight[improved]
    if validation is not None:
        for kept, weight in zip(best, weights, strict=True):
            weight.copy_(kept)
    return lowest
