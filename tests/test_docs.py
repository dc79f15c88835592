"""The Python blocks of every page of the manual run, and its relative links lead somewhere.

A page's blocks run in order and share their names. One that cannot run here follows a line such as
`<!-- not run: it downloads the data sets -->`, and is only compiled.
"""

import ast
import re
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import pytest

from tests.compat.compare import needs_torch_uncertainty
from tools.manual import public_modules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKS = {"migrating.md": needs_torch_uncertainty}
BLOCK = re.compile(
    r"^(<!-- not run[^:\n]*: \S[^\n]* -->\n)?```py(?:thon)?\n(.*?)^```", re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    code: CodeType
    excused: bool


def blocks_of(page):
    """Each is padded to its place in the page, so that a traceback names the page's line."""
    text = page.read_text(encoding="utf-8")
    blocks = [
        Block(compile("\n" * text.count("\n", 0, match.start(2)) + match[2], page, "exec"), bool(match[1]))
        for match in BLOCK.finditer(text)
    ]
    assert len(blocks) == text.count("```py"), f"{page.name} has a Python block that is indented or unclosed"
    return blocks


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
        for page in PAGES
        if "```py" in page.read_text(encoding="utf-8")
    ],
)
@pytest.mark.usefixtures("private_kl_registry")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks_of(page):
        if not block.excused:
            exec(block.code, names)


def test_the_manual_and_the_examples_import_only_public_names():
    public = {(module, name) for module, (_, names) in public_modules().items() for name in names}
    public |= {("uqkernels", module.removeprefix("uqkernels.")) for module in public_modules()}
    pages = [page.read_text(encoding="utf-8") for page in PAGES]
    sources = [match[2] for page in pages for match in BLOCK.finditer(page)]
    sources += [path.read_text(encoding="utf-8") for path in (ROOT / "examples").glob("*.py")]
    imports = [node for x in sources for node in ast.walk(ast.parse(x)) if isinstance(node, ast.ImportFrom)]
    used = {
        (node.module, x.name) for node in imports if node.module.startswith("uqkernels") for x in node.names
    }
    assert used
    assert used - public == set()


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
