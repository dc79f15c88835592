"""What the launcher asks of a fused backend."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from ..declaration import Value
from ..layout import Call

# Takes a Call's inputs, outputs, gradients and saved statistics. True if the inputs' values need a look.
Launch = Callable[[Sequence[Value]], bool | None]


class Unavailable(RuntimeError):
    """A backend cannot run here; the message says why."""


class NotBuilt(Unavailable):
    """The install left the backend out, so nobody expects it to run."""


class Backend(Protocol):
    """Its constructor raises Unavailable if the backend does not load."""

    name: str

    def describe(self) -> str:
        """Its version or instruction set, for the doctor."""

    def check_device(self, device: torch.device) -> None:
        """Raises Unavailable if it cannot serve `device`."""

    def prepare(self, call: Call) -> Launch:
        """Does all the work of a pass that does not depend on the tensors' addresses."""
