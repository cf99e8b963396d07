"""Text and tables as Markdown and as LaTeX, in which a user's names stay plain text."""

import re
from collections.abc import Sequence

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # The end of the row before would take these as its own options.
    "[": "{[}",
    "*": "{*}",
}


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&$~]", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", " ".join(text.split()).translate(str.maketrans(_LATEX)))


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    """Returns a table whose first column is flush left and the others flush right, with its caption below."""
    lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---|" + "---:|" * (len(headings) - 1), *lines[1:], "", markdown_text(caption), ""])


def latex_table(headings: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    """Returns a `table` environment that needs no package. Beyond the first column, a hyphen is a minus sign."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    def number(cell: str) -> str:
        return re.sub(r"-(?=\d)", "$-$", latex_text(cell))

    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{latex_text(caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(headings) - 1)}}}",
            r"\hline",
            line(list(map(latex_text, headings))),
            r"\hline",
            *(line([latex_text(name), *map(number, cells)]) for name, *cells in rows),
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )
