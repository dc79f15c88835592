"""One Gaussian a class in feature space, fitted from streamed sums."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from ..runtime.checks import check_choice

Covariance = Literal["full", "tied", "diagonal"]

# C × D² for a full covariance. At the limit the model takes 1 GB, and its float64 sums 2 GB while fitting.
MAX_FULL_ENTRIES = 1 << 28
# Temporaries are cut to about this many elements.
_BLOCK_ELEMENTS = 1 << 22
# A virtual outlier is one of the least likely 5% of draws.
_DRAWS_PER_OUTLIER = 20


class ClassSums:
    """Counts, sums and sums of products by class, in float64. Those of several processes simply add up."""

    def __init__(self, classes: int, dim: int, covariance: Covariance, device: torch.device) -> None:
        self.covariance = covariance
        shape = {"full": (classes, dim, dim), "tied": (dim, dim), "diagonal": (classes, dim)}[covariance]
        self.device = torch.device("cpu") if device.type == "mps" else device  # It has no float64.
        self.counts, self.totals, self.products = (
            torch.zeros(size, dtype=torch.float64, device=self.device)
            for size in ((classes,), (classes, dim), shape)
        )

    def add(self, features: Tensor, labels: Tensor) -> None:
        rows = _BLOCK_ELEMENTS // features.shape[1] + 1
        for block in zip(features.split(rows), labels.split(rows), strict=True):
            self._add(*block)

    def _add(self, features: Tensor, labels: Tensor) -> None:
        features, labels = features.detach().to(self.device).double(), labels.to(self.device).long()
        self.counts += labels.bincount(minlength=len(self.counts))
        self.totals.index_add_(0, labels, features)
        if self.covariance == "diagonal":
            self.products.index_add_(0, labels, features.square())
        elif self.covariance == "tied":
            self.products.addmm_(features.T, features)
        else:
            for label in labels.unique().tolist():
                members = features[labels == label]
                self.products[label].addmm_(members.T, members)

    def square_sum(self) -> Tensor:
        squares = self.products if self.covariance == "diagonal" else self.products.diagonal(dim1=-2, dim2=-1)
        return squares.sum()


class ClassGaussians(nn.Module):
    """A mixture of class Gaussians, weighted by the classes' frequencies.

    Each covariance is shrunk towards v·I, where v is the within-class variance averaged over all classes and
    features. So constant features and classes with a single sample still give a proper density.
    """

    means: Tensor
    whitening: Tensor  # W with W Wᵀ = Σ⁻¹, upper triangular; for "diagonal", the reciprocal stds
    log_frequency: Tensor

    def __init__(self, classes: int, dim: int, covariance: Covariance, shrinkage: float) -> None:
        super().__init__()
        check_choice("covariance", covariance, get_args(Covariance))
        if not 0 < shrinkage <= 1:
            raise ValueError(f"shrinkage must be in (0, 1], got {shrinkage}")
        if covariance == "full" and classes * dim**2 > MAX_FULL_ENTRIES:
            raise ValueError(
                f'covariance="full" takes num_classes × feature_dim² up to {MAX_FULL_ENTRIES:,}, got '
                f'{classes} × {dim}²; use covariance="tied" or "diagonal"'
            )
        self.covariance, self.shrinkage = covariance, shrinkage
        if covariance == "diagonal":
            whitening = torch.ones(classes, dim)
        else:
            whitening = torch.eye(dim).repeat(classes if covariance == "full" else 1, 1, 1)
        self.register_buffer("means", torch.zeros(classes, dim))
        self.register_buffer("whitening", whitening)
        self.register_buffer("log_frequency", torch.full((classes,), -math.log(classes)))

    def new_sums(self) -> ClassSums:
        classes, dim = self.means.shape
        return ClassSums(classes, dim, self.covariance, self.means.device)

    def fit(self, sums: ClassSums) -> None:
        total, counts = sums.counts.sum(), sums.counts.clamp_min(1)
        means = sums.totals / counts[:, None]
        entries = total * means.shape[1]
        mean_square = sums.square_sum() / entries
        if not mean_square <= torch.finfo(torch.float32).max:
            raise FloatingPointError(
                "the density needs finite features, and a training row holds NaN, inf or huge values"
            )
        # The floor is above the rounding error of the subtraction, and of float32 features.
        variance = (mean_square - (means * sums.totals).sum() / entries).maximum(1e-10 * mean_square + 1e-20)
        ridge, keep = self.shrinkage * variance, 1 - self.shrinkage

        if self.covariance == "diagonal":
            variances = (sums.products / counts[:, None] - means.square()).clamp_min(0)
            self.whitening.copy_((keep * variances + ridge).rsqrt().to(self.whitening.dtype))
        elif self.covariance == "tied":
            self._whiten(0, keep * (sums.products - means.T @ sums.totals) / total, ridge)
        else:
            for label, mean in enumerate(means):
                self._whiten(label, keep * (sums.products[label] / counts[label] - mean.outer(mean)), ridge)
        self.means.copy_(means.to(self.means.dtype))
        self.log_frequency.copy_((sums.counts / total).log().to(self.means.dtype))

    def _whiten(self, index: int, covariance: Tensor, ridge: Tensor) -> None:
        identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
        factor = torch.linalg.cholesky(covariance + ridge * identity)
        inverse = torch.linalg.solve_triangular(factor.T, identity, upper=True)
        self.whitening[index] = inverse.to(self.whitening.dtype)

    @torch.no_grad()
    def log_density(self, features: Tensor) -> Tensor:
        """The mixture's log density of features [N, D]."""
        dtype = torch.promote_types(self.means.dtype, torch.float32)
        features, means, whitening = features.to(dtype), self.means.to(dtype), self.whitening.to(dtype)
        diagonal = whitening if self.covariance == "diagonal" else whitening.diagonal(dim1=1, dim2=2)
        offset = self.log_frequency + diagonal.log().sum(1) - means.shape[1] * math.log(2 * math.pi) / 2
        with torch.autocast(features.device.type, enabled=False):
            return torch.logsumexp(offset - self._mahalanobis(features, means, whitening) / 2, dim=1)

    def _mahalanobis(self, features: Tensor, means: Tensor, whitening: Tensor) -> Tensor:
        """Squared distances [N, C]."""
        if self.covariance == "full":
            # An exported program must serve every batch size, so it cannot count blocks.
            blocks = (
                [features]
                if torch.compiler.is_exporting()
                else features.split(_BLOCK_ELEMENTS // means.numel() + 1)
            )
            return torch.cat(
                [((block - means.unsqueeze(1)) @ whitening).square().sum(2).T for block in blocks]
            )
        # The other two expand the square into matrix products, which is accurate only near the origin.
        center = self.log_frequency.exp().to(means.dtype) @ means
        features, means = features - center, means - center
        if self.covariance == "tied":
            features, means = features @ whitening[0], means @ whitening[0]
            squares, weighted = features.square().sum(1, keepdim=True), means
        else:
            precision = whitening.square()
            squares, weighted = features.square() @ precision.T, means * precision
        return (squares - 2 * features @ weighted.T + (means * weighted).sum(1)).clamp_min(0)

    def sample_outliers(self, count: int) -> Tensor:
        """`count` draws from the least likely 5% of the Gaussians of the classes that have samples.

        A draw's likelihood depends only on its whitened length, so only lengths are drawn and discarded.
        """
        dim, dtype = self.means.shape[1], torch.promote_types(self.means.dtype, torch.float32)
        chi_square = torch.distributions.Chi2(self.means.new_full((), dim, dtype=dtype))
        lengths = chi_square.sample((count * _DRAWS_PER_OUTLIER,)).topk(count).values.sqrt()
        white = nn.functional.normalize(lengths.new_empty(count, dim).normal_()) * lengths[:, None]
        labels = self.log_frequency.isfinite().float().multinomial(count, replacement=True)
        if self.covariance == "diagonal":
            return self.means[labels] + white / self.whitening[labels]
        owners = labels if self.covariance == "full" else torch.zeros_like(labels)
        for owner in owners.unique().tolist():
            rows, whitening = owners == owner, self.whitening[owner].to(dtype)
            white[rows] = torch.linalg.solve_triangular(whitening, white[rows], upper=True, left=False)
        return self.means[labels] + white
