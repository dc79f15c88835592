import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Dirichlet, kl_divergence

from tests.methods.helpers import assert_identical, assert_same_gradients, batches, reloaded
from uqkernels import UsageWarning, fit, metrics
from uqkernels.demo.data import digits
from uqkernels.methods import GEM, apply_spectral_norm


def make(variant="fi", seed=0, **options):
    torch.manual_seed(seed)
    backbone = apply_spectral_norm(nn.Sequential(nn.Linear(64, 32), nn.ReLU()))
    return GEM(backbone, 32, 7, variant, **options)


def train(model, epochs, **options):
    training, validation, *_ = digits()
    return fit(
        model, batches(*training), batches(*validation), epochs=epochs, lr=1e-2, progress=False, **options
    )


def read(model, z, rho):
    """The method's definition, in float64: energy, gate, router weights, logits and concentrations."""
    energy = model.energy(z)
    context = torch.cat([z, energy.sigmoid()], 1)
    gate = 0.1 + 0.8 * model.gate(context).sigmoid()
    weights = torch.ones(len(z), 1) if model.router is None else model.router(context).softmax(1)
    logits = torch.stack([head(z) for head in model.heads], 1).double()
    alpha = rho[:, None, None] * logits.clamp(-model.settings.clip, model.settings.clip).exp() + 1e-3
    return energy[:, 0].double(), gate.double(), weights.double(), logits, alpha


def gated_mixture(alpha, weights, gate):
    return Categorical((weights[..., None] * Dirichlet(alpha).mean).sum(1) * gate)


def direct_terms(model, x, y, auxiliary, virtual):
    settings, z = model.settings, model.backbone(x)

    def rho(features):
        log_density = model.support.gaussians.log_density(features)
        value = ((log_density - model.support.shift) / model.support.spread).sigmoid() ** 1.2
        return value if settings.density_in_training else torch.ones_like(value)

    energy, gate, weights, logits, alpha = read(model, z, rho(z))
    terms = {}
    if settings.balance_weight:
        uniform = Categorical(torch.ones_like(weights))
        terms["balance"] = settings.balance_weight * kl_divergence(uniform, Categorical(weights)).mean()
    if model.variant == "fi":
        labels = y if settings.fisher_labels == "true" else logits.mean(1).argmax(1)
        fisher = (F.one_hot(labels, 7)[:, None] - logits.softmax(2)).square().sum(2).detach()
        if model.training:
            weights = weights * torch.exp(0.1 * (1 - fisher / fisher.sum(1, keepdim=True)))
            weights = weights / weights.sum(1, keepdim=True)
        z_out = torch.cat([model.backbone(auxiliary), virtual])
        energy_out, gate_out, weights_out, _, alpha_out = read(model, z_out, rho(z_out))
        terms["fisher"] = 0.1 * (weights * fisher).sum(1).mean()
        terms["energy"] = 0.01 * F.softplus(energy).mean()
        terms["outlier_energy"] = 0.01 * 0.4 * F.softplus(3 - energy_out).mean()
        terms["entropy"] = 0.005 * gated_mixture(alpha, weights, gate).entropy().mean()
        terms["outlier_entropy"] = -0.002 * gated_mixture(alpha_out, weights_out, gate_out).entropy().mean()

    mixture = gated_mixture(alpha, weights, gate)
    brier = (F.one_hot(y, 7) - mixture.probs).square().sum(1)
    kl = (weights * kl_divergence(Dirichlet(alpha), Dirichlet(torch.ones_like(alpha)))).sum(1)
    terms["evidential"] = ((brier if model.variant == "core" else -mixture.log_prob(y)) + 1e-4 * kl).mean()
    if settings.head_weight:
        terms["heads"] = -Categorical(alpha).log_prob(y[:, None]).mean()
    return terms, (logits.abs() > settings.clip).double().mean()


