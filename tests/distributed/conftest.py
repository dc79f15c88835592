from datetime import timedelta

import pytest
import torch.distributed as dist


@pytest.fixture(scope="session")
def group():
    # The timeout turns a collective that only one rank reaches into a failure.
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def rank(group):
    return dist.get_rank(group)
