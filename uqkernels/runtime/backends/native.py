"""The compiled backends. They read raw memory, so every operand has been checked before it gets here."""

import importlib
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .. import torch_private
from ..declaration import Value, fingerprint
from ..layout import Call
from .base import Launch, NotBuilt, Unavailable


def load_extension(name: str, needs: str) -> ModuleType:
    qualified = f"uqkernels.{name}"
    try:
        return importlib.import_module(qualified)
    except ModuleNotFoundError:
        root = Path(__file__).parents[3]
        if (root / "csrc").is_dir():
            raise NotBuilt(
                f"uqkernels was imported from the source tree {root}, where {name} is not built and which "
                f"hides any installed copy: run `pip install -e .` there (needs {needs}), or start Python "
                "in another folder"
            ) from None
        raise NotBuilt(f"{qualified} was not built: the install skipped it, or found no {needs}") from None
    except ImportError as error:
        if "UQKERNELS_" in str(error):  # a bad setting is the user's to fix, not a reason to fall back
            raise ValueError(str(error)) from None
        raise Unavailable(f"{qualified} does not load: {error}") from None


def check_is_current(module: ModuleType) -> None:
    """A stale build would read operands in the wrong roles. It is an error, not a reason to fall back."""
    if getattr(module, "fingerprint", None) != fingerprint():
        raise RuntimeError(
            f"{module.__name__} was built from other declarations of the ops than those in this Python code; "
            "reinstall uqkernels (after editing one, first run `python -m tools.generate_headers`)"
        )


def bind(module: ModuleType, call: Call) -> Any:
    return module.Kernel(call, {option.name: call.options[option.name] for option in call.op.kernel_options})


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self.module = load_extension("_cpu", "C++ compiler")

    def describe(self) -> str:
        return f"{self.module.instruction_set()}, {torch.get_num_threads()} threads"

    def check_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise Unavailable(f"it does not take tensors on {device}")
        check_is_current(self.module)

    def prepare(self, call: Call) -> Launch:
        run, threads = bind(self.module, call).run, torch.get_num_threads
        return lambda values: run(values, threads())

    def ask_for_huge_pages(self, buffer: torch.Tensor) -> None:
        """For a fresh, contiguous buffer. The kernels do this for their own outputs."""
        self.module.ask_for_huge_pages(buffer.data_ptr(), buffer.nbytes)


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
        check_is_current(self.module)
        index = self._index_of(device)
        with torch.cuda.device(index):
            problem = self.module.problem(index)
        if problem:
            raise Unavailable(problem)

    def prepare(self, call: Call) -> Launch:
        """The extension would leave its device current, so a launch on another one enters it first."""
        kernel, index = bind(self.module, call), self._index_of(call.device)
        current_device, current_stream = self._current_device, self._current_stream
        with nullcontext() if current_device() == index else torch.cuda.device(index):
            workspace_floats = kernel.plan(index)
        # From torch's allocator, which knows about streams and graph capture.
        new_workspace = partial(torch.empty, workspace_floats, dtype=torch.float32, device=call.device)
        run = kernel.run

        def launch(values: Sequence[Value]) -> None:
            workspace = new_workspace() if workspace_floats else None
            address = 0 if workspace is None else workspace.data_ptr()
            if current_device() == index:
                run(values, address, index, current_stream(index))
            else:
                with torch.cuda.device(index):
                    run(values, address, index, current_stream(index))

        return launch

    _current_device = staticmethod(torch_private.current_cuda_device)
    _current_stream = staticmethod(torch_private.current_raw_stream)

    def _index_of(self, device: torch.device) -> int:
        return torch.cuda.current_device() if device.index is None else device.index
