import copy
import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

from uqkernels import UsageWarning, fisher8_loss, metrics
from uqkernels.methods import Fisher8, fit, local_kl_variance
from uqkernels.methods.fisher8.model import LOSSES


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def batch():
    return torch.randn(16, 3), torch.randn(16, 2) * torch.tensor([1.0, 50.0]) + torch.tensor([0.0, 300.0])


def make(num_outputs=2, inputs=3, **options):
    return Fisher8(nn.Sequential(nn.Linear(inputs, 16), nn.ELU()), 16, num_outputs, **options)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_has_the_gradient_of_its_definition(batch, loss):
    x, y = batch
    model = make(loss=loss)
    model.fit_targets([batch])
    features = model.backbone(x)
    mean, log_var = model.mean_head(features), model.log_var_head(features)
    residual = (y - y.mean(0)) / y.std(0, correction=0) - mean

    def nll(residual, log_var):
        return (log_var + residual.square() / log_var.exp()) / 2

    natural = F.normalize(torch.stack([-residual, 1 - residual.square() / log_var.exp()]), dim=1).detach()
    expected = {
        "fisher8": (natural[0] * mean + natural[1] * log_var).sum(),
        "nll": nll(residual, log_var).mean(),
        "beta_nll": ((log_var / 2).exp().detach() * nll(residual, log_var)).mean(),
        "faithful": (
            residual.square() / 2 + nll(residual.detach(), model.log_var_head(features.detach()))
        ).mean(),
    }[loss]
    output = model(x, y)
    torch.testing.assert_close(gradients(model, output.loss), gradients(model, expected))
    torch.testing.assert_close(output.parts["nll"], nll(residual, log_var).mean())


@pytest.mark.parametrize("loss", LOSSES)
def test_masked_rows_change_nothing_even_if_they_hold_nan(batch, loss):
    x, y = batch
    mask = (torch.arange(16) < 10)[:, None].expand(16, 2)
    holed = (x, y.where(mask, math.nan), mask)
    masked = make(loss=loss)
    shortened = copy.deepcopy(masked)
    fit(masked, [holed], epochs=2, progress=False)
    fit(shortened, [(x[:10], y[:10])], epochs=2, progress=False)
    torch.testing.assert_close(masked.state_dict(), shortened.state_dict())


def test_target_moments_are_streamed_for_each_output_over_its_own_points():
    y = torch.randn(50, 3, dtype=torch.float64) + torch.tensor([0, 1e9, 0])
    y[:, 2] = 0.1
    mask = torch.rand(50, 3) < 0.7
    mask[:7, 1] = False
    model = make(3).double()
    model.fit_targets([(None, *part) for part in zip(y.split(7), mask.split(7), strict=True)])
    columns = [y[mask[:, k], k] for k in range(3)]
    assert model.target_mean.tolist() == pytest.approx([float(c.mean()) for c in columns], rel=1e-12)
    assert model.target_std.tolist() == pytest.approx([*(float(c.std(correction=0)) for c in columns[:2]), 1])


def test_predictions_are_in_the_users_units(batch):
    x, y = batch
    model = make()
    rescaled = copy.deepcopy(model)
    fit(model, [(x, y)], epochs=3, progress=False)
    fit(rescaled, [(x, 8 * y - 1000)], epochs=3, progress=False)
    output, other = model.predict(x), rescaled.predict(x, level=0.5)
    torch.testing.assert_close((other.mean + 1000) / 8, output.mean, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(other.std / 8, output.std)
    torch.testing.assert_close(Normal(output.mean, output.std).cdf(output.upper), torch.full_like(y, 0.975))
    torch.testing.assert_close(Normal(other.mean, other.std).cdf(other.lower), torch.full_like(y, 0.25))


def test_further_training_keeps_the_moments_and_standardisation_can_be_off(batch):
    x, y = batch
    model, raw = make(), make(standardize=False)
    for target in (y, y + 100):
        fit(model, [(x, target)], epochs=1, progress=False)
    fit(raw, [batch], epochs=1, progress=False)
    torch.testing.assert_close(model.target_mean, y.mean(0))
    assert (raw.target_mean.tolist(), raw.target_std.tolist()) == ([0, 0], [1, 1])


def test_a_loop_that_forgets_to_standardise_is_told(batch):
    with pytest.raises(RuntimeError, match="fit_targets"):
        make()(*batch)


def test_a_single_output_takes_vectors_columns_and_integers(batch):
    x, y, model = batch[0], torch.arange(16), make(1)
    model.fit_targets([(x, y)])
    assert model(x, y).loss == model(x, y.double()[:, None]).loss
    assert model.predict(x[:1]).mean.shape == (1,)


def test_arrays_and_an_integer_mask_are_taken(batch):
    x, y, mask, model = batch[0], batch[1][:, 0], torch.arange(16) % 2, make(1)
    model.fit_targets([(x.double().numpy(), y.numpy(), mask.numpy()[:, None])])
    torch.testing.assert_close(model.target_mean[0], y[1::2].mean())
    assert model(x.double().numpy(), y.numpy(), mask.numpy()).loss == model(x, y, mask.bool()).loss
    assert torch.equal(model.predict(x.double().numpy()).mean, model.predict(x).mean)


def diabetes(scaled):
    x, y = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True, scaled=scaled))
    return list(zip(x[:320].split(32), y[:320].split(32), strict=True)), x[320:], y[320:]