@pytest.mark.parametrize(
    ("variant", "training", "options"),
    [
        ("core", True, {"recipe": "paper"}),
        ("core", True, {}),
        ("mix", True, {"balance_weight": 0.1, "density_in_training": True}),
        ("fi", True, {"recipe": "paper", "density": "standardized"}),
        ("fi", True, {"fisher_labels": "true", "clip": 0.3}),
        ("fi", False, {}),
    ],
)
def test_every_term_matches_a_direct_computation(variant, training, options):
    model = make(variant, **options)
    train(model, epochs=1)
    model.training = training  # The layers stay in evaluation mode, which holds the spectral norms still.
    _, _, (x, y), unseen = digits()
    virtual = None
    if variant == "fi":
        torch.manual_seed(1)
        virtual = model.outlier_pool[torch.randint(len(model.outlier_pool), (32,))]
    terms, clipped = direct_terms(model, x, y, unseen[:8], virtual)

    torch.manual_seed(1)
    output = model(x, y, unseen[:8] if variant == "fi" else None)
    usage = {f"head_usage_{k}": mean for k, mean in enumerate(model.predict(x).weights.mean(0))}
    expected = {**terms, **usage, "clipped": clipped}
    torch.testing.assert_close(output.parts, expected, rtol=1e-4, atol=1e-8, check_dtype=False)
    assert output.loss.item() == pytest.approx(sum(terms.values()).item(), rel=1e-4)
    assert_same_gradients(model, output.loss, sum(terms.values()))
    assert "clip" not in options or clipped > 0.1


@pytest.fixture(scope="module")
def trained():
    model = make()
    train(model, epochs=8)
    return model


def test_it_classifies_known_digits_and_flags_unseen_ones(trained):
    _, _, (x, y), unseen = digits()
    known, unknown = trained.predict(x), trained.predict(unseen)
    assert (known.prediction == y).float().mean() > 0.95
    assert metrics.auroc(known.strength, unknown.strength) > 0.9
    assert metrics.auroc(-known.epistemic, -unknown.epistemic) > 0.9


def test_predict_follows_the_definition(trained):
    x = digits().test.x
    result = trained.predict(x)
    energy, gate, weights, _, alpha = read(trained, trained.backbone(x), result.rho)
    actual = result.probs, result.strength, result.energy, result.weights
    expected = gated_mixture(alpha, weights, gate).probs, (weights * alpha.sum(2)).sum(1), energy, weights
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-7, check_dtype=False)


def test_rho_is_standardised_on_the_validation_data(trained):
    result = trained.predict(digits().validation.x)
    low, first, third = result.log_density.quantile(torch.tensor([0.05, 0.25, 0.75]))
    expected = torch.sigmoid((result.log_density - low) / (third - first) * 1.349) ** 1.2
    torch.testing.assert_close(result.rho, expected, rtol=1e-3, atol=1e-6)


def test_without_validation_data_every_tenth_row_is_held_out():
    x, y = digits().train
    tenth = torch.arange(len(y)) % 10 == 9
    alone, split = make(), make()
    alone.end_epoch(batches(x, y, 64))
    split.end_epoch(batches(x[~tenth], y[~tenth]), batches(x[tenth], y[tenth]))
    torch.testing.assert_close(alone.predict(x).rho, split.predict(x).rho, rtol=1e-3, atol=1e-4)


def test_the_density_and_the_virtual_outliers_wait_for_the_first_fit():
    model, (x, y) = make(), digits().train
    with pytest.warns(UsageWarning, match="density has not been fitted"):
        assert (model.predict(x).rho == 1).all()
    assert model(x, y).parts["outlier_energy"] == 0
    model.end_epoch(batches(x, y))
    assert model.predict(x).rho.min() < 0.5
    assert model(x, y).parts["outlier_energy"] > 0


@pytest.mark.parametrize("loader", [0, 1], ids=["train", "validation"])
def test_one_nan_row_is_refused_and_the_model_is_as_it_was(trained, loader):
    model, data = copy.deepcopy(trained), [(x.clone(), y) for x, y in digits()[:2]]
    data[loader][0][3, 5] = torch.nan
    with pytest.raises(FloatingPointError, match="finite features"):
        model.end_epoch(batches(*data[0]), batches(*data[1]))
    assert_identical(model.state_dict(), trained.state_dict())


def test_validation_inputs_need_no_labels():
    (x, y), models = digits().validation, (make(), make())
    for model, labels in zip(models, (y, torch.full_like(y, -100)), strict=True):
        model.end_epoch(batches(*digits().train), batches(x, labels))
    assert_identical(*(model.predict(x).rho for model in models))


def test_numpy_and_float64_inputs_are_taken(trained):
    (x, y), losses = digits().test, []
    arrays = x.double().numpy(), y.numpy(), x[:3].double().numpy()
    assert_identical(vars(trained.predict(arrays[0])), vars(trained.predict(x)))
    for batch in (arrays, (x, y, x[:3])):
        torch.manual_seed(0)
        losses.append(trained(*batch).loss)
    assert_identical(*losses)


