"""The results with several fields: they are mappings, and they do what they did in 0.1.0."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

import uqkernels as uq
from tests.support.calls import CALLS, tensors_of
from tests.support.methods import batch_for, make
from tests.support.results import RESULTS, Z, assert_same


@pytest.fixture(params=RESULTS, scope="module")
def result(request):
    return RESULTS[request.param]()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_results_and_functions_can_be_copied(clone):
    for call in CALLS.values():
        assert_close(tensors_of(clone(call(Z))), tensors_of(call(Z)))
    assert clone(uq.entropy) is uq.entropy


def test_it_is_a_mapping_of_the_fields_that_it_has(result):
    fields = {name: x for name, x in vars(result).items() if x is not None}
    assert list(result) == list(fields)
    assert len(result) == len(fields)
    assert all(result[name] is x for name, x in fields.items())
    assert 0 not in result
    assert result.get("to") is None


def test_it_is_still_a_dataclass_that_is_hashed_and_compared_by_identity(result):
    other = dataclasses.replace(result)
    assert_same(other, result)
    assert len({result, other, result}) == 2
    assert result != other
    assert_same(type(result)(**dataclasses.asdict(result)), result)

    @dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
    class Extended(type(result)):
        extra: torch.Tensor

    assert Extended(**vars(result), extra=Z)[1].extra.shape == (3, 5)


def test_rows_come_apart_and_go_together(result):
    assert_same(default_collate([result[i] for i in range(6)]), result)
    assert_same(result.cat([result[:2], result[2:]]), result)
    assert_same(result[torch.arange(6) % 2 == 0], result[[0, 2, 4]])
    assert_same(result[torch.arange(3).numpy()], result[:3])


def test_an_index_never_reaches_the_classes():
    scores, mask = uq.token_scores(Z, top_k=2), Z[..., 0] > 0
    assert_same(scores[..., 1], uq.token_scores(Z[:, 1], top_k=2))
    assert_close(vars(scores[mask]), vars(uq.token_scores(Z[mask], top_k=2)))
    with pytest.raises(IndexError, match=r"too many indices .* \[6, 3\]"):
        scores[0, 0, 0]
    maps = uq.dirichlet_uncertainty(Z, dim=1, return_probs=True)
    assert maps[0].probs.shape == (3, 5)
    with pytest.raises(IndexError, match="has its classes among the indexed axes"):
        maps[:, 0]


def test_it_moves_and_its_indices_stay_integers(result):
    assert_same(result.cpu().detach(), result)
    for name, x in result.to("meta", torch.float16).items():
        assert (x.is_meta, x.dtype) == (
            True,
            torch.float16 if result[name].is_floating_point() else torch.int64,
        )


def test_a_methods_output_is_walked_into_its_parts():
    output = make("gem")(*batch_for("gem"))
    moved = output.detach().to(torch.float64)
    assert (moved.loss.requires_grad, {x.dtype for x in moved.parts.values()}) == (False, {torch.float64})


def test_a_graph_can_take_index_and_return_it():
    class Model(torch.nn.Module):
        def forward(self, z, given):
            result = uq.dirichlet_uncertainty(z)
            return result[1:].detach(), result["entropy"] + given.total

    arguments = Z, uq.uncertainty_decomposition(Z.unsqueeze(0), member_dim=0)
    wanted, wanted_sum = Model()(*arguments)
    for traced in (
        torch.compile(Model(), backend="eager", fullgraph=True),
        torch.export.export(Model(), arguments).module(),
        torch.export.export(Model(), arguments, strict=True).module(),
    ):
        found, found_sum = traced(*arguments)
        assert_same(found, wanted)
        assert_close(found_sum, wanted_sum)
