"""Long-tailed classification with GUIDE, on scikit-learn's digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uqkernels import fit
from uqkernels.methods import GUIDE, count_classes, long_tailed_subset, stratified_split
from uqkernels.metrics import shot_accuracy

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)

pool, test = stratified_split(y, 0.3)
tail = pool[long_tailed_subset(y[pool], imbalance=25)]
train, val = (tail[part] for part in stratified_split(y[tail], 0.1))
counts = count_classes(y[train])

model = GUIDE(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), feature_dim=64, class_counts=counts)
train_loader = DataLoader(TensorDataset(x[train], y[train]), batch_size=32, shuffle=True)
fit(model, train_loader, [(x[val], y[val])], epochs=15, lr=0.03)

output = model.predict(x[test])
report = shot_accuracy(output.prediction, y[test], counts)
print(f"training images a class: {counts.tolist()}")
print(f"accuracy {report.overall:.1%}: many-shot classes {report.many:.1%}, few-shot {report.few:.1%}")
wrong = output.prediction != y[test]
on_errors, elsewhere = output.epistemic[wrong].mean(), output.epistemic[~wrong].mean()
print(f"the experts disagree by {on_errors:.2f} nats on errors and by {elsewhere:.2f} elsewhere")
