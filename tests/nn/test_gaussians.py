import pytest
import torch
from scipy import stats
from sklearn.datasets import load_wine
from torch.distributions import MultivariateNormal

from uqkernels.nn.gaussians import ClassGaussians

pytestmark = pytest.mark.parametrize("covariance", ["full", "tied", "diagonal"])


def wine():
    x, y = map(torch.tensor, load_wine(return_X_y=True))
    return (x / x.std(0) + 100).float(), y


def fitted(covariance, x, y, classes):
    gaussians = ClassGaussians(classes, x.shape[1], covariance, shrinkage=0.1)
    sums = gaussians.new_sums()
    for features, labels in zip(x.split(50), y.split(50), strict=True):
        sums.add(features, labels)
    gaussians.fit(sums)
    return gaussians


def textbook(covariance, x, y):
    x = x.double()
    means = torch.stack([x[y == label].mean(0) for label in range(3)])
    pooled = (x - means[y]).T.cov(correction=0)
    full = torch.stack([x[y == label].T.cov(correction=0) for label in range(3)])
    matrices = {"full": full, "tied": pooled, "diagonal": full * torch.eye(13)}[covariance]
    return MultivariateNormal(means, 0.9 * matrices + 0.1 * pooled.diagonal().mean() * torch.eye(13))


def test_streamed_sums_give_the_textbook_density_despite_an_absent_class(covariance):
    x, y = wine()
    joint = textbook(covariance, x, y).log_prob(x.double()[:, None]) + (y.bincount() / len(y)).log()
    with torch.autocast("cpu", torch.bfloat16):
        log_density = fitted(covariance, x, y, classes=4).log_density(x)
    torch.testing.assert_close(log_density, joint.logsumexp(1).float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 0, 1], [0, 1, 2]])
def test_three_samples_of_eight_features_with_a_constant_one_are_enough(covariance, labels):
    x = wine()[0][:3, :8].index_fill(1, torch.tensor(0), 7.3)
    gaussians = fitted(covariance, x, torch.tensor(labels), classes=3)
    near, far = gaussians.log_density(x), gaussians.log_density(x + 3)
    assert far.isfinite().all()
    assert far.max() < near.min() < torch.inf


def test_features_that_are_all_zero_give_a_finite_density(covariance):
    gaussians = fitted(covariance, torch.zeros(5, 4), torch.zeros(5, dtype=torch.long), classes=2)
    assert gaussians.log_density(torch.eye(4)).isfinite().all()


def test_outliers_fill_the_outer_five_percent_of_their_gaussian(covariance):
    torch.manual_seed(0)
    x, y = wine()
    x = x + 50 * y[:, None]  # Far enough apart to tell each outlier's class.
    outliers, gaussians = (
        fitted(covariance, x, y, classes=4).sample_outliers(3000),
        textbook(covariance, x, y),
    )
    distances, owners = (
        2 * (gaussians.log_prob(gaussians.mean) - gaussians.log_prob(outliers[:, None]))
    ).min(1)
    tail = stats.chi2.sf(distances, df=13)
    assert tail.max() == pytest.approx(0.05, rel=0.1)
    assert tail.mean() == pytest.approx(0.025, rel=0.1)
    assert owners.bincount().min() > 900


def test_non_finite_features_are_refused(covariance):
    with pytest.raises(FloatingPointError, match="finite features"):
        fitted(covariance, torch.full((2, 3), torch.nan), torch.tensor([0, 1]), classes=2)
