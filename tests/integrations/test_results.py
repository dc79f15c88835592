"""Other libraries can walk and rebuild a result with several fields."""

import lightning
import pytest
import torch
from accelerate.utils import convert_to_fp32
from lightning_utilities import apply_to_collection
from monai.inferers import sliding_window_inference
from torch.testing import assert_close
from torch.utils.data import DataLoader

import uqkernels as uq
from tests.support.calls import logits
from tests.support.results import RESULTS, Z, assert_same


@pytest.mark.parametrize("kind", RESULTS)
def test_libraries_rebuild_it(kind):
    result = RESULTS[kind]()
    halved = result.to(torch.bfloat16)
    assert_same(convert_to_fp32(halved), halved.to(torch.float32))
    assert_same(apply_to_collection(result, torch.Tensor, lambda x: x[:2]), result[:2])


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightnings_predict_step_returns_it():
    class Model(lightning.LightningModule):
        def predict_step(self, batch):
            return uq.dirichlet_uncertainty(batch)

    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    batches = trainer.predict(Model(), DataLoader(Z, batch_size=4))
    assert_close(vars(uq.EvidentialUncertainty.cat(batches)), vars(uq.dirichlet_uncertainty(Z)))


def test_monais_sliding_window_blends_it():
    image = logits(2, 3, 12, 12)
    for predictor in (
        lambda x: uq.dirichlet_uncertainty(x, dim=1, return_probs=True).as_channels(),
        lambda x: uq.uncertainty_decomposition(torch.stack([x, -x]).unsqueeze(-1) * Z[0, 0], member_dim=0),
    ):
        assert_close(sliding_window_inference(image, (8, 8), 3, predictor), dict(predictor(image)))
