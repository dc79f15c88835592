"""Lightning's DDP on two ranks, against `fit` in one process on the whole batches."""

import pytest
from torch.testing import assert_close

from tests.distributed.ranks_fit import assert_same_on_both_ranks, rows_of
from tests.integrations.test_lightning import LightningMethod, fit, loader, trainer
from tests.support.methods import batch_for, fixed_draws, make

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("name", ["guide", "fisher8"])
def test_the_ranks_share_their_steps_and_their_work_between_epochs(group, rank, name):
    whole = [batch_for(name, seed=seed) for seed in range(3)]
    own = [rows_of(batch, slice(5, None) if rank else slice(5)) for batch in whole]
    alone, model = make(name), make(name, seed=rank)
    run = trainer(max_epochs=2, devices=2, strategy="ddp", use_distributed_sampler=False)
    with fixed_draws():
        history = fit(alone, whole[:2], whole[2:], epochs=2)
        run.fit(LightningMethod(model), loader(own[:2]), loader(own[2:]))
    assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)
    assert_same_on_both_ranks(model.state_dict(), group)
    assert run.callback_metrics["val_loss"].item() == pytest.approx(history[-1]["val_loss"], rel=1e-4)
    assert model.process_group is None
