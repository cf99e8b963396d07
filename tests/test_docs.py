import re
from pathlib import Path

import typer.main

from autoseg.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/commands.md").read_text()
    for command in typer.main.get_command(app).commands.values():
        for parameter in command.params:
            spellings = [name for name in parameter.opts if name.startswith("-")]
            assert not spellings or any(name in manual for name in spellings), spellings
