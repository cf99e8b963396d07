"""What every command prints: help, notes and errors."""

import logging

import pytest

import autoseg
from autoseg.cli import main
from tests.helpers import ok


@pytest.mark.parametrize("command", [[], ["predict"], ["plan"], ["cells", "train"]])
def test_help_shows_flags_without_a_type(command):
    text = ok(*command, "--help")
    assert "--quiet" in text
    assert "bool" not in text


@pytest.mark.parametrize("words", [["--quiet", "plan"], ["plan", "-q"]])
def test_quiet_keeps_the_results_and_drops_the_notes(dataset, words):
    assert "Next: autoseg train" in ok("plan", dataset)
    text = ok(*words, dataset)
    assert "3d_fullres" in text
    assert "Next:" not in text


def test_from_python_notes_go_through_logging(dataset, caplog, capsys):
    with caplog.at_level(logging.INFO, "autoseg"):
        autoseg.plan(dataset)
    assert any("Next: autoseg train" in record.message for record in caplog.records)
    assert not capsys.readouterr().err


def test_a_bug_is_called_one_and_debug_shows_its_traceback(monkeypatch):
    monkeypatch.setattr("autoseg.api.status.find_workspace", lambda folder: len(1))
    with pytest.raises(SystemExit, match=r"bug in autoseg: TypeError.*--debug"):
        main(["status"])
    with pytest.raises(TypeError):
        main(["status", "--debug"])
