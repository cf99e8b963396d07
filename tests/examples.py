"""The commands and the Python that the docs show."""

import re
import shlex
from pathlib import Path

from tests.helpers import ok

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^(?:    )?(autoseg [a-z]+(?: [^`\n]*)?)$|^```python\n((?s:.*?))^```", re.MULTILINE)


def run_examples(page, *download_options):
    variables, examples = {}, EXAMPLE.findall(page.read_text())
    for command, code in examples:
        words = shlex.split(command.replace("$SLURM_ARRAY_TASK_ID", "0"), comments=True)[1:]
        if code:
            exec(code, variables)
        else:
            ok(*words, *download_options * (words[0] == "download"))
    return len(examples)
