import functools

import pytest
import torch
import torch.nn.functional as F
from scipy import optimize, stats
from torch import nn
from torch.distributions import Categorical, Dirichlet, Gamma, Normal, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.methods.helpers import assert_identical, assert_same_gradients, batches, reloaded
from uqkernels import LinearLogits, UsageWarning, active_backend, fit, metrics
from uqkernels.demo.data import digits
from uqkernels.methods import ETN, ImageClassifierAdapter
from uqkernels.methods.etn.posterior import gamma_quantile, inverse_softplus
from uqkernels.methods.etn.temperature import fit_temperature

TRANSFORMS = ["scalar", "vector", "matrix"]
PRIOR = Gamma(torch.tensor(21.954451).double(), 2.0954451)
unprepared = pytest.mark.filterwarnings("ignore:ETN has not been prepared")


@functools.cache
def adapter():
    """A digit classifier, made overconfident."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 7))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for x, y in batches(*digits().train) * 2:
        optimizer.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimizer.step()
    network[2].weight.data *= 20
    return ImageClassifierAdapter(network)


def held_out():
    x, y = digits().test
    return adapter()(x), y


def trained(transform="scalar", epochs=2, **options):
    torch.manual_seed(0)
    model = ETN(32, 7, transform, **options)
    fit(
        model,
        adapter().cache(batches(*digits().validation)),
        epochs=epochs,
        progress=False,
    )
    return model


def direct_terms(model, z, h, y):
    settings, gammas = model.settings, 1 if model.transform == "scalar" else 7
    outputs = F.softplus(model.posterior.mlp(h))
    shape, rate, std = outputs[:, :gammas], outputs[:, gammas : 2 * gammas], outputs[:, 2 * gammas :]
    prior_kl = kl_divergence(Gamma(shape.double(), rate.double()), PRIOR).sum(1)
    diagonal = Gamma(shape, rate).rsample((20,)).transpose(0, 1)
    z = z.double() - settings.center * z.mean(1, keepdim=True)
    members = diagonal * z[:, None]
    if model.transform == "matrix":
        std, off = std.view(-1, 7, 7), 1 - torch.eye(7)
        prior_kl = prior_kl + (off * kl_divergence(Normal(0, std), Normal(0, (5 / 6) ** 0.5))).sum((1, 2))
        members = members + (off * std * z[:, None]).norm(dim=2)[:, None] * torch.randn_like(diagonal)
    members = model.posterior.unit * members
    alpha = (members.exp() if settings.activation == "exp" else F.softplus(members)) + F.softplus(model.raw_b)

    fitted, wanted = Dirichlet(alpha), Dirichlet(1 + 9999 * F.one_hot(y, 7)[:, None].double())
    data = {
        None: -Categorical(fitted.mean.mean(1)).log_prob(y),
        "forward": kl_divergence(wanted, fitted),
        "reverse": kl_divergence(fitted, wanted),
    }[settings.kl]
    return data.mean(), prior_kl.mean()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("options", "prior_weight"),
    [({}, 1), ({"recipe": "paper"}, 0.01), ({"recipe": "paper", "kl": "reverse"}, 0.01)],
)
def test_every_term_matches_a_direct_computation(transform, options, prior_weight):
    model, ((z, h), y) = trained(transform, **options), held_out()
    nn.init.normal_(model.posterior.mlp[2].weight, std=0.05)  # Away from the prior.
    torch.manual_seed(1)
    data, prior_kl = direct_terms(model, z, h, y)
    torch.manual_seed(1)
    output = model((z, h), y)
    assert output.parts["data"].item() == pytest.approx(data.item(), rel=1e-4)
    assert output.parts["prior_kl"].item() == pytest.approx(prior_kl.item(), rel=1e-3)
    assert output.loss.item() == pytest.approx((data + prior_weight * prior_kl).item(), rel=1e-3)
    assert_same_gradients(model, output.loss, data + prior_weight * prior_kl)


def test_it_starts_at_the_prior_whose_mode_is_the_inverse_temperature():
    (z, h), y = held_out()
    assert (PRIOR.mode.item(), PRIOR.variance.item()) == pytest.approx((10, 5))
    paper, recommended = ETN(32, 7, "matrix", recipe="paper"), ETN(32, 7)
    for model in (paper, recommended):
        model.prepare([((z, h), y)])
        assert model((z, h), y).parts["prior_kl"].item() == pytest.approx(0, abs=1e-3)
    best = optimize.minimize_scalar(lambda t: F.cross_entropy(z.double() / t, y).item(), bounds=(0.1, 50)).x
    assert recommended.posterior.unit.item() * 10 == pytest.approx(1 / best, rel=2e-3)
    assert (paper.posterior.unit.item(), paper.b.item()) == pytest.approx((1, 1))


@pytest.mark.parametrize("extra", [[], [[0.0, 0.0]] * 3, [[0.0, 0.01]]], ids=["none", "ties", "a near miss"])
def test_data_without_errors_does_not_make_it_certain(extra):
    z = torch.tensor([[2.0, -2.0], [-2.0, 2.0]] * 20 + extra)
    y, model = (torch.arange(len(z)) % 2).index_fill(0, torch.arange(40, len(z)), 0), ETN(1, 2)
    fit(model, [((z, torch.ones(len(z), 1)), y)], epochs=5, progress=False)
    confidence = model.predict((torch.tensor([[0.2, -0.2]]), torch.ones(1, 1))).confidence
    assert confidence.item() == pytest.approx(0.6, abs=0.02)


def test_a_timid_model_without_errors_is_sharpened_as_far_as_its_rows_can_show():
    z = torch.eye(2).repeat(20, 1) / 10 - 1
    temperature = fit_temperature([(z, z.argmax(1))])
    assert (z / temperature).softmax(1).max().item() == pytest.approx(41 / 42, rel=1e-3)


def test_one_logit_warns_and_bool_labels_are_taken():
    with pytest.warns(UsageWarning, match="num_classes=2"):
        ETN(5, 1)
    model, losses = ETN(5, 2), []
    for target in (torch.tensor([True, False]), torch.tensor([1, 0])):
        torch.manual_seed(0)
        losses.append(model((torch.eye(2), H), target).loss)
    assert_identical(*losses)


def test_probabilities_in_place_of_logits_warn():
    (z, h), y = held_out()
    with pytest.warns(UsageWarning, match="look like probabilities"):
        ETN(32, 7).prepare([((z.softmax(1), h), y)])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_it_calibrates_keeps_the_predictions_and_survives_a_round_trip(transform):
    model, ((z, h), y) = trained(transform, epochs=10), held_out()
    result = model.predict((z, h))
    assert_identical(result.prediction, z.argmax(1))
    assert_identical(result.confidence, result.probs[torch.arange(len(z)), z.argmax(1)])
    assert metrics.nll(result.probs, y) < 0.7 * F.cross_entropy(z, y)
    assert metrics.auroc(result.strength, model.predict(adapter()(digits().unseen)).strength) > 0.8
    assert_identical(vars(reloaded(model, ETN(32, 7, transform)).predict((z, h))), vars(result))
    torch.testing.assert_close(model.predict((z[5:9], h[5:9])).probs, result.probs[5:9])


def test_the_fixed_nodes_agree_with_draws_of_whole_matrices():
    model, ((z, h), _) = trained("matrix", recipe="paper", samples=400), held_out()
    z, h = z[:4] / 50, h[:4]
    shape, rate, std = F.softplus(model.posterior.mlp(h)).split([7, 7, 49], 1)
    matrices = Normal(0, std.view(4, 7, 7)).sample((20_000,))
    matrices.diagonal(dim1=2, dim2=3).copy_(Gamma(shape, rate).sample((20_000,)))
    alpha = F.softplus(matrices @ z[..., None])[..., 0] + model.b
    result = model.predict((z, h))
    torch.testing.assert_close(result.probs, Dirichlet(alpha).mean.mean(0), rtol=0.02, atol=0)
    torch.testing.assert_close(result.strength, alpha.sum(2).mean(0), rtol=0.01, atol=0)


def test_gamma_quantiles_match_scipy():
    shape, level = torch.logspace(-3, 6, 60)[:, None], (torch.arange(20) + 0.5) / 20
    expected = torch.tensor(stats.gamma.ppf(level.double(), shape.double())).float()
    torch.testing.assert_close(gamma_quantile(shape, level), expected, rtol=1e-3, atol=1e-30)


@unprepared
@pytest.mark.parametrize("recipe", ["recommended", "paper"])
def test_a_tiny_gamma_shape_stays_finite(recipe):
    torch.manual_seed(0)
    model, (x, y) = ETN(32, 7, recipe=recipe), held_out()
    model.posterior.mlp[2].bias.data[0] = inverse_softplus(1e-3)
    model(x, y).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(field.isfinite().all() for field in vars(model.predict(x)).values())


@pytest.mark.parametrize("recipe", ["recommended", "paper"])
def test_absent_classes_and_ignored_rows_count_for_nothing(recipe):
    (z, h), y = held_out()
    narrow = trained(recipe=recipe)
    with pytest.warns(UsageWarning, match="num_classes was 7"):
        wide = reloaded(narrow, ETN(32, 9, recipe=recipe))
    padded = F.pad(z, (1, 1), value=-torch.inf)
    padded[0, 0] = 1.0  # A row of another width, which the loss ignores.
    ignored = torch.arange(len(y)) == 0

    expected, actual = narrow.predict((z, h)), wide.predict((padded, h))
    torch.testing.assert_close(actual.probs[1:], F.pad(expected.probs, (1, 1))[1:])
    torch.testing.assert_close(actual.epistemic[1:], expected.epistemic[1:])
    torch.manual_seed(0)
    expected_loss = narrow((z, h), y.masked_fill(ignored, -100)).loss
    torch.manual_seed(0)
    torch.testing.assert_close(wide((padded, h), (y + 1).masked_fill(ignored, -100)).loss, expected_loss)
    assert narrow((z, h), torch.full_like(y, -100)).loss == 0


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_rows_of_different_widths_train(transform):
    (z, h), y = held_out()
    z = z.masked_fill(torch.arange(7) > y[:, None].clamp_min(2), -torch.inf).bfloat16()
    model = ETN(32, 7, transform)
    fit(model, [((z, h), y)], epochs=3, progress=False)
    probs = model.predict((z, h)).probs
    assert_identical(probs > 0, z.isfinite())
    torch.testing.assert_close(probs.sum(1), torch.ones(len(z)))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@unprepared
@pytest.mark.parametrize("recipe", ["recommended", "paper"])
def test_a_scalar_transform_builds_nothing_larger_than_the_logits(recipe):
    if active_backend("cpu") == "reference":
        pytest.skip("the reference expands the members")
    torch.manual_seed(0)
    x, y = (torch.randn(48, 50_257), torch.randn(48, 8)), torch.arange(48)
    model = ETN(8, 50_257, recipe=recipe, samples=4)
    with LargestTensor() as largest:
        model(x, y).loss.backward()
        result = model.predict(x)
    assert largest.elements == x[0].numel()
    torch.testing.assert_close(result.strength[-1:], model.predict((x[0][-1:], x[1][-1:])).strength)


@unprepared
@pytest.mark.parametrize("transform", ["scalar", "vector"])
def test_predict_takes_a_batch_of_sequences(transform, monkeypatch):
    torch.manual_seed(0)
    model, z, h = ETN(5, 7, transform), torch.randn(2, 4, 7)[:, :-1], torch.randn(2, 3, 5)
    rows = [vars(model.predict(x)) for x in zip(z, h, strict=True)]
    monkeypatch.setattr("uqkernels.methods.etn.blocks._BLOCKING_THRESHOLD", 1)
    wanted = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    torch.testing.assert_close(vars(model.predict((z, h))), wanted)


@unprepared
def test_predict_takes_logits_that_are_not_stored():
    torch.manual_seed(0)
    model, h = ETN(5, 7), torch.randn(2, 3, 5)
    nn.init.normal_(model.posterior.mlp[-1].weight)  # so that each row has scales of its own
    logits = LinearLogits(h, torch.randn(7, 5) / 20, torch.ones(7), chunk_rows=4)
    wanted = vars(model.predict((logits.materialize(), h))) | {"probs": None}
    torch.testing.assert_close(vars(model.predict((logits, h))), wanted, rtol=1e-4, atol=1e-6)
    with pytest.raises(TypeError, match='only with transform="scalar"'):
        ETN(5, 7, "vector").predict((logits, h))


def test_autocast_changes_nothing():
    model, (x, y) = trained(), held_out()
    losses = []
    for half in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            losses.append(model(x, y).loss.item())
    assert losses[1] == pytest.approx(losses[0])


Z, H, Y = torch.zeros(2, 3), torch.zeros(2, 5), torch.zeros(2, dtype=torch.long)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: ETN(5, 50_257, "matrix"), ValueError, "at most 256 classes"),
        (lambda: ETN(5, 3, "diagonal"), ValueError, "transform must be one of"),
        (lambda: ETN(5, 3, kl="backward"), ValueError, "kl must be one of"),
        (lambda: ETN(5, 3, samples=0), ValueError, "samples must be a positive integer"),
        (lambda: ETN(5, 3).predict(Z), TypeError, r"the pair \(logits, hidden\)"),
        (lambda: ETN(5, 3).predict((H, Z)), ValueError, r"got \(2, 5\) and \(2, 3\)"),
        (lambda: ETN(5, 3).predict((Z.log(), H)), ValueError, "-inf throughout"),
        (lambda: ETN(5, 3)((Z, H), Y[:, None]), ValueError, r"shape \[2\], one class a row, got \[2, 1\]"),
        (lambda: ETN(5, 3)((torch.eye(2, 3).log(), H), Y), ValueError, "whose logit is -inf"),
        (lambda: ETN(5, 3).prepare([((Z, H), Y + 3)]), ValueError, r"classes in \[0, 3\)"),
        (lambda: ETN(5, 3).prepare([((Z, H), Y - 100)]), ValueError, "needs a labelled row"),
        (lambda: ETN(5, 3)((Z, H), Y.float()), TypeError, r"pass target.long\(\)"),
        (lambda: ETN(5, 3).prepare([((Z / 0, H), Y)]), ValueError, "logits must be finite"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
