"""The command line. Each command is a file here, and calls the function of its name, which is imported only then."""

import atexit
import gc
import inspect
import signal
import sys
from collections.abc import Callable
from importlib import import_module, metadata
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer import Option
from typer.core import TyperCommand

from autoseg.core.errors import explain
from autoseg.core.progress import printing_notes
from autoseg.plans.network import NetworkName

_COMMANDS = (
    *("demo", "download", "check", "plan", "train", "select", "run", "status", "report", "export"),
    *("predict", "suggest", "accept", "models", "evaluate", "compare", "mesh", "vessels", "doctor"),
)
_CELL_COMMANDS = "segment", "train", "classify"

# The options that several commands share.
Workspace = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="The workspace. Default: the only one under runs/.")
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or mps.")]
Time = Annotated[str | None, Option(metavar="T", help="The wall clock of one fold's training: 90s, 10m or 6h.")]
NewWorkspace = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="The workspace. Default: runs/<dataset name>.")
]
GpuMemory = Annotated[str | None, Option(metavar="SIZE", help="The GPU memory to plan for, such as 24GB.")]
Preset = Annotated[str, Option(metavar="NAME", help="auto, nnunet, resenc-m, resenc-l or resenc-xl.")]
Network = Annotated[str | None, Option(metavar="NAME", help=f"One of {', '.join(get_args(NetworkName))}.")]
Mask = Annotated[str | None, Option(metavar="PART", help="brain or body: blank what lies outside it.")]
Slabs = Annotated[bool, Option("--slab-correction", help="Even out the slices where MR slabs meet.")]
Groups = Annotated[Path | None, Option(metavar="CSV", help="Rows of case and patient, kept in one fold.")]
Modality = Annotated[str | None, Option(metavar="NAME", help="CT, MR, ...: one name, or one a channel.")]
Init = Annotated[Path | None, Option(metavar="MODEL", help="Fine-tune an exported model, a workspace's or nnU-Net's.")]
Names = Annotated[
    Path | None, Option("-w", "--workspace", metavar="DIR", help="Take names, regions and the ignore label from here.")
]
DatasetJson = Annotated[Path | None, Option(metavar="FILE", help="Or from this dataset.json.")]
Trained = Annotated[str | None, Option(metavar="NAME", help="A trained configuration. Default: what `select` chose.")]
Ensembled = Annotated[
    str | None, Option(metavar="N,...", help="The folds to ensemble. Default: all that are finished.")
]
Images = Annotated[Path, Option("-i", "--input", metavar="IN", help="An image, or a folder of images at any depth.")]


def _common_options(
    context: typer.Context,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only results, warnings and errors.")] = False,
    debug: Annotated[bool, Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """Notes the options that every command takes, before or after its name."""
    context.obj["quiet"] |= quiet
    context.obj["debug"] |= debug


def _with_common_options(command: Callable[..., None]) -> Callable[..., None]:
    def call(context: typer.Context, quiet: bool, debug: bool, **options: Any) -> None:
        _common_options(context, quiet, debug)
        with printing_notes(quiet=context.obj["quiet"]):
            command(**options)

    parameters = [
        *inspect.signature(command).parameters.values(),
        *inspect.signature(_common_options).parameters.values(),
    ]
    call.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    call.__doc__, call.__annotations__ = command.__doc__, {p.name: p.annotation for p in parameters}
    return call


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"autoseg {metadata.version('autoseg')}")
        raise typer.Exit


def _autoseg(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Self-configuring segmentation of medical images: plan, train, predict."""


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses a second workspace, which would replace the first without a word."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        if sum(option.name == "workspace" for option in given) > 1:
            ctx.fail("-w is given more than once. This command takes one workspace.")
        return super().parse_args(ctx, args)


def _add(group: typer.Typer, name: str, module: str) -> None:
    command = getattr(import_module(f"autoseg.cli.{module}"), module)
    group.command(name, cls=_Command, short_help=command.__doc__)(_with_common_options(command))


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_with_common_options(_autoseg),
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in _COMMANDS:
        _add(app, name, name)
    cells = typer.Typer(help="Pap images of single cells: segment and classify them.", no_args_is_help=True)
    for name in _CELL_COMMANDS:
        _add(cells, name, f"{name}_cells")
    app.add_typer(cells, name="cells")
    return app


def main(arguments: list[str] | None = None) -> None:
    # Importing torch makes a million objects that all live on. Sweeping them, then and at exit, takes a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too leaves nothing half written
    common = {"quiet": False, "debug": False}
    try:
        build_app()(arguments, prog_name="autoseg", obj=common)
    except Exception as error:
        if common["debug"]:
            raise
        sys.exit(f"Error: {explain(error)}")
