"""What the benchmark runs: for each op, its shapes, its inputs, and the textbook formula beside it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import uqkernels as uq
from bench import textbook

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """`fused` and `textbook` return a tensor, or a tuple whose first tensor is differentiated."""

    name: str
    inputs: Callable[..., list[torch.Tensor]]  # from a shape and a function that draws a normal tensor
    fused: Callable
    textbook: Callable
    small: Shape
    large: tuple[Shape, ...]
    variation: str = ""


def class_axis(logits: torch.Tensor) -> int:
    return 1 if logits.dim() == 4 else -1


def labels_for(logits: torch.Tensor) -> torch.Tensor:
    rows = logits.select(class_axis(logits), 0).shape
    return torch.randint(logits.shape[class_axis(logits)], rows, device=logits.device)


def _variables(*tensors):
    return [x.requires_grad_() for x in tensors]


def _classified(shape, normal):
    (logits,) = _variables(2 * normal(shape))
    return [logits, labels_for(logits)]


def _heads(shape, normal):
    rows, members, classes = shape
    return _variables(
        2 * normal(shape), normal((rows, members)).softmax(1), normal((rows, classes)).sigmoid()
    )


def _labelled_heads(shape, normal):
    logits, weights, gate = _heads(shape, normal)
    return [logits, weights, labels_for(logits[:, 0]), gate]


def _logits(shape, normal):
    return _variables(2 * normal(shape))


def _agreeing(shape, normal):
    """As the members of a trained ensemble do; a third of the rows are confident."""
    rows, _, classes = shape
    shared = 2 * normal((rows, 1, classes))
    shared[::3, :, 0] = 20
    return _variables(shared + 0.05 * normal(shape))


def _agreeing_pair(shape, normal):
    (both,) = _agreeing((shape[0], 2, shape[1]), normal)
    return _variables(*(both.detach()[:, k].clone() for k in range(2)))


def _points(shape, normal):
    return [*_variables(normal(shape), normal(shape)), normal(shape)]


def _evidence_and_target(shape, normal):
    return [*_variables(*(normal(shape) for _ in range(4))), normal(shape)]


def _log_prob_plus_entropy(logits, target):
    scores = uq.token_scores(logits, target)
    return scores.log_prob + scores.entropy


_ROWS = ((65536, 10), (4096, 100), (4096, 1000), (256, 50257))
_WITH_IMAGES = (*_ROWS, (8, 19, 256, 256))
_HEADS = ((32768, 3, 10), (4096, 3, 100), (1024, 3, 1000))
_ENSEMBLES = ((65536, 4, 10), (4096, 4, 100), (1024, 4, 1000), (64, 4, 50257), (32, 3, 32000))

WORKLOADS = (
    Workload(
        "dirichlet_kl",
        lambda shape, normal: _variables((2 * normal(shape)).exp() + 1),
        lambda alpha: uq.dirichlet_kl(alpha, dim=class_axis(alpha)),
        lambda alpha: textbook.dirichlet_kl(alpha.float(), class_axis(alpha)),
        (128, 10),
        _WITH_IMAGES,
    ),
    Workload(
        "evidential_loss",
        _classified,
        lambda z, y: uq.evidential_loss(z, y, dim=class_axis(z)),
        lambda z, y: textbook.evidential_loss(z, y, class_axis(z)),
        (128, 10),
        _WITH_IMAGES,
    ),
    Workload(
        "dirichlet_uncertainty",
        _logits,
        lambda z: uq.dirichlet_uncertainty(z).epistemic,
        textbook.dirichlet_uncertainty,
        (128, 10),
        _ROWS,
    ),
    Workload(
        "mixture_loss",
        _labelled_heads,
        lambda z, w, y, gate: uq.mixture_loss(z, w, y, gate=gate, member_dim=1),
        textbook.mixture_loss,
        (128, 3, 10),
        _HEADS,
    ),
    Workload(
        "mixture_uncertainty",
        _heads,
        lambda z, w, gate: uq.mixture_uncertainty(z, w, gate=gate, member_dim=1).epistemic,
        textbook.mixture_uncertainty,
        (128, 3, 10),
        _HEADS,
    ),
    Workload("entropy", _logits, uq.entropy, textbook.entropy, (128, 10), _ROWS),
    Workload(
        "uncertainty_decomposition",
        _logits,
        lambda z: uq.uncertainty_decomposition(z, member_dim=1).epistemic,
        textbook.uncertainty_decomposition,
        (128, 3, 100),
        _ENSEMBLES,
    ),
    Workload(
        "js_divergence",
        lambda shape, normal: _variables(2 * normal(shape), 2 * normal(shape)),
        uq.js_divergence,
        textbook.js_divergence,
        (128, 100),
        _ROWS,
    ),
    Workload(
        "kl_divergence",
        lambda shape, normal: _variables(2 * normal(shape), 2 * normal(shape)),
        uq.kl_divergence,
        textbook.kl_divergence,
        (128, 100),
        _ROWS,
    ),
    Workload("token_scores", _classified, _log_prob_plus_entropy, textbook.token_scores, (128, 100), _ROWS),
    Workload("fisher8_loss", _points, uq.fisher8_loss, textbook.fisher8_loss, (32,), ((4_000_000,),)),
    Workload("gaussian_nll", _points, uq.gaussian_nll, textbook.gaussian_nll, (32,), ((4_000_000,),)),
    Workload(
        "evidential_regression_loss",
        _evidence_and_target,
        uq.evidential_regression_loss,
        textbook.evidential_regression_loss,
        (32,),
        ((1_000_000,),),
    ),
    Workload(
        "evidential_regression_uncertainty",
        lambda shape, normal: _variables(*(normal(shape) for _ in range(3))),
        lambda *evidence: uq.evidential_regression_uncertainty(evidence[0], *evidence).epistemic,
        textbook.evidential_regression_uncertainty,
        (32,),
        ((1_000_000,),),
    ),
)


def _vary(name: str, variation: str, shape: Shape, **changes: Callable) -> Workload:
    (usual,) = (workload for workload in WORKLOADS if workload.name == name)
    return replace(usual, variation=variation, large=(shape,), **changes)


def _strided(inputs: Callable, restride: Callable) -> Callable:
    """The same values, with the first input laid out by `restride`."""

    def strided(shape, normal):
        first, *rest = inputs(shape, normal)
        return [restride(first.detach()).requires_grad_(), *rest]

    return strided


def _soft(shape, normal):
    return [*_logits(shape, normal), normal(shape).softmax(-1)]


_CHANNELS_LAST = _strided(_classified, lambda z: z.contiguous(memory_format=torch.channels_last))
_MEMBERS_FIRST = _strided(_logits, lambda z: z.transpose(0, 1).contiguous().transpose(0, 1))
_SLICED = _strided(_logits, lambda z: torch.cat([z, z[:, :1]], dim=1)[:, :-1])

# Other layouts, widths, labels and values.
VARIATIONS = (
    _vary("evidential_loss", "channels last", (4, 21, 128, 128), inputs=_CHANNELS_LAST),
    _vary("evidential_loss", "odd width", (32768, 33)),
    _vary(
        "evidential_loss", "soft labels", (4096, 100), inputs=_soft, textbook=textbook.soft_evidential_loss
    ),
    _vary("uncertainty_decomposition", "members first", (4096, 4, 100), inputs=_MEMBERS_FIRST),
    *(_vary("uncertainty_decomposition", "members agree", x, inputs=_agreeing) for x in _ENSEMBLES),
    *(_vary("js_divergence", "members agree", x, inputs=_agreeing_pair) for x in _ROWS),
    _vary(
        "fisher8_loss",
        "`output_dim=1`",
        (10000, 8),
        fused=partial(uq.fisher8_loss, output_dim=1),
        textbook=partial(textbook.fisher8_loss, dim=0),
    ),
    _vary("entropy", "`[:, :-1]`", (16, 127, 1000), inputs=_SLICED),
    _vary(
        "entropy",
        "`sigmoid=True`",
        (4096, 1000),
        fused=partial(uq.entropy, sigmoid=True),
        textbook=textbook.sigmoid_entropy,
    ),
    _vary(
        "uncertainty_decomposition",
        "`sigmoid=True`",
        (8, 512, 512),
        fused=lambda z: uq.uncertainty_decomposition(z, sigmoid=True, member_dim=0).epistemic,
        textbook=textbook.sigmoid_decomposition,
    ),
)


def make_inputs(workload: Workload, shape: Shape, device: str, dtype: torch.dtype) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return workload.inputs(shape, lambda size: torch.randn(size, device=device).to(dtype))
