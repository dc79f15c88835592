import pytest

from tests.support.backends import Backend, activated


@pytest.fixture
def fused():
    """Fails the test unless a CPU kernel ran."""
    with activated(Backend("cpu", "cpu")) as launched:
        yield launched
    assert launched
