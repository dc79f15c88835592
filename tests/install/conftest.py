"""`make test-install`. UQKERNELS_TEST_CACHE names a folder that keeps torch and object files between runs."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.install.environments import Environment, copy_repository

# What a checkout collects, none of which may be packed.
LITTER = (
    "uqkernels/_cuda.cpython-311-x86_64-linux-gnu.so",
    "uqkernels/__pycache__/doctor.cpython-311.pyc",
    "csrc/cpu/row.h.orig",
)


@pytest.fixture(scope="session")
def scratch():
    """Not tmp_path, which would keep the gigabytes of the last three runs."""
    with tempfile.TemporaryDirectory(prefix="uqkernels-install-") as folder:
        yield Path(folder).resolve()


@pytest.fixture(scope="session")
def new_environment(scratch):
    cache = Path(os.environ.get("UQKERNELS_TEST_CACHE") or scratch / "cache").resolve()
    cache.mkdir(parents=True, exist_ok=True)
    return lambda *python: Environment(Path(tempfile.mkdtemp(dir=scratch)), cache, *python)


@pytest.fixture(scope="session")
def source(scratch):
    repository = copy_repository(scratch / "repository")
    (repository / ".git/info/exclude").write_text("\n".join(LITTER))
    for name in LITTER:
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).touch()
    return repository


@pytest.fixture(scope="session")
def sdist(new_environment, source):
    builder = new_environment()
    builder.add("build", "pip")
    builder.python("-m", "build", "--sdist", "--outdir", ".", source)
    (archive,) = builder.folder.glob("*.tar.gz")
    return archive
