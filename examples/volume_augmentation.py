"""Test-time augmentation of a MONAI 3-D UNet, whose memory does not grow with the number of members.

The network learns to find bright balls and dark balls in noisy volumes. Each member is its sliding-window
prediction for a flipped and noisier copy of a larger volume.
"""

import os

import torch
import torch.nn.functional as F
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

import uqkernels

WINDOW = 16
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop


def scan(side):
    """A volume `[1, 1, side, side, side]`, and its labels: 0 for the background, 1 and 2 for the balls."""
    position = torch.stack(torch.meshgrid(*[torch.arange(float(side))] * 3, indexing="ij"), -1)
    labels = torch.zeros(side, side, side, dtype=torch.int64)
    for ball in range(2 * (side // WINDOW) ** 3):
        labels[(position - side * torch.rand(3)).norm(dim=-1) < 5] = 1 + ball % 2
    volume = torch.tensor([0.0, 1.0, -1.0])[labels] + 0.6 * torch.randn(labels.shape)
    return volume[None, None], labels[None]


def trained_unet(steps=100):
    model = UNet(spatial_dims=3, in_channels=1, out_channels=3, channels=(8, 16), strides=(2,), norm="batch")
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(steps):
        volumes, labels = map(torch.cat, zip(*(scan(WINDOW) for _ in range(4)), strict=True))
        optimizer.zero_grad()
        F.cross_entropy(model(volumes), labels).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def members(model, volume, count):
    for member in range(count):
        axes = [2 + axis for axis in range(3) if member >> axis & 1]
        augmented = (volume + 0.3 * torch.randn_like(volume)).flip(axes)
        yield sliding_window_inference(augmented, WINDOW, 16, model, overlap=0).flip(axes)


def streamed(logits):
    stream = uqkernels.StreamingDecomposition(dim=1)
    for member in logits:
        stream.update(member)
    return stream.compute()


def stacked(logits):
    return uqkernels.uncertainty_decomposition(list(logits), return_probs=True, member_dim=0, dim=2)


def with_peak_megabytes(function, *arguments):
    """On a GPU, `torch.cuda.max_memory_allocated` tells the same."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function(*arguments)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return result, changes.cumsum(0).max().item() / 1e6


if __name__ == "__main__":
    torch.manual_seed(0)
    model, (volume, labels) = trained_unet(), scan(64)
    print("members  streamed MB  stacked MB  accuracy  AUROC of epistemic on errors")
    for count in (4, 40):
        result, peak = with_peak_megabytes(streamed, members(model, volume, count))
        _, stacked_peak = with_peak_megabytes(stacked, members(model, volume, count))
        wrong = result.probs.argmax(1) != labels
        auroc = uqkernels.metrics.auroc(result.epistemic[wrong], result.epistemic[~wrong])
        print(f"{count:7} {peak:12.1f} {stacked_peak:11.1f} {1 - wrong.float().mean():9.3f} {auroc:6.3f}")
