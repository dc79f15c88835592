"""A forward and backward pass of each kernel, in shapes that reach each schedule."""

from typing import NamedTuple

import torch

import uqkernels as uq
from uqkernels.ops.mixture import mixture_target_kl


class Shape(NamedTuple):
    """Logits are [rows, members, classes], or with `pixels` [rows, members, classes, pixels]."""

    rows: int
    members: int
    classes: int
    pixels: int = 0


SHAPES = {
    "narrow": Shape(70, 3, 10),
    "medium": Shape(3, 4, 1000),
    "wide": Shape(2, 4, 4608),
    "strided": Shape(2, 3, 19, 64),
    "ragged": Shape(2, 5, 4611),
    "crowded": Shape(2, 1024, 10),
}


class Workload(NamedTuple):
    """`loaded` turns on every optional operand and the costliest options."""

    kernel: str
    shape: Shape
    dtype: torch.dtype = torch.float32
    loaded: bool = False
    scalar: float = 1.0  # for each argument that may be a Python float
    center: bool = False

    def tensor(self, axes):
        sizes = dict(zip("rkc", self.shape, strict=False))
        shape = [sizes[axis] for axis in axes] + [self.shape.pixels] * bool(self.shape.pixels)
        return (0.5 + torch.rand(shape)).to(self.dtype).requires_grad_()

    def extra(self, **options):
        """A string of axes stands for a tensor."""
        made = {name: self.tensor(x) if x in ("r", "rk", "rc") else x for name, x in options.items()}
        return made if self.loaded else {}

    def labels(self):
        return torch.randint(self.shape.classes, self.tensor("r").shape)

    def evidence(self):
        prior = torch.ones((), requires_grad=True)
        return {
            "prior": self.scalar,
            "center": self.center,
            **self.extra(prior=prior, scale="r", activation="softplus"),
        }

    def heads(self):
        logits = self.tensor("rkc")[:, :1] if self.loaded else self.tensor("rkc")
        return logits, {"member_dim": 1, "dim": 2, **self.evidence(), **self.extra(member_scale="rk")}

    def points(self):
        mean = self.tensor("rc")
        return mean, self.tensor("rc"), self.tensor("rc").detach()

    def run(self):
        result = KERNELS[self.kernel](self)
        outputs = result if isinstance(result, tuple) else getattr(result, "__dict__", None) or {"": result}
        outputs = outputs.values() if isinstance(outputs, dict) else outputs
        variable = [x for x in outputs if x is not None and x.requires_grad]
        if variable:
            torch.autograd.backward(variable, [torch.ones_like(x) for x in variable])


def _evidential_loss(w):
    options = w.extra(gate="rc", data_term="brier", class_weight=torch.ones(w.shape.classes))
    return uq.evidential_loss(
        w.tensor("rc"), w.labels(), kl_weight=w.scalar, dim=1, **w.evidence(), **options
    )


def _digamma_loss(w):
    return uq.evidential_loss(
        w.tensor("rc"), w.labels(), data_term="digamma", activation="relu", reduction="none", dim=1
    )


def _mixture_loss(w):
    logits, options = w.heads()
    options.update(w.extra(gate="rc", kl_mask_target=True), kl_weight=w.scalar)
    return uq.mixture_loss(logits, w.tensor("rk"), w.labels(), **options)


def _soft_evidential_loss(w):
    options = w.extra(gate="rc", data_term="brier", class_weight=torch.ones(w.shape.classes))
    options = {"data_term": "digamma", "label_smoothing": w.scalar / 2, **w.evidence(), **options}
    return uq.evidential_loss(w.tensor("rc"), w.tensor("rc").detach(), kl_weight=w.scalar, dim=1, **options)


def _soft_mixture_loss(w):
    logits, options = w.heads()
    options.update(w.extra(gate="rc", kl_mask_target=True), kl_weight=w.scalar)
    target = w.tensor("rc").detach() if w.loaded else w.labels()
    return uq.mixture_loss(logits, w.tensor("rk"), target, label_smoothing=w.scalar / 2, **options)


def _mixture_target_kl(w):
    logits, options = w.heads()
    return mixture_target_kl(logits, w.labels(), concentration=w.scalar, reverse=w.loaded, **options)


def _mixture_uncertainty(w):
    logits, options = w.heads()
    return uq.mixture_uncertainty(logits, **options, **w.extra(weights="rk", gate="rc", return_probs=True))


def _decomposition(w):
    options = w.extra(weights=w.tensor("rk").detach(), from_logits=False, return_probs=True, temperature=1.0)
    return uq.uncertainty_decomposition(
        w.tensor("rkc"), member_dim=1, dim=2, **{"temperature": w.scalar, **options}
    )


