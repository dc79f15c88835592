"""Exported models give eager PyTorch's results in onnxruntime, in a process without uqkernels or torch."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.methods import CLASSES, FEATURES, NAMES, batch_for, trained
from uqkernels.integrations import onnx
from uqkernels.methods import ETN
from uqkernels.methods.batches import leaves
from uqkernels.registry import CALLS, tensors_of
from uqkernels.runtime.onnx import _Substitutes

RUNTIME = """
import pathlib, sys
sys.modules["uqkernels"] = sys.modules["torch"] = None
import numpy, onnxruntime
for path in pathlib.Path().glob("*.onnx"):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, dict(numpy.load(f"{path.stem}-in.npz")))
    numpy.savez(f"{path.stem}-out.npz", **{x.name: y for x, y in zip(session.get_outputs(), outputs)})
"""

# An export takes seconds, so these are left out: what only trains, and what the methods' graphs hold anyway.
_LEFT_OUT = ("loss", "nll", "_kl", "precondition", "plain_", "streaming", "dirichlet_unc", "mixture_unc")
SCORES = {name: call for name, call in CALLS.items() if not any(part in name for part in _LEFT_OUT)} | {
    "maps": lambda z: uq.dirichlet_uncertainty(z, activation="softplus", center=True, dim=1),
    "token_scores": lambda z: uq.token_scores(
        uq.LinearLogits(z[:, :, :1].round(), torch.tensor([[1.0], [2], [2], [-1]])),  # ties among the top
        z[..., 0].gt(0).long(),
        top_k=2,
    ),
    "js_divergence": lambda z: uq.js_divergence(z[:, 0], z[:, 1], reduction="none"),
    "kl_divergence": lambda z: uq.kl_divergence(z[:, 0], z[:, 1], reduction="none"),
    "gaussian_decomposition": lambda z: uq.gaussian_decomposition(z, z / 9, member_dim=1),
}


class Scores(nn.Module):
    def forward(self, z):
        return tuple(x for call in SCORES.values() for x in tensors_of(call(z)))


def logits():
    """Ordinary, confident, partly absent and invalid rows."""
    z = torch.randn(9, 3, 6)
    z[:3] *= 12
    z[3, :, 1], z[4, :, 2], z[5, :, 0] = -math.inf, math.nan, math.nan
    return z


def method(name):
    if name == "etn":  # with its default of assume_finite=False
        model = ETN(FEATURES, CLASSES, width=8, samples=5, support=True)
        uq.fit(
            model, [batch_for(name, rows=40)], [batch_for(name, seed=1)], epochs=3, lr=0.05, progress=False
        )
        return model
    model = trained(name)
    if name == "fisher8":
        model.calibrate([batch_for(name, rows=30, seed=7)])
        model.fit_threshold([batch_for(name, seed=8)], "std", coverage=0.5)
    return model


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """For each model, PyTorch's and onnxruntime's results, at a batch size that the export did not see."""
    folder, expected = tmp_path_factory.mktemp("onnx"), {}
    torch.manual_seed(0)
    z = logits()
    axes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(Scores().eval(), (torch.randn(2, 3, 6),), folder / "ops.onnx", dynamic_shapes=axes)
    np.savez(folder / "ops-in.npz", z=z)
    expected["ops"] = Scores()(z)
    for name in NAMES:
        model, x = method(name).train(), batch_for(name, rows=7, seed=9)[0]
        options = {"level": 0.8} if name == "fisher8" else {}
        program = onnx.export(model, batch_for(name, rows=2)[0], folder / f"{name}.onnx", **options)
        assert model.training
        expected[name] = dict(model.predict(x, **options))
        if name == "fisher8":
            expected[name]["rejected"] = model.rejects(model.predict(x))
        if name == "etn":
            x[0][-1, 0] = -math.inf
        names = [value.name for value in program.model.graph.inputs]
        np.savez(folder / f"{name}-in.npz", **dict(zip(names, leaves(x), strict=True)))
    subprocess.run([sys.executable, "-c", RUNTIME], cwd=folder, check=True)
    found = {name: np.load(folder / f"{name}-out.npz") for name in expected}
    return {name: (expected[name], {k: torch.tensor(v) for k, v in found[name].items()}) for name in found}


@pytest.mark.slow
def test_onnxruntime_gives_the_same_results(outputs):
    """One test, so that pytest-xdist exports once."""
    expected, found = outputs["ops"]
    assert_close(tuple(found.values()), expected, rtol=1e-4, atol=1e-6, equal_nan=True)
    for name in NAMES:
        expected, found = outputs[name]
        if name == "etn":  # a row with an absent class
            assert found["strength"][-1].isnan()
            expected, found = ({key: x[:-1] for key, x in fields.items()} for fields in (expected, found))
        assert_close(found, expected, rtol=1e-4, atol=1e-6)


POSITIVE = torch.logspace(-12, 12, 97, dtype=torch.float64)
SIGNED = torch.cat([-POSITIVE, POSITIVE])
SHAPES = torch.logspace(-3, 3, 25, dtype=torch.float64)[:, None]
NEAR_SHAPES = (SHAPES + torch.linspace(-5, 12, 35) * SHAPES.sqrt()).clamp(min=1e-30)


@pytest.mark.parametrize(
    ("function", "arguments", "rtol", "atol"),
    [
        (torch.log1p, [SIGNED[SIGNED > -1]], 1e-10, 0),
        (torch.expm1, [SIGNED], 1e-10, 0),
        (F.softplus, [SIGNED], 1e-10, 0),
        (F.logsigmoid, [SIGNED], 1e-10, 1e-17),
        (torch.lgamma, [POSITIVE], 1e-12, 1e-12),
        (torch.digamma, [POSITIVE], 1e-12, 1e-12),
        (torch.special.gammainc, [SHAPES, NEAR_SHAPES], 1e-7, 0),
        (torch.special.ndtri, [(torch.arange(1000) + 0.5) / 1000], 0, 1e-4),
    ],
)
def test_a_substitute_equals_torchs_function(function, arguments, rtol, atol):
    with _Substitutes():
        found = function(*arguments)
    expected = function(*arguments)
    assert not torch.equal(found, expected)  # it was substituted
    assert_close(found, expected, rtol=rtol, atol=atol)


def test_a_mistaken_example_is_named():
    with pytest.raises(ValueError, match="at least 2 entries"):
        onnx.export(nn.Identity(), torch.zeros(1, 3))
    with pytest.raises(TypeError, match="x must be a tensor"):
        onnx.export(nn.Identity(), "text")
    with pytest.raises(TypeError, match="model must be a Method"):
        onnx.export(uq.entropy, torch.zeros(2, 3))
