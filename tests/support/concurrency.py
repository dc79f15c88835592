"""Running a function in several threads at once, and in a DataLoader's worker."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader


def in_threads(function, jobs):
    """`function(*job)` for each job, all started together."""
    start = threading.Barrier(len(jobs))

    def run(job):
        start.wait()
        return function(*job)

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def in_forked_worker(function):
    """`function()` in a worker, and before that here on two threads: a fork inherits a dead OpenMP pool."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        here = function()
        loader = DataLoader(
            [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: function(), timeout=600
        )
        (there,) = loader
    finally:
        torch.set_num_threads(threads)
    return there, here
