"""GUIDE's gates: how much of its refinement each expert applies to each class."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import ranks

GatePolicy = Literal["decomposed", "total", "inverse_frequency", "constant"]


class ClassGates(nn.Module):
    """g[e, c] = low + (high − low) σ(a_e raise_c − b_e lower_c + γ_e), and the class averages behind it.

    `policy` says what raises and what lowers a class's gate; `None` holds every gate at mid-range.
    """

    controls: Tensor
    averages: Tensor
    observed: Tensor
    rarity: Tensor

    def __init__(
        self,
        class_counts: Tensor,
        num_experts: int,
        policy: GatePolicy | None,
        gate_range: tuple[float, float],
        momentum: float,
    ) -> None:
        super().__init__()
        if len(gate_range) != 2 or not 0 <= gate_range[0] <= gate_range[1] < math.inf:
            raise ValueError(f"gate_range must be (low, high) with 0 ≤ low ≤ high, got {gate_range}")
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, got {momentum}")
        self.policy, self.gate_range, self.momentum = policy, gate_range, momentum
        num_classes = len(class_counts)
        # One expert has no epistemic uncertainty; ln 2 only keeps 0/0 away.
        self.max_epistemic, self.max_entropy = math.log(max(num_experts, 2)), math.log(num_classes)
        # A buffer, not a parameter: no optimiser, weight decay or DDP reducer can reach it by accident.
        # Rows: a and b before their softplus (so both start at 1), and γ.
        unit = math.log(math.expm1(1.0))
        self.register_buffer("controls", torch.tensor([[unit], [unit], [0.0]]).repeat(1, num_experts))
        self.register_buffer("averages", torch.zeros(2, num_classes))  # epistemic and aleatoric, in nats
        self.register_buffer("observed", torch.zeros(num_classes, dtype=torch.bool))
        self.register_buffer("rarity", (class_counts.min() / class_counts).float())
        # This epoch's sums of (epistemic, aleatoric, 1) by class. Not a buffer, because DDP overwrites
        # every rank's buffers with rank 0's before each forward pass.
        self.pending = torch.zeros(3, num_classes, dtype=torch.float32)

    def forward(self, controls: Tensor | None = None) -> Tensor:
        """The [E, C] gates, under `controls` if they are given and else under the module's own."""
        raw_a, raw_b, offset = (self.controls if controls is None else controls).unsqueeze(-1)
        (raising, lowering), known = self.drivers()
        drive = F.softplus(raw_a) * raising - F.softplus(raw_b) * lowering + offset
        low, high = self.gate_range
        return low + (high - low) * torch.sigmoid(drive * known)

    def drivers(self) -> tuple[Tensor, Tensor]:
        """The [2, C] values that raise and lower the gates, and the classes that may leave mid-range."""
        epistemic, aleatoric = self.averages
        nothing, known = torch.zeros_like(epistemic), self.observed
        if self.policy == "decomposed":
            drivers = torch.stack([epistemic / self.max_epistemic, aleatoric / self.max_entropy])
        elif self.policy == "total":
            drivers = torch.stack([(epistemic + aleatoric) / self.max_entropy, nothing])
        else:
            drivers = torch.stack([self.rarity if self.policy == "inverse_frequency" else nothing, nothing])
            known = torch.full_like(known, self.policy is not None)
        return drivers, known

    def observe(self, epistemic: Tensor, aleatoric: Tensor, target: Tensor) -> None:
        """Add a batch to this epoch's sums. The gates do not change before `update_averages`."""
        rows = torch.stack([epistemic, aleatoric, torch.ones_like(epistemic)]).detach().float()
        # GradScaler skips a step that overflowed; such rows must not poison the averages for good.
        rows = torch.where(rows.isfinite().all(0), rows, 0.0)
        if self.pending.device != rows.device:
            self.pending = self.pending.to(rows.device)
        # In place: under "reduce-overhead" a new tensor would live in memory that the next step reuses.
        self.pending.index_add_(1, target, rows)

    def update_averages(self, group: ranks.Group = None) -> None:
        """Add this epoch's class means to the moving averages. A class's first mean is taken whole."""
        pending = ranks.sum_(self.pending.to(self.averages.device, copy=True), group)
        sums, counts = pending[:2], pending[2]
        weight = torch.where(self.observed, 1 - self.momentum, torch.ones_like(counts)) * (counts > 0)
        self.averages += weight * (sums / counts.clamp(min=1) - self.averages)
        self.observed |= counts > 0
        self.pending.zero_()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The sums of an interrupted epoch do not belong to the loaded model."""
        if f"{prefix}averages" in state_dict:
            with torch.inference_mode(False):
                self.pending = torch.zeros_like(self.pending)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ClassGates":
        """`pending` follows the buffers to their device, and keeps its dtype."""
        super()._apply(fn, recurse)
        device = self.averages.device
        empty = self.pending.is_meta
        self.pending = torch.zeros_like(self.pending, device=device) if empty else self.pending.to(device)
        return self
