"""The backbones and the baselines of GEM's experiments."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.bfloat16 import InBfloat16
from experiments.features import RESNET18
from uqkernels import dirichlet_uncertainty, evidential_loss
from uqkernels.methods import Method, MethodOutput
from uqkernels.methods.base import Loader, evaluating
from uqkernels.nn.gaussians import ClassGaussians

CNN_FEATURES = 128


class Standardize(nn.Module):
    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, images: Tensor) -> Tensor:
        return (images / 255 - self.mean) / self.std


class CropAndFlip(nn.Module):
    """The usual CIFAR augmentation, in training mode only: a shift of up to 4 pixels and a mirror image."""

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        count, _, height, width = images.shape
        shifts = torch.randint(9, (2, count, 1), device=images.device)
        rows = shifts[0] + torch.arange(height, device=images.device)
        columns = shifts[1] + torch.arange(width, device=images.device)
        columns = torch.where(torch.rand(count, 1, device=images.device) < 0.5, columns.flip(1), columns)
        padded = F.pad(images, (4, 4, 4, 4))
        return padded.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None], 3)


def small_cnn() -> nn.Module:
    """For 28 × 28 grey images."""
    return nn.Sequential(
        Standardize(0.13, 0.31),
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, CNN_FEATURES),
        nn.ReLU(),
    )


def cifar_resnet18() -> nn.Module:
    """An untrained ResNet-18 with the stem for 32 × 32 images, giving 512 features."""
    import timm

    network = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return nn.Sequential(CropAndFlip(), Standardize(0.47, 0.25), network)


class Float(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


def pretrained_resnet18() -> nn.Module:
    """ImageNet's weights, on images enlarged to 64 × 64, giving 512 features."""
    import timm

    network = timm.create_model(f"hf-hub:{RESNET18}", pretrained=True, num_classes=0)
    enlarge = nn.Upsample(64, mode="bilinear")
    return nn.Sequential(Standardize(0.45, 0.23), enlarge, InBfloat16(network), Float())


class Baseline(Method):
    """One head like GEM's, trained by cross-entropy or as plain evidential deep learning."""

    def __init__(self, backbone: nn.Module, feature_dim: int, classes: int, evidential: bool) -> None:
        super().__init__()
        self.backbone, self.evidential = backbone, evidential
        self.head = nn.Sequential(nn.Linear(feature_dim, 64), nn.ReLU(), nn.Linear(64, classes))
        self.gaussians = ClassGaussians(classes, feature_dim, "full", shrinkage=0.1)

    def forward(self, x: Tensor, target: Tensor) -> MethodOutput:
        loss = evidential_loss if self.evidential else F.cross_entropy
        return MethodOutput(loss(self.head(self.backbone(x)), target), {})

    def fit_density(self, loader: Loader) -> None:
        sums = self.gaussians.new_sums()
        with evaluating(self):
            for x, target in loader:
                sums.add(self.backbone(x.to(self.device)), target)
        self.gaussians.fit(sums)

    def predict(self, x: Tensor) -> dict[str, Any]:
        with evaluating(self):
            features = self.backbone(x)
            logits = self.head(features)
        if self.evidential:
            return vars(dirichlet_uncertainty(logits, return_probs=True))
        probs = logits.double().softmax(1)  # In float32 many confidences would tie at 1.
        scores = {"energy": -logits.logsumexp(1), "log_density": self.gaussians.log_density(features)}
        return {"probs": probs, "confidence": probs.amax(1), **scores}
