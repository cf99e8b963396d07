"""Writes the generated parts of docs/python.md and docs/plan-reference.md: `python -m tests.reference`.

A field is described by the comment that follows it on its line, or else by the comment on the lines above it.
"""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
import types
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

import autoseg
from autoseg.cli import build_app
from autoseg.plans.plan import Plan

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- The rest is generated from the source by `python -m tests.reference`. -->\n"
_SCALARS = {"string": "text", "boolean": "true or false", "integer": "integer", "number": "number", "null": "null"}
_COMMON = {"format_version": "of the stored format", "kind": "which of the kinds this is"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def definition_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def fields_of(kind):
    """Returns each field's annotation and comment, by name. Inherited fields come first."""
    fields = {}
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("autoseg")]):
        lines = textwrap.dedent(inspect.getsource(base)).splitlines()
        for node in definition_of(base).body:
            if isinstance(node, ast.AnnAssign):
                above = re.search(r"(^ *#.*\n)*\Z", "".join(f"{line}\n" for line in lines[: node.lineno - 1]), re.M)[0]
                beside = lines[node.end_lineno - 1].encode()[node.end_col_offset :].decode()
                comment = " ".join(re.sub(r"^ *#|# (type|noqa):.*", "", beside or above, flags=re.M).split())
                inherited = fields.get(node.target.id, ("", _COMMON.get(node.target.id, "")))[1]
                fields[node.target.id] = ast.unparse(node.annotation), comment or inherited
    return fields


def records_in(annotation):
    """Returns the records and dataclasses that an annotation names."""
    if arguments := typing.get_args(annotation):
        return [kind for argument in arguments for kind in records_in(argument)]
    is_record = isinstance(annotation, type) and (
        issubclass(annotation, BaseModel) or dataclasses.is_dataclass(annotation)
    )
    return [annotation] if is_record else []


def docstring_of(thing):
    return ast.get_docstring(definition_of(thing)) or ""


