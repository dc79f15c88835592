"""One of every kind of result with several fields."""

from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import logits
from tests.support.methods import batch_for, trained

Z = logits(6, 3, 5)


def predict(name):
    return lambda: trained(name).predict(batch_for(name, rows=6)[0])


RESULTS = {
    "EvidentialUncertainty": lambda: uq.dirichlet_uncertainty(Z),
    "Decomposition": lambda: uq.uncertainty_decomposition(Z, member_dim=1, return_probs=True),
    "GaussianDecomposition": lambda: uq.gaussian_decomposition(Z, Z, member_dim=1),
    "TokenScores": lambda: uq.token_scores(Z, top_k=2),
    "TopK": lambda: uq.TopK(*Z.log_softmax(-1).topk(2)),
    **{name: predict(name) for name in ("gem", "etn", "guide", "fisher8")},
}


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    assert_close(vars(found), vars(wanted), rtol=0, atol=0)
