"""MC dropout: split an ordinary classifier's uncertainty into an aleatoric and an epistemic part.

It learns the digits 0 to 6, and then meets blends of two of them, and the unseen 7, 8 and 9.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import uqkernels

PASSES = 32

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels).float() / 16, torch.tensor(labels)
known = (y < 7).nonzero().flatten()
train, test = known[torch.randperm(len(known))].tensor_split([900])

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 7))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(150):
    optimizer.zero_grad()
    F.cross_entropy(model(x[train]), y[train]).backward()
    optimizer.step()


@torch.no_grad()
def decompose(images):
    """The model stays in training mode, so each of the passes draws its own dropout mask."""
    logits = model(images.expand(PASSES, -1, -1))  # [passes, images, classes]
    return uqkernels.uncertainty_decomposition(logits, member_dim=0)


results = {
    "known": decompose(x[test]),
    "blended": decompose((x[test] + x[test.roll(1)]) / 2),
    "unseen": decompose(x[y >= 7]),
}
print(f"{'mean, in nats':<14}{'total':>11}{'aleatoric':>11}{'epistemic':>11}")
for name, result in results.items():
    parts = result.total, result.aleatoric, result.epistemic
    print(f"{name:<14}", *(f"{part.mean():11.3f}" for part in parts), sep="")
