import pytest
import torch.distributed as dist
from torch.testing import assert_close

from tests.ops.test_streaming import assert_as_stacked, both_kinds, streamed
from tests.support.calls import logits, tensors_of

pytestmark = pytest.mark.usefixtures("rank")


@both_kinds
@pytest.mark.parametrize("split", [2, 0, 5], ids=["uneven", "the first is empty", "the second is empty"])
def test_streams_merge_across_ranks(sigmoid, split):
    members, weights = list(logits(5, 2, 4, 3).mT), [1.0, 0.5, 3.0, 1.0, 2.0]
    own = slice(split, None) if dist.get_rank() else slice(split)
    stream = streamed(members[own], weights[own], sigmoid=sigmoid, dim=1)
    before = stream.state_dict()
    merged = stream.merged_across_ranks()
    assert_as_stacked(merged, members, weights)
    assert_close(stream.state_dict(), before, rtol=0, atol=0)
    results = [None, None]
    dist.all_gather_object(results, tensors_of(merged.compute()))
    assert_close(*results, rtol=0, atol=0)


def test_members_of_other_shapes_raise_on_every_rank():
    with pytest.raises(ValueError, match="other has shape"):
        streamed(logits(1, 3 + dist.get_rank(), 4)).merged_across_ranks()
    assert streamed([]).merged_across_ranks().count == 0
