"""Regression with error bars by Fisher8, on scikit-learn's diabetes data."""

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uqkernels import fit, metrics
from uqkernels.methods import Fisher8

torch.manual_seed(0)
x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True, scaled=False))
train, held_out, test = torch.randperm(len(y)).split([270, 80, 92])

model = Fisher8(nn.Sequential(nn.Linear(10, 32), nn.ELU()), feature_dim=32, standardize_inputs=True)
fit(model, DataLoader(TensorDataset(x[train], y[train]), batch_size=32, shuffle=True), epochs=20)
model.calibrate([(x[held_out], y[held_out])])

output = model.predict(x[test], level=0.95)
print(f"first patient: {output.mean[0]:.0f}, 95% interval {output.lower[0]:.0f} to {output.upper[0]:.0f}")
print(f"RMSE {metrics.rmse(output.mean, y[test]):.1f}")
print(f"coverage {((output.lower <= y[test]) & (y[test] <= output.upper)).float().mean():.1%}")
