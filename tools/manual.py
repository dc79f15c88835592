"""MkDocs hooks: the site has the repository's layout, and its API reference follows each `__all__`.

So one relative link to an example, a report or a plot works both in the site and in a checkout.
"""

import functools
import re
from collections import Counter
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE_DOCS = ("README.md", "experiments/**/*.md", "experiments/**/*.png", "bench/results/*")


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Griffe highlights the code of a section only under the plural."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)


class Script(File):
    """An example, shown as a page."""

    def is_documentation_page(self) -> bool:
        return True


@functools.cache
def public_modules() -> dict[str, tuple[str, list[str]]]:
    """Each one's docstring and names. They are read from the source, so the manual builds without torch."""
    package = griffe.load("uqkernels", search_paths=[ROOT], allow_inspection=False)
    modules = [package, *(package[name] for name in package.exports if package[name].is_module)]
    for group in ("integrations", "compat"):
        modules += [module for name, module in sorted(package[group].modules.items()) if name[0] != "_"]
    return {
        module.path: (module.docstring.value, [name for name in module.exports if not module[name].is_module])
        for module in modules
    }


@functools.cache
def linked_names() -> dict[str, str]:
    """The public names that mean nothing else: not `entropy`, which is also a field, nor those of peers."""
    paths = [
        (name, f"{module}.{name}")
        for module, (_, names) in public_modules().items()
        for name in names
        if ".compat." not in module and not (name.islower() and name.isalpha())
    ]
    counts = Counter(name for name, _ in paths)
    return {name: path for name, path in paths if counts[name] == 1}


def on_config(config: MkDocsConfig) -> None:
    public_modules.cache_clear()  # for `mkdocs serve`
    linked_names.cache_clear()
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    pages = [{module.removeprefix("uqkernels."): f"docs/api/{module}.md"} for module in public_modules()]
    reference[0]["API"] = [{"All names": reference[0]["API"]}, *pages]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def at_root(path: Path, kind: type[File] = File) -> File:
        return kind(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls)

    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        files.append(at_root(Path(file.abs_src_path)))
    for path in sorted(path for pattern in OUTSIDE_DOCS for path in ROOT.glob(pattern)):
        files.append(at_root(path))
    for path in sorted(ROOT.glob("examples/*.py")):
        script = at_root(path, Script)
        script.content_string = f"# `{script.src_uri}`\n\n````python\n{script.content_string}````\n"
        files.append(script)
    for module, (docstring, names) in public_modules().items():
        entries = "".join(f"\n\n::: {module}.{name}" for name in sorted(names, key=str.swapcase))
        files.append(
            File.generated(config, f"docs/api/{module}.md", content=f"# {module}\n\n{docstring}{entries}")
        )
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    rows = [
        f"| [`{module}`](api/{module}.md) | {', '.join(f'[`{name}`][{module}.{name}]' for name in names)} |"
        for module, (_, names) in public_modules().items()
    ]
    return markdown.replace("<!-- modules -->", "\n".join(["| module | names |", "| --- | --- |", *rows]))


def on_page_content(html: str, page: Page, **_: Any) -> str:
    """Links a page's first mention of each public name to its entry."""
    unseen = dict(linked_names())

    def link(match: re.Match[str]) -> str:
        path = unseen.pop(match["name"], None)
        return f'<autoref identifier="{path}">{match[0]}</autoref>' if path else match[0]

    if page.file.src_uri.startswith("docs/api"):
        for title in page.toc:
            for entry in title.children:
                entry.children.clear()  # every class's methods would bury the names
        return html
    return re.sub(
        r"<a .*?</a>|<h\d.*?</h\d>|<code>(?:nn\.|plot\.|metrics\.)?(?P<name>\w+)</code>", link, html
    )