@pytest.mark.parametrize("dtype", [torch.float16, torch.long])
def test_cached_features_of_another_dtype_are_taken(dtype):
    model, x = GEM(nn.Identity(), 4, 3, density="off"), torch.eye(4)
    assert_identical(model.predict(x.to(dtype)).probs, model.predict(x).probs)


def test_one_class_warns():
    with pytest.warns(UsageWarning, match="num_classes=2"):
        GEM(nn.Identity(), 4, 1)


def test_density_off_leaves_rho_at_one():
    model = make(density="off")
    train(model, epochs=1)
    assert (model.predict(digits().unseen).rho == 1).all()


def test_predict_changes_no_state(trained):
    model = copy.deepcopy(trained).train()
    model.gate.eval()
    modes, rng = [module.training for module in model.modules()], torch.get_rng_state()
    model.predict(digits().unseen)
    assert_identical(model.state_dict(), trained.state_dict())
    assert [module.training for module in model.modules()] == modes
    assert_identical(torch.get_rng_state(), rng)


def test_the_state_dict_holds_everything(trained):
    x = digits().unseen
    assert_identical(vars(reloaded(trained, make(seed=1)).predict(x)), vars(trained.predict(x)))


def test_an_interrupted_run_resumes_exactly(tmp_path):
    resumed, options = make(seed=1), {"scheduler": None, "checkpoint": tmp_path / "gem.pt"}
    train(make(), epochs=1, **options)
    train(resumed, epochs=2, **options)
    unbroken = make()
    train(unbroken, epochs=2, scheduler=None)
    assert_identical(resumed.state_dict(), unbroken.state_dict())


def test_autocast_keeps_the_accuracy(trained):
    x, y = digits().test
    with torch.autocast("cpu", torch.bfloat16):
        assert (trained.predict(x).prediction == y).float().mean() > 0.95


def test_spectral_norm_covers_linear_and_convolutional_layers_once():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Sequential(nn.Linear(6, 5)))
    apply_spectral_norm(apply_spectral_norm(network))
    model = make()
    for layer in (network[0], network[2][0], model.energy[0], model.gate[2]):
        assert len(layer.parametrizations.weight) == 1
        assert torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() == pytest.approx(1, abs=0.05)
    assert not hasattr(make(spectral_norm=False).gate[0], "parametrizations")


X, Y = torch.zeros(4, 64), torch.zeros(4, dtype=torch.long)


def test_an_empty_batch_has_no_loss():
    assert make(balance_weight=0.1)(X[:0], Y[:0]).loss == 0


def zero_layer():
    layer = nn.Linear(2, 2)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: apply_spectral_norm(nn.Sequential(zero_layer())), ValueError, "weights are all zero"),
        (lambda: make("full"), ValueError, "variant must be one of"),
        (lambda: make(recipe="best"), ValueError, "recipe must be one of"),
        (lambda: make(kl_wieght=1), TypeError, "unexpected keyword argument 'kl_wieght'"),
        (lambda: make(kl_weight=-1), ValueError, "kl_weight must be a non-negative"),
        (lambda: make("core", num_heads=2), ValueError, "has one head"),
        (lambda: make(shrinkage=0), ValueError, "shrinkage must be"),
        (lambda: GEM(nn.Identity(), 2048, 1000), ValueError, 'use covariance="tied"'),
        (lambda: GEM(nn.Identity(), 32, 7)(X, Y), ValueError, r"feature_dim=32\], got \[4, 64\]"),
        (lambda: make()(X, Y[:, None]), ValueError, r"target must have shape \[4\]"),
        (lambda: make()(X, Y.float()), TypeError, r"pass target.long\(\)"),
        (lambda: make(class_weight=[1, 2]), ValueError, "class_weight must be 7 finite"),
        (lambda: make(class_weight=[-1] * 7), ValueError, "class_weight must be 7 finite, non-negative"),
        (lambda: make("mix")(X, Y, X), ValueError, "trains on outliers"),
        (lambda: make()(X, Y, X[:, :3]), ValueError, "one input shape"),
        (lambda: make().end_epoch([(X, Y)]), ValueError, "at least 20 training inputs"),
        (lambda: make().end_epoch([(X, Y + 7)]), ValueError, r"classes in \[0, 7\)"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
