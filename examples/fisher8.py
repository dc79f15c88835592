"""Regression with error bars by Fisher8, on scikit-learn's diabetes data."""

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uqkernels import fit, metrics
from uqkernels.methods import Fisher8

torch.manual_seed(0)
x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
train, test = torch.randperm(len(y)).split(350)
x = (x - x[train].mean(0)) / x[train].std(0)  # the model standardises the targets itself

model = Fisher8(nn.Sequential(nn.Linear(10, 32), nn.ELU()), feature_dim=32)
fit(model, DataLoader(TensorDataset(x[train], y[train]), batch_size=32, shuffle=True), epochs=20)

output = model.predict(x[test], level=0.95)
print(f"first patient: {output.mean[0]:.0f}, 95% interval {output.lower[0]:.0f} to {output.upper[0]:.0f}")
print(f"RMSE {metrics.rmse(output.mean, y[test]):.1f}")
print(f"coverage {metrics.interval_coverage(output.mean, output.std, y[test]):.1%}")
