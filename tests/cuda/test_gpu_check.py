"""The harness for real hardware, run on the emulated backends."""

import json
import os
import subprocess
import sys

import pytest

from tools import gpu_check, native_build


def test_every_stage_runs(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tools.gpu_check", "--emulate", "--out", tmp_path]
    environment = os.environ | {"TRITON_INTERPRET": "1", "UQKERNELS_TEST_BACKENDS": ""}
    run = subprocess.run(command, cwd=native_build.ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "2 passed" in (tmp_path / "tests.log").read_text()
    for record in json.loads((tmp_path / "gpu.json").read_text())["records"]:
        assert record["seconds"].keys() >= {"cuda", "triton", "eager", "compiled", "copy"}
    assert "of copy bandwidth" in run.stdout
    assert (tmp_path / "gpu.png").stat().st_size > 0


@pytest.mark.parametrize(
    ("code", "verdict"),
    [("raise SystemExit(1)", "FAILED"), ("import time; time.sleep(99)", "RAN OUT OF TIME")],
)
def test_a_bad_step_fails_its_stage(tmp_path, capsys, code, verdict):
    seconds = 60 if verdict == "FAILED" else 0
    assert not gpu_check._run([gpu_check.Step("bad", [sys.executable, "-c", code], seconds)], tmp_path)
    assert f"bad: {verdict}" in capsys.readouterr().out
