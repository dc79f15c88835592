import torch.distributed as dist

from tests.test_docs import ROOT, blocks_of


def test_the_manuals_script(group, monkeypatch, tmp_path):
    for name in ("init_process_group", "destroy_process_group"):  # the other tests share the group
        monkeypatch.setattr(dist, name, lambda *arguments: None)
    monkeypatch.chdir(tmp_path)
    (script,), names = blocks_of(ROOT / "docs/distributed.md"), {}
    exec(script.code, names)
    assert names["history"][-1]["loss"] < names["history"][0]["loss"]
