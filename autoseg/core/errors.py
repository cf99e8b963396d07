"""Errors that the user can mend."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path


class AutosegError(Exception):
    """A fault in the input or the settings. The message names the file, the cause and the remedy."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> AutosegError:
    """The error for a name that is not among `choices`, with the nearest one if there is any."""
    names = list(choices)
    guess = "".join(f" Did you mean '{match}'?" for match in get_close_matches(name.lower(), names, n=1))
    return AutosegError(f"There is no {kind} '{name}'.{guess} Choose from: {', '.join(names)}.")


def several(headline: str, problems: Sequence[str], most: int = 20) -> AutosegError:
    """One error that lists many, so that the user can mend them in one go."""
    lines = [f"  {problem}" for problem in problems[:most]]
    if len(problems) > most:
        lines.append(f"  ... and {len(problems) - most} more")
    return AutosegError("\n".join([headline, *lines]))


def unreadable(path: Path, error: OSError) -> AutosegError:
    return AutosegError(f"{path} cannot be read: {error.strerror}.")


def unwritable(path: Path, error: OSError) -> AutosegError:
    return AutosegError(
        f"{path} cannot be written: {error.strerror or error}. What was saved before is whole. "
        "Free some space or make the folder writable, and run the same command again."
    )


def first_few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def explain(error: Exception) -> str:
    """Returns what a command tells the user of an error that ended it."""
    if isinstance(error, AutosegError):
        return str(error)
    if isinstance(error, MemoryError):
        return "This machine ran out of memory. Crop the scans, or use a larger one."
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or error}. Check the path, its permissions and the free disk space."
    return f"This is a bug in autoseg: {error!r}. Run the command again with --debug, and report what it prints."
