"""The parts that a page is made of, and the page as one file that needs no network."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from autoseg.reports.charts import Chart


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Figure:
    caption: str
    png: bytes


@dataclass
class Section:
    """Shown in the order of its fields. All text is escaped."""

    title: str
    text: str = ""
    legend: Sequence[tuple[str, str]] = ()  # names and colours
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    meshes: list[dict[str, Any]] = field(default_factory=list)  # colour, and flat vertices and faces
    references: Sequence[str] = ()  # numbered from 1
    note: str = ""


def render(title: str, sections: Sequence[Section]) -> bytes:
    return fill_template("page.html", title=title, sections=sections)


def fill_template(name: str, **values: object) -> bytes:
    """Returns a file of templates/ with those values, whose text is escaped."""
    environment = Environment(loader=PackageLoader("autoseg.reports"), autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(name).render(values).encode(errors="replace")