@pytest.mark.parametrize(("scaled", "fault"), [(False, "column 4 is about 19"), (True, "a whole row")])
def test_a_table_of_the_wrong_scale_is_noticed_and_can_be_standardised(scaled, fault):
    batches, x, y = diabetes(scaled)
    for backbone in (nn.Identity(), nn.Sequential(nn.Flatten(), nn.Linear(10, 10), nn.Tanh())):
        with pytest.warns(UsageWarning, match=f"the inputs look unscaled: {fault}.*standardize_inputs=True"):
            Fisher8(backbone, 10).prepare(batches)
    Fisher8(nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 4)), 4).prepare(batches)  # scales them itself

    model, fresh = (make(1, inputs=10, standardize_inputs=True) for _ in range(2))
    with pytest.raises(RuntimeError, match="call prepare"):
        model.predict(x)
    fit(model, batches, epochs=10, progress=False)
    assert metrics.rmse(model.predict(x).mean, y) < 0.75 * y.std()
    fresh.load_state_dict(model.state_dict())
    fresh.prepare([(x, y)])  # keeps what it has loaded
    assert torch.equal(fresh.predict(x).mean, model.predict(x).mean)
    with pytest.warns(UsageWarning, match="standardize_inputs was True"):
        make(1, inputs=10).load_state_dict(model.state_dict())


def test_inputs_are_standardised_by_column_whatever_their_type():
    x, model = torch.tensor([[1, 7], [5, 7]]), Fisher8(nn.Identity(), 2, standardize_inputs=True)
    model.prepare([(x[:1], torch.ones(1)), (x[1:], torch.zeros(1))])
    assert (model.input_mean.tolist(), model.input_std.tolist()) == ([3, 7], [2, 1])
    expected = 0.5 + 0.5 * model.mean_head(torch.tensor([[-1.0, 0], [1, 0]]))[:, 0]
    torch.testing.assert_close(model.predict(x).mean, expected)
    with pytest.raises(ValueError, match=r"\[N, 2\], got \[2, 1\]"):
        model.predict(x[:, :1])  # which would broadcast


def test_a_failed_measurement_changes_nothing(batch):
    x, y = batch
    model = make(standardize_inputs=True)
    model.fit_targets([batch])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="input holds NaN"):
        model.fit_targets([(x, y + 1), (x * math.nan, y)])
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision_keeps_large_targets(batch, dtype):
    x, model = batch[0], make()
    model.fit_targets([(x, batch[1] + 1e6)])
    expected = model.predict(x).mean
    torch.testing.assert_close(model.to(dtype).predict(x.to(dtype)).mean, expected, rtol=0, atol=1)


def test_the_recipes_differ_in_their_decay(batch):
    for recipe, final_rate in (("paper", 0.005), ("recommended", 0.0)):
        model = make(recipe=recipe)
        optimizer = model.default_optimizer()
        fit(model, [batch], epochs=2, optimizer=optimizer, progress=False)
        assert optimizer.param_groups[0]["lr"] == final_rate


def test_autocast_keeps_the_mean_in_float32(batch):
    model = make()
    model.fit_targets([batch])
    with torch.autocast("cpu", torch.bfloat16):
        assert model.predict(batch[0]).mean.dtype == torch.float32


