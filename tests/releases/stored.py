"""Where the releases' files are, and how a stored object is run, both to record it and to test it."""

import json
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from tests.support.calls import tensors_of
from tests.support.methods import fixed_draws

FOLDER = Path(__file__).parent
RELEASES = sorted(path.parent for path in FOLDER.glob("*/api.json"))
EPOCHS, STOPPED_AFTER = 4, 2  # of the runs whose checkpoints are stored


def api_of(release):
    return json.loads((release / "api.json").read_text())


def every_file(pattern, releases=RELEASES):
    """Runs a test on each release's matching files, as `path`."""
    paths = [path for release in releases for path in sorted(release.glob(pattern))]
    paths = [path for path in paths if not path.stem.endswith("_outputs")]
    assert paths, pattern
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def outputs_file(path):
    return path.with_name(f"{path.stem}_outputs.pt")


def _gradients(outputs, variables):
    """Of a sum with uneven weights, since the plain sum of probabilities has no gradient."""
    terms = [x.flatten() @ torch.arange(x.numel()).cos() for x in outputs if x.requires_grad]
    if not terms:
        return {}
    gradients = torch.autograd.grad(terms, list(variables.values()), materialize_grads=True)
    return dict(zip(variables, gradients, strict=True))


def run_module(module, inputs):
    """Its outputs, and their gradients with respect to the inputs that require one and to its parameters."""
    outputs = tensors_of(module(*inputs))
    variables = {str(i): x for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    if isinstance(module, torch.nn.Module):
        variables |= dict(module.named_parameters())
    return {
        "outputs": {str(i): x.detach() for i, x in enumerate(outputs)},
        "gradients": _gradients(outputs, variables),
    }


def run_method(model, batch):
    with fixed_draws():
        output = model.eval()(*batch)
    losses = {"loss": output.loss.detach(), **output.parts}
    parameters = {name: x for name, x in model.named_parameters() if x.requires_grad}
    gradients = _gradients([output.loss], parameters)
    return {"predict": vars(model.predict(batch[0])), "loss": losses, "gradients": gradients}


def assert_reproduces(found, stored, rtol=1e-4, atol=1e-5):
    """Both map a kind of result to named values. Later versions may add to either level."""
    for kind, values in stored.items():
        assert_close({name: found[kind][name] for name in values}, values, rtol=rtol, atol=atol)
