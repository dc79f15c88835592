"""Saving a module's settings beside its weights, and undoing a change that failed halfway."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from ._warnings import warn

_OPAQUE = object()


class KeepsSettings(nn.Module):
    """A module that warns when it is given weights from other settings, and that a failed load leaves alone.

    The settings are the constructor's arguments. As in scikit-learn, each is read back from the attribute of
    its name, or else from `self.settings`. Modules and functions are left out. They travel in the metadata
    that torch attaches to a `state_dict`, so the keys are those of a plain module.
    """

    #: The arguments that decide no result of a trained module.
    _UNCOMPARED: ClassVar[tuple[str, ...]] = ()

    _has_load_hook = False

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, but a load that fails changes nothing, and other settings raise a `UsageWarning`.

        Args:
            state_dict: of this release or an earlier one.
            strict: whether its keys must be exactly this module's.
            assign: whether to keep its tensors rather than copy their values.

        Returns:
            torch's pair of `missing_keys` and `unexpected_keys`.
        """
        with undone_on_error(self):
            return super().load_state_dict(state_dict, strict, assign)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON holds them."""
        buffers = dict(self.named_buffers(recurse=False))
        arguments: dict[str, Any] = {}
        for name in constructor_arguments(type(self)):
            if name in buffers:
                if not buffers[name].is_meta:
                    arguments[name] = buffers[name].tolist()
                continue
            owners = (self, getattr(self, "settings", None))
            values = [x for owner in owners if (x := as_json(getattr(owner, name, _OPAQUE))) is not _OPAQUE]
            if values:
                arguments[name] = next((x for x in values if x is not None), None)
        return arguments

    def _compared_settings(self) -> dict[str, Any]:
        return {name: x for name, x in self._arguments().items() if name not in self._UNCOMPARED}

    def _write_settings(self, state_dict: Any, prefix: str) -> None:
        metadata = getattr(state_dict, "_metadata", {})
        metadata.get(prefix[:-1], {})["settings"] = self._compared_settings()

    def _read_settings(self, state_dict: dict[str, Any], prefix: str, metadata: Any) -> Mapping[str, Any]:
        is_loaded = any(key.startswith(prefix) for key in state_dict)
        return metadata.get("settings", {}) if is_loaded else {}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._write_settings(destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        # Inside another module our `load_state_dict` is not called, so the hook has to undo a failure.
        snapshot, errors = Snapshot(self) if prefix else None, args[-1]
        with snapshot.restored_on_error() if snapshot else nullcontext():
            changed = differences(
                self._read_settings(state_dict, prefix, metadata), self._compared_settings()
            )
        if not self._has_load_hook:
            self.register_load_state_dict_post_hook(_finish_load)
            self._has_load_hook = True
        self._loading = snapshot, changed, errors, len(errors)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        # Otherwise the rest of an autocast block would go on with its copies of the old weights.
        torch.clear_autocast_cache()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loading"}


def _finish_load(module: KeepsSettings, incompatible_keys: object) -> None:
    snapshot, changed, errors, errors_before = vars(module).pop("_loading", (None, [], [], 0))
    if len(errors) > errors_before:
        if snapshot is not None:
            snapshot.restore()
    elif changed:
        warn(
            f"state_dict was saved under other settings than this {type(module).__name__}'s: "
            f"{'; '.join(changed)}. Build it with the saved ones to get the saved model's results."
        )


def constructor_arguments(kind: type) -> list[str]:
    """The names that `kind` and its bases take."""
    constructors = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    parameters = (x for each in constructors for x in list(inspect.signature(each).parameters.values())[1:])
    return list(dict.fromkeys(x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)))


def as_json(value: Any) -> Any:
    """`value` in JSON's types, or `_OPAQUE`."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        items = [as_json(item) for item in value]
        return _OPAQUE if any(item is _OPAQUE for item in items) else items
    return _OPAQUE


def json_items(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that JSON can hold."""
    return {name: x for name, value in values.items() if (x := as_json(value)) is not _OPAQUE}


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that differs. One that either side lacks is from another release."""
    return [
        f"{name} was {saved[name]!r} and is {value!r}"
        for name, value in current.items()
        if name in saved and not _is_same(saved[name], value)
    ]


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, float) and isinstance(b, float):  # either may have been through float32
        return math.isclose(a, b, rel_tol=1e-6)
    return a == b


class Snapshot:
    """A module's attributes and tensors as they are now. The copies are in main memory."""

    def __init__(self, module: nn.Module, parameters: bool = True) -> None:
        tables = [vars(each) for each in module.modules()]
        tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
        self.tables = [(table, dict(table)) for table in tables]
        self.tensors = [
            (x, x.detach().to("cpu", copy=True))
            for x in chain(module.parameters() if parameters else (), module.buffers())
            if not (nn.parameter.is_lazy(x) or x.is_meta)
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for table, entries in self.tables:
            table.clear()
            table.update(entries)
        for tensor, copy in self.tensors:
            value = copy.to(tensor.device)
            if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
                tensor.data = value
            elif not torch.equal(tensor, value):
                tensor.copy_(value)

    @contextmanager
    def restored_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.restore()
            raise


def undone_on_error(module: nn.Module, parameters: bool = True) -> Any:
    """A block that either finishes or leaves `module` as it was; without `parameters`, all but those."""
    return Snapshot(module, parameters).restored_on_error()
