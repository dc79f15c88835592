"""The compiled backends. They read raw memory, so every operand has been checked before it gets here."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .kernels import Value
from .layout import Call, View
from .plan import Launch


class Unavailable(RuntimeError):
    """A backend cannot run here; the message says why."""


def load_extension(name: str, needs: str) -> ModuleType:
    qualified = f"{__package__.rpartition('.')[0]}.{name}"
    try:
        return importlib.import_module(qualified)
    except ModuleNotFoundError:
        root = Path(__file__).parents[2]
        if (root / "csrc").is_dir():
            raise Unavailable(
                f"uqkernels was imported from the source tree {root}, where {name} is not built and which "
                f"hides any installed copy: run `pip install -e .` there (needs {needs}), or start Python "
                "in another folder"
            ) from None
        raise Unavailable(f"{qualified} was not built: the install skipped it, or found no {needs}") from None
    except ImportError as error:
        if "UQKERNELS_" in str(error):  # a bad setting is the user's to fix, not a reason to fall back
            raise ValueError(str(error)) from None
        raise Unavailable(f"{qualified} does not load: {error}") from None


def _described(view: View | None) -> tuple | None:
    return None if view is None else (str(view.dtype).removeprefix("torch."), *view[1:])


def bind(module: ModuleType, call: Call) -> Any:
    return module.Kernel(
        call.kernel.name,
        (call.rows, call.members, call.classes),
        (call.kernel.row_slots, call.kernel.member_slots),
        [[_described(view) for view in group] for group in (call.inputs, call.outputs, call.gradients)],
        _described(call.saved),
        call.options,
    )


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self.module = load_extension("_cpu", "C++ compiler")

    def describe(self) -> str:
        return f"{self.module.instruction_set()}, {torch.get_num_threads()} threads"

    def check_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise Unavailable(f"it does not take tensors on {device}")

    def prepare(self, call: Call) -> Launch:
        run = bind(self.module, call).run
        return lambda values: run(values, torch.get_num_threads())


class CudaBackend:
    name = "cuda"

    def __init__(self) -> None:
        self.module = load_extension("_cuda", "nvcc")

    def describe(self) -> str:
        return f"CUDA {self.module.toolkit_version()}"

    def check_device(self, device: torch.device) -> None:
        if device.type != "cuda" or torch.version.hip:
            raise Unavailable(f"it needs tensors on an NVIDIA GPU, and these are on {device}")
        if not torch.cuda.is_available():
            raise Unavailable("torch finds no GPU")
        with self._entered(device) as (index, _):
            problem = self.module.problem(index)
        if problem:
            raise Unavailable(problem)

    def prepare(self, call: Call) -> Launch:
        kernel, device = bind(self.module, call), call.device
        with self._entered(device) as (index, _):
            workspace_floats = kernel.plan(index)

        def launch(values: Sequence[Value]) -> bool:
            with self._entered(device) as (index, stream):
                # From torch's allocator, which knows about streams and graph capture.
                workspace = torch.empty(workspace_floats, dtype=torch.float32, device=device)
                kernel.run(values, workspace.data_ptr(), index, stream)
            return False

        return launch

    @contextmanager
    def _entered(self, device: torch.device) -> Iterator[tuple[int, int]]:
        """Makes the device current; yields its index and its current stream."""
        with torch.cuda.device(device):
            yield torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
