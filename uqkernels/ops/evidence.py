"""The look at an evidential op's logits that tells whether they give any evidence to learn from."""

import math
from collections.abc import Mapping
from typing import Any

from ..runtime.declaration import Finding

_NO_EVIDENCE = -17.0  # below this, e^u is lost beside a prior of 1 in float32


def lack_of_evidence(sample: Mapping[str, Any], options: Mapping[str, Any]) -> Finding | None:
    """Whether in many rows the top class has a tie that is not real. csrc/cpu/glance.h screens for it."""
    if options["activation"] == "identity":
        return None
    dim, logits = options["dim"], sample["logits"].float()
    is_absent = logits == -math.inf
    if options["center"]:
        logits = logits - logits.masked_fill(is_absent, math.nan).nanmean(dim, keepdim=True)
    if sample.get("member_scale") is not None:
        logits = logits * sample["member_scale"].float()

    is_loss = "reduction" in options
    clip = options["clip"] if options["activation"] == "exp" else math.inf
    prior = min(sample["prior"], 1.0) if isinstance(sample["prior"], float) else 1.0
    lost = _NO_EVIDENCE + math.log(prior) if prior > 0 else -math.inf
    # Inputs far from the training data should have little evidence, so scores get more leeway than losses.
    low = max(lost, -clip if is_loss else min(-clip, _NO_EVIDENCE))
    below, above = (logits < low) | is_absent, (logits > clip) | is_absent
    is_blind = below.all(dim, keepdim=True) | above.all(dim, keepdim=True)
    if is_loss:
        is_blind |= (below | above).all(dim, keepdim=True) & ((logits > clip).sum(dim, keepdim=True) > 1)
    counts = (~is_absent).sum(dim, keepdim=True) > 1
    if (target := sample.get("target")) is not None and not target.is_floating_point():
        counts = counts & (target.long() != options["ignore_index"])
    is_common = (3 if is_loss else 2) * (is_blind & counts).sum() > counts.expand_as(is_blind).sum()
    return is_common, _message(clip, options["center"])


def _message(clip: float, center: bool) -> str:
    if center:
        fix = "Mask classes with -inf, since a large finite number moves the center"
    else:
        fix = "Pass center=True if the model was trained with cross-entropy, which ignores a row's offset"
    beyond, raise_it = (f" or beyond clip={clip:g}", ", or raise clip") if clip < math.inf else ("", "")
    return (
        f"every logit is far below 0{beyond} in many rows, so the classes get equal evidence and no "
        f"gradient. {fix}; otherwise scale the logits down{raise_it}"
    )
