"""A method in a folder: its constructor's arguments as JSON, and its `state_dict` as safetensors."""

import inspect
import json
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from .._extras import require
from .._state import undone_on_error
from .files import PathLike, local_path, replacing

if TYPE_CHECKING:
    from .base import Method

MethodT = TypeVar("MethodT", bound="Method")

# Not config.json and model.safetensors, so that the folder can be a Hugging Face backbone's own.
CONFIG, WEIGHTS = "method_config.json", "method.safetensors"
FORMAT_VERSION = 1


def save(method: "Method", folder: PathLike) -> None:
    safetensors = require("safetensors.torch", "safetensors", "save_pretrained")
    path, state = local_path("folder", folder), method.state_dict()
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise TypeError(f"safetensors holds only tensors, and the state_dict has other objects at {others}")
    config = {
        "format_version": FORMAT_VERSION,
        "method": type(method).__name__,
        "arguments": method._arguments(),
    }
    # Copies, since safetensors refuses tied and strided weights.
    weights = {key: x.to("cpu", copy=True).contiguous() for key, x in state.items()}
    path.mkdir(parents=True, exist_ok=True)
    # Neither file is replaced before both are written.
    with replacing(path / CONFIG) as config_file:
        config_file.write(json.dumps(config, indent=2).encode() + b"\n")
        config_file.flush()
        with replacing(path / WEIGHTS) as weights_file:
            weights_file.write(safetensors.save(weights))


def load(kind: type[MethodT], folder: PathLike, given: dict[str, Any]) -> MethodT:
    safetensors = require("safetensors.torch", "safetensors", "from_pretrained")
    path = local_path("folder", folder)
    if missing := [name for name in (CONFIG, WEIGHTS) if not (path / name).is_file()]:
        raise FileNotFoundError(
            f"folder {path} has no {missing[0]}; it must be one that save_pretrained wrote"
        )
    try:
        config, state = json.loads((path / CONFIG).read_bytes()), safetensors.load_file(path / WEIGHTS)
        version, name, arguments = config["format_version"], config["method"], dict(config["arguments"])
    except Exception as error:  # safetensors' own derives from nothing narrower
        raise ValueError(f"folder {path} has a damaged {CONFIG} or {WEIGHTS}: {error!r}") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"folder {path} has format {version}; upgrade uqkernels to read it")
    if name not in [base.__name__ for base in kind.__mro__]:
        raise ValueError(f"folder {path} holds a {name}, not a {kind.__name__}; call {name}.from_pretrained")

    method = kind(**_constructor_call(kind, arguments, given))
    try:
        with undone_on_error(method):  # the backbone is the user's own
            _cast_to_saved(method, state)
            method.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            f"folder {path} does not fit this {name}. Pass the modules that it was built with, and first "
            f"apply to the backbone whatever was applied then, such as apply_spectral_norm. {error}"
        ) from error
    if isinstance(backbone := given.get("backbone"), nn.Module):
        devices = {parameter.device for parameter in backbone.parameters()}
        if len(devices) == 1:
            method.to(devices.pop())
    return method.eval()


def _constructor_call(kind: type, saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters.values()
    # A subclass may fix some of its base's arguments.
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        saved = {x.name: saved[x.name] for x in parameters if x.name in saved}
    arguments = {name: tuple(x) if isinstance(x, list) else x for name, x in saved.items()} | given
    required = (
        x for x in parameters if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
    )
    if lacking := [x.name for x in required if x.name not in arguments]:
        raise TypeError(
            f"{kind.__name__}.from_pretrained needs {lacking[0]}=, since a folder holds weights and no code"
        )
    return arguments


def _cast_to_saved(method: nn.Module, state: dict[str, Tensor]) -> None:
    """In place, so that tied weights stay tied."""
    pairs = [(name, x, state.get(name)) for name, x in (*method.named_parameters(), *method.named_buffers())]
    pairs = [(name, x, saved) for name, x, saved in pairs if x.is_floating_point()]
    own = (y.dtype for name, _, y in pairs if y is not None and not name.startswith("backbone."))
    dtype = next(own, None)
    for name, tensor, saved in pairs:
        if saved is not None:
            tensor.data = tensor.data.to(saved.dtype)
        elif dtype is not None and not name.startswith("backbone."):  # a buffer that is not persistent
            tensor.data = tensor.data.to(dtype)
