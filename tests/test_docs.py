"""The Python examples of the manual's pages on the ops run, and its relative links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.compat.compare import needs_torch_uncertainty

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/ops.md",
        "docs/install.md",
        "docs/modules.md",
        pytest.param("docs/migrating.md", marks=needs_torch_uncertainty),
    ],
)
@pytest.mark.usefixtures("private_kl_registry")
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_links():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
