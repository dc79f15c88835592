"""Train GEM on the digits 0 to 6, then see whether it notices 7, 8 and 9."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from uqkernels import fit, metrics
from uqkernels.methods import GEM, apply_spectral_norm

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels).float() / 16, torch.tensor(labels)
train, validation, test = random_split(TensorDataset(x[y < 7], y[y < 7]), [0.6, 0.15, 0.25])

backbone = apply_spectral_norm(nn.Sequential(nn.Linear(64, 64), nn.ReLU()))
model = GEM(backbone, feature_dim=64, num_classes=7)
fit(model, DataLoader(train, 64, shuffle=True), DataLoader(validation, 256), epochs=8, lr=1e-2)

test_x, test_y = test.dataset[test.indices]
known, unseen = model.predict(test_x), model.predict(x[y >= 7])
print(f"accuracy {(known.prediction == test_y).float().mean():.3f}")
print(f"AUROC of strength {metrics.auroc(known.strength, unseen.strength):.3f}")
