import autoseg
from tests import reference


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in reference.pages().items() if path.read_text() != text]
    assert not stale, "Run `python -m tests.reference`, and commit what it writes."


def test_the_errors_of_every_function_are_listed():
    written = (reference.DOCS / "python.md").read_text().partition(reference.MARK)[0].partition("## Errors")[2]
    assert [name for name in autoseg.__all__ if f"`{name}`" not in written] == []
