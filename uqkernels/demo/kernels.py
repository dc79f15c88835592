"""Two fused KLs beside PyTorch's own: their speed, and a case that float32 gets wrong."""

import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence

import uqkernels as uq


def stock_kl(alpha: Tensor) -> Tensor:
    return kl_divergence(Dirichlet(alpha), Dirichlet(alpha.new_ones(alpha.shape[-1])))


def _race(name: str, stock: Callable[[], Tensor], fused: Callable[[], Tensor], leaf: Tensor) -> str:
    def seconds(loss: Callable[[], Tensor]) -> float:
        def step() -> None:
            torch.autograd.grad(loss(), leaf)
            torch.get_device_module(leaf.device).synchronize()

        return min(timeit.repeat(step, number=1, repeat=5))

    theirs, ours = seconds(stock), seconds(fused)
    times = f"{name} {1e3 * theirs:.2f} ms, uqkernels {1e3 * ours:.2f} ms"
    return f"{' x '.join(map(str, leaf.shape))}, forward and backward: {times} ({theirs / ours:.1f}x)"


def speed(device: torch.device) -> list[str]:
    alpha = (torch.randn(4096, 100, device=device).exp() + 1).requires_grad_()
    losses = lambda: stock_kl(alpha).sum(), lambda: uq.dirichlet_kl(alpha).sum()
    return [_race("torch.distributions", *losses, alpha)]


def distillation_speed(device: torch.device) -> list[str]:
    teacher = torch.randn(64, 50_257, device=device)
    student = torch.randn_like(teacher, requires_grad=True)

    def stock() -> Tensor:
        return F.kl_div(
            student.log_softmax(1), teacher.log_softmax(1), reduction="batchmean", log_target=True
        )

    return [_race("F.kl_div", stock, lambda: uq.kl_divergence(teacher, student), student)]


def accuracy(device: torch.device) -> list[str]:
    alpha = torch.tensor([20.0] + [0.0] * 9, device=device).exp() + 1
    exact, stock, fused = stock_kl(alpha.double()), stock_kl(alpha), uq.dirichlet_kl(alpha)
    return [
        f"ten classes, one logit at 20: the KL is {exact:.2f} in float64",
        f"in float32, torch.distributions gives {stock:.2f} and uqkernels {fused:.2f}",
    ]
