"""Runs the ranks_*.py files beside this one on four gloo ranks on loopback. Arguments go to pytest.

The ranks are forked, so that the imports are paid for once.
"""

import gc
import importlib
import os
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

# The first chooses Triton's interpreter, which has to happen before Dynamo imports Triton.
SHARED = "tests.support.backends torch._dynamo torch.distributed.fsdp torch.distributed.tensor.parallel"
RANKS = 4


def run_rank(rank, folder, arguments):
    torch.set_num_threads(1)
    if rank > 0:  # it is shown if the rank fails
        os.dup2(os.open(f"{folder}/{rank}.log", os.O_CREAT | os.O_WRONLY), sys.stdout.fileno())
    # The timeout turns a collective that only some ranks reach into a failure.
    timeout = timedelta(minutes=10)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=RANKS, rank=rank)
    files = (
        [] if any(x.endswith(".py") for x in arguments) else sorted(Path(__file__).parent.glob("ranks_*.py"))
    )
    status = pytest.main(["-qx", "-p", "no:cacheprovider", *map(str, files), *arguments])
    sys.stdout.flush()
    if status != 0:
        time.sleep(0 if rank == 0 else 3)  # if all have failed, the first rank's report is enough
        sys.exit(Path(f"{folder}/{rank}.log").read_text() if rank > 0 else 1)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in SHARED.split():
        importlib.import_module(name)
    gc.freeze()  # or each rank's collector would copy every page that it shares
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (folder, sys.argv[1:]), RANKS, start_method="fork")
