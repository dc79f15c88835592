"""The file from which `fit` resumes a run."""

import math
import os
import pickle
from collections import Counter
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._state import constructor_arguments, differences, json_items, undone_on_error
from ..._warnings import warn
from .. import ranks
from ..batches import Loader, length_of
from ..files import PathLike, check_writable, local_path, replacing
from .fingerprint import changed_parts, fingerprint, row_indices
from .run import Run

FORMAT_KEY = "uqkernels_checkpoint"
FORMAT_VERSION = 2

# Arguments of torch's optimisers and schedulers that move during a run, or only choose an implementation.
_UNCOMPARED = ("lr", "last_epoch", "foreach", "fused", "capturable", "differentiable")


class Checkpoint:
    """A run's file. Every rank makes each call, and only the first touches the file."""

    def __init__(self, path: PathLike, run: Run, train_loader: Loader, val_loader: Loader | None) -> None:
        self.path, self.run, self.group = local_path("checkpoint", path), run, run.method.process_group
        if self.path.is_dir() or os.fsdecode(path).endswith(("/", os.sep)):
            raise IsADirectoryError(f"checkpoint must name a file, such as {self.path / 'run.pt'}")
        self.generator = getattr(train_loader, "generator", None)
        self.setup = _describe(run) | _describe_loaders(train_loader, val_loader, self.group)
        loaders = {"train_loader": train_loader, "val_loader": val_loader}
        self.data = ranks.gather({name: fingerprint(x, name) for name, x in loaders.items()}, self.group)

    def save(self) -> None:
        run, device, rng = self.run, self.run.method.device, {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            rng[device.type] = torch.get_device_module(device).get_rng_state(device)
        if isinstance(self.generator, torch.Generator):
            rng["loader"] = self.generator.get_state()
        state = {
            FORMAT_KEY: FORMAT_VERSION,
            "setup": self.setup,
            "data": self.data,
            "model": run.method.state_dict(),
            "best": run.stopping and run.stopping.best,
            "optimizer": _loadable(run.optimizer.state_dict()),
            "scheduler": run.scheduler and _loadable(run.scheduler.state_dict()),
            "step": run.step,
            "history": _loadable(run.history, others_as_text=True),
            "rng": ranks.gather(rng, self.group),
        }
        ranks.on_first(lambda: _write(state, self.path, verify=len(run.history) == 1), self.group)

    def resume(self) -> bool:
        """Takes up the run in the file, if there is one."""
        run, state = self.run, ranks.on_first(lambda: _open(self.path), self.group)
        if state is None:
            return False
        if changed := self._changes(state):
            raise self._refusal("; ".join(changed))
        with undone_on_error(run.method):
            try:
                # The settings have been compared as they were at the start; `on_epoch_end` may anneal some.
                state["model"].pop("settings_json", None)
                run.method.load_state_dict(state["model"])
                run.optimizer.load_state_dict(state["optimizer"])
            except (RuntimeError, ValueError) as error:
                raise self._refusal(str(error).rstrip(". ")) from error
        if run.scheduler is not None:
            run.scheduler.load_state_dict(state["scheduler"])
        if run.stopping is not None:
            run.stopping.best = state["best"]
        run.step, run.history = state["step"], state["history"]

        rng, device = state["rng"][ranks.rank_of(self.group)], run.method.device
        torch.set_rng_state(rng["cpu"])
        if device.type != "cpu" and device.type in rng:
            torch.get_device_module(device).set_rng_state(rng[device.type], device)
        if isinstance(self.generator, torch.Generator) and "loader" in rng:
            self.generator.set_state(rng["loader"])
        return True

    def _changes(self, state: dict[str, Any]) -> list[str]:
        changed = differences(state["setup"], self.setup)
        for saved, current in zip(state["data"], self.data, strict=False):
            for name in current:
                changed += [f"{name} has other {part}" for part in changed_parts(saved[name], current[name])]
        # Format 1 does not say how long an epoch was. Past its end, a decay would hold the rate at 0.
        batches, epochs = self.setup["the number of batches"], len(state["history"])
        if state[FORMAT_KEY] == 1 and batches and state["step"] > epochs * batches:
            changed.append(f"the number of batches was {math.ceil(state['step'] / epochs)} and is {batches}")
        return list(dict.fromkeys(changed))

    def _refusal(self, what_differs: str) -> ValueError:
        return ValueError(
            f"checkpoint {self.path} is from a run of another kind: {what_differs}. Pass another path to "
            'start a new run; to start it from these weights, load torch.load(path)["model"] first.'
        )


def _describe(run: Run) -> dict[str, Any]:
    """What a resumed run has to share with the saved one. Loading would overwrite much of it in silence."""
    optimizer, scheduler, size = run.optimizer, run.scheduler, ranks.size_of(run.method.process_group)
    setup = {
        "the method": type(run.method).__name__,
        "the optimizer": type(optimizer).__name__,
        "the scheduler": scheduler and type(scheduler).__name__,
        "lr": [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups],
        "the group": f"{size} ranks" if size > 1 else "1 rank",
        "early stopping's monitor": run.stopping and run.stopping.key,
        "max_grad_norm": run.max_grad_norm,
        **{f"the method's {name}": value for name, value in run.method._compared_settings().items()},
        **{f"the optimizer's {k}": x for k, x in optimizer.defaults.items() if k not in _UNCOMPARED},
    }
    if scheduler is not None:
        names = [name for name in constructor_arguments(type(scheduler)) if name not in _UNCOMPARED]
        setup |= {f"the scheduler's {name}": x for name, x in vars(scheduler).items() if name in names}
    if isinstance(backbone := getattr(run.method, "backbone", None), nn.Module):
        # Layers without weights, such as activations, leave no trace in a state_dict.
        kinds = (type(layer) for layer in backbone.modules())
        layers = (kind.__name__ for kind in kinds if kind.__module__.startswith("torch.nn.modules"))
        counts = Counter(name.removeprefix("Lazy") for name in layers)
        setup["the backbone"] = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    return json_items(setup)


def _describe_loaders(train_loader: Loader, val_loader: Loader | None, group: ranks.Group) -> dict[str, Any]:
    batches = max(ranks.gather(length_of(train_loader), group))
    own: dict[str, Any] = {"val_loader": "missing" if val_loader is None else "given"}
    if isinstance(train_loader, DataLoader) and (indices := row_indices(train_loader)) is not None:
        own["batch_size"] = getattr(train_loader.batch_sampler, "batch_size", None)
        own["the number of rows"] = len(indices)
    first_ranks = ranks.gather(json_items(own), group)[0]
    return {"the number of batches": None if batches == math.inf else batches, **first_ranks}


def _open(path: Path) -> dict[str, Any] | None:
    """The state in `path`, if it exists. An unwritable place fails now rather than after the first epoch."""
    check_writable(path)
    return _read(path) if path.exists() else None


def _write(state: dict[str, Any], path: Path, verify: bool) -> None:
    with replacing(path) as file:
        torch.save(state, file)
    if verify and (classes := torch.serialization.get_unsafe_globals_in_checkpoint(path)):
        warn(
            f"checkpoint holds objects that torch.load refuses under weights_only, so resuming {path} will "
            f"need torch.serialization.add_safe_globals for {classes}. Keep tensors and numbers in your "
            "model's, optimizer's and scheduler's state."
        )


def _loadable(value: Any, others_as_text: bool = False) -> Any:
    """`value` in the types that `weights_only` accepts, which NumPy's are not."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if type(value) is dict or (others_as_text and isinstance(value, Mapping)):
        return {_loadable(k, others_as_text): _loadable(x, others_as_text) for k, x in value.items()}
    if type(value) in (list, tuple) or (others_as_text and isinstance(value, list | tuple)):
        items = [_loadable(item, others_as_text) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if not others_as_text or value is None or type(value) in (bool, bytes):
        return value
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value)


def _read(path: Path) -> dict[str, Any]:
    foreign = f"checkpoint {path} exists but is not a readable checkpoint of fit; it was left as it is"
    try:
        with torch.serialization.safe_globals(_numpy_globals()):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
        raise ValueError(foreign) from error
    if not isinstance(state, dict) or FORMAT_KEY not in state:
        raise ValueError(foreign)
    if state[FORMAT_KEY] > FORMAT_VERSION:
        raise ValueError(f"checkpoint {path} has format {state[FORMAT_KEY]}; upgrade uqkernels to read it")
    return _from_format_1(state) if state[FORMAT_KEY] == 1 else state


def _numpy_globals() -> list[Any]:
    """What NumPy's numbers and arrays are pickled with: format 1 let them into the history."""
    rebuilders = [value.__reduce__()[0] for value in (np.float64(0), np.zeros(1))]
    needed = [*rebuilders, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefd"}]
    # Leaving `safe_globals` would also remove those that the user has added.
    return [each for each in needed if each not in torch.serialization.get_safe_globals()]


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Its setup was a list: the classes' names, the learning rates, and the ranks if there were several."""
    words = [item for item in state["setup"] if isinstance(item, str)]
    group = words.pop() if words[-1].endswith(" ranks") else "1 rank"
    setup = {
        **dict(zip(("the method", "the optimizer", "the scheduler"), [*words, None], strict=False)),
        "lr": [item for item in state["setup"] if isinstance(item, float)],
        "the group": group,
        "early stopping's monitor": None,
    }
    return {**state, "setup": setup, "data": [], "best": None}
