import pytest
import torch

from experiments.data import Batches
from experiments.fisher8.converged import OPTIMIZERS, side_by_side, train_side_by_side
from experiments.fisher8.ensemble import fold
from experiments.fisher8.stacked import Rows, Stack, train
from experiments.fisher8.uci import Split, make_model
from uqkernels.methods import fit
from uqkernels.methods.fisher8.model import LOSSES


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_network_trained_side_by_side_takes_its_own_steps(loss, kind):
    torch.manual_seed(0)
    x, y = torch.randn(20, 3, 4), 5 * torch.randn(20, 3)
    x[0, 2] = torch.nan  # a neighbour that diverges
    together, alone = side_by_side(3, 4, loss), make_model(x[:, 1], y[:, 1], 0, loss=loss)

    def second_network():
        weights = {name: value[1].detach().T for name, value in together.named_parameters()}
        return {name: value.reshape(alone.get_parameter(name).shape) for name, value in weights.items()}

    alone.load_state_dict(second_network(), strict=False)
    together.fit_targets([(x, y)])
    train_side_by_side(
        together, Batches(x.flatten(1), y, batch_size=8), kind, torch.tensor([0.03, 0.01, 0.01]), 2
    )
    optimizer = OPTIMIZERS[kind](alone.parameters(), 0.01)
    fit(alone, Batches(x[:, 1], y[:, 1], batch_size=8), epochs=2, optimizer=optimizer, progress=False)
    torch.testing.assert_close(second_network(), dict(alone.named_parameters()))


@pytest.mark.parametrize(
    ("loss", "kind", "lr"), [("fisher8", "sgd", 0.02), ("fisher8", "adam", 0.003), ("nll", "sgd", 0.2)]
)
def test_a_network_in_a_stack_ends_as_fit_with_early_stopping_leaves_it(loss, kind, lr):
    torch.manual_seed(0)
    x, y = torch.randn(2, 3, 24, 4), 5 * torch.randn(2, 3, 24)  # noise, so that an early epoch is the best
    x[0, 2, 0] = torch.nan  # a neighbour that diverges
    stack, batches, epochs = Stack(3, 4), torch.arange(24).split(12), 6
    alone = stack.network(1, x[0, 1], y[0, 1])
    alone.loss = loss
    train(
        stack, Rows(x[0], y[0]), Rows(x[1], y[1]), optimizer=kind, lr=lr, loss=loss, epochs=[batches] * epochs
    )
    history = fit(
        alone,
        [(x[0, 1, rows], y[0, 1, rows]) for rows in batches],
        [(x[1, 1], y[1, 1])],
        epochs=epochs,
        patience=epochs,
        optimizer=OPTIMIZERS[kind](alone.parameters(), lr),
        progress=False,
    )
    assert min(record["val_loss"] for record in history) < history[-1]["val_loss"]
    torch.testing.assert_close(
        list(stack.network(1, x[0, 1], y[0, 1]).parameters()), list(alone.parameters())
    )


def test_the_members_hold_out_different_training_rows():
    rows = torch.arange(53.0)
    folds = [fold(Split(rows[:, None], rows, None, None), member, 10) for member in range(5)]
    assert len(torch.cat([held for _, (_, held) in folds]).unique()) == 25
    assert all(torch.equal(torch.cat([rest, held]).sort().values, rows) for (_, rest), (_, held) in folds)
