"""`python -m uqkernels doctor`: which backends work here, why others do not, and whether they are right."""

import dataclasses
import platform
from collections.abc import Callable

import torch
from torch import Tensor

import uqkernels as uq
from uqkernels.backends import selection
from uqkernels.backends.native import Unavailable

TOLERANCE = 1e-4  # of a result's or a gradient's norm

# Each takes logits [N, 3, C] and labels [N]. Label smoothing has kernels of its own.
PROBES: dict[str, Callable[[Tensor, Tensor], object]] = {
    "dirichlet_kl": lambda z, y: (uq.dirichlet_kl(z.exp()), uq.dirichlet_kl(z[:, 0].exp(), z[:, 1].exp())),
    "evidential_loss": lambda z, y: [
        uq.evidential_loss(z[:, 0], y, gate=z[:, 1].sigmoid(), label_smoothing=e) for e in (0, 0.1)
    ],
    "dirichlet_uncertainty": lambda z, y: uq.dirichlet_uncertainty(z, return_probs=True),
    "mixture_loss": lambda z, y: [
        uq.mixture_loss(z, z[..., 0].exp(), y, label_smoothing=e, member_dim=1) for e in (0, 0.1)
    ],
    "mixture_target_kl": lambda z, y: uq.mixture_target_kl(z, y, concentration=100, member_dim=1),
    "mixture_uncertainty": lambda z, y: uq.mixture_uncertainty(z, z[..., 0].exp(), member_dim=1),
    "fisher_proxy": lambda z, y: uq.fisher_proxy(z, y, member_dim=1),
    "fisher_precondition": lambda z, y: uq.fisher_precondition(*z.unbind(1)),
    "fisher8_loss": lambda z, y: uq.fisher8_loss(*z.unbind(1)),
    "gaussian_nll": lambda z, y: uq.gaussian_nll(*z.unbind(1)),
    "entropy": lambda z, y: uq.entropy(z),
    "uncertainty_decomposition": lambda z, y: uq.uncertainty_decomposition(z, member_dim=1),
    "js_divergence": lambda z, y: uq.js_divergence(z[:, 0], z[:, 1]),
}


def _results(probe: Callable, backend: str, logits: Tensor, labels: Tensor) -> list[Tensor]:
    logits = logits.detach().requires_grad_()
    with uq.use_backend(backend):
        result = probe(logits, labels)
    fields = vars(result).values() if dataclasses.is_dataclass(result) else result
    outputs = [x for x in ([result] if isinstance(result, Tensor) else fields) if x is not None]
    if differentiable := [x.square().sum() for x in outputs if x.requires_grad]:
        outputs += torch.autograd.grad(differentiable, logits)
    return [x.detach().double() for x in outputs]


def largest_error(backend: str, device: torch.device) -> tuple[float, str]:
    """Against the reference, over every op's values and gradients, and the op that had it."""
    generator, errors = torch.Generator().manual_seed(0), []
    for rows, classes in ((40, 10), (3, 1000)):
        logits = torch.randn(rows, 3, classes, generator=generator).to(device)
        labels = torch.randint(classes, (rows,), generator=generator).to(device)
        for name, probe in PROBES.items():
            found, wanted = (_results(probe, pick, logits, labels) for pick in (backend, "reference"))
            for x, exact in zip(found, wanted, strict=True):
                errors.append((((x - exact).norm() / exact.norm()).nan_to_num(torch.inf).item(), name))
    return max(errors)


def examine(name: str) -> tuple[bool, str]:
    """False only if the backend claims to work and then fails."""
    device = torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
    try:
        backend = selection.FUSED[name]()
    except Unavailable as reason:
        return True, f"not installed: {reason}"
    try:
        backend.check_device(device)
    except Unavailable as reason:
        return True, f"installed ({backend.describe()}), not usable here: {reason}"
    try:
        error, op = largest_error(name, device)
    except Exception as failure:
        return False, f"FAILED ({backend.describe()}): {failure}"
    if error > TOLERANCE:
        return False, f"WRONG ({backend.describe()}): {op} is off the reference by {error:.1e}"
    return True, f"usable ({backend.describe()}); {len(PROBES)} ops are within {error:.1e} of the reference"


def main() -> int:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"uqkernels {uq.__version__}, torch {torch.__version__}, Python {platform.python_version()}, {gpu}")
    print(f"imported from {uq.__path__[0]}")
    print(f"{'reference':10} usable on any device")
    healthy = True
    for name in selection.FUSED:
        works, finding = examine(name)
        healthy &= works
        print(f"{name:10} {finding}", flush=True)
    return 0 if healthy else 1
