"""For each op on rows of classes: how to draw a case of it, and the bounds that the case must meet."""

import math

import torch

import uqkernels
from tests.support import bounds
from tests.support.cases import check
from tests.support.mistakes import allowing_extreme_inputs


def _floor(b):
    return bounds.gradient_floor(b.classes)


def dirichlet_kl(b):
    alpha = b.spoil(b.pattern("rc", *b.pick((-1, 3), (-13.8, 29.9), (-0.01, 0.01))).exp(), b.pick(0.0, -1.0))
    b.add("alpha", alpha, "rc", gradient="log")
    return b.case(
        uqkernels.dirichlet_kl,
        lambda x: {"value": ("r", bounds.kl(x["value"], b.classes))},
        gradient_floor=_floor(b),
    )


def dirichlet_pair_kl(b):
    span = b.pick((-13.8, 13.8), (-1, 3), (8, 13.8))
    alpha = b.add("alpha", b.pattern("rc", *span).exp(), "rc", gradient="log")
    relation, axes = b.pick(("unrelated", "rc"), ("unrelated", "c"), ("multiple", "rc"), ("close", "rc"))
    other = {
        "unrelated": lambda: b.pattern(axes, *span).exp(),
        "multiple": lambda: alpha * b.pick(1, 0.5, 0.3),
        "close": lambda: alpha * (1 + b.pick(1e-2, 1e-5) * b.normal("rc")),
    }[relation]()
    other_sum = b.add("other", other, axes, gradient="log").sum(-1)
    return b.case(
        uqkernels.dirichlet_kl,
        lambda x: {"value": ("r", bounds.kl(x["value"], b.classes, other_sum))},
        gradient_floor=_floor(b),
    )


def _hard_labels(b):
    """Returns which rows count, and their labels as one-hot rows."""
    counts = b.target()
    return counts, b.inputs["target"].values.long().unsqueeze(-1) == torch.arange(b.classes)


def _soft_labels(b):
    if b.chance(3):
        b.options["label_smoothing"] = b.pick(0.1, 1e-9, 1e-4, 1.0)
        return _hard_labels(b)
    b.options["label_smoothing"] = b.pick(0.0, 0.0, 0.1, 1e-9)
    target = b.soft_target()
    return (target != 0).any(-1), (target / target.sum(-1, keepdim=True)).nan_to_num(0).clamp(0, 1)


def _penalised_loss(b, op, labels, class_weight=False):
    counts, shares = labels(b)
    b.reduction()
    b.options["kl_mask_target"] = b.chance(2)
    kl_weight = b.pick(None, 0.0, 1.0, 1e-3)
    kl_weight = 0.1 / b.classes if kl_weight is None else b.scalar("kl_weight", kl_weight)
    weight = counts.double()
    if class_weight:
        table = b.add("class_weight", b.uniform("c", 0.1, 1), "c")
        weight = weight * (shares * table).sum(-1)
    return b.case(
        op,
        lambda x: {"value": ("r", bounds.data_term(x["value"]) + kl_weight * 1e-6 * b.classes)},
        gradient_floor=_floor(b),
        row_weight=weight,
        loss_rounding=5e-7,
        class_sum_rounding=4e-7 * b.classes * kl_weight,
    )


def evidential_loss(b, labels=_hard_labels):
    b.evidence()
    if b.options.setdefault("data_term", b.pick("log", "brier", "mse", "digamma")) in ("log", "brier"):
        b.gate()
    return _penalised_loss(b, uqkernels.evidential_loss, labels, class_weight=b.chance(3))


def mixture_loss(b, labels=_hard_labels):
    b.evidence()
    b.weights("log")
    b.gate()
    return _penalised_loss(b, uqkernels.mixture_loss, labels)


def soft_evidential_loss(b):
    return evidential_loss(b, _soft_labels)


def soft_mixture_loss(b):
    return mixture_loss(b, _soft_labels)


def mixture_target_kl(b):
    alpha = b.evidence()
    counts = b.target()
    b.reduction()
    b.options.update(concentration=b.pick(1e4, 1.0, 30.0, 0.5), reverse=b.chance(2))
    other_sum = b.classes + b.options["concentration"] if b.options["reverse"] else alpha.sum(-1).amax(-1)
    # The concentrations are rounded before the KL sees them, which costs a gradient about that share of each.
    rounding = 0 if b.options["reverse"] else 3e-7 * alpha.square().sum((-1, -2)).sqrt().nan_to_num(0)
    return b.case(
        uqkernels.mixture_target_kl,
        lambda x: {"value": ("r", bounds.kl(x["value"], b.classes, other_sum).nan_to_num(0))},
        gradient_floor=_floor(b) + rounding + 3e-7 * b.options["concentration"],
        row_weight=counts.double(),
    )


