"""The interface that every method shares, and the small tools for implementing it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import chain
from numbers import Real
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from .._state import KeepsSettings
from .._warnings import warn
from ..runtime.checks import check_choice
from ..runtime.result import Result, register_result
from . import pretrained, ranks
from .batches import Loader as Loader
from .batches import batches_on as batches_on
from .batches import is_array, leaves
from .batches import map_nested as map_nested
from .batches import to_device as to_device
from .files import PathLike
from .rejection import HIGHER_IS_BETTER, RejectionThreshold, score_of, threshold_for

MethodT = TypeVar("MethodT", bound="Method")
Recipe = Literal["recommended", "paper"]
IGNORE_INDEX = -100

# The settings are padded to a multiple of this, so that state_dicts under other settings keep their shapes.
_JSON_BLOCK = 4096


@register_result
@dataclass(frozen=True)
class MethodOutput(Result):
    """What a method returns for a batch.

    Attributes:
        loss: a 0-d tensor to call `backward` on.
        parts: its terms and other figures by name, as detached 0-d tensors, ready for logging.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import Fisher8
        >>> output = Fisher8(nn.Identity(), 4, standardize=False)(torch.randn(8, 4), torch.randn(8))
        >>> output.loss.shape, list(output.parts)
        (torch.Size([]), ['nll'])
    """

    loss: Tensor
    parts: dict[str, Tensor]


class Method(KeepsSettings):
    """A model that knows its own loss, optimiser and work between epochs.

    A training loop calls `prepare` once, `model(x, target).loss` for each batch, and `end_epoch` after each
    pass over the data. `fit` is such a loop.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import Method, MethodOutput, fit
        >>> class Softmax(Method):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.linear = nn.Linear(4, 3)
        ...
        ...     def forward(self, x, target):
        ...         return MethodOutput(nn.functional.cross_entropy(self.linear(x), target), {})
        >>> len(fit(Softmax(), [(torch.randn(6, 4), torch.arange(6) % 3)], epochs=2, progress=False))
        2
    """

    #: Stored in the state_dict. A subclass raises it when its keys change, and overrides `_upgrade`.
    FORMAT_VERSION: ClassVar[int] = 2
    format_version: Tensor

    # In a state_dict, the settings as JSON, written anew at each save. The buffer only holds their place, for
    # the loaders that want one behind every key, such as those of transformers and accelerate.
    settings_json: Tensor

    #: The ranks that share each batch; see docs/distributed.md. `fit` takes it from DDP for the run.
    process_group: ranks.Group = None

    #: What `fit_threshold` found. It is saved in the state_dict, and further training drops it.
    rejection_threshold: RejectionThreshold | None = None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("format_version", torch.tensor(self.FORMAT_VERSION))
        self.register_buffer("settings_json", _blank(self.format_version.device))

    @property
    def device(self) -> torch.device:
        """Where the parameters are, and so where batches are moved."""
        return next(self.parameters(), self.format_version).device

    def forward(self, x: Any, target: Tensor) -> MethodOutput:
        """The loss of a batch.

        Args:
            x: N inputs.
            target: `[N, ...]`.

        Returns:
            A `MethodOutput`.
        """
        raise NotImplementedError

    def predict(self, x: Any) -> Any:
        """Predicts in evaluation mode, without changing any state.

        Args:
            x: N inputs.

        Returns:
            The prediction and named scores, in a dataclass of the method's own.
        """
        raise NotImplementedError

    def prepare(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Fits whatever must be known before the first step.

        Args:
            train_loader: yields `(x, target, ...)` batches.
            val_loader: likewise, of held-out data.
        """

    def end_epoch(self, train_loader: Loader, val_loader: Loader | None = None) -> None:
        """Does the work that falls between epochs; call it after the last one too.

        Args:
            train_loader: yields `(x, target, ...)` batches.
            val_loader: likewise, of held-out data.
        """

    def default_optimizer(self, lr: float | None = None) -> Optimizer:
        """The optimiser that suits the method: here AdamW with a learning rate of 1e-3.

        Args:
            lr: replaces that learning rate.

        Returns:
            An optimiser over all parameters.
        """
        return torch.optim.AdamW(self.parameters(), lr=1e-3 if lr is None else lr)

    def default_scheduler(self, optimizer: Optimizer, total_steps: int) -> LRScheduler | None:
        """The decay that suits the method: here a cosine down to zero.

        Args:
            optimizer: whose learning rate to schedule.
            total_steps: the number of batches in the whole run.

        Returns:
            A scheduler to step after every batch, or None for a constant learning rate.
        """
        return LambdaLR(optimizer, lambda step: cosine_decay(step / total_steps))

    def fit_threshold(
        self,
        val_loader: Loader,
        score: str,
        coverage: float = 0.95,
        *,
        higher_is_better: bool | None = None,
        **options: Any,
    ) -> RejectionThreshold:
        """Sets `rejection_threshold` so that `rejects` keeps a given share of inputs like these.

        Args:
            val_loader: yields `(x, target, ...)` batches of held-out, in-distribution data. Rows whose label
                is ignored are left out.
            score: a field of the prediction, such as "strength", "epistemic" or "std".
            coverage: the share to keep, between 0 and 1.
            higher_is_better: the score's direction; needed only for a score of your own method.
            options: for `predict`.

        Returns:
            The new `rejection_threshold`.
        """
        if not isinstance(coverage, Real) or not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, got {coverage!r}")
        arguments, scores = self._arguments(), []
        for x, target, *_ in self._batches(val_loader, "val_loader"):
            values = score_of(self.predict(x, **options), score)
            higher_is_better = HIGHER_IS_BETTER.get(score) if higher_is_better is None else higher_is_better
            if higher_is_better is None:
                raise ValueError(f"score {score!r} has no known direction; pass higher_is_better=")
            if (
                "num_outputs" not in arguments
                and not target.is_floating_point()
                and target.shape == values.shape
            ):
                values = values[target.long() != arguments.get("ignore_index", IGNORE_INDEX)]
            # Outputs have units of their own, so each gets its own threshold.
            scores.append(values.detach().reshape(-1, arguments.get("num_outputs", 1)).cpu())
        everyones = torch.cat([x for own in ranks.gather(scores, self.process_group) for x in own])
        self.rejection_threshold = threshold_for(everyones, score, coverage, bool(higher_is_better))
        return self.rejection_threshold

    def rejects(self, prediction: Any) -> Tensor:
        """Which rows are not to be trusted: those beyond `rejection_threshold`, and those with a NaN.

        Args:
            prediction: from `predict`.

        Returns:
            Booleans, of the score's shape.
        """
        if self.rejection_threshold is None:
            raise RuntimeError("there is no rejection_threshold: call fit_threshold after the last training")
        return self.rejection_threshold.rejects(prediction)

    def save_pretrained(self, folder: PathLike) -> None:
        """Writes the settings as JSON and the `state_dict`, the backbone's included, as safetensors.

        Args:
            folder: on this machine; it is made if need be, and its other files are left alone.
        """
        pretrained.save(self, folder)

    @classmethod
    def from_pretrained(
        cls: type[MethodT], folder: PathLike, backbone: nn.Module | None = None, **arguments: Any
    ) -> MethodT:
        """Rebuilds what `save_pretrained` wrote. No code from the folder is run.

        Args:
            folder: on this machine.
            backbone: a network of the saved one's architecture, if the method has one. Its weights are
                overwritten, and the method goes to its device.
            arguments: for the constructor: other modules and functions, such as GUIDE's `refine`, or settings
                to change.

        Returns:
            The method, in evaluation mode and in the dtypes that were saved.
        """
        return pretrained.load(
            cls, folder, arguments if backbone is None else {"backbone": backbone, **arguments}
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no process group, which cannot be pickled."""
        return {name: value for name, value in super().__getstate__().items() if name != "process_group"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "settings_json"):  # it was pickled in format 1
            self.register_buffer("settings_json", _blank(self.format_version.device))

    def _batches(self, loader: Loader, name: str) -> Iterator[Sequence[Any]]:
        for x, *rest in batches_on(self.device, loader, name, self.process_group):
            yield self._inputs(x), *rest

    def _inputs(self, x: Any) -> Any:
        """`x` with arrays as tensors, and cast from or to float64 where the model would refuse it."""
        if not isinstance(x, Tensor) and leaves(x, is_array):
            x = map_nested(lambda array: to_device(array, self.device), x, is_array)
        return map_nested(self._in_own_precision, x, torch.is_tensor)

    def _in_own_precision(self, x: Tensor) -> Tensor:
        weights = next((weights for weights in self.parameters() if weights.is_floating_point()), x)
        if not x.is_floating_point() or (x.dtype == torch.float64) == (weights.dtype == torch.float64):
            return x
        if weights.dtype == torch.float64:
            return x.double()
        # A backbone that holds float64, such as the origin of timestamps, is meant to get those digits.
        reader = getattr(self, "backbone", self)
        held = chain(reader.parameters(), reader.buffers()) if isinstance(reader, nn.Module) else ()
        if any(tensor.dtype == torch.float64 for tensor in held):
            return x
        return x.float() if reader is self else x.to(weights.dtype)

    def _upgrade(self, state: dict[str, Any], version: int) -> None:
        """Converts, in place, a state_dict of an earlier format. Its keys are relative to this method."""

    def _write_settings(self, state_dict: Any, prefix: str) -> None:
        """In a tensor, since safetensors keeps nothing else."""
        threshold = self.rejection_threshold and asdict(self.rejection_threshold)
        text = json.dumps({"settings": self._compared_settings(), "rejection_threshold": threshold}).encode()
        text += b" " * (-len(text) % _JSON_BLOCK)
        encoded = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        state_dict[f"{prefix}settings_json"] = encoded.to(self.settings_json.device)
        # The buffer of a model from an old pickle still has the old number.
        state_dict[f"{prefix}format_version"] = torch.full_like(self.format_version, self.FORMAT_VERSION)

    def _read_settings(self, state_dict: dict[str, Any], prefix: str, metadata: Any) -> Mapping[str, Any]:
        """Also brings `state_dict`, which is torch's own copy, up to the present format."""
        saved, key = _decoded(state_dict.get(f"{prefix}settings_json")), f"{prefix}format_version"
        state_dict[f"{prefix}settings_json"] = _blank(state_dict.get(key, self.format_version).device)
        if key in state_dict and not state_dict[key].is_meta:
            version = round(float(state_dict[key]))
            if version > self.FORMAT_VERSION:
                raise ValueError(
                    f"state_dict has {type(self).__name__} format {version}, but this "
                    f"uqkernels reads formats up to {self.FORMAT_VERSION}; upgrade uqkernels"
                )
            state_dict[key] = torch.full_like(state_dict[key], self.FORMAT_VERSION)
            threshold = saved.get("rejection_threshold")
            self.rejection_threshold = threshold and RejectionThreshold(**threshold)
            if version < self.FORMAT_VERSION:
                names = [name for name in state_dict if name.startswith(prefix)]
                own = {name.removeprefix(prefix): state_dict.pop(name) for name in names}
                self._upgrade(own, version)
                state_dict.update({prefix + name: value for name, value in own.items()})
        return saved.get("settings", {})


def _blank(device: torch.device) -> Tensor:
    return torch.zeros(_JSON_BLOCK, dtype=torch.uint8, device=device)


def _decoded(text: Tensor | None) -> dict[str, Any]:
    if text is None or text.is_meta or not text.any():
        return {}
    try:
        return dict(json.loads(bytes(round(byte) for byte in text.tolist())))
    except (ValueError, TypeError, OverflowError):
        warn(
            "state_dict's settings_json cannot be read, so its settings were not compared and its rejection "
            "threshold is lost. When you average or convert state_dicts, copy that entry as it is."
        )
        return {}


def row_mean(rows: Tensor) -> Tensor:
    """Over the first axis; 0 for an empty batch, as in the ops."""
    return rows.sum(0) / max(rows.shape[0], 1)


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients; every submodule then gets its own mode back."""
    training = [submodule for submodule in module.modules() if submodule.training]
    if training:
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for submodule in training:
            submodule.training = True


def checked_features(features: object, feature_dim: int, maps: bool = False) -> Tensor:
    """A backbone's output, which must be [N, feature_dim], or with `maps` may have further axes."""
    if not isinstance(features, Tensor) or features.shape[1 : 2 if maps else None] != (feature_dim,):
        got = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ValueError(f"backbone must return [N, {feature_dim=}{', ...' if maps else ''}], got {got}")
    return features


def check_target_shape(target: Tensor, rows: int) -> None:
    if target.shape != (rows,):
        raise ValueError(f"target must have shape [{rows}], one class a row, got {list(target.shape)}")


def labelled_rows(target: Tensor, rows: int, num_classes: int) -> Tensor:
    """Which rows have a label. The check waits for the device, so it is for work between epochs."""
    check_target_shape(target, rows)
    target = target.long()
    labelled = target != IGNORE_INDEX
    if (labelled & ((target < 0) | (target >= num_classes))).any():
        raise ValueError(f"target must hold classes in [0, {num_classes}), or {IGNORE_INDEX}")
    return labelled


def check_positive_int(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_range(kind: Literal["positive", "non-negative"], **values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 <= value < math.inf or (kind == "positive" and value == 0):
            raise ValueError(f"{name} must be a {kind} number, got {value!r}")


def resolve_recipe(recipes: Mapping[str, Mapping[str, Any]], recipe: str, **given: Any) -> dict[str, Any]:
    """The settings that `recipe` chooses, but for those that are given and not None."""
    check_choice("recipe", recipe, recipes)
    return {**recipes[recipe], **{name: value for name, value in given.items() if value is not None}}
