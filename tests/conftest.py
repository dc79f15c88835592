import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from torch.distributions import kl

from tests.support.backends import BACKENDS, REFERENCE, TRITON_INTERPRETED, activated

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", 40)),
    derandomize=True,
    phases=[Phase.generate],
    **_common,
)
settings.register_profile(
    "stress",
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", 1000)),
    print_blob=True,
    phases=[Phase.generate],
    **_common,
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.id)
def backend(request):
    """Runs a test on every backend, and fails it if that backend launched no kernel."""
    with activated(request.param) as launched:
        yield request.param
    assert launched or request.param is REFERENCE or request.node.was_skipped


@pytest.fixture
def private_kl_registry(monkeypatch):
    """Keeps a test's `register_kl` from reaching the other tests."""
    monkeypatch.setattr(kl, "_KL_REGISTRY", dict(kl._KL_REGISTRY))
    monkeypatch.setattr(kl, "_KL_MEMOIZE", {})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name == "test_error_bounds.py" and TRITON_INTERPRETED.id in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that has been imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when != "teardown":
        item.was_skipped = not report.passed
    return report
