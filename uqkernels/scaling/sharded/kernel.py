"""An op's fused passes, with its operands and saved statistics by name."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ...runtime.backends.selection import requested
from ...runtime.declaration import OPS, Options
from ...runtime.geometry import Geometry
from ...runtime.launcher import Launcher, launcher_for

IGNORED = -1  # the `ignore_index` of every such call

# A backend saves its statistics in blocks of rows, one statistic after another in each: see `kStatBlock` of
# csrc/cpu/worker.h. Triton has a single block.
_ROWS_PER_BLOCK = {"cpu": 64, "cuda": 1}

_OPTIONS = {
    "dim": -1,
    "reduction": "none",
    "ignore_index": IGNORED,
    "from_logits": True,
    "return_probs": False,
}


def options_of(name: str, arguments: dict[str, Any]) -> Options:
    given = _OPTIONS | arguments
    return tuple([given.get(x.name, x.default) for x in OPS[name].options])


class Kernel:
    """One call on plain tensors whose rows come first. An input that is not named is absent.

    With `member_dim=-2`, or two sides, a statistic of the members is `[..., K]`.
    """

    def __init__(self, name: str, **arguments: Any) -> None:
        self._op = op = OPS[name]
        self._inputs = tuple(arguments.get(x.name) for x in op.inputs)
        options = options_of(name, arguments)
        self._launcher = cast(Launcher, launcher_for(op, self._inputs, options, requested()))
        self._member_names = op.enabled_member_stats(op.named_options(options))
        geometry = Geometry.of(op, self._inputs, options)
        self._rows = [geometry.shape[axis] for axis in geometry.row_axes]
        self._has_members = bool(op.fixed_members) or geometry.member_axis is not None
        self.backend = self._launcher.backend.name

    def _blocks(self, saved: Tensor, planes: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of the same numbers in the backend's layout and in `[statistics, rows]`."""
        count, rows = planes.shape
        block = _ROWS_PER_BLOCK.get(self.backend, rows)
        end = rows // block * block
        return [
            (
                saved[: end * count].view(-1, count, block),
                planes[:, :end].unflatten(1, (-1, block)).transpose(0, 1),
            ),
            (saved[end * count :].view(count, -1), planes[:, end:]),
        ]

    def _planes(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Zeros of `[statistics, rows]`, and each statistic's view of them."""
        names, member_names = self._op.row_stat_names, self._member_names
        planes = torch.zeros(
            self._launcher.stats_model.shape, dtype=torch.float32, device=self._launcher.device
        )
        planes = planes.view(-1, *self._rows)
        named = dict(zip(names, planes, strict=False))
        for i, name in enumerate(member_names):
            members = planes[len(names) + i :: len(member_names)]
            named[name] = members.movedim(0, -1) if self._has_members else members[0]
        return planes.view(len(planes), -1), named

    def forward(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The outputs and the saved statistics."""
        outputs, saved = self._launcher.forward(self._inputs, quiet=True)
        planes, stats = self._planes()
        for source, destination in self._blocks(saved, planes):
            destination.copy_(source)
        return {x.name: y for x, y in zip(self._op.outputs, outputs, strict=False)}, stats

    def backward(
        self, stats: Mapping[str, Tensor], upstream: Mapping[str, Tensor], grads: Mapping[str, Tensor]
    ) -> None:
        """Fills the `grads` of the inputs, as if the forward pass had saved `stats`. Any other is 0."""
        planes, views = self._planes()
        for name, x in stats.items():
            views[name].copy_(x)
        saved = planes.new_empty(planes.numel())
        for destination, source in self._blocks(saved, planes):
            destination.copy_(source)
        outputs = self._op.outputs[: len(self._launcher.output_models)]
        gradients = [upstream[x.name].float() if x.name in upstream else None for x in outputs]
        needs_grad = tuple(x.name in grads for x in self._op.inputs)
        out = [grads[x.name] for x in self._op.inputs if x.name in grads]
        self._launcher.backward(self._inputs, saved, gradients, needs_grad, out)


def stat_names(name: str) -> str:
    """Of a call without centering, separated by spaces."""
    op = OPS[name]
    return " ".join([*op.row_stat_names, *op.enabled_member_stats({"center": False})])
