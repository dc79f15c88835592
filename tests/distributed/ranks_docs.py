import torch.distributed as dist
from torch.testing import assert_close

import uqkernels
from tests.test_docs import ROOT, blocks_of


def test_the_manuals_scripts(group, monkeypatch, tmp_path):
    for name in ("init_process_group", "destroy_process_group"):  # the other tests share the group
        monkeypatch.setattr(dist, name, lambda *arguments: None)
    monkeypatch.chdir(tmp_path)
    (sharded, _, ddp), names = blocks_of(ROOT / "docs/distributed.md"), {}
    exec(sharded.code, names)
    weight, bias = (x.full_tensor() for x in names["head"].parameters())
    assert_close(names["entropy"], uqkernels.entropy(names["hidden"] @ weight.T + bias))
    exec(ddp.code, names)
    assert names["history"][-1]["loss"] < names["history"][0]["loss"]