def _uncertainty(b, op, alpha, weights):
    b.gate()
    b.options["return_probs"] = b.chance(2)

    def limits(x):
        epistemic = (weights * bounds.mutual_information(x["epistemic"].unsqueeze(-1), alpha.sum(-1))).sum(-1)
        if b.members > 1:
            epistemic = epistemic + 2e-6 * x["epistemic"].sqrt() + 1e-12
        found = {name: ("r", bounds.entropy(x[name])) for name in ("entropy", "total", "aleatoric")}
        if (alpha < 1).any():
            found["aleatoric"] = ("r", bounds.data_term(x["aleatoric"]))
        found |= {name: ("r", bounds.relative(x[name])) for name in ("confidence", "strength", "vacuity")}
        found |= {"probs": ("rc", bounds.relative(x["probs"]))} if "probs" in x else {}
        return {**found, "epistemic": ("r", epistemic)}

    silent = b.silent("entropy", "total", "aleatoric", "strength", "vacuity", "probs")
    return b.case(op, limits, gradient_floor=_floor(b), silent=silent)


def dirichlet_uncertainty(b):
    return _uncertainty(b, uqkernels.dirichlet_uncertainty, b.evidence().unsqueeze(-2), 1.0)


def mixture_uncertainty(b):
    return _uncertainty(b, uqkernels.mixture_uncertainty, b.evidence(), b.weights("log"))


def _softmax_logits(b, base=None):
    """With a base, these differ from it by anything from nothing to a lot."""
    if base is None:
        span = b.pick(3, 15, 100)
        return b.pattern("rc", -span, span) + b.pick(0, 0, 1e4, -100)
    return base + b.pick(1, 0, 1e-4, 1e-2, 20) * b.normal(b.axes)


def _add_logits(b, name, logits, gradient="plain"):
    return b.add(
        name, b.spoil(b.with_absent_classes(logits), b.pick(math.nan, math.inf)), b.axes, gradient=gradient
    )


def _softmax_floor(logits, temperature):
    return bounds.softmax_gradient_floor((logits / temperature).softmax(-1), temperature).nan_to_num(0)


def fisher_proxy(b):
    # Multiples of 1/8 sum exactly, so the argmax of the mean has one right answer.
    _add_logits(b, "logits", (8 * b.pattern("rkc", -9, 9)).round() / 8, gradient=None)
    if b.chance(2):
        b.target()
    return b.case(uqkernels.fisher_proxy, lambda x: {"value": ("rk", bounds.data_term(x["value"]))})


def entropy(b):
    logits = _add_logits(b, "logits", _softmax_logits(b))
    floor = _softmax_floor(logits, b.scalar("temperature", b.pick(1.0, 0.3, 4.0)))
    return b.case(
        uqkernels.entropy, lambda x: {"value": ("r", bounds.entropy(x["value"]))}, gradient_floor=floor
    )


def uncertainty_decomposition(b):
    logits = _softmax_logits(b, _softmax_logits(b).unsqueeze(-2))
    if b.options.setdefault("from_logits", not b.chance(4)):
        logits = _add_logits(b, "logits", logits)
        floor = _softmax_floor(logits, b.scalar("temperature", b.pick(1.0, 0.3, 4.0)))
    else:
        probs = b.with_absent_classes(logits).softmax(-1) * b.pick(1, 50)
        probs = b.add("logits", b.spoil(probs * (probs > 1e-30), -1.0), "rkc", gradient="log")
        floor = _softmax_floor(probs.log(), 1.0)
    b.weights(None)
    b.options["return_probs"] = b.chance(2)

    def limits(x):
        found = {name: ("r", bounds.entropy(x[name])) for name in ("total", "aleatoric")}
        found |= {"probs": ("rc", bounds.relative(x["probs"]) + 1e-12)} if "probs" in x else {}
        return {**found, "epistemic": ("r", bounds.jsd(x["epistemic"]))}

    silent = b.silent("total", "aleatoric", "probs")
    return b.case(uqkernels.uncertainty_decomposition, limits, gradient_floor=floor.amax(-1), silent=silent)


