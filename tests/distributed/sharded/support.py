"""Every rank holds the whole inputs, so each can compare a sharded call with one process's."""

import dataclasses

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.registry import tensors_of


def spread(x, mesh, *dims):
    """Shards a dimension of `x`, or none, over each of the mesh's. `x` gets the whole gradient."""
    placements = [Replicate() if dim is None else Shard(dim % x.dim()) for dim in dims]
    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def whole(result):
    if dataclasses.is_dataclass(result):
        return dataclasses.replace(result, **{k: whole(x) for k, x in vars(result).items() if x is not None})
    if isinstance(result, tuple):
        return tuple(map(whole, result))
    assert isinstance(result, DTensor)
    return result.full_tensor()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def results_and_gradients(call, *variables):
    variables = [x.detach().requires_grad_() for x in variables]
    results = tensors_of(call(*variables))
    wanted = [x for x in results if x.requires_grad]
    upstream = [randn(*x.shape, seed=i) / (1 + x.detach().abs().nan_to_num(0)) for i, x in enumerate(wanted)]
    gradients = torch.autograd.grad(wanted, variables, upstream, materialize_grads=True) if wanted else ()
    return [*(x.detach() for x in results), *gradients]


def assert_same(sharded, plain, *variables, rtol=2e-5, atol=2e-6):
    found = results_and_gradients(lambda *x: whole(sharded(*x)), *variables)
    assert_close(found, results_and_gradients(plain, *variables), rtol=rtol, atol=atol, equal_nan=True)


def chained_calls(target, classes, as_they_are=False):
    """A call of two sides' logits for each chain rule, and for each option that takes a way of its own.

    The concentrations are made from the logits, unless those are positive `as_they_are`.
    """
    mask, first = target != -100, target.clamp(min=0).unsqueeze(-1)
    ids = torch.cat([(first + 2) % classes, first, first, torch.full_like(first, -100), first], -1)
    top = uq.TopK(randn(*target.shape, 3).log_softmax(-1)[..., :2], ids[..., :2] % classes)

    def alpha(x):
        return x if as_they_are else x.sigmoid() + 0.5

    return {
        "token_scores": lambda p, q: uq.token_scores(p, target, temperature=2.0),
        "top_k": lambda p, q: uq.token_scores(p, target, top_k=3),
        "several_ids": lambda p, q: uq.token_scores(p, ids, top_k=2, temperature=1.5),
        "entropy": lambda p, q: uq.entropy(p),
        "kl_divergence": lambda p, q: uq.kl_divergence(q, p, mask=mask),
        "js_divergence": lambda p, q: uq.js_divergence(p, q, mask=mask, beta=0.3, temperature=2.0),
        "kl_from_top_k": lambda p, q: uq.kl_divergence(top, p, mask=mask),
        "js_to_top_k": lambda p, q: uq.js_divergence(p, top, mask=mask, reduction="none", temperature=2.0),
        "decomposition": lambda p, q: uq.uncertainty_decomposition(
            [p, q], torch.tensor([1.0, 3]), member_dim=0
        ),
        "dirichlet_kl": lambda p, q: uq.dirichlet_kl(alpha(p)),
        "dirichlet_pair_kl": lambda p, q: uq.dirichlet_kl(alpha(p), alpha(q)),
        "evidential_loss": lambda p, q: uq.evidential_loss(p, target, clip=4.0),
        "evidential_center": lambda p, q: uq.evidential_loss(p, target, center=True, data_term="mse"),
        "dirichlet_uncertainty": lambda p, q: uq.dirichlet_uncertainty(p),
        "uncertainty_center": lambda p, q: uq.dirichlet_uncertainty(p, center=True),
    }
