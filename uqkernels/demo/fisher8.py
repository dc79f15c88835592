"""Fisher8 on the diabetes data."""

from functools import cache

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uqkernels.demo.data import diabetes
from uqkernels.methods import Fisher8, fit
from uqkernels.metrics import interval_coverage, rmse


@cache
def trained_model() -> Fisher8:
    torch.manual_seed(0)
    data = diabetes()
    model = Fisher8(nn.Sequential(nn.Linear(10, 32), nn.ELU()), feature_dim=32)
    fit(model, DataLoader(TensorDataset(*data.train), batch_size=32, shuffle=True), epochs=20, progress=False)
    return model


def run() -> list[str]:
    data = diabetes()
    x, y = data.test
    output = trained_model().predict(x)
    baseline = rmse(data.train.y.mean().expand_as(y), y)
    return [
        f"diabetes: RMSE {rmse(output.mean, y):.1f} (predicting the mean: {baseline:.1f}), "
        f"95% intervals cover {interval_coverage(output.mean, output.std, y):.1%} of the test targets"
    ]
