"""A method in a folder, and its rejection threshold."""

import copy
import json
import math
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn

import uqkernels as uq
from tests.methods.helpers import assert_identical
from tests.methods.training.test_fit import Softmax
from tests.methods.training.test_pitfalls import batches_for, fit, with_value
from tests.support.methods import CLASSES, FEATURES, batch_for, every_method, make, trained
from uqkernels._state import constructor_arguments
from uqkernels.methods import ETN, GEM, GUIDE, Fisher8, ResidualMLP

SCORES = {"gem": "strength", "etn": "vacuity", "guide": "epistemic", "fisher8": "std"}
OPTIONS = {
    "gem": {"variant": "mix", "recipe": "paper", "covariance": "tied", "gate_range": (0.3, 0.8), "clip": 4.0},
    "etn": {"transform": "vector", "recipe": "paper", "kl": None, "prior_mode": 3.0},
    "guide": {"num_experts": 2, "tau": [0.3, 1.1], "levels": (1, 2), "gate_policy": "total", "align": False},
    "fisher8": {"loss": "beta_nll", "beta": 0.3, "recipe": "paper"},
}


def modules_for(name):
    """What the user brings, with other weights than the saved ones."""
    modules = {} if name == "etn" else {"backbone": make(name, seed=7).backbone}
    return modules | ({"refine": lambda dim: ResidualMLP(dim, 8)} if name == "guide" else {})


@every_method
def test_every_argument_that_is_no_code_is_saved(name):
    model = make(name)
    assert set(constructor_arguments(type(model))) - set(model._arguments()) <= {
        "backbone",
        "refine",
        "recipe",
    }


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_folder_gives_back_the_method_and_its_threshold(name, dtype, tmp_path):
    model, batches = make(name, **OPTIONS[name]).to(dtype), batches_for(name, 3)
    fit(model, batches, batches)
    model.fit_threshold(batches, SCORES[name], 0.8)
    model.save_pretrained(tmp_path / "new")
    loaded = type(model).from_pretrained(tmp_path / "new", **modules_for(name))
    assert sorted(path.suffix for path in (tmp_path / "new").iterdir()) == [".json", ".safetensors"]
    assert not loaded.training
    assert loaded.rejection_threshold == model.rejection_threshold
    x = next(model._batches(batches, "batches"))[0]
    assert_identical(loaded.predict(x), model.predict(x))
    assert_identical(loaded.state_dict(), model.state_dict())
    assert fit(loaded, batches, batches, lr=0.0)[0].keys() == fit(model, batches, batches)[0].keys()


def _segmenter():
    labels = torch.randint(CLASSES, (8, 5, 5)).masked_fill(torch.rand(8, 5, 5) < 0.2, 255)
    options = {"dim": 1, "ignore_index": 255, "class_weight": [1, 2, 0.5], "width": 8}
    return GEM(nn.Conv2d(2, 4, 1), 4, CLASSES, **options), [(torch.randn(8, 2, 5, 5), labels)], "strength"


@pytest.mark.parametrize(
    "build",
    [
        _segmenter,
        lambda: (make("etn", support=True), batches_for("etn", 3), "strength"),
        lambda: (make("fisher8", standardize_inputs=True), batches_for("fisher8", 3), "std"),
    ],
    ids=["maps", "support", "calibrated"],
)
@pytest.mark.filterwarnings("ignore:calibrate seems")
def test_all_that_is_fitted_survives_early_stopping_a_resume_and_a_folder(build, tmp_path):
    for epochs in (1, 3):
        torch.manual_seed(0)
        model, batches, score = build()
        backbone = copy.deepcopy(getattr(model, "backbone", None))
        fit(model, batches, batches, epochs=epochs, patience=1, checkpoint=tmp_path / "run.pt")
    if isinstance(model, Fisher8):
        model.calibrate(batches)
    model.fit_threshold(batches, score, 0.8)
    model.save_pretrained(tmp_path)
    loaded, x = type(model).from_pretrained(tmp_path, backbone), batches[0][0]
    assert_identical(loaded.predict(x), model.predict(x))
    assert 0 < loaded.rejects(loaded.predict(x)).float().mean() < 0.5


def test_tied_strided_and_half_precision_weights_share_a_folder_with_other_files(tmp_path):
    def backbone():
        layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        layers[1].weight = layers[0].weight = nn.Parameter(torch.randn(4, 4).T)
        return layers

    model = Fisher8(backbone().bfloat16(), 4, standardize=False)
    (tmp_path / "config.json").write_text("the backbone's")
    model.save_pretrained(tmp_path)
    loaded, x = Fisher8.from_pretrained(tmp_path, backbone()), torch.randn(2, 4).bfloat16()
    assert loaded.backbone[0].weight is loaded.backbone[1].weight
    assert_identical(loaded.predict(x), model.predict(x))
    assert (tmp_path / "config.json").read_text() == "the backbone's"


