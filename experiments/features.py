"""Outputs of frozen pretrained models, computed once and kept in a cache folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.data import load_images

RESNET18 = "timm/resnet18.a1_in1k"
# Half the arithmetic of the 224 pixels it was trained on; the images have only 32.
RESNET18_INPUT_SIZE = 160


def cached(cache: Path, key: str, compute: Callable[[], Any]) -> Any:
    """`compute()`, or its stored result. An interrupted write leaves no entry behind."""
    path = Path(cache) / f"{key.replace('/', '-')}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        torch.save(compute(), partial)
        partial.replace(path)
    return torch.load(path, weights_only=True)


class FrozenResNet18(nn.Module):
    """uint8 images to the 512 pooled features of the ImageNet model, computed in bfloat16."""

    def __init__(self) -> None:
        import timm

        super().__init__()
        network = timm.create_model(f"hf-hub:{RESNET18}", pretrained=True, num_classes=0)
        self.network = network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.tensor(network.pretrained_cfg["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(network.pretrained_cfg["std"]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images / 255 - self.mean) / self.std
        pixels = F.interpolate(pixels, size=RESNET18_INPUT_SIZE, mode="bilinear")
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.network(pixels.contiguous(memory_format=torch.channels_last)).float()


def resnet18_features(data: Path, name: str, cache: Path, rows: int | None = None) -> tuple[Tensor, Tensor]:
    """Features [N, 512] and labels of an image set such as "cifar100/test", or of its first `rows`."""

    def compute() -> tuple[Tensor, Tensor]:
        images, labels = (part[:rows] for part in load_images(data, name))
        extractor = FrozenResNet18()
        return torch.cat([extractor(batch) for batch in images.split(8)]), labels

    return cached(cache, f"resnet18-{RESNET18_INPUT_SIZE}/{name}{f'-{rows}' if rows else ''}", compute)