@pytest.mark.parametrize("loss", LOSSES)
def test_it_learns_diabetes_and_survives_a_checkpoint(loss, tmp_path):
    x, y = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True))
    x = x * math.sqrt(len(x))
    model = make(1, inputs=10, loss=loss)
    loader = DataLoader(TensorDataset(x[:320], y[:320]), batch_size=32, shuffle=True)
    fit(model, loader, epochs=40, progress=False)
    output = model.predict(x[320:])
    assert metrics.rmse(output.mean, y[320:]) < 0.8 * y[320:].std()
    assert 0.85 < metrics.interval_coverage(output.mean, output.std, y[320:]) < 1

    torch.save(model.state_dict(), tmp_path / "fisher8.pt")
    fresh = make(1, inputs=10, loss=loss)
    fresh.load_state_dict(torch.load(tmp_path / "fisher8.pt", weights_only=True))
    torch.testing.assert_close(vars(fresh.predict(x[320:])), vars(output), rtol=0, atol=0)
    assert fresh(x, y).loss == model(x, y).loss


def test_one_line_in_a_users_own_loop_recovers_the_noise():
    network = nn.Sequential(nn.Linear(1, 16), nn.ELU(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.02)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(400):
        x = torch.rand(64) * 2 - 1
        mean, log_var = network(x[:, None]).unbind(1)
        optimizer.zero_grad()
        fisher8_loss(mean, log_var, x + 0.3 * x.exp() * torch.randn(64)).backward()
        optimizer.step()
        decay.step()
    torch.testing.assert_close(mean, x, atol=0.1, rtol=0)
    torch.testing.assert_close((log_var / 2).exp(), 0.3 * x.exp(), atol=0, rtol=0.15)


def test_the_measured_step_is_the_kl_between_the_predictions(batch):
    x, model = batch[0], make().double()
    model.fit_targets([batch])
    optimizer = model.default_optimizer(0.01)
    model(x.double(), batch[1]).loss.backward()
    before = model.predict(x.double())
    step = model.measured_step(optimizer, x.double())
    after = model.predict(x.double())
    expected = kl_divergence(Normal(before.mean, before.std), Normal(after.mean, after.std)).sum(0)
    torch.testing.assert_close(step.kl, expected, atol=0, rtol=1e-6)
    least_variance = (before.std / model.target_std).square().amin(0)
    torch.testing.assert_close(step.radius, (0.5 / least_variance + 0.25) * 0.01**2, atol=0, rtol=1e-6)
    assert (step.kl > step.radius).all()  # shared weights: the radius is no guarantee


X, Y = torch.zeros(4, 3), torch.zeros(4, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(loss="mse"), "loss must be one of"),
        (lambda: make(normalize="row"), "normalize"),
        (lambda: make(beta=2), "beta"),
        (lambda: make(0), "num_outputs"),
        (lambda: make(standardize=False)(X, Y[:, 0]), r"\[4, 2\], got \[4\]"),
        (lambda: make(standardize=False)(X, Y, Y[:, 0] == 0), "mask has shape"),
        (lambda: make(standardize=False)(X, Y, Y), "mask must be boolean"),
        (lambda: make(standardize=False)(X, Y, torch.arange(8).view(4, 2)), "integers that are 0 or 1"),
        (lambda: make().fit_targets([(X, Y.double() + 1e40)]), "beyond the range of torch.float32"),
        (lambda: make(standardize_inputs=True).prepare([(X / 0, Y)]), r"input holds NaN .* \[0, 1, 2\]"),
        (lambda: make(standardize_inputs=True).prepare([(X[:, None], Y)]), "x must be a table"),
        (lambda: make().fit_targets([(X, Y / 0)]), "target holds NaN"),
        (lambda: make().fit_targets([(X, Y, Y + torch.tensor([0, 1]) == 0)]), r"outputs \[1\]"),
        (lambda: make().predict(X, level=95), "level"),
        (lambda: Fisher8(nn.Identity(), 5).predict(X), "feature_dim=5"),
        (lambda: local_kl_variance(X, Y, Y + 1, 0), "radius"),
        (lambda: local_kl_variance(X[:3], Y, Y + 1, 1), "same rows"),
        (lambda: local_kl_variance(X, Y, Y, 1), "std finite and positive"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
