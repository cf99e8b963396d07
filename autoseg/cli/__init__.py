"""The commands. Each calls the function of the same name, which is imported only then."""

import atexit
import gc
import signal
import sys
from typing import Annotated

import typer
from typer import Option

import autoseg
from autoseg.cli import cells, masks, training

app = typer.Typer(
    help="Self-configuring segmentation of medical images: plan, train, predict.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(training.app)
app.add_typer(masks.app)
app.add_typer(cells.app, name="cells")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"autoseg {version('autoseg')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    # Importing torch makes a million objects that all live on. Sweeping them, then and at exit, takes a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too leaves nothing half written
    try:
        app(arguments, prog_name="autoseg")
    except autoseg.AutosegError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: This machine ran out of memory. Crop the scans, or use a larger one.")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {place}{error.strerror or error}. Check the path, its permissions and the free disk space.")