def test_a_subclass_is_rebuilt_from_its_own_arguments(tmp_path):
    class Small(ETN):
        def __init__(self, classes):
            super().__init__(FEATURES, classes, width=3)
            self.classes = classes

    (model := Small(CLASSES)).save_pretrained(tmp_path)
    assert_identical(Small.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_changed_setting_loads_with_a_warning(tmp_path):
    trained("etn").save_pretrained(tmp_path)
    with pytest.warns(uq.UsageWarning, match="center was True"):
        assert not ETN.from_pretrained(tmp_path, center=False).settings.center


def test_what_does_not_fit_is_named_and_leaves_the_backbone_alone(tmp_path):
    trained("gem").double().save_pretrained(tmp_path)
    plain = make("guide").backbone
    before = copy.deepcopy(plain.state_dict())
    with pytest.raises(ValueError, match="apply_spectral_norm"):
        GEM.from_pretrained(tmp_path, plain)
    assert_identical(plain.state_dict(), before)
    with pytest.raises(TypeError, match="needs backbone="):
        GEM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"call GEM\.from_pretrained"):
        GUIDE.from_pretrained(tmp_path, plain)
    with pytest.raises(FileNotFoundError, match=r"no method_config\.json"):
        GEM.from_pretrained(tmp_path / "elsewhere", plain)
    config = tmp_path / "method_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="upgrade uqkernels"):
        GEM.from_pretrained(tmp_path, plain)
    (tmp_path / "method.safetensors").write_bytes(b"half a file")
    with pytest.raises(ValueError, match="damaged"):
        GEM.from_pretrained(tmp_path, plain)


def test_a_save_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    def full_disk(weights):
        raise OSError(28, "No space left on device")

    make("etn").save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(safetensors.torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        make("etn", center=False).save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@every_method
def test_the_threshold_keeps_its_share_and_rejects_the_worst_and_nan(name):
    model, val, (x, y) = trained(name), batch_for(name, 999, seed=5), batch_for(name, 2000, seed=6)
    model.fit_threshold([val], SCORES[name], 0.9)
    assert (~model.rejects(model.predict(val[0]))).sum(0).eq(900).all()  # for each of Fisher8's outputs
    prediction = model.predict(x)
    rejected, scores = model.rejects(prediction), prediction[SCORES[name]] * (-1 if name == "gem" else 1)
    assert rejected.float().mean().item() == pytest.approx(0.1, abs=0.035)
    for own, mask in zip(scores.view(2000, -1).T, rejected.view(2000, -1).T, strict=True):
        assert own[mask].min() > own[~mask].max()
    model.fit_threshold([val], SCORES[name], 0.999)
    assert model.rejects(model.predict(with_value((x, y), math.nan)[0]))[3].all()


def test_a_nan_in_another_field_and_an_infinite_score_are_rejected():
    result = SimpleNamespace(
        strength=torch.tensor([9, 9, math.inf]), confidence=torch.tensor([1, math.nan, 1])
    )
    assert uq.methods.RejectionThreshold("strength", 2.0, True).rejects(result).tolist() == [
        False,
        True,
        True,
    ]


def test_an_exported_program_rejects_alike():
    class Served(nn.Module):
        def forward(self, x):
            return self.model.rejects(self.model.predict(x))

    served, x = Served(), with_value(batch_for("guide"), math.nan)[0]
    served.model = trained("guide")
    served.model.fit_threshold(batches_for("guide"), "confidence", 0.5)
    assert 1 < served(x).sum() < len(x)
    assert_identical(torch.export.export(served, (x,)).module()(x), served(x))


def test_the_threshold_goes_with_the_weights():
    model, other, batches = trained("guide"), make("guide"), batches_for("guide")
    without = copy.deepcopy(model.state_dict())
    threshold = model.fit_threshold(batches, "confidence", two_step=False)
    nn.Sequential(other).load_state_dict(nn.Sequential(model).state_dict())
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict({"format_version": without["format_version"]})
    assert other.half().rejection_threshold == threshold
    other.load_state_dict(without)
    fit(model, batches, batches)
    for each in (model, other):
        with pytest.raises(RuntimeError, match="call fit_threshold"):
            each.rejects(model.predict(batches[0][0]))


class Margin(Softmax):
    def predict(self, x):
        return SimpleNamespace(margin=x[..., 0], flat=x[..., 0] * 0)


def test_a_score_of_your_own_on_maps_with_void_labels():
    x, target, model = torch.arange(20.0).view(2, 10, 1), torch.zeros(2, 10, dtype=torch.long), Margin()
    target[1, 0], target[0] = -100, -100
    assert model.fit_threshold([(x, target)], "margin", 0.9, higher_is_better=True).value == 11
    with pytest.raises(ValueError, match="pass higher_is_better"):
        model.fit_threshold([(x, target)], "margin")
    with pytest.warns(uq.UsageWarning, match="rejects no row"):
        model.fit_threshold([(x, target)], "flat", 0.5, higher_is_better=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score": "probs"}, ValueError, r"one of \['confidence', 'aleatoric', 'epistemic'\]"),
        ({"coverage": 95}, ValueError, "coverage must be between"),
        ({"coverage": 0.95}, ValueError, "needs 19 rows in val_loader, got 16"),
        ({"val_loader": [with_value(batch_for("guide"), math.nan)]}, FloatingPointError, "non-finite"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    arguments = {"val_loader": [batch_for("guide")], "score": "confidence", "coverage": 0.5, **options}
    with pytest.raises(error, match=message):
        make("guide").fit_threshold(**arguments)
