"""Bad input gets an error that names the argument and the cause, before any kernel runs."""

import math

import pytest
import torch

import uqkernels as uq
from tests.support.calls import logits

Z, HEADS, Y = logits(4, 5), logits(4, 3, 5), torch.zeros(4, dtype=torch.int64)


def loss(**options):
    return lambda: uq.evidential_loss(**{"logits": Z, "target": Y, **options})


def mixture(**options):
    return lambda: uq.mixture_loss(
        **{"logits": HEADS, "weights": None, "target": Y, "member_dim": 1, **options}
    )


def decomposition(*args, **options):
    return lambda: uq.uncertainty_decomposition(HEADS, *args, member_dim=1, **options)


BAD = [
    (loss(logits=Z.numpy()), TypeError, "logits must be a tensor, got ndarray"),
    (loss(logits=Z.long()), TypeError, "logits must be float32.*got torch.int64"),
    (loss(logits=Z.to(torch.complex64)), TypeError, "logits must be float32"),
    (loss(logits=Z.to_sparse()), TypeError, "logits must be an ordinary dense tensor"),
    (loss(logits=Z[:, :0]), ValueError, "logits must have 1 to 16777216 classes, got 0"),
    (loss(logits=Z[:, :1].expand(4, 2**24 + 1)), ValueError, "1 to 16777216 classes"),
    (loss(logits=Z[:1].expand(2**31, 5)), ValueError, "logits must have at most 2147483647 rows"),
    (loss(logits=Z[0, 0]), ValueError, "dim=-1 is not an axis of logits"),
    (loss(dim=2), ValueError, r"dim=2 is not an axis of logits, whose shape is \[4, 5\]"),
    (loss(dim=1.0), TypeError, "dim must be an int"),
    (loss(target=None), TypeError, "target must be a tensor, got NoneType"),
    (loss(target=[0, 0, 0, 0]), TypeError, "target must be a tensor, got list"),
    (loss(target=Y.float()), ValueError, r"soft labels of shape \[4, 5\] or integer .* got torch.float32"),
    (loss(target=Z[0].abs()), ValueError, r"target must be floating soft labels .* of shape \[5\]"),
    (loss(target=Z.long(), label_smoothing=0.1), ValueError, r"got torch.int64 of shape \[4, 5\]"),
    (loss(target=Z.to(torch.float8_e5m2)), TypeError, "target must be float32, bfloat16"),
    (loss(target=Z.abs(), ignore_index=0), ValueError, "ignore_index=0 names a class"),
    (loss(target=Y + 5, label_smoothing=0.1), ValueError, "target holds 5, which is neither"),
    (loss(target=Z > 0, label_smoothing=0.1), ValueError, r"got torch.bool of shape \[4, 5\]"),
    (loss(target=Y.float()[:, None]), ValueError, r"if it holds class indices, cast it with \.long"),
    (loss(target=Z.long()), ValueError, r"if it is one-hot, pass its argmax\(1\)"),
    (loss(label_smoothing=1.5), ValueError, "label_smoothing must lie between 0 and 1, got 1.5"),
    (loss(label_smoothing=math.nan), ValueError, "label_smoothing must lie between 0 and 1, got nan"),
    (loss(label_smoothing=torch.zeros(())), TypeError, "label_smoothing must be a number, got Tensor"),
    (loss(target=Y.cfloat()), TypeError, "target must hold integer class indices"),
    (loss(target=Y[None]), ValueError, r"target must have shape \[4\] .* \[4, 5\], got \[1, 4\]"),
    (loss(target=Y.to("meta")), ValueError, "target is on meta, but logits is on cpu"),
    (loss(gate=Z[0]), ValueError, r"gate must have shape \[4, 5\]"),
    (loss(gate=Z, data_term="mse"), ValueError, "gate needs data_term 'log' or 'brier'"),
    (loss(scale=2.0), TypeError, "scale must be a tensor, got float"),
    (loss(scale=Z[:, :1]), ValueError, r"scale must have shape \[4\]"),
    (loss(class_weight=Z[0, :4]), ValueError, r"class_weight must have shape \[5\]"),
    (loss(data_term="nll"), ValueError, "data_term must be one of 'log', .* got 'nll'"),
    (loss(activation=torch.exp), ValueError, "activation must be one of"),
    (loss(reduction=["mean"]), ValueError, "reduction must be one of"),
    (loss(clip=61.0), ValueError, "clip must be at most 60"),
    (loss(clip=0), ValueError, "clip must be a finite number above 0"),
    (loss(clip=None), TypeError, "clip must be a number"),
    (loss(prior=-1), ValueError, "prior must be a finite number of at least 0"),
    (loss(prior=torch.ones(5)), ValueError, r"prior must be a number or a 0-d tensor, got shape \[5\]"),
    (loss(kl_weight=math.nan), ValueError, "kl_weight must be a finite number"),
    (loss(kl_weight="0.1"), TypeError, "kl_weight must be a number, got str"),
    (loss(kl_mask_target="no"), TypeError, "kl_mask_target must be True or False"),
    (loss(ignore_index=None), TypeError, "ignore_index must be an int"),
    (loss(ignore_index=2**63), ValueError, "ignore_index must fit in 64 bits"),
    (mixture(target=HEADS.abs()), ValueError, r"soft labels of shape \[4, 5\] .* of shape \[4, 3, 5\]$"),
    (mixture(label_smoothing=-1), ValueError, "label_smoothing must lie between 0 and 1, got -1"),
    (mixture(member_dim=None), TypeError, "member_dim must be an int"),
    (mixture(member_dim=2), ValueError, "member_dim=2 and dim=-1 are the same axis"),
    (mixture(logits=HEADS[:, :0]), ValueError, "1 to 1024 members along member_dim, got 0"),
    (mixture(logits=HEADS[:, :1].expand(4, 1025, 5)), ValueError, "1 to 1024 members"),
    (mixture(weights=torch.ones(4)), ValueError, r"weights must have shape \[4, 3\] or \[3\]"),
    (mixture(weights=torch.ones(1, 3)), ValueError, r"weights must have shape .* got \[1, 3\]"),
    (mixture(member_scale=torch.ones(4, 3)), ValueError, "with member_scale, logits must have size 1"),
    (mixture(logits=HEADS[:, :1], member_scale=torch.ones(3)), ValueError, "member_scale must have shape"),
    (lambda: uq.mixture_uncertainty(HEADS), TypeError, "member_dim"),
    (lambda: uq.mixture_target_kl(HEADS, Y, concentration=0, member_dim=1), ValueError, "concentration must"),
    (lambda: uq.fisher_proxy(HEADS, Z, member_dim=1), TypeError, "soft labels are not supported"),
    (lambda: uq.dirichlet_kl(Z, Z[:1]), ValueError, r"other must have shape \[4, 5\] or \[5\]"),
    (lambda: uq.entropy(Z, temperature=0), ValueError, "temperature must be a finite number above 0"),
    (decomposition(from_logits=False, temperature=2.0), ValueError, "temperature must be the number 1"),
    (decomposition(torch.ones(3, requires_grad=True)), ValueError, "weights get no gradient"),
    (lambda: uq.js_divergence(Z, Z, beta=1.0), ValueError, "beta must lie strictly between 0 and 1"),
    (lambda: uq.js_divergence(Z, Z[:, :4]), ValueError, r"q_logits must have shape \[4, 5\]"),
    (lambda: uq.js_divergence(Z, Z, mask=Z[:, 0]), TypeError, r"a bool or integer tensor.* mask.bool\(\)"),
    (lambda: uq.gaussian_nll(Z[:, :1], Z[:, :1], Z[:, 0]), ValueError, r"target .* \[4, 1\], got \[4\]"),
    (
        lambda: uq.fisher8_loss(*Z[0, 0].expand(3, 2**32)),
        ValueError,
        "mean must have at most 4000000000 points",
    ),
    (lambda: uq.fisher8_loss(Z, Z, Z, output_dim=2), ValueError, "output_dim=2 is not an axis of mean"),
    (lambda: uq.fisher_precondition(Z, Z, Z, normalize=True), ValueError, "normalize must be one of"),
    (lambda: uq.use_backend("gpu"), ValueError, "name must be one of 'auto', 'reference', 'cpu'"),
]


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(("call", "kind", "message"), BAD, ids=[message for _, _, message in BAD])
def test_bad_input(name, call, kind, message):
    with uq.use_backend(name):
        loss()()  # a remembered good call must not let a bad one through
        with pytest.raises(kind, match=message):
            call()
