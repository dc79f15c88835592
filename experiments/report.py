"""A study's report: the README.md beside its script, whose tables the script fills in from its records."""

import re
from collections.abc import Mapping
from pathlib import Path

from bench.tables import fill_section

_TABLE = re.compile(r"(<!-- ([^\n]+) -->).*?(<!-- end \2 -->)", re.DOTALL)


def write_report(script: str, results: Path, tables: Mapping[str, str]) -> None:
    """Prints each table, and puts it between the lines `<!-- name -->` and `<!-- end name -->` of the report.

    Tables that are not named stay as they are. If `results` is not the script's own folder, the report is a
    copy in that folder, so that other records never change the committed one.
    """
    report = results / "README.md"
    if not report.exists():
        results.mkdir(parents=True, exist_ok=True)
        blank = _TABLE.sub(r"\1\nNot measured.\n\3", Path(script).with_name("README.md").read_text())
        report.write_text(blank)
    for name, text in tables.items():
        print(f"\n{name}\n\n{text}")
        fill_section(report, name, f"\n{text}\n")
