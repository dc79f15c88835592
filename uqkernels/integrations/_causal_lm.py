"""Runs a causal language model up to its head.

The model's own `forward` runs, so DDP, PEFT and mixed precision act as usual. Its head is swapped for a
probe, whose known logits show what the model does to them afterwards.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..runtime.declaration import is_dtensor
from ..scaling.linear_logits import LinearLogits

Transform = tuple[float, float | None]  # logit_scale and softcap

# The names that configurations have for these, and the power to which each scale is applied.
_SCALES = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")

# Reading the probe waits for the device, so it is done once for a model and its configured values.
_verified: WeakKeyDictionary[nn.Module, dict[tuple[Transform, ...], Transform]] = WeakKeyDictionary()


def linear_logits(model: nn.Module, **inputs: Any) -> LinearLogits:
    """`model(**inputs).logits` as `LinearLogits`, with the model's own scale and softcap.

    It refuses a model that does anything else to its head's output. The head is swapped out during the call,
    so no other thread may run the same model meanwhile.

    Args:
        model: a causal language model of `transformers`, which PEFT or DDP may wrap, and `fully_shard`
            or `parallelize_module` may have sharded.
        **inputs: its arguments. `labels` is left out, and `use_cache` is off unless a cache is given.

    Returns:
        The logits, `[B, T, V]`. Position t predicts token t + 1.

    Example:
        >>> import torch, transformers
        >>> from uqkernels.integrations.transformers import linear_logits
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
        >>> linear_logits(model, input_ids=torch.tensor([[5, 6, 7]]))
        LinearLogits(shape=[1, 3, 50257], dtype=torch.float32, device=cpu)
    """
    inner = _unwrapped(model)
    head, name = inner.get_output_embeddings(), type(inner).__name__
    inputs = {"use_cache": inputs.get("past_key_values") is not None, **inputs, "return_dict": True}
    inputs.pop("labels", None)
    with _probing(inner, head) as probe:
        logits = model(**inputs).logits
    if len(probe.calls) != 1:
        raise ValueError(f"model ({name}) must call its head once, but called it {len(probe.calls)} times")
    hidden, dtype, given = probe.calls[0]
    candidates, verified = _candidates(inner.config.get_text_config()), _verified.setdefault(inner, {})
    if candidates not in verified:
        verified[candidates] = _matching(candidates, given, logits, name)
    scale, softcap = verified[candidates]
    if logits.requires_grad and any(hasattr(x, "reshard") for x in model.modules()):  # FSDP2's method
        hidden = _AfterTheOutput.apply(hidden, logits)
    # The autocast that the head ran under may have been inside the model's forward.
    with torch.autocast(hidden.device.type, dtype, enabled=dtype in (torch.bfloat16, torch.float16)):
        return LinearLogits.from_module(hidden, head, logit_scale=scale, softcap=softcap)


class _AfterTheOutput(torch.autograd.Function):
    """Leads the backward pass through the model's output, with no gradient. FSDP2's own starts there."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, output: Tensor) -> Tensor:
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _unwrapped(model: Any) -> Any:
    inner = model
    while not hasattr(inner, "get_output_embeddings") and hasattr(inner, "module"):
        inner = inner.module
    has_head = hasattr(inner, "get_output_embeddings") and inner.get_output_embeddings() is not None
    if not has_head or inner.config.is_encoder_decoder:
        raise TypeError(f"model must be a causal language model with its head, got {type(inner).__name__}")
    return inner


class _Probe(nn.Module):
    """Keeps the head's input, and returns one row of known logits."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.calls: list[tuple[Tensor, torch.dtype, Tensor]] = []

    @property
    def weight(self) -> Any:
        return self.head.weight  # some models look at its dtype

    def forward(self, hidden: Tensor) -> Tensor:
        row = self.head(hidden[:1, :1])
        row = row.to_local() if is_dtensor(row) else row
        known = torch.linspace(-200, 200, row.shape[-1], dtype=torch.float32, device=row.device)
        self.calls.append((hidden, row.dtype, known.expand_as(row)))
        # The row stays in the graph, where DDP looks for the parameters that were used.
        return row.to(torch.float32, copy=True).copy_(known)


@contextmanager
def _probing(model: nn.Module, head: nn.Module) -> Iterator[_Probe]:
    parent, name = next((x, name) for x in model.modules() for name, y in x.named_children() if y is head)
    probe = _Probe(head)
    setattr(parent, name, probe)
    try:
        yield probe
    finally:
        setattr(parent, name, head)


def _candidates(config: Any) -> tuple[Transform, ...]:
    """A configuration may hold a value that its model never applies, so each can also be absent."""
    scales = [getattr(config, name, None) for name in _SCALES]
    factors = [
        x**power for x, power in zip(scales, _SCALES.values(), strict=True) if isinstance(x, int | float)
    ]
    softcaps = filter(None, [getattr(config, name, None) for name in _SOFTCAPS])
    return tuple(product([*factors, 1.0], [*softcaps, None]))


def _matching(candidates: tuple[Transform, ...], given: Tensor, found: Tensor, name: str) -> Transform:
    for scale, softcap in candidates:
        wanted = scale * given if softcap is None else softcap * torch.tanh(scale * given / softcap)
        if found.shape == wanted.shape and torch.allclose(found.to(wanted), wanted, rtol=1e-4, atol=1e-6):
            return scale, softcap
    raise ValueError(
        f"model ({name}) changes its head's output by more than a configured scale and softcap, so "
        "LinearLogits cannot stand for its logits; use model(...).logits"
    )
