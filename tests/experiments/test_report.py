import pytest

from experiments.report import write_report

PAGE = "Prose.\n<!-- a -->\nold a\n<!-- end a -->\n<!-- b -->\nold b\n<!-- end b -->\n"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "README.md").write_text(PAGE)
    return str(tmp_path / "run.py")


def test_only_the_named_tables_change(script, tmp_path):
    write_report(script, tmp_path, {"a": "new a"})
    assert (tmp_path / "README.md").read_text() == PAGE.replace("old a", "\nnew a\n")
    with pytest.raises(ValueError, match="no section"):
        write_report(script, tmp_path, {"c": ""})


def test_other_records_get_a_report_of_their_own_without_our_figures(script, tmp_path):
    write_report(script, tmp_path / "other", {"a": "new a"})
    expected = PAGE.replace("old a", "\nnew a\n").replace("old b", "Not measured.")
    assert (tmp_path / "other/README.md").read_text() == expected
    assert (tmp_path / "README.md").read_text() == PAGE