def table(headings, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def json_type(schema):
    """Returns a JSON schema in words."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return ", or ".join(map(json_type, choices))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{json.dumps(value)}`" for value in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"[{'; '.join(map(json_type, schema['prefixItems']))}]"
    if schema["type"] == "array":
        return f"[{json_type(schema['items'])}; ...]"
    if schema["type"] == "object":
        return f"{json_type(schema['additionalProperties'])}, by key"
    bounds = " and ".join(f"{sign} {schema[key]:.10g}" for key, sign in _BOUNDS.items() if key in schema)
    return "share, 0 to 1" if bounds == "≥ 0 and ≤ 1" else f"{_SCALARS[schema['type']]} {bounds}".strip()


def plan_records(kind=Plan, place=""):
    """Returns each kind of record in a plan, with the keys that hold it."""
    found = {kind: [place]}
    for name, field in kind.model_fields.items():
        key = f"{place}.{name}".lstrip(".") + (".NAME" if typing.get_origin(field.annotation) is dict else "")
        for child in records_in(field.annotation):
            for record, places in plan_records(child, key).items():
                found.setdefault(record, []).extend(places)
    return found


def plan_reference():
    schema = Plan.model_json_schema()
    for kind, places in plan_records().items():
        properties, comments = schema["$defs"].get(kind.__name__, schema)["properties"], fields_of(kind)
        yield f"## {kind.__name__}"
        where = "The top level." if kind is Plan else f"At {' and '.join(f'`{place}`' for place in places)}."
        yield f"{where}\n{docstring_of(kind)}".strip()
        rows = []
        for name, field in properties.items():
            default = "required" if kind.model_fields[name].is_required() else f"`{json.dumps(field.get('default'))}`"
            meaning = comments[name][1] or ("see its section" if "$ref" in str(field) else "")
            rows.append((f"`{name}`", json_type(field), "`{}`" if default.startswith("`{") else default, meaning))
        yield table(("key", "type", "if left out", "meaning"), rows)


def signature_of(function, name):
    node = definition_of(function)
    node.args.args = [argument for argument in node.args.args if argument.arg != "self"]
    parameters = re.sub(r"(?<=\S)=", " = ", ast.unparse(node.args)).replace("'", '"')
    result = "" if function.__name__ == "__init__" else f" -> {ast.unparse(node.returns)}"
    if len(line := f"{name}({parameters}){result}") > 116:
        # Lines break between parameters only.
        glued = "".join(part.replace(" ", "\0") + " " for part in re.split(r"(?<=,) (?=\*|\w+:)", parameters))
        line = f"{name}(\n{textwrap.indent(textwrap.fill(glued, 112), '    ')}\n){result}".replace("\0", " ")
    return f"```py\n{line}\n```"


def commands():
    """Returns each function's command line and command."""
    found = {name: (name, command) for name, command in typer.main.get_command(build_app()).commands.items()}
    return found | {f"{name}_cells": (f"cells {name}", cell) for name, cell in found.pop("cells")[1].commands.items()}


def beside_the_command(function, words, command):
    """Says how a function's parameters differ from its command's options."""
    flags = {option.name: [*option.opts, *option.secondary_opts][-1] for option in command.params}
    parameters = inspect.signature(function).parameters
    renamed = [
        f"`{name}=False` is `{flag}`" if flag.startswith("--no-") else f"`{name}` is `{flag}`"
        for name, flag in flags.items()
        if name in parameters and flag.startswith("-") and flag != f"--{name.replace('_', '-')}"
    ]
    text = f"It is the command `{words}`" + (f", where {', '.join(renamed)}." if renamed else ".")
    if extra := [f"`{name}`" for name in parameters if name not in flags]:
        text += f" The command has no option for {' or '.join(extra)}."
    return textwrap.fill(text, 120, break_on_hyphens=False)


def python_reference():
    results, by_function = [], commands()
    yield "## Functions"
    for name in autoseg.__all__:
        if inspect.isfunction(function := getattr(autoseg, name)):
            yield from (f"### {name}", signature_of(function, name), docstring_of(function))
            yield beside_the_command(function, *by_function[name])
            results += records_in(function.__annotations__["return"])
    yield from ("## Predictor", signature_of(autoseg.Predictor.__init__, "Predictor"), docstring_of(autoseg.Predictor))
    for name, member in vars(autoseg.Predictor).items():
        if isinstance(member, property):
            returns = ast.unparse(definition_of(member.fget).returns)
            yield f"`predictor.{name}` is a `{returns}`.\n{docstring_of(member.fget)}"
        elif isinstance(member, types.FunctionType) and (name == "__call__" or not name.startswith("_")):
            yield from (signature_of(member, f"predictor.{name}".removesuffix(".__call__")), docstring_of(member))
            results += records_in(member.__annotations__["return"])
    yield "## Results"
    yield "A `Plan` has [the fields of plan.json](plan-reference.md)."
    for kind in dict.fromkeys(kind for kind in results if kind is not Plan):
        rows = [(f"`{name}`", f"`{annotation}`", comment) for name, (annotation, comment) in fields_of(kind).items()]
        for name, member in vars(kind).items():
            if isinstance(member, property) and not name.startswith("_"):
                returns = ast.unparse(definition_of(member.fget).returns)
                rows.append((f"`{name}`", f"`{returns}`", " ".join(docstring_of(member.fget).split())))
        yield from (f"### {kind.__name__}", docstring_of(kind), table(("attribute", "type", "meaning"), rows))


def pages():
    """Returns the text that each page should have."""
    parts = {DOCS / "python.md": python_reference(), DOCS / "plan-reference.md": plan_reference()}
    return {
        path: "\n\n".join([path.read_text().partition(MARK)[0] + MARK.strip(), *filter(None, map(str.strip, blocks))])
        + "\n"
        for path, blocks in parts.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
