import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from experiments.density.choose import CHOICES, choose, results_of
from tests.methods.helpers import assert_identical, reloaded
from uqkernels import UsageWarning
from uqkernels.methods import ETN
from uqkernels.nn import EvidentialHead, FeatureDensity, MixtureHead
from uqkernels.nn.rows import RowSample


def batch(*rows, seed=0):
    """Features with 4 channels last, 3 classes, and a strength."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, rows, generator=generator)
    features = 3 * torch.eye(4)[labels] + torch.randn(*rows, 4, generator=generator)
    return features, labels, 1 + 9 * torch.rand(rows, generator=generator)


def fitted(train=None, held_out=None, **options):
    density = FeatureDensity(4, 3, **options)
    density.fit(train or [batch(200)], held_out)
    return density


def test_the_scale_follows_its_definition():
    (features, _, strength), (x, _, s) = batch(101, seed=1), batch(50, seed=2)
    density = fitted(held_out=[(features, None, strength)])
    low, first, third = density.log_density(features).quantile(torch.tensor([0.05, 0.25, 0.75]))
    rho = torch.sigmoid((density.log_density(x) - low) / (third - first) * 1.349) ** 3
    assert_close(density(x), rho)
    assert_close(density(x, s.requires_grad_()), rho * (strength.median() / s).clamp(max=1))
    assert not density(x.requires_grad_(), s).requires_grad
    assert_identical(reloaded(density, FeatureDensity(4, 3))(x, s), density(x, s))


def test_normalize_is_the_density_of_unit_vectors():
    x, y, _ = batch(200)
    unit, wanted = fitted([(x, y)], normalize=True), fitted([(F.normalize(x), y)])
    assert_close(unit(100 * x), wanted(F.normalize(x)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("covariance", ["full", "tied", "diagonal"])
def test_a_map_is_its_pixels_and_void_ones_count_for_nothing(covariance):
    x, y, s = batch(20, 5, 6)
    void, tenth = torch.rand(y.shape) < 0.3, (torch.arange(20) % 10 == 9)[:, None, None]
    maps = x.masked_fill(void[..., None], torch.nan).movedim(-1, 1)
    labels = y.masked_fill(void, 255).byte()[:, None]
    halves = zip(maps.split(13), labels.split(13), s.masked_fill(void, torch.nan).split(13), strict=True)
    density = fitted(halves, covariance=covariance, ignore_index=255, dim=1)
    train, held_out = ([(x[rows], y[rows], s[rows])] for rows in (~void & ~tenth, ~void & tenth))
    wanted = fitted(train, held_out, covariance=covariance)
    assert_close(density.state_dict(), wanted.state_dict())
    assert_close(density(x.movedim(-1, 1), s), wanted(x, s))


def test_numpy_float64_and_autocast_fit_alike():
    x, y, s = batch(200)
    with torch.autocast("cpu", torch.bfloat16):
        density = fitted([(x.double().numpy(), y.float().numpy(), s.numpy())])
        assert_close(density(x.double(), s), fitted()(x, s))


def test_one_gaussian_needs_no_labels():
    x, density = batch(200)[0], FeatureDensity(4, 1)
    density.fit([(x, None)])
    assert density(x).median() > 0.3 > 1e-6 > density(x + 9).max()


@pytest.mark.parametrize("head", [EvidentialHead(4, 3), MixtureHead(4, 3, 2)], ids=["one", "mixture"])
def test_any_head_loses_its_evidence_far_from_the_data(head):
    def scores(x, **options):
        outputs = head(x)
        return head.uncertainty(*(outputs if isinstance(outputs, tuple) else [outputs]), **options)

    head.linear.weight.data.fill_(0.3)
    x, y, _ = batch(200)
    density, far = fitted([(x, y, scores(x).strength)]), x + 20
    assert scores(far).strength.min() > scores(x).strength.max()
    assert scores(far, scale=density(far, scores(far).strength)).vacuity.min() > 0.999


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("place", ["train", "tenth", "held_out", "strength"])
def test_a_bad_row_is_refused_and_the_last_fit_is_kept(place, value):
    density, train, held_out = fitted(), batch(200, seed=1), batch(30, seed=2)
    before = copy.deepcopy(density.state_dict())
    if place == "strength":
        held_out[2][0] = -value
    else:
        (held_out if place == "held_out" else train)[0][9 if place == "tenth" else 0, 0] = value
    with pytest.raises(FloatingPointError, match="finite"):
        density.fit([train], None if place == "tenth" else [held_out])
    assert_identical(density.state_dict(), before)


def test_a_forgotten_step_warns_until_it_is_made_up_for():
    (x, y, s), density = batch(200), FeatureDensity(4, 3)
    with pytest.warns(UsageWarning, match="has not been fitted"):
        assert (density(x, s) == 1).all()
    density.fit([(x, y)])
    with pytest.warns(UsageWarning, match="has no cap"):
        assert_identical(density(x, s), density(x))
    density.fit_cap(s)
    average = FeatureDensity(4, 3)
    for copied, buffer in zip(average.buffers(), density.buffers(), strict=True):
        copied.copy_(buffer)
    assert_identical(average(x, s), density(x, s))
    density.load_state_dict(FeatureDensity(4, 3).state_dict())
    with pytest.warns(UsageWarning, match="has not been fitted"):
        density(x)


def test_channels_that_may_be_first_warn_and_other_settings_do():
    with pytest.warns(UsageWarning, match="Pass dim=1, or dim=3"):
        fitted()(torch.zeros(2, 4, 4, 4))
    with pytest.warns(UsageWarning, match="normalize was False"):
        FeatureDensity(4, 3, normalize=True).load_state_dict(fitted().state_dict())


def test_it_is_one_graph():
    density, (x, _, s) = fitted(), batch(7)
    assert_close(torch.compile(density, backend="eager", fullgraph=True)(x, s), density(x, s))


def test_a_sample_is_bounded_and_uniform_and_leaves_the_global_generator_alone():
    sample, state = RowSample(torch.zeros(0), 1000), torch.get_rng_state()
    for rows in torch.arange(50_000.0).split(700):
        sample.add(rows)
        assert sample.size <= 2000
    assert len(sample.rows().unique()) == 1000
    assert sample.rows().histc(5, 0, 50_000).min() > 160
    assert_identical(torch.get_rng_state(), state)


def test_the_constants_are_those_that_the_records_choose():
    lines = (Path(__file__).parents[2] / "experiments/density/choice.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    for name, density in {"defaults": FeatureDensity(4, 3), "ETN": ETN(4, 3, support=True).support}.items():
        chosen = choose(results_of([row for row in records if row["problem"] in CHOICES[name]]))
        assert chosen == {setting: getattr(density, setting) for setting in chosen}


X, Y, S = batch(40)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: FeatureDensity(4, 3).fit(X, Y), TypeError, r"call fit\(\[\(features, target\)\]\)"),
        (lambda: fitted([(X, Y + 255)]), ValueError, r"classes in \[0, 3\), or -100"),
        (lambda: fitted([(X, Y / 2)]), ValueError, "target must hold classes"),
        (lambda: fitted([(X, None)]), ValueError, "may be None only"),
        (lambda: fitted([(X, Y[:5])]), ValueError, r"target must have shape \[40\]"),
        (lambda: fitted([(X, torch.full_like(Y, -100))]), ValueError, "needs a labelled row"),
        (lambda: fitted([(X[:9], Y[:9])]), ValueError, "needs 2 held-out rows"),
        (lambda: fitted()(torch.zeros(2, 4, 5, 5)), ValueError, "a feature map needs dim=1"),
        (lambda: fitted()(X, S[:, None]), ValueError, r"strength must have shape \[40\]"),
        (lambda: fitted(cap_quantile=None).fit_cap(S), ValueError, "no cap to fit"),
        (lambda: FeatureDensity(4, 3, quantile=5), ValueError, r"quantile must be in \(0, 1\]"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