def js_divergence(b):
    base = _softmax_logits(b)
    both = torch.stack(
        [_add_logits(b, "p_logits", base), _add_logits(b, "q_logits", _softmax_logits(b, base))]
    )
    floor = _softmax_floor(both, b.scalar("temperature", b.pick(1.0, 0.3, 4.0))).amax(0)
    counts = b.add("mask", b.some_rows(0.7), "r") if b.chance(2) else torch.tensor(True)
    beta = b.options["beta"] = b.pick(0.5, 0.5, 0.1, 0.999, 1e-6, 1 - 1e-6)
    b.reduction()
    return b.case(
        uqkernels.js_divergence,
        lambda x: {"value": ("r", bounds.jsd(x["value"]))},
        gradient_floor=floor * min(beta, 1 - beta) + 1e-30,
        row_weight=counts.double(),
    )


def kl_divergence(b):
    p_logits = _softmax_logits(b)
    q_logits = _softmax_logits(b, p_logits)
    if b.chance(2):  # or most rows with an absent class would be infinite
        p_logits = b.with_absent_classes(p_logits)
        q_logits = q_logits.masked_fill((p_logits == -math.inf) & (b.uniform("rc") < 0.5), -math.inf)
    both = torch.stack([_add_logits(b, "p_logits", p_logits), _add_logits(b, "q_logits", q_logits)])
    temperature = b.scalar("temperature", b.pick(1.0, 0.3, 4.0))
    with uqkernels.use_backend("reference"):
        exact = uqkernels.kl_divergence(*both, temperature=temperature, reduction="none")
    counts = b.add("mask", b.some_rows(0.7), "r") if b.chance(2) else torch.tensor(True)
    b.reduction()
    return b.case(
        uqkernels.kl_divergence,
        lambda x: {"value": ("r", bounds.jsd(x["value"]))},
        gradient_floor=_softmax_floor(both, temperature).amax(0) * (1 + exact.nan_to_num(0, 0)) + 1e-30,
        row_weight=counts.double(),
    )


def token_scores(b):
    logits = _add_logits(b, "logits", _softmax_logits(b))
    temperature = b.scalar("temperature", b.pick(1.0, 0.3, 4.0))
    if not b.chance(4):
        b.target()
    size = logits.nan_to_num(0, 0, 0).abs().amax(-1) / temperature

    def limits(x):
        found = {
            "entropy": bounds.entropy(x["entropy"]),
            "logsumexp": 1e-6 * (size + math.log(b.classes)) + 1e-30,
            "varentropy": bounds.varentropy(x["varentropy"], x["entropy"]),
            "mean_logit": 2e-6 * size + 1e-30,
        }
        found |= {"log_prob": bounds.log_prob(x["log_prob"])} if "log_prob" in x else {}
        return {name: ("r", bound) for name, bound in found.items()}

    floor, silent = _softmax_floor(logits, temperature), b.silent("log_prob", "entropy", "logsumexp")
    return b.case(uqkernels.token_scores, limits, gradient_floor=floor, silent=silent)


SOFT = (soft_evidential_loss, soft_mixture_loss)
WITH_MEMBERS = (
    mixture_loss,
    soft_mixture_loss,
    mixture_target_kl,
    mixture_uncertainty,
    fisher_proxy,
    uncertainty_decomposition,
)
ALL = (
    dirichlet_kl,
    dirichlet_pair_kl,
    evidential_loss,
    soft_evidential_loss,
    dirichlet_uncertainty,
    entropy,
    js_divergence,
    kl_divergence,
    token_scores,
    *WITH_MEMBERS,
)


@allowing_extreme_inputs()
def check_drawn(family, builder, backend):
    case = family(builder)
    others, exact = check(case, backend)
    if "prediction" in others:
        # Classes whose probabilities differ by less than float32 resolves may swap.
        tensors = {name: x.values.double() for name, x in case.inputs.items()}
        options = {**case.options, "return_probs": True} | ({"member_dim": -2} if "k" in builder.axes else {})
        with uqkernels.use_backend("reference"):
            probs = case.op(**tensors, **options).probs
        chosen = probs.gather(-1, others["prediction"].unsqueeze(-1)).squeeze(-1)
        assert not (chosen < exact["confidence"] * (1 - 1e-5)).any()