def _stacked_decomposition(w):
    """The members' axis comes first, as from `torch.stack`."""
    return uq.uncertainty_decomposition(w.tensor("krc"), member_dim=0, dim=2)


def _js_divergence(w):
    options = w.extra(mask=w.labels() > 0, temperature=torch.ones(()))
    return uq.js_divergence(w.tensor("rc"), w.tensor("rc"), beta=w.scalar / 2, dim=1, **options)


def _kl_divergence(w):
    options = w.extra(mask=w.labels() > 0, temperature=torch.ones(()))
    return uq.kl_divergence(w.tensor("rc"), w.tensor("rc"), dim=1, **{"temperature": w.scalar, **options})


def _sigmoid_decomposition(w):
    z = w.tensor("krc") / 2
    options = w.extra(weights=w.tensor("krc").detach(), from_logits=False, return_probs=True, temperature=1.0)
    return uq.uncertainty_decomposition(z, sigmoid=True, member_dim=0, **{"temperature": w.scalar, **options})


def _streaming(sigmoid):
    def update_twice(w):
        options = {"temperature": w.scalar, **w.extra(from_logits=False, temperature=1.0)}
        stream = uq.StreamingDecomposition(sigmoid=sigmoid, dim=1, **options)
        stream.update(w.tensor("rc") / 2)
        stream.update(w.tensor("rc") / 2, w.scalar)
        return stream.compute()

    return update_twice


def _normal_inverse_gamma(w):
    return w.tensor("rc"), w.tensor("rc"), w.tensor("rc") + 1, w.tensor("rc")


def _regression_loss(w):
    options = w.extra(mask=w.tensor("rc") > 0.6, activation="identity", reduction="none")
    return uq.evidential_regression_loss(
        *_normal_inverse_gamma(w), w.tensor("rc").detach(), reg_weight=w.scalar, **options
    )


def _gaussian(op, **options):
    return lambda w: op(*w.points(), **w.extra(mask=w.tensor("rc") > 0.6, **options))


KERNELS = {
    "dirichlet_kl": lambda w: uq.dirichlet_kl(w.tensor("rc"), dim=1),
    "dirichlet_pair_kl": lambda w: uq.dirichlet_kl(w.tensor("rc"), w.tensor("rc"), dim=1),
    "evidential_loss": _evidential_loss,
    "evidential_loss:digamma": _digamma_loss,
    "mixture_loss": _mixture_loss,
    "mixture_target_kl": _mixture_target_kl,
    "mixture_uncertainty": _mixture_uncertainty,
    "fisher_proxy": lambda w: uq.fisher_proxy(
        w.tensor("rkc"), member_dim=1, dim=2, **w.extra(target=w.labels())
    ),
    "fisher_precondition": _gaussian(uq.fisher_precondition, output_dim=1),
    "fisher8_loss": _gaussian(uq.fisher8_loss, output_dim=1, full=True),
    "fisher8_loss:point": lambda w: uq.fisher8_loss(*w.points(), normalize="point"),
    "gaussian_nll": _gaussian(uq.gaussian_nll, beta=0.5, reduction="none"),
    "entropy": lambda w: uq.entropy(w.tensor("rc"), temperature=w.scalar, dim=1),
    "uncertainty_decomposition": _decomposition,
    "uncertainty_decomposition:stacked": _stacked_decomposition,
    "js_divergence": _js_divergence,
    "kl_divergence": _kl_divergence,
    "token_scores": lambda w: uq.token_scores(w.tensor("rc"), w.labels(), temperature=w.scalar, dim=1),
    "soft_evidential_loss": _soft_evidential_loss,
    "soft_evidential_loss:smoothed": lambda w: uq.evidential_loss(
        w.tensor("rc"), w.labels(), label_smoothing=w.scalar / 2, dim=1
    ),
    "soft_mixture_loss": _soft_mixture_loss,
    "sigmoid_entropy": lambda w: uq.entropy(w.tensor("rc"), temperature=w.scalar, sigmoid=True),
    "sigmoid_decomposition": _sigmoid_decomposition,
    "streaming_update": _streaming(sigmoid=False),
    "sigmoid_streaming_update": _streaming(sigmoid=True),
    "evidential_regression_loss": _regression_loss,
    "evidential_regression_uncertainty": lambda w: uq.evidential_regression_uncertainty(
        *_normal_inverse_gamma(w), **w.extra(activation="identity")
    ),
}
